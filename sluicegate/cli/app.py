"""The table of commands."""

from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from sluicegate.cli import (
    batch,
    changes,
    controls,
    demo,
    monitor,
    practice,
    serve,
    setup,
    tasks,
    trial,
    usage,
    web,
)
from sluicegate.cli.common import ConfigFile, say

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 done, 1 a task did not succeed or Temporal is unreachable, 2 bad input.",
)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"sluicegate {metadata.version('sluicegate')}")
        raise typer.Exit


@app.callback()
def sluicegate(
    config: ConfigFile = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run submit-and-poll jobs on Temporal, under strict provider, account and tenant limits."""


_PANELS: dict[str, dict[str, Callable[..., None]]] = {
    "Start": {
        "demo": demo.demo,
        "practice": practice.practice,
        "init": setup.init,
        "check": setup.check,
        "keygen": setup.keygen,
        "try": trial.try_handler,
        "dev": serve.dev,
        "worker": serve.worker,
        "serve": web.serve,
    },
    "Tasks": {
        "submit": tasks.submit,
        "run": batch.run,
        "get": tasks.get,
        "list": tasks.list_tasks,
        "why": tasks.why,
        "cancel": changes.cancel,
        "change": changes.change,
        "retry": changes.retry,
        "resolve": changes.resolve,
        "erase": changes.erase,
    },
    "Limits": {
        "status": monitor.status,
        "top": monitor.top,
        "usage": usage.usage,
        "pause": controls.pause,
        "resume": controls.resume,
        "changes": controls.changes,
    },
}
for panel, commands in _PANELS.items():
    for name, function in commands.items():
        app.command(name, rich_help_panel=panel)(function)

limit = typer.Typer(no_args_is_help=True)


@limit.callback()
def limits(config: ConfigFile = None) -> None:
    """Change a limit at run time. It overrides the file until --reset."""


limit.command("rate")(controls.limit_rate)
limit.command("account")(controls.limit_account)
limit.command("tenant")(controls.limit_tenant)

budget = typer.Typer(no_args_is_help=True)


@budget.callback()
def budgets(config: ConfigFile = None) -> None:
    """Set how much may be used in each hour, day, week or month."""


budget.command("tenant")(usage.tenant_budget)
budget.command("provider")(usage.provider_budget)
budget.command("account")(usage.account_budget)
limit.add_typer(budget, name="budget")
app.add_typer(limit, name="limit", rich_help_panel="Limits")
