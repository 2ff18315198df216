"""Several imports at once into a busy worker, and what they cost another provider's tasks."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from benchmarks.figures import Delays
from benchmarks.report import Row, note
from benchmarks.systems import Setup, Sluicegate
from sluicegate import Client, TaskSpec

_IMPORTS = 4


class _TwoProviders(Sluicegate):
    def _config(self) -> dict[str, Any]:
        config = super()._config()
        config["providers"]["other"] = {}
        config["handlers"]["other"] = config["handlers"]["job"] | {"provider": "other"}
        return config


async def imports(quick: bool) -> AsyncIterator[Row]:
    seconds = 5 if quick else 60
    system = _TwoProviders(Setup(workers=1, job_seconds=None, poll_wait=1))
    leads: list[int] = []
    delays: list[float] = []

    async def load() -> None:
        # A client of its own, as each command would have.
        client = Client(system.server.temporal, config=system.client.config)
        specs = (TaskSpec(handler="job", params={"name": name}) for name in system.names(10**9))
        async for _ in client.submit_many(specs):
            pass

    async def watch() -> None:
        while True:
            await asyncio.sleep(1)
            leads.append(system.created + len(delays) - await system.provider.submits())
            if len(leads) % 10 == 0:
                note(f"{system.created:,} created, {leads[-1]:,} of them not yet sent")

    async def probe() -> None:
        name, called = f"other-{len(delays)}", time.monotonic()
        await system.client.submit("other", {"name": name})
        delays.append(await system.provider.arrival(name) - called)

    async with system.running(), asyncio.TaskGroup() as group:
        background = [group.create_task(load()) for _ in range(_IMPORTS)]
        background.append(group.create_task(watch()))
        began = time.monotonic()
        while time.monotonic() < began + seconds:
            await asyncio.sleep(1)
            await probe()
        speed = (await system.provider.submits() - len(delays)) / (time.monotonic() - began)
        for task in background:
            task.cancel()
    yield Row(f"Jobs started by {_IMPORTS} imports at once, on one worker", f"{speed:.1f}/s")
    yield Row("Most tasks created and not yet sent", f"{max(leads):,}")
    yield Row("Another provider's submit to provider call meanwhile", str(Delays(delays)))
