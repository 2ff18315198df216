"""`usage`: what jobs have used."""

from typing import Annotated, cast

import typer

from sluicegate.cli import render
from sluicegate.cli.arguments import naming
from sluicegate.cli.common import command, print_json, say, show
from sluicegate.cli.options import AsJson, ConfigFile
from sluicegate.client import Client
from sluicegate.model.config import Config
from sluicegate.model.filters import USAGE_FILTERS
from sluicegate.model.reports import UsageKey, units_of
from sluicegate.model.times import parse_moment
from sluicegate.model.usage import format_amount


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
