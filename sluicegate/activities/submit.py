"""The submit activity: one attempt, the job's first polls, and a report that is never dropped."""

import asyncio
import math
from contextlib import suppress

import httpx
from temporalio import activity

from sluicegate.activities.attempt import Attempt
from sluicegate.activities.bundle import BundleAttempt
from sluicegate.activities.calls import Calls
from sluicegate.activities.checkpoints import Checkpoints
from sluicegate.activities.guard import Guard, Route
from sluicegate.activities.outbox import Outbox
from sluicegate.activities.policy import Policy
from sluicegate.activities.schedule import submit_stay
from sluicegate.activities.track import Tracker
from sluicegate.activities.wire import note_headers, watch_request
from sluicegate.admission.messages import Outcome, Settle, Symptom
from sluicegate.handlers.connections import http_client
from sluicegate.model.logs import log
from sluicegate.store.job_record import Checkpoint, SubmitReport, Tracking
from sluicegate.store.names import SUBMIT_ACTIVITY
from sluicegate.store.shapes import SubmitOrder, TrackOrder


class Submits:
    def __init__(self, calls: Calls, outbox: Outbox, tracker: Tracker, policy: Policy) -> None:
        self._policy = policy
        self._calls = calls
        self._outbox = outbox
        self._tracker = tracker
        self._routes = {name: Route(p.rate_margin) for name, p in calls.catalog.providers.items()}
        self.http = http_client(
            timeout=httpx.Timeout(None, connect=10),
            # A connection that the provider closes as we reuse it makes an outcome unknown.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
            event_hooks={"request": [watch_request], "response": [note_headers]},
        )

    @activity.defn(name=SUBMIT_ACTIVITY)
    async def submit(self, order: SubmitOrder) -> SubmitReport:
        call = order.job.call
        if order.run != activity.info().workflow_run_id:
            return SubmitReport(settle=Settle(order.grant.id))
        checkpoints = Checkpoints(self._calls.deployment, order)
        route = self._routes.get(call.provider) or Route(0)
        guard = Guard(order, checkpoints, self._calls.clock, self._outbox, route)
        with self._calls.running(checkpoints.heartbeat_details):
            self._outbox.tighten_clock(call.provider)
            # Cancellation stops a request that has not left, and never one that has.
            work = asyncio.create_task(self._carry_out(order, guard, checkpoints))
            with suppress(asyncio.CancelledError):
                await asyncio.shield(work)
            guard.withdrawn.set()
            showing_life = asyncio.create_task(checkpoints.show_life())
            while not work.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.shield(work)
            showing_life.cancel()
        work.result()
        return activity.raise_complete_async()

    async def _carry_out(self, order: SubmitOrder, guard: Guard, checkpoints: Checkpoints) -> None:
        attempt = (BundleAttempt if order.bundle else Attempt)(
            self._calls, self.http, self._policy, self._tracker.keeper, order, guard
        )
        telling = asyncio.create_task(checkpoints.tell_when_slow())
        try:
            report = await attempt.run()
        finally:
            telling.cancel()
        call, settle = order.job.call, report.settle
        ending = report.tracking.unsaved if report.tracking else report.ending
        if attempt.misconfigured:
            self._outbox.observe(call, order.grant.id, Symptom.NEVER_SHOWN, attempt.misconfigured)
        elif ending and not ending.error and settle.outcome is Outcome.ANSWERED:
            self._outbox.observe(call, order.grant.id, Symptom.SHOWN, routine=True)
        if settle.outcome is Outcome.ANSWERED:  # ahead of the task, which may be slow to run
            self._outbox.hint(call.provider, settle)
        if job := report.tracking:
            if shown := self._calls.text(job.job_id):  # It may be a signed URL.
                log.info("task %s: job %r", call.task_id, shown, extra={"task_id": call.task_id})
            await self._poll_briefly(order, report, job, checkpoints)
        await checkpoints.deliver(report)

    async def _poll_briefly(
        self, order: SubmitOrder, report: SubmitReport, job: Tracking, checkpoints: Checkpoints
    ) -> None:
        polling = TrackOrder(
            call=order.job.call,
            grant=order.job.grant,
            settle=report.settle,
            tracking=job,
            deadline=order.deadline or math.inf,
            report_news=False,
        )
        # A callback cannot reach these polls, so they stay short for a handler that gets any.
        usual = self._calls.deployment.timings.usual_stay
        stay = submit_stay(self._calls.guide(polling.call.handler), usual)
        soon = self._tracker.next_poll_in(polling, job) < stay
        # The job's id must be safe in Temporal before anything delays the report.
        if not (soon and await checkpoints.save(Checkpoint(sent_at=report.sent_at, tracking=job))):
            return
        if ended := await self._tracker.poll_briefly(polling, stay):
            report.ending, report.released = ended.ending, ended.released
