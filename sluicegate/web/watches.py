"""Readings of a task that all its waits and event streams share.

They poll, since a long poll for each would use up what Temporal allows the whole namespace. Unlike
the dashboard's `Readings`, they never give an old answer and keep none: a task may have been
retried a moment ago, and its result may be large.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from pydantic_core import to_json

from sluicegate.client import Client, TenantClient
from sluicegate.client.task import news, until_changed
from sluicegate.model.records import Record
from sluicegate.web.middleware import LARGE_REPLY

T = TypeVar("T")

_GATHERING = 0.02
"""Those who ask for a record within this many seconds share one reading of it."""
_POLLS_PER_SECOND = 40
"""For all of one tenant's tasks, as far as the two intervals below allow."""
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.2, 2.0
_BETWEEN_LARGE_REPLIES = 0.05


@dataclass
class _Work(Generic[T]):
    task: asyncio.Task[T]
    callers: int = 0


class _Shared(Generic[T]):
    """Runs one piece of work for all who ask for the same key, until the last of them has left."""

    def __init__(self) -> None:
        self.open: dict[Hashable, _Work[T]] = {}
        """The work that can still be joined."""

    async def join(self, key: Hashable, begin: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if (work := self.open.get(key)) is None or work.task.done():
            work = self.open[key] = _Work(asyncio.create_task(begin()))
        work.callers += 1
        try:
            return await asyncio.shield(work.task)
        finally:
            work.callers -= 1
            if not work.callers:
                work.task.cancel()
                if self.open.get(key) is work:
                    del self.open[key]


@dataclass
class _Reading:
    record: Record
    large: bool
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Watches:
    def __init__(self) -> None:
        self._readings: _Shared[_Reading] = _Shared()
        self._polls: _Shared[None] = _Shared()
        self._polled: Counter[str | None] = Counter()
        """How many tasks of each tenant's view are being polled."""

    async def get(self, view: Client | TenantClient, id: str) -> Record:
        """The record, from a reading that begins after this call."""
        key = _tenant(view), id

        async def read() -> _Reading:
            await asyncio.sleep(_GATHERING)
            del self._readings.open[key]
            record = await view.get(id)
            return _Reading(record, len(to_json(record.result)) > LARGE_REPLY)

        reading = await self._readings.join(key, read)
        if reading.large:  # Each caller makes its own reply of it, so they must not all at once.
            async with reading.turn:
                await asyncio.sleep(_BETWEEN_LARGE_REPLIES)
        return reading.record

    async def watch(self, view: Client | TenantClient, id: str) -> AsyncGenerator[Record]:
        """As `Task.watch`."""
        record = await self.get(view, id)
        yield record
        while not record.status.final:
            shown = news(record)
            await self._changed(view, id, shown)
            if news(record := await self.get(view, id)) != shown:
                yield record

    async def _changed(
        self, view: Client | TenantClient, id: str, shown: tuple[object, ...]
    ) -> None:
        tenant = _tenant(view)

        def interval() -> float:
            even = self._polled[tenant] / _POLLS_PER_SECOND
            return min(max(even, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)

        async def poll() -> None:
            self._polled[tenant] += 1
            try:
                await until_changed(view.task(id), shown, interval)
            finally:
                self._polled -= Counter([tenant])  # which drops a tenant that has none left

        await self._polls.join((tenant, id, repr(shown)), poll)


def _tenant(view: Client | TenantClient) -> str | None:
    return view.tenant if isinstance(view, TenantClient) else None
