"""What the workflows share."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypedDict, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy

from sluicegate.store.names import Names

T = TypeVar("T")

_LONG_HISTORY = 400
"""Events. Far below what Temporal suggests, since a provider stalls during a replay, and a signal
that meets a continue-as-new causes one. This many replay before the grants in hand run out."""
_BYTES_PER_EVENT = 500
"""A large state is worth carrying over less often."""


class Options(TypedDict):
    start_to_close_timeout: timedelta
    retry_policy: RetryPolicy


UNTIL_DONE = Options(
    start_to_close_timeout=timedelta(seconds=10),
    retry_policy=RetryPolicy(
        initial_interval=timedelta(milliseconds=200), maximum_interval=timedelta(seconds=2)
    ),
)


def names() -> Names:
    # From the id, since a replay runs on a task queue of its own.
    return Names(workflow.info().workflow_id.partition("/")[0])


def history_is_long(carried: bytes = b"", *, times: float = 1) -> bool:
    info = workflow.info()
    events = times * (_LONG_HISTORY + len(carried) // _BYTES_PER_EVENT)
    return info.get_current_history_length() > events or info.get_current_history_size() > 8 * 2**20


def cancel_requested() -> bool:
    return workflow.cancellation_reason() is not None


async def uninterrupted(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end. It learns of cancellation from `cancel_requested`."""
    task = asyncio.create_task(work)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.shield(task)
    return task.result()
