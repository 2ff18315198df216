"""Gathering what many tasks want to send, so that one call takes it all."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_LEAST_GAP = 0.02
"""The least time between two batches. The first after a quiet spell leaves at once."""


@dataclass
class _Sender(Generic[T, R]):
    """One recipient's next batch, and the task that will send it."""

    task: asyncio.Task[None]
    items: list[T] = field(default_factory=list)
    done: asyncio.Future[R] | None = None
    urgent: asyncio.Event = field(default_factory=asyncio.Event)


class Batches(Generic[T, R]):
    """For each recipient, one call is in flight, and the next takes all that has gathered."""

    def __init__(self, send: Callable[[str, list[T]], Awaitable[R]], slow_gap: float) -> None:
        """`slow_gap` is the time between two batches while all in the second can wait."""
        self._send = send
        self._slow_gap = slow_gap
        self._senders: dict[str, _Sender[T, R]] = {}

    def add(self, to: str, items: Sequence[T], can_wait: bool = False) -> asyncio.Future[R]:
        if to not in self._senders:
            self._senders[to] = _Sender(asyncio.create_task(self._drain(to)))
        sender = self._senders[to]
        sender.items += items
        sender.done = sender.done or asyncio.get_running_loop().create_future()
        if not can_wait:
            sender.urgent.set()
        return sender.done

    def gathered(self, to: str) -> int:
        return len(self._senders[to].items) if to in self._senders else 0

    async def close(self, patience: float) -> None:
        for sender in self._senders.values():
            sender.urgent.set()
        if tasks := [sender.task for sender in self._senders.values()]:
            await asyncio.wait(tasks, timeout=patience)
        for task in tasks:
            task.cancel()

    async def _drain(self, to: str) -> None:
        sender = self._senders[to]
        while done := sender.done:
            items, sender.items, sender.done = sender.items, [], None
            sender.urgent.clear()
            try:
                done.set_result(await self._send(to, items))
            except Exception as error:
                done.set_exception(error)
            await asyncio.sleep(_LEAST_GAP)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._slow_gap - _LEAST_GAP):
                    await sender.urgent.wait()
        del self._senders[to]
