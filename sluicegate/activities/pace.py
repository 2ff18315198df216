"""When a job is polled next, and how a worker spaces its polls of one provider."""

import asyncio
import random
import time
from typing import Any

from sluicegate.handlers.contract import Handler
from sluicegate.model.units import parse_duration

_POLLS_AT_ONCE = 32
_BUSY = 0.6
"""The share of a core from which a worker holds polls back, so that submits never queue for it."""
_LONGEST_HOLD = 0.01
"""However busy it is, since only a poll can free a slot."""


def poll_delay(handler: Handler[Any], age: float, retry_after: float | None = None) -> float:
    interval = handler.poll_interval
    usual = min(max(1, age / 10), 30) if interval is None else parse_duration(interval)
    return max(usual * random.uniform(0.9, 1.1), retry_after or 0)


class Pace:
    def __init__(self) -> None:
        self.gap = 0.0
        self.at_once = asyncio.Semaphore(_POLLS_AT_ONCE)
        self._line = asyncio.Lock()
        self._last = self._last_cpu = 0.0

    async def turn(self, after: float) -> None:
        """Wait for a moment of our own and for one of `at_once`, which the caller releases."""
        await asyncio.sleep(after)
        async with self._line:
            while (wait := self._next() - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(wait)
            await self.at_once.acquire()
            self._last, self._last_cpu = time.monotonic(), time.process_time()

    def _next(self) -> float:
        rest = min((time.process_time() - self._last_cpu) / _BUSY, _LONGEST_HOLD)
        return self._last + max(self.gap, rest)
