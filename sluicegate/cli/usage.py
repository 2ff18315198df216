"""`usage` and `limit budget`: what was used, and how much may be."""

from typing import Annotated, Any, cast

import typer

from sluicegate.cli import render
from sluicegate.cli.arguments import naming
from sluicegate.cli.common import command, print_json, report, say, show
from sluicegate.cli.controls import Provider, Reset, describe_change
from sluicegate.cli.options import AsJson, ConfigFile
from sluicegate.client import Client
from sluicegate.model.budgets import parse_budget
from sluicegate.model.config import Config
from sluicegate.model.filters import USAGE_FILTERS
from sluicegate.model.reports import UsageKey, units_of
from sluicegate.model.times import parse_moment
from sluicegate.model.usage import format_amount

Budgets = Annotated[
    list[str] | None,
    typer.Argument(metavar="BUDGET...", help='Such as "50 pages/month", or none for no budget.'),
]


@command
async def usage(
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY", help="tenant, provider, account, handler or day. Repeat it for several."
        ),
    ] = None,
    since: Annotated[
        str, typer.Option(metavar="TIME", help=USAGE_FILTERS["since"], show_default=False)
    ] = "30d",
    until: Annotated[str | None, typer.Option(metavar="TIME", help=USAGE_FILTERS["until"])] = None,
    tenant: Annotated[str | None, typer.Option(help=USAGE_FILTERS["tenant"])] = None,
    provider: Annotated[str | None, typer.Option(help=USAGE_FILTERS["provider"])] = None,
    handler: Annotated[str | None, typer.Option(help=USAGE_FILTERS["handler"])] = None,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    keys = cast(list[UsageKey], list(dict.fromkeys(",".join(by or ["provider"]).split(","))))
    settings = Config.load(config)
    with naming("--since"):
        start = parse_moment(since, settings.timezone, typed=True)
    with naming("--until"):
        end = None if until is None else parse_moment(until, settings.timezone, typed=True)
    client = await Client.connect(config=settings)
    rows = await client.usage(
        by=keys, since=start, until=end, tenant=tenant, provider=provider, handler=handler
    )
    if as_json:
        for row in rows:
            print_json(row)
    elif rows:
        units = units_of(rows)
        cells = (
            [*row.group.values(), *(format_amount(row.usage.get(unit, 0)) for unit in units)]
            for row in rows
        )
        show(render.table([name.upper() for name in (*keys, *units)], cells))
    else:
        say("No job was submitted in that time.")


@command
async def tenant_budget(
    tenant: Annotated[str, typer.Argument(metavar="TENANT", help="The tenant's name.")],
    budgets: Budgets = None,
    reset: Reset = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    await _set(f"tenant {tenant}", budgets, reset, as_json, config, tenant=tenant)


@command
async def provider_budget(
    provider: Provider,
    budgets: Budgets = None,
    reset: Reset = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    await _set(provider, budgets, reset, as_json, config, provider=provider)


@command
async def account_budget(
    provider: Provider,
    account: Annotated[str, typer.Argument(metavar="ACCOUNT", help="The account's name.")],
    budgets: Budgets = None,
    reset: Reset = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    owner = f"account {account} at {provider}"
    await _set(owner, budgets, reset, as_json, config, provider=provider, account=account)


async def _set(
    owner: str, typed: list[str] | None, reset: bool, as_json: bool, config: Any, **whose: str
) -> None:
    budgets = None
    if typed:
        budgets = [] if typed == ["none"] else [str(budget) for budget in parse_budget(typed)]
    shown = None if budgets is None else ", ".join(budgets) or "none"
    change = describe_change(shown, reset, tenant="tenant" in whose)
    await (await Client.connect(config=config)).limit_budget(budgets, **whose)
    report(f"The budget of {owner} {change}.", {**whose, "budget": budgets}, as_json)
