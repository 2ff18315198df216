"""Tasks a second while no limit binds, and what one task costs."""

import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from benchmarks.figures import per_second, spread
from benchmarks.processes import cpu_seconds
from benchmarks.report import Row, note
from benchmarks.systems import BareTemporal, Dbos, OnTemporal, Setup, Sluicegate, System
from sluicegate.store.names import ADMISSION_WORKFLOW, LEDGER_WORKFLOW

_POLL_WAIT = 1.0
"""The default for a young job. It is set, so that every system makes the same polls."""
_LOOSE = Setup(poll_wait=_POLL_WAIT, rate=10_000, concurrency=10_000)
_SCALE = min(max(os.cpu_count() or 2, 2), 8) // 2
"""A faster machine needs more tasks at once to keep it busy."""
_BARE, _PLAIN = "bare Temporal", "Sluicegate"
_METERED, _ON_FINAL = "with a tenant quota and a budget", "with `on_final`"
_DELIVERING = "with a webhook and a kept file"


@dataclass(frozen=True)
class Flow:
    """`at_once` tasks are kept unfinished until `rounds` times as many have ended."""

    at_once: int
    rounds: int
    quick: bool

    async def speed(self, system: System) -> float:
        """The first round is left out, since it began with an empty system."""
        await system.keep_busy(self.at_once, self.rounds * self.at_once)
        speed = per_second((await system.ends())[self.at_once :], self.at_once)
        asleep = speed * max((system.setup.job_seconds or 0) + _POLL_WAIT / 2, _POLL_WAIT)
        if asleep > 0.85 * self.at_once and not self.quick:
            raise RuntimeError(f"{self.at_once} tasks at once do not keep {system.name} busy here")
        return speed


@dataclass(frozen=True)
class Cost:
    """Of one task."""

    polls: float
    worker_cpu: float
    server_cpu: float
    actions: float
    own_events: float
    shared_events: float

    def __str__(self) -> str:
        shared = f" + {self.shared_events:.1f} in admission" if self.shared_events else ""
        return (
            f"CPU of workers {self.worker_cpu * 1000:.0f} ms, server {self.server_cpu * 1000:.0f}"
            f" ms, {self.polls:.1f} polls, {self.actions:.1f} actions,"
            f" {self.own_events:.1f} events{shared}"
        )


async def quick_jobs(quick: bool, runs: int) -> AsyncIterator[Row]:
    flow = _quick_flow(quick)
    systems: dict[str, Callable[[], OnTemporal]] = {
        **_pair(0),
        _METERED: partial(Sluicegate, replace(_LOOSE, tenants=10, quota=1000, budget=10**9)),
        _ON_FINAL: partial(Sluicegate, replace(_LOOSE, on_final=True)),
        _DELIVERING: _delivering,
    }
    speeds, costs = await _in_turns(systems, flow, runs)
    title = "jobs that end at once"
    yield _ratio(f"Tasks/s against bare Temporal, {title}", speeds, _PLAIN, _BARE, 0.8)
    for case, target in (_METERED, 0.9), (_ON_FINAL, 0.8), (_DELIVERING, 0.8):
        yield _ratio(f"The same {case}, against without", speeds, case, _PLAIN, target)
    yield Row(f"Per task, {title}", str(costs[_PLAIN]), baselines={_BARE: costs[_BARE]})
    for case in _METERED, _ON_FINAL, _DELIVERING:
        yield Row(f"The same {case}", str(costs[case]))
    actions = costs[_PLAIN].actions
    yield Row("Temporal actions of a quick job, among many", f"{actions:.1f}", "10", actions <= 10)

    dbos = Dbos(Setup(poll_wait=_POLL_WAIT), queue_polling=1)
    async with dbos.running():
        speed = await Flow(5 * flow.at_once, 3, quick).speed(dbos)
    ours = f"{median(speeds[_PLAIN]):.1f}/s"
    yield Row(f"Tasks/s, {title}", ours, baselines={dbos.name: f"{speed:.1f}/s"})


