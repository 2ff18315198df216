"""One poll of a job, and what its answer does to the job's tracking.

A paid job is given up only on lasting evidence. Whatever is missing at a provider may only be
late, or absent from one of its replicas.
"""

import asyncio
import random
from collections.abc import Collection

import httpx

from sluicegate.activities.calls import Calls, handlers_own, number
from sluicegate.activities.pace import poll_delay
from sluicegate.activities.schedule import End
from sluicegate.admission.messages import Symptom
from sluicegate.handlers.contract import (
    CALL_TIMEOUT,
    AccountRejected,
    Context,
    Failed,
    NoResult,
    Running,
    Succeeded,
    Throttled,
)
from sluicegate.model.backoff import backoff
from sluicegate.model.records import ErrorCode
from sluicegate.model.units import DurationLike, format_duration, parse_duration
from sluicegate.store.job_record import OUT_OF_REACH, Call, Ending, Misses, Tracking

LASTING = 3
"""So many polls must agree before anything is made of a failure."""


class Poll:
    def __init__(
        self, calls: Calls, http: httpx.AsyncClient, call: Call, tracking: Tracking
    ) -> None:
        self.symptom: Symptom | None = None
        """What the poll says about the provider, if anything."""
        self._calls = calls
        self._http = http
        self._call = call
        self._tracking = tracking
        self._handler = calls.catalog.for_call(call)
        self._asked_at = 0.0
        self._backoff = 0.0
        self._most_wait = float("inf")

    async def run(self, within: float = CALL_TIMEOUT) -> Ending | None:
        """Poll, and note the answer in the tracking. No error ends a paid job."""
        calls, tracking = self._calls, self._tracking
        if tracking.cancel == "wanted" and not tracking.finished:
            await self._cancel()
        tracking.polls, tracking.asked_wait = tracking.polls + 1, 0
        self._asked_at = calls.clock.earliest()
        try:
            async with asyncio.timeout(min(within, CALL_TIMEOUT)):
                ctx = calls.context(self._call, self._http)
                answer = await handlers_own(self._handler.poll(calls.job(tracking, ctx), ctx))
            if end := self._note(answer, ctx):
                storing = calls.ending(end, ErrorCode.JOB_FAILED, self._call, ctx)
                del answer, end
                if not (ending := await storing).links:
                    return ending
                tracking.save_first(ending)
                return None
        except Exception as error:
            self._note_error(error)
        if tracking.earlier_ending and tracking.errors >= LASTING:
            return tracking.earlier_ending
        now = calls.clock.earliest()
        usual = poll_delay(self._handler, now - tracking.submitted, self._guide())
        usual = min(usual, self._most_wait)
        usual = calls.announcements.delay(self._call.handler, tracking, usual, now)
        tracking.next_poll = now + max(usual, self._backoff, tracking.asked_wait)
        return None

    def _guide(self) -> Collection[End]:
        """The ends of other jobs, if waiting for its end is all that this job's polls are for."""
        tracking = self._tracking
        odd = tracking.error or tracking.cancel or tracking.progress is not None
        return () if odd else self._calls.guide(self._call.handler)

    def _note_age(self, answer: object) -> None:
        tracking = self._tracking
        age = max(self._asked_at - tracking.submitted, tracking.running_at)
        if isinstance(answer, Running):
            tracking.running_at = age
        elif not (tracking.cancel or tracking.finished or tracking.earlier_ending):
            self._calls.ends[self._call.handler].append(End(tracking.running_at, age))

    def _note(self, answer: object, ctx: Context) -> Succeeded | Failed | None:
        """Return the answer that ends the job, if there is one."""
        tracking = self._tracking
        if isinstance(answer, Failed) and answer.code == ErrorCode.JOB_LOST:
            if not self._believed(ErrorCode.JOB_LOST, answer.message, self._handler.lost_after):
                return None
            # A job that was cancelled, or that an earlier life left, says nothing of the handler.
            if not (tracking.running or tracking.cancel):
                self.symptom = Symptom.NEVER_SHOWN
            return answer
        if not isinstance(answer, Running | NoResult | Succeeded | Failed):
            raise TypeError("poll must return Running, Succeeded, Failed or NoResult")

        self.symptom, tracking.running, tracking.warning = Symptom.SHOWN, True, None
        tracking.provider_status = self._calls.label(answer.provider_status)
        tracking.doubts.pop(ErrorCode.JOB_LOST, None)
        self._note_age(answer)
        still_fails = isinstance(answer, Failed) and answer.code not in OUT_OF_REACH
        if tracking.had_failed and not still_fails:
            tracking.earlier_ending = None
        if isinstance(answer, NoResult):
            return self._note_no_result(answer)
        tracking.error, tracking.errors = None, 0
        return self._note_running(answer, ctx) if isinstance(answer, Running) else answer

    def _note_running(self, answer: Running, ctx: Context) -> Failed | None:
        calls, tracking = self._calls, self._tracking
        # Handlers often leave out the status that only our own cancel brings about.
        if tracking.cancel and str(answer.provider_status).lower() in ("canceled", "cancelled"):
            return Failed("the job was cancelled", provider_status=answer.provider_status)
        tracking.earlier_ending = None
        if answer.state is not None:
            tracking.state = calls.state(answer.state, ctx)
        if (progress := number(answer.progress)) is not None:
            tracking.progress = progress
        if answer.warning:
            tracking.warning = calls.warn_once(self._call, answer.warning)
        tracking.asked_wait = number(answer.retry_after) or 0
        return None

    def _note_no_result(self, answer: NoResult) -> Failed | None:
        self._tracking.finished = True
        if answer.cause:
            self._note_error(answer.cause)
        elif self._believed(ErrorCode.NO_RESULT, answer.message, self._handler.result_wait):
            return Failed(answer.message, ErrorCode.NO_RESULT, answer.provider_status)
        return None

    def _believed(self, code: ErrorCode, message: str, patience: DurationLike) -> bool:
        """Count one more poll that says this, and tell whether they are now enough."""
        tracking, clock, seconds = self._tracking, self._calls.clock, parse_duration(patience)
        doubt = tracking.doubts.setdefault(code, Misses(since=clock.start_of_wait()))
        doubt.polls += 1
        tracking.error, tracking.errors = self._calls.text(message), 0
        if doubt.polls == 1:
            waiting = f"asking again for {format_duration(seconds)}"
            self._calls.warn(self._call.task_id, waiting, tracking.error)
        if doubt.polls >= LASTING:
            self.symptom = self.symptom or Symptom.FAILING
        left = doubt.since + seconds - clock.earliest()
        self._most_wait = max(1, left / max(1, LASTING - doubt.polls))
        # An answer that was long on its way says nothing of the time since it was asked for.
        return doubt.polls >= LASTING and self._asked_at >= doubt.since + seconds

    def _note_error(self, error: Exception) -> None:
        tracking = self._tracking
        tracking.error = self._calls.complain(self._call.task_id, "poll failed", error)
        if isinstance(error, Throttled):
            tracking.asked_wait = number(error.retry_after) or 0
        self._backoff = backoff(tracking.errors) * random.uniform(0.9, 1)
        tracking.errors += 1
        if isinstance(error, AccountRejected):
            self.symptom = Symptom.KEY_REFUSED
        elif tracking.errors >= LASTING:
            self.symptom = Symptom.FAILING

    async def _cancel(self) -> None:
        try:
            async with asyncio.timeout(CALL_TIMEOUT):
                ctx = self._calls.context(self._call, self._http)
                await handlers_own(self._handler.cancel(self._calls.job(self._tracking, ctx), ctx))
            self._tracking.cancel = "asked"
        except Exception as error:
            self._calls.complain(self._call.task_id, "cancel failed", error)
