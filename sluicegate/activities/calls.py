"""What submits and polls have in common: a handler's context, and making its answers storable."""

import asyncio
import json
import math
import traceback
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError
from temporalio import activity

from sluicegate.activities.clock import ServerClock
from sluicegate.activities.heartbeats import Heartbeats
from sluicegate.activities.pace import Announcements, poll_delay
from sluicegate.activities.schedule import REMEMBERED, End
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.contract import (
    Context,
    Failed,
    Handler,
    Job,
    NotSent,
    Submitted,
    Succeeded,
    describe_error,
)
from sluicegate.handlers.credentials import mask, unmask
from sluicegate.handlers.downloads import links_of
from sluicegate.handlers.endings import as_json, ended, inline, label
from sluicegate.model.errors import describe_invalid
from sluicegate.model.logs import log, loggable
from sluicegate.model.params import from_stored
from sluicegate.model.records import ErrorCode, Status, TaskError
from sluicegate.store.addresses import callback_url, make_token
from sluicegate.store.blobs import MAX_RESULT, PIECE, write_result
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import Call, Ending, Tracking, checked_job_id

T = TypeVar("T")

_MAX_STATE = 32 * 1024
"""It is copied into heartbeats and memos."""
_FIND_TIMEOUT = 120.0
_LINKS_BYTES, _UNSAVED_BYTES = 200_000, 50_000
"""Of links, and of the result that waits for them. Heartbeats and messages have copies of both."""


