"""`status` and `top`: limits, their use, backlog and pauses."""

import asyncio
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Annotated

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text
from temporalio.service import RPCError

from sluicegate.cli import render
from sluicegate.cli.arguments import typed_duration
from sluicegate.cli.common import command, complain, out, print_json, safe, show
from sluicegate.cli.options import AsJson, ConfigFile
from sluicegate.client import Client
from sluicegate.model.errors import BadInput, Unavailable
from sluicegate.model.reports import DeploymentStatus

Reading = DeploymentStatus | Unavailable | RPCError

# The lines of a screen that titles, headers, gaps and "and 5 more" take.
_FRAME = 10
_TABLE_FRAME = 3


@command
async def status(as_json: AsJson = False, config: ConfigFile = None) -> None:
    report = await (await Client.connect(config=config)).status()
    if as_json:
        print_json(report)
    else:
        show(render.deployment(report))


@command
async def top(
    interval: Annotated[str, typer.Option(metavar="DURATION", help="Between readings.")] = "1s",
    as_json: AsJson = False,
    config: ConfigFile = None,
) -> None:
    seconds = typed_duration("--interval", interval)
    if seconds < 0.1:
        raise BadInput("--interval must be at least 100ms")
    readings = _readings(await Client.connect(config=config), seconds)
    if out.is_terminal and not as_json:
        with Live(_screen(Text("Reading...")), console=out, screen=True) as live:
            async for reading in readings:
                live.update(_screen(_fitted(reading)), refresh=True)
    async for reading in readings:
        if not isinstance(reading, DeploymentStatus):
            complain(reading)
        elif as_json:
            print_json(reading)
        else:
            show(Group(_screen(render.deployment(reading)), ""))


async def _readings(client: Client, seconds: float) -> AsyncIterator[Reading]:
    """Carry on through an outage, since that is when people watch."""
    while True:
        try:
            yield await client.status()
        except (Unavailable, RPCError) as error:
            yield error
        await asyncio.sleep(seconds)


def _screen(body: RenderableType) -> Group:
    return Group(Text(f"Sluicegate at {render.timestamp(datetime.now(UTC))}", "dim"), "", body)


def _fitted(reading: Reading) -> RenderableType:
    if not isinstance(reading, DeploymentStatus):
        return Text(safe(reading), "red")
    lines = [*render.notes(reading), *render.forecasts(reading)]
    taken = _FRAME + len(reading.providers) + len(lines)
    tables, taken = (3, taken + _TABLE_FRAME) if render.limit_uses(reading) else (2, taken)
    return render.deployment(reading, rows=max(1, (out.height - taken) // tables))
