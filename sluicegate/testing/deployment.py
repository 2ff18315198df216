"""Clients and in-process workers for one test."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import temporalio.client
from google.protobuf.empty_pb2 import Empty
from temporalio.api.testservice.v1 import SleepRequest

from sluicegate.client import Client
from sluicegate.client.connection import connect_local
from sluicegate.handlers.contract import Handler
from sluicegate.model.config import Config
from sluicegate.model.under_test import isolated
from sluicegate.model.units import DurationLike, parse_duration
from sluicegate.worker import Worker

_LONGEST_SKIP = timedelta(minutes=10)
"""In real time. The SDK's own call gives up after 30 s, which the polls on the way may outlast."""


@dataclass(frozen=True)
class Deploy:
    address: str
    task_queue: str
    workers: AsyncExitStack

    async def __call__(
        self,
        config: Config | Mapping[str, Any] | str = "",
        handlers: Sequence[Handler[Any]] = (),
        *,
        worker: bool = True,
        **client_options: Any,
    ) -> Client:
        """Return a client on the test's task queue. Each call adds a worker, unless told not to.

        `config` is a `Config`, TOML text, or the same tables as dictionaries.
        """
        parsed = config if isinstance(config, Config) else Config.parse(config)
        # A connection takes only one worker per task queue.
        temporal = await connect_local(self.address)
        parsed = isolated(parsed, self.task_queue)
        client = Client(temporal, config=parsed, handlers=handlers, **client_options)
        if worker:
            await self.workers.enter_async_context(Worker(client))
        return client


@dataclass(frozen=True)
class TimeSkipping:
    temporal: temporalio.client.Client
    deploy: Deploy

    async def skip(self, duration: DurationLike) -> None:
        """Move the clock on, firing the timers on the way. It never jumps while activities run."""
        request = SleepRequest()
        request.duration.FromTimedelta(timedelta(seconds=parse_duration(duration)))
        service = self.temporal.test_service
        await service.unlock_time_skipping_with_sleep(request, timeout=_LONGEST_SKIP)

    async def now(self) -> datetime:
        reply = await self.temporal.test_service.get_current_time(Empty())
        now: datetime = reply.time.ToDatetime(UTC)
        return now
