"""Thousands of jobs running at once at one provider, judged from that provider's log."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator

from benchmarks.processes import peak_mib
from benchmarks.provider import STALL
from benchmarks.report import Row, note
from benchmarks.systems import Setup, Sluicegate

JOBS = 5000
_BEYOND = 20
"""Tasks beyond the provider's concurrency, which must wait for a slot."""
_STEP = 500
_MOST_WITH_USUAL_POLLS, _SLOW_POLLS = 2000, 120
"""The usual polls of more jobs would take the two cores that the benchmark is run on."""


async def running(quick: bool, jobs: int | None = None) -> AsyncIterator[Row]:
    jobs = jobs or (40 if quick else JOBS)
    poll_wait = _SLOW_POLLS if jobs > _MOST_WITH_USUAL_POLLS else None
    system = Sluicegate(Setup(job_seconds=None, concurrency=jobs, poll_wait=poll_wait))
    async with system.running():
        provider, began = system.provider, time.monotonic()
        while left := jobs + _BEYOND - system.created:
            await system.load(min(left, _STEP))
            note(f"{system.created:,} loaded, {await provider.submits():,} running")
        try:
            await provider.wait_for_submits(jobs)
        except TimeoutError as error:  # How far it got is the figure.
            note(error)
        full = time.monotonic()
        await system.wait_for_line(system.created - await provider.submits())
        polled = await _until_all_are_polled(system)

        ending = time.monotonic()
        await provider.finish()
        await system.drain()
        drained, log = time.monotonic() - ending, await provider.log()
        memory = max(map(peak_mib, system.worker_pids))

    peak, target = log.peak_running(), f"{jobs:,}"
    figure = f"{peak:,}, started at {peak / (full - began):.0f}/s"
    yield Row(
        f"Most jobs running at once, with a concurrency of {target}", figure, target, peak == jobs
    )
    yield Row("Time in which each of them was polled again", f"{polled:.0f} s")
    yield Row("From their end until every task has succeeded", f"{drained:.0f} s")
    bought = Counter(log.jobs_per_name().values())
    wrong = system.created - bought[1]
    yield Row("Tasks that did not buy exactly one job", str(wrong), "0", wrong == 0)
    yield Row("Peak memory of a worker", f"{memory:.0f} MiB")


async def _until_all_are_polled(system: Sluicegate) -> float:
    """Return the seconds that took. A job that runs but is not followed would never be."""
    began = time.monotonic()
    async with asyncio.timeout(2 * STALL):
        while await system.provider.unpolled_since(began):  # noqa: ASYNC110
            await asyncio.sleep(1)
    return time.monotonic() - began
