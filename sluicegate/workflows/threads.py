"""The threads that run workflow code, and how they let a worker stop without losing a step.

Stopping cuts a worker's open polls. A workflow task that Temporal is just handing over is then
lost until it times out, and if it is admission's, its whole provider waits for 20 s. But Temporal
hands out one task of a workflow at a time. So a worker that is about to stop keeps those that
arrive, without running them, until no more come.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

from temporalio.worker import Worker

P = ParamSpec("P")
T = TypeVar("T")

_QUIET = 0.1
"""Longer than Temporal takes to hand over a task, or to note that a worker has stopped."""
_LONGEST_HOLD = 0.6
"""The SDK takes a workflow task that has not ended within 2 s for a deadlock."""


class WorkflowThreads(ThreadPoolExecutor):
    def __init__(self) -> None:
        super().__init__(max_workers=500, thread_name_prefix="workflow")
        self._open = threading.Event()
        self._open.set()
        self._kept = 0

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        self._kept += not self._open.is_set()
        return super().submit(self._when_open, partial(fn, *args, **kwargs))

    async def stop(self, workers: list[Worker]) -> None:
        """Stop them all at once, or the last would be handed the work that draining causes."""
        self._open.clear()
        try:
            deadline, kept = time.monotonic() + _LONGEST_HOLD, -1
            while kept < self._kept and time.monotonic() < deadline:
                kept = self._kept
                await asyncio.sleep(_QUIET)
            stopped = asyncio.gather(*(worker.shutdown() for worker in workers))
            # Until Temporal knows, it would keep each workflow's next task for this worker.
            await asyncio.wait([stopped], timeout=_QUIET)
        finally:
            self._open.set()
        await stopped

    def _when_open(self, work: Callable[[], T]) -> T:
        self._open.wait()
        return work()
