"""One long import behind a 5/s limit, measured at a tenth of its size and at its whole."""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial

from benchmarks.figures import Delays, delay
from benchmarks.processes import cpu_seconds, peak_mib
from benchmarks.report import Row, note
from benchmarks.systems import Setup, Sluicegate

_RATE = 5
_FIRST = 5000
"""The use of the rate is judged while this many load. The last of them go onto pages."""
_STREAMS = 4
"""For the rest, which only has to get there."""
_STEP = 1000
"""Tasks between two lines of progress."""


class _Import:
    def __init__(self, system: Sluicegate, quick: bool) -> None:
        self._system = system
        self._settle, self._window, self._probes = (1, 4, 1) if quick else (5, 20, 5)
        self.loaded = 0
        self.seconds = 0.0
        """Spent loading."""
        self.sent = 0
        """Submits that the provider saw in those seconds."""
        self.costs: list[float] = []

    async def start_long_job(self) -> None:
        """While a job runs the audit searches the index, and the backlog must not slow that."""
        await self._system.submit("long", params={"name": "long", "seconds": 86_400})
        self.loaded += 1

    async def load(self, tasks: int, streams: int = 1) -> None:
        provider = self._system.provider
        for done in range(0, tasks, _STEP):
            step = min(_STEP, tasks - done)
            before, began = await provider.submits(), time.monotonic()
            shares = (len(range(stream, step, streams)) for stream in range(streams))
            await asyncio.gather(*map(self._system.load, shares))
            sent, seconds = await provider.submits() - before, time.monotonic() - began
            self.loaded += step
            self.sent += sent
            self.seconds += seconds
            pace = f"{step / seconds:.0f}/s, using {sent / seconds / _RATE:.0%} of the rate"
            note(f"{self.loaded:,} loaded, the last {step:,} at {pace}")

    async def fill(self, waiting: int) -> None:
        """Load until so many will still wait when `inspect` has let things settle."""
        await self._system.client.pause("acme")  # so that all the CPU goes to loading
        leaving = _RATE * (self._settle + 1)
        await self.load(waiting + leaving - await self._waiting(), _STREAMS)
        await self._system.wait_for_line(await self._waiting())
        await self._system.client.resume("acme")

    async def inspect(self) -> AsyncIterator[Row]:
        system, provider = self._system, self._system.provider
        await asyncio.sleep(self._settle)
        waiting, pids = await self._waiting(), (system.server.pid, *system.worker_pids)
        cpu, submits = cpu_seconds(*pids), await provider.submits()
        await asyncio.sleep(self._window)
        grants = await provider.submits() - submits
        self.costs.append((cpu_seconds(*pids) - cpu) / grants)
        figure = f"{self.costs[-1] * 1000:.0f} ms, at {grants / self._window:.2f} grants/s"
        yield Row(f"CPU per grant of workers and server, {waiting:,} waiting", figure)

        async def as_new_tenant(name: str) -> None:
            await system.submit(name, tenant=name)

        urgently = partial(system.submit, priority=1)
        for kind, submit in ("An urgent task", urgently), ("A new tenant's task", as_new_tenant):
            names = system.names(self._probes)
            delays = Delays([await delay(system, name, submit) for name in names])
            self.loaded += self._probes
            yield Row(f"{kind} behind {waiting:,}", str(delays), "2 s", max(delays.seconds) <= 2)

    async def _waiting(self) -> int:
        return self.loaded - await self._system.provider.submits()


async def backlog(quick: bool, size: int) -> AsyncIterator[Row]:
    system = Sluicegate(Setup(rate=_RATE, tenants=1))
    async with system.running():
        run = _Import(system, quick)
        await run.start_long_job()
        await run.load(min(size // 10, _FIRST))
        share = run.sent / run.seconds / _RATE
        title = f"Use of a {_RATE}/s limit while {run.loaded:,} tasks are loaded"
        yield Row(title, f"{share:.1%}", "90%", share >= 0.9)
        yield Row("Loading them through `submit_many`", f"{run.loaded / run.seconds:.0f} tasks/s")

        for waiting in size // 10, size:
            await run.fill(waiting)
            async for row in run.inspect():
                yield row
        growth = run.costs[1] / run.costs[0]
        title = "CPU per grant, the larger backlog against the smaller"
        yield Row(title, f"{growth:.2f} times", "1.5 times", growth <= 1.5)
        memory = max(map(peak_mib, system.worker_pids))
        yield Row("Peak memory of a worker", f"{memory:.0f} MiB", "1 GiB", memory < 1024)
        worst = (await system.provider.log()).peak_rate()
        yield Row("Worst second of the whole import", str(worst), str(_RATE), worst <= _RATE)
