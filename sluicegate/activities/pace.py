"""When a job is polled next, and how a worker spaces its polls of one provider."""

import asyncio
import random
import time
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from sluicegate.activities.schedule import End, poll_wait
from sluicegate.handlers.contract import Handler
from sluicegate.model.units import parse_duration
from sluicegate.store.job_record import PROMPT_CALLBACKS, Tracking

_POLLS_AT_ONCE = 32
_BUSY = 0.6
"""The share of a core from which a worker holds polls back, so that submits never queue for it."""
_LONGEST_HOLD = 0.01
"""However busy it is, since only a poll can free a slot."""
_FOLLOW_UP = 8.0
"""Seconds of quicker polls after a callback, since what polls show may lag behind it."""
_TRUSTED_AFTER = 3
_SLOWER = 5
_SLOWEST = 120.0


def poll_delay(handler: Handler[Any], age: float, ends: Collection[End] = ()) -> float:
    if handler.poll_interval is not None:
        return parse_duration(handler.poll_interval) * random.uniform(0.9, 1.1)
    wait = poll_wait(age, ends)
    # A long wait aims at the age at which jobs begin to end, so it varies no more than a usual one.
    return wait + min(wait, poll_wait(age)) * random.uniform(-0.1, 0.1)


class Announcements:
    """For each handler, how many jobs in a row this worker has seen a callback announce."""

    def __init__(self) -> None:
        self._streaks: dict[str, int] = {}

    def began(self, handler: str, tracking: Tracking) -> None:
        if tracking.callbacks:
            self._streaks.setdefault(handler, 0)

    def ended(self, handler: str, tracking: Tracking, now: float) -> None:
        called = tracking.called_back
        announced = called is not None and now - called < 2 * _FOLLOW_UP
        if self.arrive_for(handler):
            self._streaks[handler] = self._streaks[handler] + 1 if announced else 0

    def arrive_for(self, handler: str) -> bool:
        """Whether the handler is known to get callbacks at all."""
        return handler in self._streaks

    def delay(self, handler: str, tracking: Tracking, usual: float, now: float) -> float:
        """The wait before the next poll: shorter just after a callback, longer while they come."""
        if tracking.called_back and (since := now - tracking.called_back) < _FOLLOW_UP:
            return min(usual, max(1, 2 * since))
        # No callback comes for a job that is in trouble, or gets through for one that had many.
        odd = tracking.error or tracking.cancel or tracking.callbacks >= PROMPT_CALLBACKS
        if odd or self._streaks.get(handler, 0) < _TRUSTED_AFTER:
            return usual
        return max(usual, min(_SLOWER * usual, _SLOWEST))


async def sleep_until(due: float) -> None:
    """By the monotonic clock, and never less: some event loops round their timers down."""
    while (wait := due - time.monotonic()) > 0:  # noqa: ASYNC110
        await asyncio.sleep(wait)


class PollPace:
    def __init__(self) -> None:
        self.gap = 0.0
        self._at_once = asyncio.Semaphore(_POLLS_AT_ONCE)
        self._line = asyncio.Lock()
        self._last = self._last_cpu = 0.0

    async def turn(self, due: float, permit: ExitStack) -> None:
        """Wait for a moment of our own, and for a permit that lasts until `permit` is closed."""
        await sleep_until(due)
        async with self._line:
            while (wait := self._next() - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(wait)
            await self._at_once.acquire()
            permit.callback(self._at_once.release)
            self._last, self._last_cpu = time.monotonic(), time.process_time()

    def _next(self) -> float:
        rest = min((time.process_time() - self._last_cpu) / _BUSY, _LONGEST_HOLD)
        return self._last + max(self.gap, rest)
