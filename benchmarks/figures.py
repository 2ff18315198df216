"""Turning a provider's log into figures."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import TypeVar

from benchmarks.systems import System

T = TypeVar("T")


@dataclass(frozen=True)
class Delays:
    seconds: Sequence[float]

    @property
    def median(self) -> float:
        return median(self.seconds)

    def __str__(self) -> str:
        return f"median {self.median * 1000:,.0f} ms, worst {max(self.seconds) * 1000:,.0f} ms"


def per_second(times: Sequence[float], size: int) -> float:
    """How often something happened, timed over whole rounds of this size.

    It times from each of the first round to its fellow in the last, so that a system which works
    in bursts neither gains nor loses at the edges.
    """
    apart = (len(times) // size - 1) * size
    return apart / fmean(times[i + apart] - times[i] for i in range(size))


def use(starts: Sequence[float], limit: int, seconds: float) -> float:
    """The share that was used of `limit` starts in each `seconds`."""
    return per_second(starts, limit) * seconds / limit


def spread(figures: Sequence[float], form: str) -> str:
    """The median, and each run's figure if there are several."""
    each = ", ".join(format(figure, form) for figure in figures)
    return f"{median(figures):{form}} ({each})" if len(figures) > 1 else each


async def timed(work: Awaitable[object]) -> float:
    began = time.monotonic()
    await work
    return time.monotonic() - began


async def delay(system: System, name: str, submit: Callable[[str], Awaitable[None]]) -> float:
    """Seconds from calling `submit` until the provider has the request."""
    # Time for the task before to end. Chance keeps us out of step with a polled queue.
    await asyncio.sleep(0.3 + random.uniform(0, system.queue_polling))
    called = time.monotonic()
    await submit(name)
    return await system.provider.arrival(name) - called


async def submit_delays(system: System, tasks: int) -> Delays:
    return Delays([await delay(system, name, system.submit) for name in system.names(tasks)])


async def compare(
    measure: Callable[[System], Awaitable[T]], systems: Sequence[System]
) -> dict[str, T]:
    """Measure one system at a time."""
    figures = {}
    for system in systems:
        async with system.running():
            figures[system.name] = await measure(system)
    return figures
