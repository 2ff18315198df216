"""Tasks a second while no limit binds, and what Temporal stores and bills for them."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from benchmarks.figures import compare
from benchmarks.processes import cpu_seconds
from benchmarks.report import Row, note
from benchmarks.server import METRICS_LAG
from benchmarks.systems import BareTemporal, OnTemporal, Setup, Sluicegate, System, both_dbos
from sluicegate.store.names import ADMISSION_WORKFLOW, LEDGER_WORKFLOW
from sluicegate.testing import until

_WARM_UP = 10
_IDLE_SECONDS = 10


@dataclass(frozen=True)
class Cost:
    """Tasks a second, and the cost of one."""

    speed: float
    worker_cpu: float
    server_cpu: float
    actions: float
    own_events: float
    shared_events: float

    @property
    def cpu(self) -> str:
        return f"workers {self.worker_cpu * 1000:.1f} ms, server {self.server_cpu * 1000:.1f} ms"

    @property
    def stored(self) -> str:
        shared = f" + {self.shared_events:.1f} in admission" if self.shared_events else ""
        return f"{self.actions:.1f} actions, {self.own_events:.1f} events{shared}"


async def throughput(quick: bool) -> AsyncIterator[Row]:
    tasks = 30 if quick else 400
    loose = Setup(rate=10_000, concurrency=10_000)
    bare = await _cost(BareTemporal(Setup()), tasks)
    plain = await _cost(Sluicegate(loose), tasks)
    quotas = await _cost(Sluicegate(replace(loose, tenants=10, quota=1000)), tasks)

    async def measure(system: System) -> float:
        await _speed(system, _WARM_UP)
        return await _speed(system, tasks)

    speeds = {"bare Temporal": bare.speed} | await compare(measure, both_dbos(Setup()))
    others = {name: f"{speed:.1f}/s" for name, speed in speeds.items()}
    for case, ours, target in ("limits not binding", plain, 0.7), ("tenant quotas on", quotas, 0.6):
        ratio = ours.speed / bare.speed
        figure = f"{ratio:.2f} ({ours.speed:.1f}/s)"
        title = f"Tasks/s against bare Temporal, {case}"
        yield Row(title, figure, f"{target:.2f}", ratio >= target, others)
        yield Row(f"CPU per task, {case}", ours.cpu, baselines={"bare Temporal": bare.cpu})
        title = f"Temporal actions and history per task, {case}"
        yield Row(title, ours.stored, baselines={"bare Temporal": bare.stored})


async def idle(quick: bool) -> AsyncIterator[Row]:
    system = Sluicegate(Setup(rate=10, tenants=2, quota=5))
    async with system.running():
        server = system.server
        await system.load(_WARM_UP)
        await _completion(system, _WARM_UP)
        await asyncio.sleep(2)  # for the last releases to reach the ledger
        events, actions = await server.events(), await server.actions()
        await asyncio.sleep(_IDLE_SECONDS - METRICS_LAG)
        actions, events = await server.actions() - actions, await server.events() - events
    figure = f"{events.total()} history events, {actions} actions"
    yield Row(f"An idle deployment of two workers, in {_IDLE_SECONDS} s", figure)


async def _speed(system: System, tasks: int) -> float:
    """From the first call until the provider sees the last poll. Each job has one."""
    polls, began = await system.provider.polls(), time.monotonic()
    await system.flood(tasks)
    await system.provider.wait_for_polls(polls + tasks)
    return tasks / ((await system.provider.log()).polls[-1].at - began)


async def _cost(system: OnTemporal, tasks: int) -> Cost:
    async with system.running():
        server = system.server
        await _speed(system, _WARM_UP)
        await _completion(system, _WARM_UP)
        events, actions = await server.events(), await server.actions()
        worker_cpu, server_cpu = cpu_seconds(*system.worker_pids), cpu_seconds(server.pid)
        speed = await _speed(system, tasks)
        await _completion(system, _WARM_UP + tasks)
        worker_cpu = cpu_seconds(*system.worker_pids) - worker_cpu
        server_cpu = cpu_seconds(server.pid) - server_cpu
        events, actions = await server.events() - events, await server.actions() - actions
    note(f"{system.name}: {speed:.1f} tasks/s")
    shared = events[ADMISSION_WORKFLOW] + events[LEDGER_WORKFLOW]
    totals = worker_cpu, server_cpu, actions, events.total() - shared, shared
    return Cost(speed, *(total / tasks for total in totals))


async def _completion(system: OnTemporal, tasks: int) -> None:
    async def completed() -> bool:
        return await system.server.completed() >= tasks

    await until(completed, interval=0.2)