class Calls:
    def __init__(self, deployment: Deployment, catalog: Catalog) -> None:
        self.deployment = deployment
        self.catalog = catalog
        self.clock = ServerClock()
        self.announcements = Announcements()
        self.ends: defaultdict[str, deque[End]] = defaultdict(lambda: deque(maxlen=REMEMBERED))
        """When each handler's latest jobs ended."""
        self.callback_secret: bytes | None = None
        """Set before the worker serves, if the deployment has a public address."""
        self._warned: deque[tuple[str, str]] = deque(maxlen=100)

    def guide(self, handler: str) -> Collection[End]:
        """The ends to time polls by. With callbacks, a job says by itself when it has ended."""
        return () if self.announcements.arrive_for(handler) else self.ends[handler]

    def context(self, call: Call, http: httpx.AsyncClient) -> Context:
        public, secret = self.catalog.config.public_url, self.callback_secret
        return Context(
            task_id=call.task_id,
            idempotency_key=call.idempotency_key,
            http=http,
            account=call.account,
            api_key=self.catalog.api_key(call),
            tenant=call.tenant,
            metadata=call.metadata,
            callback_url=callback_url(public, secret, call) if public and secret else None,
        )

    @contextmanager
    def running(self, details: Callable[[], tuple[Any, ...]] = tuple) -> Iterator[Heartbeats]:
        """Read the server's clock off the current activity, and heartbeat until the block ends."""
        self.clock.stamped(activity.info().started_time.timestamp())
        heartbeats = Heartbeats(details, self.deployment.timings.heartbeat_gap)
        try:
            yield heartbeats
        finally:
            heartbeats.stop()

    def complain(self, task_id: str, what: str, error: BaseException) -> str:
        """Log an error from a handler, and return the words for the record."""
        message = self.text(describe_error(error))
        self.warn(task_id, what, message)
        extra = {"task_id": task_id}
        frames = "".join(traceback.format_tb(error.__traceback__)[-5:])
        log.debug("task %s: raised in\n%s", task_id, self.text(frames), extra=extra)
        return message

    def warn(self, task_id: str, what: str, message: str) -> None:
        words = loggable(message, encrypted=self.deployment.encrypted)
        log.warning("task %s: %s: %s", task_id, what, words, extra={"task_id": task_id})

    def warn_once(self, call: Call, warning: str) -> str:
        """Log a handler's warning for the first task that meets it, and return its words."""
        text = self.text(warning)
        if (call.handler, text) not in self._warned:
            self._warned.append((call.handler, text))
            self.warn(call.task_id, "polled", text)
        return text

    def text(self, message: object) -> str:
        return self.catalog.credentials.scrub_message(message)

    def label(self, provider_status: object) -> str | None:
        return label(provider_status, self.catalog.credentials)

    def state(self, state: Mapping[str, Any], ctx: Context) -> dict[str, Any]:
        """A job must not be lost over its handler's notes, so unstorable ones are dropped."""
        with suppress(ValueError, TypeError):
            text = mask(as_json(dict(state), fallback=str).decode(), ctx.api_key)
            if len(text) <= _MAX_STATE:
                stored: dict[str, Any] = inline(self.catalog.credentials.scrub(text.encode()))
                return stored
        log.error("task %s: its job's state is not JSON of at most 32 KiB", ctx.task_id)
        return {}

    def tracking(self, answer: Submitted, call: Call, ctx: Context) -> Tracking:
        now, handler = self.clock.earliest(), self.catalog.for_call(call)
        asked = number(answer.retry_after) or 0
        return Tracking(
            job_id=mask(checked_job_id(answer.job_id), ctx.api_key),
            state=self.state(answer.state or {}, ctx),
            submitted=now,
            next_poll=now + max(poll_delay(handler, 0), asked),
            asked_wait=asked,
            provider_status=self.label(answer.provider_status),
        )

    def job(self, tracking: Tracking, ctx: Context) -> Job:
        state = json.loads(unmask(json.dumps(tracking.state), ctx.api_key))
        return Job(unmask(tracking.job_id, ctx.api_key), state)

    async def find(self, call: Call, params: object, ctx: Context) -> Tracking | None:
        """Ask the provider once for the job of a task with these stored parameters."""
        handler = self.catalog.for_call(call)
        async with asyncio.timeout(_FIND_TIMEOUT):
            answer: object = await handlers_own(handler.find(stored_params(handler, params), ctx))
        if not isinstance(answer, Submitted | None):
            raise TypeError("find must return Submitted or None")
        return self.tracking(answer, call, ctx) if answer else None

    def ending(
        self, answer: Succeeded | Failed, failure: ErrorCode, call: Call, ctx: Context | None = None
    ) -> Awaitable[Ending]:
        """Let go of a large answer before awaiting this, which then holds no copy of it.

        With the call's `ctx`, the ending lists the files that are to be kept.
        """
        handler, credentials = self.catalog.for_call(call), self.catalog.credentials
        ending, result = ended(answer, failure, call.estimate, handler.estimator, credentials)
        if (
            ctx
            and handler.keep_files
            and isinstance(answer, Succeeded)
            and b"://" in (result or b"")
        ):
            links, room = links_of(answer.result, call.inputs, ctx, credentials), _LINKS_BYTES
            ending.links = [link for link in links if (room := room - len(link.url) - 300) > 0]
            ending.more_links = sum(link.required for link in links[len(ending.links) :])
        if ending.warning:
            self.warn(call.task_id, "ended", ending.warning)
        return _with_pages(ending, None if result is None else self._keep(result, ending, call))

    def _keep(self, data: bytes, ending: Ending, call: Call) -> Awaitable[list[str]] | None:
        """Put a result into its ending, or else begin to put it on pages."""
        if self.callback_secret:  # Some providers repeat the whole request in their answer.
            data = data.replace(make_token(self.callback_secret, call).encode(), b"[redacted]")
        if len(data) > MAX_RESULT:
            message = (
                f"the result has {math.ceil(len(data) / PIECE)} MiB, and at most "
                f"{MAX_RESULT // PIECE} MiB can be stored; fetch it from the provider by its job id"
            )
            too_large = TaskError(code=ErrorCode.RESULT_TOO_LARGE, message=message)
            ending.links = []
            ending.status, ending.error = Status.FAILED, ending.error or too_large
            return None
        if len(data) <= (_UNSAVED_BYTES if ending.links else PIECE):
            with suppress(ValueError):
                ending.result = inline(data)
                return None
        return write_result(self.deployment, call.task_id, data)


async def _with_pages(ending: Ending, pages: Awaitable[list[str]] | None) -> Ending:
    ending.result_pages = await pages if pages else []
    return ending


def stored_params(handler: Handler[Any], stored: object) -> BaseModel:
    try:
        return from_stored(handler.params_model, stored)
    except ValidationError as error:
        # It passed when the task started, so this deploy is at fault, and the next may not be.
        raise NotSent(describe_invalid(error, "params")) from None


async def unless_stopped(work: Coroutine[Any, Any, T], *events: asyncio.Event) -> asyncio.Task[T]:
    """Run `work` until an event is set or the worker stops. It is `done` only if it got there."""
    task = asyncio.create_task(work)
    stops = [activity.wait_for_worker_shutdown(), *(event.wait() for event in events)]
    tasks = [task, *map(asyncio.create_task, stops)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in tasks:
            each.cancel()
    return task


async def handlers_own(call: Awaitable[T]) -> T:
    """Await a handler's method. A cancellation that is not of this task is the handler's error."""
    try:
        return await call
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError("the handler raised CancelledError") from None


def number(value: object) -> float | None:
    """A handler's progress or delay, if it is a usable one."""
    return float(value) if isinstance(value, int | float) and 0 <= value < 1e9 else None
