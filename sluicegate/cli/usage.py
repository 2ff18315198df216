"""`usage`: what jobs have used."""

import csv
import sys
from typing import Annotated, cast

import typer

from sluicegate.cli import render
from sluicegate.cli.arguments import naming
from sluicegate.cli.common import command, print_json, say, show
from sluicegate.cli.options import AsJson, ConfigFile
from sluicegate.client import Client
from sluicegate.model.cells import defused
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput
from sluicegate.model.filters import USAGE_FILTERS
from sluicegate.model.reports import UsageKey, units_of
from sluicegate.model.times import parse_moment, parse_month
from sluicegate.model.usage import format_amount, format_usage, total


@command
async def usage(
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY", help="tenant, provider, account, handler or day. Repeat it for several."
        ),
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help=USAGE_FILTERS["since"])] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help=USAGE_FILTERS["until"])] = None,
    month: Annotated[
        str | None, typer.Option(metavar="YYYY-MM", help="In place of --since and --until.")
    ] = None,
    tenant: Annotated[str | None, typer.Option(help=USAGE_FILTERS["tenant"])] = None,
    provider: Annotated[str | None, typer.Option(help=USAGE_FILTERS["provider"])] = None,
    handler: Annotated[str | None, typer.Option(help=USAGE_FILTERS["handler"])] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the table as CSV.")] = False,
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    keys = cast(list[UsageKey], list(dict.fromkeys(",".join(by or ["provider"]).split(","))))
    settings = Config.load(config)
    with naming("--since"):
        start = parse_moment("30d" if since is None else since, settings.timezone, typed=True)
    with naming("--until"):
        end = None if until is None else parse_moment(until, settings.timezone, typed=True)
    if month is not None:
        if since is not None or until is not None:
            raise BadInput("give either --month, or --since and --until")
        with naming("--month"):
            start, end = parse_month(month, settings.timezone)
    if as_csv and as_json:
        raise BadInput("give either --csv or --json")
    client = await Client.connect(config=settings)
    rows = await client.usage(
        by=keys, since=start, until=end, tenant=tenant, provider=provider, handler=handler
    )
    units = units_of(rows)
    amounts = [[format_amount(row.usage.get(unit, 0)) for unit in units] for row in rows]
    if as_json:
        for row in rows:
            print_json(row)
    elif as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow([*keys, *units])
        for row, used in zip(rows, amounts, strict=True):
            writer.writerow([*(defused(name or "") for name in row.group.values()), *used])
    elif rows:
        cells = ([*row.group.values(), *used] for row, used in zip(rows, amounts, strict=True))
        show(render.table([name.upper() for name in (*keys, *units)], cells))
    else:
        say("No job was submitted in that time.")
    # These go to the other stream, so that a program reads only rows.
    if estimated := total(row.estimated for row in rows):
        amount = format_usage(estimated)
        print(f"Jobs that have not reported yet are estimated at {amount}.", file=sys.stderr)
    if rows.whole_since:
        whole = f"{rows.whole_since:%Y-%m-%d %H:%M} UTC"
        print(f"The records are whole only from {whole}.", file=sys.stderr)
