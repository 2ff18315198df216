"""The table of commands. Only the one that is run is imported, so their help is written here."""

import pkgutil
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup
from typer.main import get_command

from sluicegate.cli.options import ConfigFile

Commands = dict[str, tuple[str, str]]
"""By its name, each command's function in this folder, and its help."""

_START: Commands = {
    "demo": ("demo:demo", "Show the whole product in under a minute, with no set-up."),
    "practice": (
        "practice:practice",
        "Run a simulated provider on this machine, to try tasks on for free.",
    ),
    "init": (
        "setup:init",
        "Write a commented starter file. An existing file is never overwritten.",
    ),
    "check": ("check:check", "Validate the file, its credentials and the connection to Temporal."),
    "keygen": (
        "setup:keygen",
        "Print a new encryption key, for the variable that encryption_keys_env names.",
    ),
    "try": (
        "trial:try_handler",
        "Pay for one job, with no server, and show each request, reply and expression.",
    ),
    "dev": ("serve:dev", "Run an embedded Temporal, with its web UI, a worker and the dashboard."),
    "worker": ("serve:worker", "Run a worker on an existing Temporal."),
    "serve": ("web:serve", "Serve the dashboard, the HTTP API and providers' callbacks."),
}
_TASKS: Commands = {
    "submit": (
        "submit:submit",
        "Create a task and print its id, or create many from a file or a folder.",
    ),
    "run": (
        "batch:run",
        "Run a file's rows, or a folder's files, to the end. The same command resumes.",
    ),
    "get": ("tasks:get", "Show a task's record, with its result."),
    "list": ("tasks:list_tasks", "List tasks: unfinished ones first, then the latest to end."),
    "why": ("tasks:why", "Say what a task waits for, its place in line and its estimated start."),
    "cancel": (
        "actions:cancel",
        "Cancel tasks, by id or filter. A filter takes waiting tasks unless --status says more.",
    ),
    "change": (
        "actions:change",
        "Change tasks that wait, by id or filter. They keep their ids and their age.",
    ),
    "retry": (
        "actions:retry",
        "Run tasks again, by id or filter. A filter takes failed ones unless --status says more.",
    ),
    "resolve": (
        "actions:resolve",
        "Settle SUBMIT_UNKNOWN tasks with what the provider's own records show.",
    ),
    "erase": (
        "actions:erase",
        "Delete ended tasks for good, by id or filter. An erased id can be bought again.",
    ),
}
_LIMITS: Commands = {
    "status": ("monitor:status", "Show limits, their use, backlog and pauses."),
    "top": ("monitor:top", "Show the same as `status`, live, until Ctrl-C."),
    "usage": (
        "usage:usage",
        "Add up what jobs have used, by tenant, provider, account, handler or day.",
    ),
    "pause": (
        "controls:pause",
        "Start no new submit at a provider. Its running jobs are still polled.",
    ),
    "resume": (
        "controls:resume",
        "End a provider's pause, and reopen its stopped handlers and accounts.",
    ),
    "changes": (
        "controls:changes",
        "List who paused, resumed, changed a limit or acted on many tasks, newest first.",
    ),
}
_LIMIT: Commands = {
    "rate": ("controls:limit_rate", "Set how many submits a provider gets in any window."),
    "concurrency": ("controls:limit_concurrency", "Set how much a provider runs at once."),
    "account": ("controls:limit_account", "Set how many jobs an account runs at once."),
    "tenant": (
        "controls:limit_tenant",
        "Set how many active tasks a tenant has, over all providers.",
    ),
}
_BUDGET: Commands = {
    "tenant": ("controls:tenant_budget", "Set how much a tenant may use, over all providers."),
    "provider": ("controls:provider_budget", "Set how much may be used at a provider."),
    "account": ("controls:account_budget", "Set how much an account may use."),
}


class _Group(TyperGroup):
    """Lists placeholders, and swaps in the real command for the one that was typed."""

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, listed, rest = super().resolve_command(ctx, args)
        if isinstance(listed, TyperGroup) or not (listed and listed.callback):
            return name, listed, rest
        real = typer.Typer(add_completion=False)
        real.command(name, help=listed.help)(listed.callback())
        return name, get_command(real), rest


def _add(group: typer.Typer, commands: Commands, panel: str | None = None) -> None:
    for name, (function, help) in commands.items():
        group.command(name, help=help, rich_help_panel=panel)(_placeholder(function))


def _placeholder(function: str) -> Callable[[], object]:
    return lambda: pkgutil.resolve_name(f"sluicegate.cli.{function}")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib import metadata  # It is slow to import, and `--help` does not need it.

        print(f"sluicegate {metadata.version('sluicegate')}")
        raise typer.Exit


app = typer.Typer(
    cls=_Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 done, 1 a task did not succeed or Temporal is unreachable, 2 bad input.",
)
limit = typer.Typer(cls=_Group, no_args_is_help=True)
budget = typer.Typer(cls=_Group, no_args_is_help=True)


@app.callback()
def sluicegate(
    config: ConfigFile = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run submit-and-poll jobs on Temporal, under strict provider, account and tenant limits."""


@limit.callback()
def limits(config: ConfigFile = None) -> None:
    """Change a limit at run time. It overrides the file until --reset."""


@budget.callback()
def budgets(config: ConfigFile = None) -> None:
    """Set how much may be used in each hour, day, week or month."""


_add(app, _START, "Start")
_add(app, _TASKS, "Tasks")
_add(app, _LIMITS, "Limits")
_add(limit, _LIMIT)
_add(budget, _BUDGET)
limit.add_typer(budget, name="budget")
app.add_typer(limit, name="limit", rich_help_panel="Limits")
