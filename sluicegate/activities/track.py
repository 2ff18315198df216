"""Polling a job in one long activity, so that polls add nothing to any history."""

import asyncio
import json
import random
import time
from collections import defaultdict
from datetime import timedelta
from typing import Any

import httpx
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from sluicegate.activities.calls import Calls, number, unless_stopped
from sluicegate.activities.outbox import Outbox
from sluicegate.admission.messages import Message, Release
from sluicegate.handlers.connections import http_client
from sluicegate.handlers.contract import (
    Context,
    Failed,
    Handler,
    Job,
    Running,
    Succeeded,
    Throttled,
)
from sluicegate.handlers.credentials import unmask
from sluicegate.model.records import ErrorCode
from sluicegate.model.units import parse_duration
from sluicegate.store.shapes import Call, Ending, Tracked, Tracking, TrackOrder
from sluicegate.store.tasks import TRACK_ACTIVITY

_LONG_WAIT = 50.0
"""Longer waits are left to the server, as the delay before the activity's next attempt."""
_LONGEST_BACKOFF = 60.0
_POLL_TIMEOUT = 600.0
_POLLS_AT_ONCE = 32
"""Per provider."""
_BUSY = 0.6
"""The share of a core from which a worker holds polls back, so that submits never queue for it."""
_LONGEST_HOLD = 0.01
"""However busy it is, since only a poll can free a slot."""
_POLL_RATE_HEADROOM = 1.1


def poll_delay(handler: Handler[Any], age: float, retry_after: float | None = None) -> float:
    interval = handler.poll_interval
    usual = min(max(1, age / 10), 30) if interval is None else parse_duration(interval)
    return max(usual * random.uniform(0.9, 1.1), retry_after or 0)


class _Pace:
    """This worker's polls of one provider."""

    def __init__(self) -> None:
        self.gap = 0.0
        self.at_once = asyncio.Semaphore(_POLLS_AT_ONCE)
        self._line = asyncio.Lock()
        self._last = self._last_cpu = 0.0

    async def turn(self) -> None:
        """Wait for a moment of our own and for one of `at_once`, which the caller releases."""
        async with self._line:
            while (wait := self._next() - time.monotonic()) > 0:  # noqa: ASYNC110
                await asyncio.sleep(wait)
            await self.at_once.acquire()
            self._last, self._last_cpu = time.monotonic(), time.process_time()

    def _next(self) -> float:
        rest = min((time.process_time() - self._last_cpu) / _BUSY, _LONGEST_HOLD)
        return self._last + max(self.gap, rest)


