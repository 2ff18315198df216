"""A provider that answers 503 for a while, and can look jobs up."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from benchmarks.report import Row
from benchmarks.systems import Setup, Sluicegate
from sluicegate import Status

_RATE = 10
_FULL = 0.9
"""The share of the limit that counts as the full rate."""
_BACK_WITHIN = 10
_PATIENCE = 300


async def outage(quick: bool, only_submits: bool) -> AsyncIterator[Row]:
    tasks, seconds = (80, 3) if quick else (300, 20)
    system = Sluicegate(Setup(rate=_RATE, findable=True))
    async with system.running(), asyncio.timeout(_PATIENCE):
        await system.client.pause("acme")
        await system.load(tasks)
        await system.client.resume("acme")
        await system.provider.wait_for_submits(tasks // 6)
        recovery = await system.provider.fail(seconds, only_submits=only_submits)
        ids = {task.id async for task in system.client.list()}
        records = [await system.client.task(id).wait() for id in ids]
        log = await system.provider.log()

    left = tasks - sum(record.status is Status.SUCCEEDED for record in records)
    twice = sum(jobs > 1 for jobs in log.jobs_per_name().values())
    start = _full_from([submit.at for submit in log.submits if submit.at > recovery])
    back = "never" if start is None else f"after {start - recovery:.1f} s"
    failing = "submits" if only_submits else "every request"
    yield Row(
        f"{tasks} tasks at {_RATE}/s through {seconds} s of 503 on {failing}, with `find`",
        f"{left} need a person, {twice} paid twice, full rate {back}",
        f"none, none, {_BACK_WITHIN} s",
        not (left or twice) and start is not None and start - recovery <= _BACK_WITHIN,
    )


def _full_from(times: Sequence[float]) -> float | None:
    """When the first two seconds' worth of submits began that came at the full rate."""
    spans = zip(times, times[2 * _RATE :], strict=False)
    return next((first for first, last in spans if last - first <= 2 / _FULL), None)
