"""What Temporal would bill for a lone task, for an hour's job, and for doing nothing."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator

from benchmarks.report import Row
from benchmarks.server import METRICS_LAG
from benchmarks.systems import Setup, Sluicegate

_HOUR = 3600
_YOUNG = 45
"""The seconds of a job that count with its start and its end. One whose start is set back needs
as long to be treated as old, since its second poll may be 30 s away."""
_IDLE_SECONDS = 10


async def hour(quick: bool, parts: int) -> AsyncIterator[Row]:
    """Jobs of different ages each live through one part of the hour, side by side."""
    youth, seconds = (3, 3) if quick else (_YOUNG, (_HOUR - _YOUNG) / parts)
    system = Sluicegate(Setup(workers=1, program="benchmarks.aged_worker"))

    async def start(seconds: float, age: float = 0) -> None:
        for name in system.names(1):
            await system.submit(name, params={"seconds": seconds}, metadata={"age": age})

    async def whole_life(seconds: float) -> Counter[str]:
        before = await system.server.actions()
        await start(seconds)
        await system.drain()
        return await system.server.actions() - before

    async with system.running():
        await whole_life(0)  # to warm up
        lone = await whole_life(0)
        yield Row("Temporal actions of a quick job, alone", f"{lone.total()}: {_kinds(lone)}")
        young = await whole_life(youth)
        for part in range(parts):
            await start(2 * _HOUR, age=part * seconds)
        await asyncio.sleep(youth - METRICS_LAG)
        before = await system.server.actions()
        await asyncio.sleep(seconds - METRICS_LAG)
        older = await system.server.actions() - before
    # Each cut loses the part of a wait between heartbeats that it falls in: half, on average.
    doubt = (parts - 1) / 2
    total = young.total() + older.total() + doubt
    yield Row(
        "Temporal actions of an hour's job" + f", pieced together from {parts} jobs" * (parts > 1),
        f"{total:.0f}" + f", give or take {doubt:.0f}" * (parts > 1) + f": {_kinds(young + older)}",
        "60",
        total <= 60,
    )


async def idle(quick: bool) -> AsyncIterator[Row]:
    system = Sluicegate(Setup(rate=10, tenants=2, quota=5))
    async with system.running():
        server = system.server
        await system.load(10)
        await system.drain()
        await asyncio.sleep(2)  # for the last releases to reach the ledger
        events, actions = await server.events(), await server.actions()
        await asyncio.sleep(_IDLE_SECONDS - METRICS_LAG)
        actions, events = await server.actions() - actions, await server.events() - events
    figure = f"{events.total()} history events, {actions.total()} actions: {_kinds(actions)}"
    yield Row(f"An idle deployment of two workers, in {_IDLE_SECONDS} s", figure)


def _kinds(actions: Counter[str]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in actions.most_common()) or "none"
