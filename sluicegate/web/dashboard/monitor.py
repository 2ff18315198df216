"""The deployment's status as this process has seen it in the last hour. None of it is stored."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from heapq import nlargest
from typing import NamedTuple

from sluicegate.client import Client
from sluicegate.model.reports import DeploymentStatus
from sluicegate.web.dashboard import gauges
from sluicegate.web.dashboard.gauges import Gauge, Owner
from sluicegate.web.dashboard.readings import Reading, Readings

KEPT = 3600
BUSIEST = 20
"""Of tenants, and of each provider's accounts, only so many are followed at a time."""
STATUS_EVERY = 2.0
_UNWATCHED_EVERY = 15.0


class Sample(NamedTuple):
    at: float
    used: float
    limit: float | None


class Monitor:
    def __init__(self, client: Client) -> None:
        self.readings = Readings()
        self.since: float | None = None
        """When the first sample was taken."""
        self._client = client
        self._samples: defaultdict[tuple[Owner, str], deque[Sample]] = defaultdict(deque)

    async def status(self) -> Reading[DeploymentStatus]:
        return await self.readings.read((None, "status"), self._sample, STATUS_EVERY)

    def samples(self, gauge: Gauge) -> Sequence[Sample]:
        return self._samples.get((gauge.owner, gauge.label), ())

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """Take samples while no page is open too, so that whoever opens one finds a past."""

        async def watch() -> None:
            while True:
                await asyncio.sleep(_UNWATCHED_EVERY)
                await self.status()

        task = asyncio.create_task(watch())
        try:
            yield
        finally:
            task.cancel()
            await self.readings.close()

    def note(self, status: DeploymentStatus, now: float) -> None:
        self.since = self.since or now
        for gauge in _followed(status):
            limit = None if gauge.limit is None else float(gauge.limit)
            self._samples[gauge.owner, gauge.label].append(Sample(now, float(gauge.used), limit))
        for key, samples in list(self._samples.items()):
            while samples and samples[0].at < now - KEPT:
                samples.popleft()
            if not samples:
                del self._samples[key]

    async def _sample(self) -> DeploymentStatus:
        status = await self._client.status()
        self.note(status, time.time())
        return status


def _followed(status: DeploymentStatus) -> Iterator[Gauge]:
    for provider in status.providers:
        yield from gauges.of_provider(provider)
        for account in gauges.busiest_accounts(provider)[:BUSIEST]:
            yield from gauges.of_account(provider.name, account)
    for tenant in nlargest(BUSIEST, status.tenants, key=lambda each: each.waiting + each.active):
        yield from gauges.of_tenant(tenant)
