"""One poll of a job, and what its answer does to the job's tracking."""

import asyncio
import json
import random

import httpx

from sluicegate.activities.calls import Calls, number
from sluicegate.activities.pace import poll_delay
from sluicegate.handlers.contract import Context, Failed, Job, Running, Succeeded, Throttled
from sluicegate.handlers.credentials import unmask
from sluicegate.model.backoff import backoff
from sluicegate.model.records import ErrorCode
from sluicegate.store.job_record import Call, Ending, Tracking

_POLL_TIMEOUT = 600.0


class Poll:
    def __init__(
        self, calls: Calls, http: httpx.AsyncClient, call: Call, tracking: Tracking
    ) -> None:
        self._calls = calls
        self._http = http
        self._call = call
        self._tracking = tracking
        self._handler = calls.catalog.handlers[call.handler]
        self._least_wait: float | None = None

    async def run(self) -> Ending | None:
        """Poll, and note the answer in the tracking. No error ends a paid job."""
        calls, tracking = self._calls, self._tracking
        if tracking.cancel == "wanted":
            await self._cancel()
        tracking.polls += 1
        try:
            async with asyncio.timeout(_POLL_TIMEOUT):
                ctx = calls.context(self._call, self._http)
                answer = await self._handler.poll(self._job(ctx), ctx)
            if ending := await self._note(answer, ctx):
                return ending
        except Exception as error:
            self._note_error(error)
        now = calls.clock.earliest()
        delay = poll_delay(self._handler, now - tracking.submitted, self._least_wait)
        tracking.next_poll = now + delay
        return None

    async def _note(self, answer: object, ctx: Context) -> Ending | None:
        calls, tracking = self._calls, self._tracking
        if isinstance(answer, Running) and self._was_cancelled(answer):
            answer = Failed("the job was cancelled", provider_status=answer.provider_status)
        if isinstance(answer, Succeeded | Failed):
            return await calls.ending(answer, ErrorCode.JOB_FAILED)
        if not isinstance(answer, Running):
            raise TypeError("poll must return Running, Succeeded or Failed")
        if answer.state is not None:
            tracking.state = calls.state(answer.state, ctx)
        if (progress := number(answer.progress)) is not None:
            tracking.progress = progress
        tracking.running, tracking.error, tracking.errors = True, None, 0
        tracking.provider_status = calls.label(answer.provider_status)
        self._least_wait = number(answer.retry_after)
        return None

    def _note_error(self, error: Exception) -> None:
        tracking = self._tracking
        tracking.error = self._calls.complain(self._call, "poll failed", error)
        asked = number(error.retry_after) if isinstance(error, Throttled) else None
        self._least_wait = max(backoff(tracking.errors) * random.uniform(0.9, 1), asked or 0)
        tracking.errors += 1

    async def _cancel(self) -> None:
        try:
            async with asyncio.timeout(_POLL_TIMEOUT):
                ctx = self._calls.context(self._call, self._http)
                await self._handler.cancel(self._job(ctx), ctx)
            self._tracking.cancel = "asked"
        except Exception as error:
            self._calls.complain(self._call, "cancel failed", error)

    def _job(self, ctx: Context) -> Job:
        state = json.loads(unmask(json.dumps(self._tracking.state), ctx.api_key))
        return Job(unmask(self._tracking.job_id, ctx.api_key), state)

    def _was_cancelled(self, answer: Running) -> bool:
        """Handlers often leave out the status that only our own cancel brings about."""
        status = str(answer.provider_status).lower()
        return self._tracking.cancel is not None and status in ("canceled", "cancelled")
