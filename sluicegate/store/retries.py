"""Repeating a call for as long as Temporal cannot take it, and saying so in the log."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from temporalio.client import WorkflowUpdateFailedError, WorkflowUpdateRPCTimeoutOrCancelledError
from temporalio.service import RPCError, RPCStatusCode
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception

from sluicegate.model.backoff import backoff
from sluicegate.model.logs import log
from sluicegate.store.disk import with_disk_cause

T = TypeVar("T")

_ROUTINE_SECONDS = 5
"""Failures for less than this are routine, as when admission is continuing as new."""
_REMINDER_SECONDS = 60
_DENIED = (RPCStatusCode.PERMISSION_DENIED, RPCStatusCode.UNAUTHENTICATED)

_warned_at: dict[str, float] = {}


async def persistently(
    what: str, call: Callable[[], Awaitable[T]], *, until_found: bool = False
) -> T:
    """Repeat `call` until Temporal takes it. `what` completes "cannot ..." in the log.

    A request that is not valid raises, and so does a missing workflow unless `until_found`.
    """

    def may_pass(error: BaseException) -> bool:
        if not isinstance(error, RPCError):
            return isinstance(
                error, WorkflowUpdateFailedError | WorkflowUpdateRPCTimeoutOrCancelledError
            )
        if error.status == RPCStatusCode.NOT_FOUND:
            return until_found
        return error.status != RPCStatusCode.INVALID_ARGUMENT

    def report(state: RetryCallState) -> None:
        error = state.outcome and state.outcome.exception()
        denied = isinstance(error, RPCError) and error.status in _DENIED
        if error and (denied or (state.seconds_since_start or 0) > _ROUTINE_SECONDS):
            warn_retrying(what, error)

    async for attempt in AsyncRetrying(
        retry=retry_if_exception(may_pass),
        wait=lambda state: backoff(state.attempt_number - 1, first=0.1, longest=1),
        before_sleep=report,
    ):
        with attempt, cancellable():
            result = await call()
    return result


@contextmanager
def cancellable() -> Iterator[None]:
    """The SDK reports a cancelled update as a failed one, which would be tried again for ever."""
    try:
        yield
    except WorkflowUpdateRPCTimeoutOrCancelledError as error:
        if isinstance(error.__cause__, asyncio.CancelledError):
            raise error.__cause__ from None
        raise


@contextmanager
def warning_on_failure(what: str) -> Iterator[None]:
    """Skip the rest of a block that fails, for a caller that will come back to it."""
    try:
        yield
    except Exception as error:
        warn_retrying(what, error)


def warn_retrying(what: str, error: BaseException) -> None:
    """Log why something keeps failing, at most once a minute for each `what`."""
    if time.monotonic() > _warned_at.get(what, -math.inf) + _REMINDER_SECONDS:
        _warned_at[what] = time.monotonic()
        log.warning("cannot %s, and will keep trying: %s", what, cause(error))


def cause(error: BaseException) -> str:
    if isinstance(error, RPCError):
        status = error.status.name.lower().replace("_", " ")
        return with_disk_cause(f"{error.message} ({status})", error)
    return repr(error.__cause__ or error)
