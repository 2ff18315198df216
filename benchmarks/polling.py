"""How late default polling sees a job's end, and how many polls that takes."""

import math
import random
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from benchmarks.report import Row
from benchmarks.systems import Setup, Sluicegate

_BY_AGE = "a tenth of the job's age, simulated"


@dataclass(frozen=True)
class Watched:
    late: Sequence[float]
    """For each job, as a share of its duration."""
    polls: float

    @property
    def doubt(self) -> float:
        """Two standard errors of the mean."""
        return 2 * stdev(self.late) / math.sqrt(len(self.late))

    def __str__(self) -> str:
        return f"{fmean(self.late):.1%} ± {self.doubt:.1%} late, {self.polls:.1f} polls"


async def alike(quick: bool) -> AsyncIterator[Row]:
    ours, by_age = await _watch(quick, lambda share: 18 + 4 * share)
    met = fmean(ours.late) <= 0.025 and ours.polls <= 9
    title = "Jobs of 18 to 22 s, default polling, after a warm-up"
    yield Row(title, str(ours), "2.5%, 9 polls", met, {_BY_AGE: by_age})


async def varied(quick: bool) -> AsyncIterator[Row]:
    ours, by_age = await _watch(quick, lambda share: 5 * 10**share)
    met = fmean(ours.late) - ours.doubt <= fmean(by_age.late)
    title = "Jobs of 5 to 50 s, default polling, after a warm-up"
    yield Row(title, str(ours), "no later than the baseline", met, {_BY_AGE: by_age})


async def _watch(quick: bool, quantile: Callable[[float], float]) -> tuple[Watched, Watched]:
    """`quantile` gives the duration that a share of the jobs stay below."""
    warm_up, jobs, scale = (3, 5, 0.1) if quick else (60, 150, 1)
    chance = random.Random(0)
    system = Sluicegate(Setup(workers=1, rate=10))
    async with system.running():
        for count in warm_up, jobs:
            durations = [scale * quantile((n + chance.random()) / count) for n in range(count)]
            chance.shuffle(durations)
            for name, seconds in zip(system.names(count), durations, strict=True):
                await system.submit(name, params={"seconds": seconds})
            await system.drain()
        log, seen = await system.provider.log(), await system.provider.seen()
    polls, measured = Counter(poll.job_id for poll in log.polls), log.jobs[warm_up:]
    late = [(seen[job.id] - job.end) / (job.end - job.start) for job in measured]
    return Watched(late, fmean(polls[job.id] for job in measured)), _by_age(durations * 100, chance)


def _by_age(durations: Sequence[float], chance: random.Random) -> Watched:
    """The schedule that knows nothing of earlier jobs, with polls that take no time."""
    late, polls = [], 0
    for seconds in durations:
        age = 0.0
        while age < seconds:
            age += max(1, age / 10) * chance.uniform(0.9, 1.1)
            polls += 1
        late.append(age / seconds - 1)
    return Watched(late, polls / len(durations))