async def webhook_and_file(quick: bool, runs: int) -> AsyncIterator[Row]:
    """Only this pair of `quick_jobs`."""
    systems = {_PLAIN: _pair(0)[_PLAIN], _DELIVERING: _delivering}
    speeds, costs = await _in_turns(systems, _quick_flow(quick), runs)
    yield _ratio(f"Tasks/s {_DELIVERING}, against without", speeds, _DELIVERING, _PLAIN, 0.8)
    yield Row(
        f"Per task, {_DELIVERING}", str(costs[_DELIVERING]), baselines={"without": costs[_PLAIN]}
    )


async def longer_jobs(quick: bool, runs: int, seconds: int) -> AsyncIterator[Row]:
    flow = Flow(8 if quick else 50 * (seconds + 1) * _SCALE, 3, quick)
    speeds, costs = await _in_turns(_pair(seconds), flow, runs)
    title = f"jobs of {seconds} s that are seen running"
    yield _ratio(f"Tasks/s against bare Temporal, {title}", speeds, _PLAIN, _BARE, 0.7)
    yield Row(f"Per task, {title}", str(costs[_PLAIN]), baselines={_BARE: costs[_BARE]})


def _quick_flow(quick: bool) -> Flow:
    return Flow(8, 3, quick) if quick else Flow(100 * _SCALE, 4, quick)


def _delivering() -> OnTemporal:
    return Sluicegate(replace(_LOOSE, webhook_and_file=True))


def _pair(job_seconds: float) -> dict[str, Callable[[], OnTemporal]]:
    return {
        _BARE: partial(BareTemporal, Setup(poll_wait=_POLL_WAIT, job_seconds=job_seconds)),
        _PLAIN: partial(Sluicegate, replace(_LOOSE, job_seconds=job_seconds)),
    }


async def _in_turns(
    systems: Mapping[str, Callable[[], OnTemporal]], flow: Flow, runs: int
) -> tuple[dict[str, list[float]], dict[str, Cost]]:
    """Each run starts every system afresh, one at a time. The first run also gives the costs."""
    speeds: dict[str, list[float]] = {name: [] for name in systems}
    costs = {}
    for _ in range(runs):
        for name, make in systems.items():
            async with (system := make()).running():
                starting = _cpu(system)
                speeds[name].append(await flow.speed(system))
                note(f"{name}: {speeds[name][-1]:.1f} tasks/s")
                if system.setup.webhook_and_file:  # A run that loses an event gives no figure.
                    await system.drain()
                if name not in costs:
                    costs[name] = await _cost(system, starting)
    return speeds, costs


def _cpu(system: OnTemporal) -> tuple[float, float]:
    return cpu_seconds(*system.worker_pids), cpu_seconds(system.server.pid)


async def _cost(system: OnTemporal, starting: tuple[float, float]) -> Cost:
    await system.drain()
    cpu = [now - before for now, before in zip(_cpu(system), starting, strict=True)]
    actions, events = await system.server.actions(), await system.server.events()
    shared = events[ADMISSION_WORKFLOW] + events[LEDGER_WORKFLOW]
    totals = await system.provider.polls(), *cpu, actions.total(), events.total() - shared, shared
    return Cost(*(total / system.created for total in totals))


def _ratio(
    title: str, speeds: Mapping[str, Sequence[float]], case: str, baseline: str, target: float
) -> Row:
    ratios = [ours / theirs for ours, theirs in zip(speeds[case], speeds[baseline], strict=True)]
    figure = f"{spread(ratios, '.2f')}, at {median(speeds[case]):.1f}/s"
    baselines = {baseline: f"{median(speeds[baseline]):.1f}/s"}
    return Row(title, figure, f"{target:.2f}", median(ratios) >= target, baselines)
