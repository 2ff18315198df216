"""How much of a limit is used while tasks wait behind it."""

import random
from collections.abc import AsyncIterator
from dataclasses import dataclass
from statistics import median

from benchmarks.figures import compare, spread, use
from benchmarks.report import Row
from benchmarks.systems import BareTemporal, Setup, Sluicegate, System, both_dbos

_AHEAD = 7
"""So many seconds' worth of tasks are kept unfinished."""
_SLOTS = 20
_TOKENS = 60_000
_WINDOW = 10
_SIZES = (20, 200, 2000)


@dataclass(frozen=True)
class RateUse:
    share: float
    worst_second: int

    def __str__(self) -> str:
        return f"{self.share:.1%}, worst second {self.worst_second}"


async def rate(
    quick: bool, runs: int, setup: Setup, target: float, *, baselines: bool = True
) -> AsyncIterator[Row]:
    limit = setup.rate
    assert limit is not None
    warm_up, seconds = (1, 3) if quick else (4, 13)

    async def measure(system: System) -> RateUse:
        """Tasks are created as fast as they end, and enough of them that some always wait."""
        await system.keep_busy(_AHEAD * limit, seconds * limit)
        log = await system.provider.log()
        starts = [submit.at for submit in log.submits[warm_up * limit :]]
        return RateUse(use(starts, limit, 1), log.peak_rate())

    ours = [(await compare(measure, [Sluicegate(setup)]))[Sluicegate.name] for _ in range(runs)]
    others = await compare(measure, [BareTemporal(setup), *both_dbos(setup)] if baselines else [])
    shares, worst = [run.share for run in ours], max(run.worst_second for run in ours)
    replies = f"replies after {setup.reply_seconds:g} s" if setup.reply_seconds else ""
    jobs = f"jobs of {setup.job_seconds:g} s" if setup.job_seconds else "jobs that end at once"
    yield Row(
        f"Use of a {limit}/s limit, {replies or jobs}",
        f"{spread(shares, '.1%')}, worst second {worst}",
        f"{target:.1%}, worst second {limit}",
        median(shares) >= target and worst <= limit,
        others,
    )


async def tokens(quick: bool) -> AsyncIterator[Row]:
    sizes = random.Random(0).choices(_SIZES, k=180 if quick else 600)
    system = Sluicegate(Setup(token_rate=f"{_TOKENS} tokens/{_WINDOW}s"))
    async with system.running():
        await system.client.pause("acme")
        for name, size in zip(system.names(len(sizes)), sizes, strict=True):
            await system.submit(name, params={"name": name, "tokens": size})
        await system.wait_for_line(len(sizes))
        await system.client.resume("acme")
        await system.provider.wait_for_submits(len(sizes))
        log = await system.provider.log()
    sent = [(submit.at, submit.params["tokens"]) for submit in log.submits]
    worst = max(sum(size for at, size in sent if 0 <= last - at < _WINDOW) for last, _ in sent)
    # Whole windows from the first submit, so that its burst counts for no more than one of them.
    windows = int((sent[-1][0] - sent[0][0]) // _WINDOW)
    end = sent[0][0] + windows * _WINDOW
    share = sum(size for at, size in sent if at < end) / windows / _TOKENS
    overtaken = max(
        place - int(submit.name.removeprefix("task-"))
        for place, submit in enumerate(log.submits)
        if submit.params["tokens"] == _SIZES[-1]
    )
    yield Row(
        f"Use of {_TOKENS:,} tokens in {_WINDOW} s, tasks of {_SIZES[0]} to {_SIZES[-1]:,} tokens",
        f"{share:.1%}, worst window {worst:,}, a large task at most {overtaken} places late",
        f"90%, worst window {_TOKENS:,}",
        share >= 0.9 and worst <= _TOKENS,
    )


async def slots(quick: bool) -> AsyncIterator[Row]:
    job_seconds, tasks = (2, 2 * _SLOTS) if quick else (10, 5 * _SLOTS)
    system = Sluicegate(
        Setup(job_seconds=job_seconds, poll_wait=0.5, account_slots=_SLOTS, tenants=5, quota=5)
    )
    async with system.running():
        await system.load(tasks)
        await system.provider.wait_for_submits(tasks)
        log = await system.provider.log()
    share, peak = use([job.start for job in log.jobs], _SLOTS, job_seconds), log.peak_running()
    yield Row(
        f"Use of {_SLOTS} account slots, {job_seconds} s jobs, 0.5 s polls, tenant quotas on",
        f"{share:.1%}, at most {peak} at once",
        "92%",
        share >= 0.92 and peak <= _SLOTS,
    )
