"""`pause`, `resume` and `limit`, which steer admission at run time, and `changes`, their log."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sluicegate.cli import render
from sluicegate.cli.common import command, print_json, report, say, show
from sluicegate.cli.options import AsJson, ConfigFile
from sluicegate.client import Client
from sluicegate.client.actions import controls
from sluicegate.client.actions.base import Control
from sluicegate.model.errors import BadInput

Provider = Annotated[str, typer.Argument(metavar="PROVIDER", help="The provider's name.")]
Account = Annotated[str, typer.Argument(metavar="ACCOUNT", help="The account's name.")]
Tenant = Annotated[str, typer.Argument(metavar="TENANT", help="The tenant's name.")]
Count = Annotated[str | None, typer.Argument(metavar="N", help="0 admits nothing.")]
Rates = Annotated[
    list[str] | None, typer.Argument(metavar="RATE...", help='Such as 5/s "900 tokens/min".')
]
Budgets = Annotated[
    list[str] | None,
    typer.Argument(metavar="BUDGET...", help='Such as "50 pages/month", or none for no budget.'),
]
AtOnce = Annotated[
    list[str] | None,
    typer.Argument(metavar="N...", help='Jobs, or such as "2000000 tokens". 0 admits nothing.'),
]
OfAccount = Annotated[
    str | None, typer.Option("--account", metavar="ACCOUNT", help="Set it for this account alone.")
]
Replace = Annotated[
    bool, typer.Option("--replace", help="Also remove the limits of other units or spans.")
]
Reset = Annotated[
    bool, typer.Option("--reset", help="Return to the file's value, or to a tenant's plan.")
]


@command
async def pause(
    provider: Provider,
    reason: Annotated[str, typer.Option(help="Shown by status, top and why.")] = "",
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Resume by itself after this.")
    ] = None,
    shorten: Annotated[
        bool, typer.Option("--shorten", help="Replace a pause that would last longer.")
    ] = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    given = {"provider": provider, "reason": reason, "duration": duration, "shorten": shorten}
    await _carry_out(controls.Pause, given, as_json, config)


@command
async def resume(
    provider: Provider,
    reason: Annotated[str, typer.Option(help="Shown by changes.")] = "",
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    await _carry_out(controls.Resume, {"provider": provider, "reason": reason}, as_json, config)


@command
async def limit_rate(
    provider: Provider,
    rates: Rates = None,
    account: OfAccount = None,
    replace: Replace = False,
    reset: Reset = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    given = {"provider": provider, "account": account, "replace": replace}
    await _carry_out(controls.LimitRate, given | {"rate": _limit(rates, reset)}, as_json, config)


@command
async def limit_concurrency(
    provider: Provider,
    amounts: AtOnce = None,
    account: OfAccount = None,
    replace: Replace = False,
    reset: Reset = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    given = {"provider": provider, "account": account, "replace": replace}
    new = {"concurrency": _limit(amounts, reset)}
    await _carry_out(controls.LimitConcurrency, given | new, as_json, config)


@command
async def limit_account(
    provider: Provider,
    account: Account,
    count: Count = None,
    reset: Reset = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    given = {"provider": provider, "account": account, "concurrency": _limit(count, reset)}
    await _carry_out(controls.LimitAccount, given, as_json, config)


@command
async def limit_tenant(
    tenant: Tenant,
    count: Count = None,
    reset: Reset = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    given = {"tenant": tenant, "quota": _limit(count, reset)}
    await _carry_out(controls.LimitTenant, given, as_json, config)


@command
async def tenant_budget(
    tenant: Tenant,
    budgets: Budgets = None,
    replace: Replace = False,
    reset: Reset = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    given = {"tenant": tenant, "budget": _limit(budgets, reset), "replace": replace}
    await _carry_out(controls.LimitBudget, given, as_json, config)


@command
async def provider_budget(
    provider: Provider,
    budgets: Budgets = None,
    replace: Replace = False,
    reset: Reset = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    given = {"provider": provider, "budget": _limit(budgets, reset), "replace": replace}
    await _carry_out(controls.LimitBudget, given, as_json, config)


@command
async def account_budget(
    provider: Provider,
    account: Account,
    budgets: Budgets = None,
    replace: Replace = False,
    reset: Reset = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    given = {
        "provider": provider,
        "account": account,
        "budget": _limit(budgets, reset),
        "replace": replace,
    }
    await _carry_out(controls.LimitBudget, given, as_json, config)


@command
async def changes(as_json: AsJson = False, config: ConfigFile = None) -> None:
    entries = await (await Client.connect(config=config)).changes()
    if as_json:
        for entry in entries:
            print_json(entry)
    elif entries:
        rows = (
            (render.timestamp(e.at), e.by, e.action, e.subject, e.before, e.after, e.reason or None)
            for e in entries
        )
        show(render.table(("WHEN", "WHO", "ACTION", "OF", "FROM", "TO", "REASON"), rows))
    else:
        say("Nothing has been changed at run time.")


def _limit(typed: str | list[str] | None, reset: bool) -> str | list[str] | None:
    if reset == (typed is not None):
        raise BadInput("give either the new limit, or --reset")
    return typed


async def _carry_out(
    kind: type[Control], typed: dict[str, Any], as_json: bool, config: Path | None
) -> None:
    action = kind.parse(typed, typed=True)
    [change] = await (await Client.connect(config=config)).control(action)
    report(f"{change}.", dict(change), as_json)
