"""Settling an unknown outcome: by our reference, or by a job id that somebody names."""

import time
from dataclasses import replace

import httpx
from temporalio import activity

from sluicegate.activities.calls import Calls, number
from sluicegate.activities.checkpoints import retry_in
from sluicegate.activities.pace import sleep_until
from sluicegate.activities.poll import Poll
from sluicegate.admission.messages import Outcome, Settle
from sluicegate.handlers.contract import Throttled
from sluicegate.model.backoff import backoff
from sluicegate.model.errors import SluicegateError
from sluicegate.model.logs import log
from sluicegate.model.units import parse_duration, utc
from sluicegate.store.job_record import Call, PollReport, Search, SubmitReport, Tracking
from sluicegate.store.names import FIND_ACTIVITY
from sluicegate.store.owners import other_owner
from sluicegate.store.shapes import FindOrder

_NONES = 2
"""A look-up may reach a replica that lacks the job, so one "none" is never enough."""
_LONGEST_WAIT = 30.0
_CONFIRMING_POLLS = 3
_DISBELIEF = (
    "look-ups have found none of this task's submits; check that `find` asks for the reference "
    "that the submit sends"
)


class Lookups:
    def __init__(self, calls: Calls, http: httpx.AsyncClient) -> None:
        self._calls = calls
        self._http = http

    @activity.defn(name=FIND_ACTIVITY)
    async def find(self, order: FindOrder) -> SubmitReport:
        """Each attempt asks once, and the answer stands in for the report that never came."""
        if order.named:
            with self._calls.running():
                return await self._take_up(order, order.named)
        info, job = activity.info(), order.job
        handler = self._calls.catalog.for_call(job.call)
        search = Search.of(info.heartbeat_details)
        wait = backoff(info.attempt - 1, longest=_LONGEST_WAIT)
        early = job.answer_by + parse_duration(handler.find_wait) - info.started_time.timestamp()
        try:
            with self._calls.running(lambda: (search,)):
                found = await self._ask(order)
        except Exception as error:
            search.error = self._calls.complain(job.call.task_id, "look-up failed", error)
            if isinstance(error, Throttled):
                wait = max(wait, number(error.retry_after) or 0)
        else:
            search.error, search.nones = None, search.nones + 1
            if found:
                return SubmitReport(settle=Settle(job.grant), tracking=found)
            if search.nones >= _NONES and early <= 0:
                if order.believe_none:
                    return SubmitReport.no_job(job.grant)
                return SubmitReport(settle=Settle(job.grant, Outcome.UNKNOWN, reason=_DISBELIEF))
            wait = min(wait, max(early, 1))
        why = "The job has not been found. This is the wait before the next look-up."
        await retry_in(self._calls.deployment, wait, search, search.error or why, "NextLookup")
        return activity.raise_complete_async()

    @activity.defn(name="sluicegate.confirm")
    async def confirm(self, call: Call, tracking: Tracking) -> PollReport:
        with self._calls.running():
            return await self._poll_until_shown(call, tracking)

    async def _poll_until_shown(self, call: Call, tracking: Tracking) -> PollReport:
        for polls in range(_CONFIRMING_POLLS):
            await sleep_until(time.monotonic() + max(polls, tracking.asked_wait))
            ending = await Poll(self._calls, self._http, call, tracking).run()
            if tracking.running or tracking.asked_wait > _LONGEST_WAIT:
                break
        return PollReport(tracking=tracking, ending=ending)

    async def _take_up(self, order: FindOrder, job_id: str) -> SubmitReport:
        """Accept the job that a callback has named, if it exists and is no other task's."""
        calls, job, now = self._calls, order.job, self._calls.clock.earliest()
        if job_id in order.earlier_jobs:
            problem = "the task had it before it was retried"
        elif await other_owner(calls.deployment, job.call, job_id):
            problem = "it is another task's"
        else:
            tracking = Tracking(job_id=job_id, submitted=job.sent_at or now, called_back=now)
            ending = (await self._poll_until_shown(job.call, tracking)).ending
            if tracking.running:
                return SubmitReport(settle=Settle(job.grant), tracking=tracking, ending=ending)
            problem = tracking.error or "no poll has shown it"
        reason = calls.text(f"a callback named job {job_id[:200]!r}, but {problem}")
        calls.warn(job.call.task_id, "still unknown", reason)
        return SubmitReport(settle=Settle(job.grant, Outcome.UNKNOWN, reason=reason))

    async def _ask(self, order: FindOrder) -> Tracking | None:
        calls, job, call = self._calls, order.job, order.job.call
        first, last = (utc(t) if t else None for t in (job.first_sent_at, job.answer_by))
        ctx = replace(calls.context(call, self._http), not_before=first, not_after=last)
        if (found := await calls.find(call, order.params, ctx)) is None:
            return None
        if found.job_id in order.earlier_jobs:
            raise SluicegateError(
                f"it gave job {found.job_id!r}, which the task had before it was retried; "
                "look jobs up by {idempotency_key}, which is new for each"
            )
        shown = calls.text(found.job_id)  # It may be a signed URL.
        log.info("task %s: found job %r", call.task_id, shown, extra={"task_id": call.task_id})
        return found