class Tracker:
    def __init__(self, calls: Calls, outbox: Outbox) -> None:
        self._calls = calls
        self._outbox = outbox
        self._paces: defaultdict[str, _Pace] = defaultdict(_Pace)
        self.http = http_client(timeout=30, limits=httpx.Limits(max_connections=None))

    def share_poll_rate(self, provider: str, workers: int) -> None:
        rate = self._calls.catalog.providers[provider].poll_rate
        gap = max((window.seconds / window.limit for window in rate), default=0)
        self._paces[provider].gap = gap * workers * _POLL_RATE_HEADROOM

    @activity.defn(name=TRACK_ACTIVITY)
    async def track(self, order: TrackOrder) -> Tracked:
        clock, pace = self._calls.clock, self._paces[order.call.provider]
        details = activity.info().heartbeat_details
        tracking = Tracking.model_validate(details[0]) if details else order.tracking.model_copy()

        async def turn(wait: float) -> None:
            await asyncio.sleep(wait)
            await pace.turn()

        with self._calls.running(lambda: (tracking,)):
            while True:
                wait = max(0, min(tracking.next_poll, order.deadline) - clock.earliest())
                if wait > _LONG_WAIT or not (await unless_stopped(turn(wait))).done():
                    activity.heartbeat(tracking)
                    raise ApplicationError(
                        "The job is still running. This is the wait before its next poll.",
                        type="NextPoll",
                        next_retry_delay=timedelta(seconds=wait if wait > _LONG_WAIT else 0.01),
                        category=ApplicationErrorCategory.BENIGN,
                    )
                overdue = clock.earliest() >= order.deadline
                try:
                    ending = await self._poll(order.call, tracking)
                finally:
                    pace.at_once.release()
                if ending:
                    released = await self._release(order, tracking)
                    return Tracked(tracking=tracking, ending=ending, released=released)
                if overdue or (order.report_news and _news(tracking) != _news(order.tracking)):
                    return Tracked(tracking=tracking, overdue=overdue)

    async def _release(self, order: TrackOrder, tracking: Tracking) -> bool:
        """False leaves it to the workflow: a stopping worker must not wait for admission."""
        age = max(0, self._calls.clock.earliest() - tracking.submitted)
        # A job that we cut short says nothing of how long an unknown one may run.
        release = Release(order.grant, tenant=False, job_seconds=None if tracking.cancel else age)
        mail: list[Message] = [order.settle, release] if order.settle else [release]
        telling = await unless_stopped(self._outbox.post(order.call.provider, mail))
        return telling.done() and telling.exception() is None

    async def _poll(self, call: Call, tracking: Tracking) -> Ending | None:
        """Poll once, and note the answer in `tracking`. No error ends a paid job."""
        calls = self._calls
        handler = calls.catalog.handlers[call.handler]
        if tracking.cancel == "wanted":
            await self._cancel(handler, call, tracking)
        try:
            async with asyncio.timeout(_POLL_TIMEOUT):
                ctx = calls.context(call, self.http)
                answer = await handler.poll(_job(tracking, ctx), ctx)
            if isinstance(answer, Running) and _was_cancelled(tracking, answer):
                answer = Failed("the job was cancelled", provider_status=answer.provider_status)
            if isinstance(answer, Succeeded | Failed):
                return await calls.ending(answer, ErrorCode.JOB_FAILED)
            if not isinstance(answer, Running):
                raise TypeError("poll must return Running, Succeeded or Failed")
            if answer.state is not None:
                tracking.state = calls.state(answer.state, ctx)
            tracking.running, tracking.error, tracking.errors = True, None, 0
            tracking.provider_status = calls.label(answer.provider_status)
            tracking.progress = number(answer.progress)
            least = number(answer.retry_after)
        except Exception as error:
            tracking.error = calls.complain(call, "poll failed", error)
            backoff = min(2 ** min(tracking.errors, 10), _LONGEST_BACKOFF) * random.uniform(0.9, 1)
            tracking.errors += 1
            asked = number(error.retry_after) if isinstance(error, Throttled) else None
            least = max(backoff, asked or 0)
        now = calls.clock.earliest()
        tracking.next_poll = now + poll_delay(handler, now - tracking.submitted, least)
        return None

    async def _cancel(self, handler: Handler[Any], call: Call, tracking: Tracking) -> None:
        try:
            async with asyncio.timeout(_POLL_TIMEOUT):
                ctx = self._calls.context(call, self.http)
                await handler.cancel(_job(tracking, ctx), ctx)
            tracking.cancel = "asked"
        except Exception as error:
            self._calls.complain(call, "cancel failed", error)


def _job(tracking: Tracking, ctx: Context) -> Job:
    state = json.loads(unmask(json.dumps(tracking.state), ctx.api_key))
    return Job(unmask(tracking.job_id, ctx.api_key), state)


def _was_cancelled(tracking: Tracking, answer: Running) -> bool:
    """Handlers often leave out the status that only our own cancel brings about."""
    status = str(answer.provider_status).lower()
    return tracking.cancel is not None and status in ("canceled", "cancelled")


def _news(tracking: Tracking) -> tuple[object, ...]:
    return tracking.running, tracking.provider_status, tracking.error is None, tracking.state
