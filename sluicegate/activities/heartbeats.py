"""Timing an activity's heartbeats. The worker has the SDK send each one at once."""

import asyncio
from collections.abc import Callable
from typing import Any

from temporalio import activity

from sluicegate.activities.schedule import heartbeat_gap


class Heartbeats:
    def __init__(self, details: Callable[[], tuple[Any, ...]], gap: float | None = None) -> None:
        timeout = activity.info().heartbeat_timeout
        assert timeout is not None
        self._details = details
        self._gap = gap or heartbeat_gap(timeout.total_seconds())
        self._loop = asyncio.get_running_loop()
        self._last = self._loop.time()
        self._plan(gap or heartbeat_gap(timeout.total_seconds(), first=True))

    def hasten(self, gap: float) -> None:
        """Have the next one come no later than `gap` after the last."""
        if gap < self._planned:
            self.stop()
            self._plan(gap)

    def stop(self) -> None:
        self._timer.cancel()

    def _plan(self, gap: float) -> None:
        self._planned = gap
        self._timer = self._loop.call_at(self._last + gap, self._beat)

    def _beat(self) -> None:
        self._last = self._loop.time()
        self._plan(self._gap)
        activity.heartbeat(*self._details())
