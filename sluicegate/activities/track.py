"""Polling a job in one long activity, so that polls add nothing to any history."""

import asyncio
import math
import time
from collections import defaultdict
from contextlib import ExitStack, suppress

import httpx
from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from sluicegate.activities.calls import Calls, unless_stopped
from sluicegate.activities.checkpoints import is_unwanted, retry_in
from sluicegate.activities.heartbeats import Heartbeats
from sluicegate.activities.keeping import Keeper
from sluicegate.activities.outbox import Outbox
from sluicegate.activities.pace import PollPace, sleep_until
from sluicegate.activities.poll import Poll
from sluicegate.activities.schedule import heartbeat_timeout
from sluicegate.admission.messages import Message, Release, Symptom
from sluicegate.handlers.connections import http_client
from sluicegate.model.records import Status
from sluicegate.store.job_record import Ending, JobRecord, PollReport, Tracking, counting
from sluicegate.store.missing import describe
from sluicegate.store.names import TRACK_ACTIVITY
from sluicegate.store.shapes import HandOver, TrackOrder
from sluicegate.store.slots import hand_over

_LONG_WAIT = 50.0
"""Longer waits are left to the server, as the delay before the activity's next attempt."""
_PROMPT_SAVES = 8
"""Changes of a job's state or status that are saved at once. Later ones wait, as progress does."""
_FRESH_SECONDS = 3.0
"""What a record shows is saved within this time, since regular heartbeats are far apart."""
_STILL_RUNNING = "The job is still running. This is the wait before its next poll."
_POLL_RATE_HEADROOM = 1.1
_REMINDER_SECONDS = 5.0
_CHECK_SECONDS = 0.5
_BRIEF_SAVE = 10.0
"""How long a submit may stay for a result's files, before the polls begin them again."""
_LAST_POLL = 4.0
"""How long past its task's deadline a poll may go on."""


class Tracker:
    def __init__(self, calls: Calls, outbox: Outbox) -> None:
        self._calls = calls
        self._outbox = outbox
        self._paces: defaultdict[str, PollPace] = defaultdict(PollPace)
        self._remind_at: dict[tuple[str, str | None], float] = {}
        self.http = http_client(timeout=30, limits=httpx.Limits(max_connections=None))
        self.keeper = Keeper(calls, self.http)

    def share_poll_rate(self, provider: str, workers: int) -> None:
        rate = self._calls.catalog.providers[provider].poll_rate
        gap = max((window.seconds / int(window.amount) for window in rate), default=0)
        self._paces[provider].gap = gap * workers * _POLL_RATE_HEADROOM

    @activity.defn(name=TRACK_ACTIVITY)
    async def track(self, order: TrackOrder) -> PollReport:
        details = activity.info().heartbeat_details
        tracking = (
            Tracking.model_validate(details[0]) if details else order.tracking.model_copy(deep=True)
        )
        try:
            with self._calls.running(lambda: (tracking,)) as heartbeats:
                outcome = await self._follow(order, tracking, heartbeats)
        except asyncio.CancelledError:
            if not ((why := activity.cancellation_details()) and why.not_found):
                raise
            await self._keep_if_orphaned(order, tracking)
            # Polls outlive their task as a rule, and the SDK would log a traceback for each.
            raise ApplicationError(
                "nothing waits for these polls any more", category=ApplicationErrorCategory.BENIGN
            ) from None
        if isinstance(outcome, PollReport):
            if tracking.finished and not outcome.ending:  # Nobody may be there to hear it.
                with suppress(RPCError):
                    await self._keep_if_orphaned(order, tracking)
            return outcome
        tracking.asked_wait = 0  # the server waits it out
        if not await retry_in(
            self._calls.deployment, outcome, tracking, _STILL_RUNNING, "NextPoll"
        ):
            with suppress(RPCError):
                await self._keep_if_orphaned(order, tracking)
        return activity.raise_complete_async()

    async def poll_briefly(self, order: TrackOrder, seconds: float) -> PollReport | None:
        """Make the polls that can start within `seconds`. Return a report if the job has ended."""
        over, end = asyncio.Event(), time.monotonic() + seconds
        asyncio.get_running_loop().call_later(seconds, over.set)
        while (due := time.monotonic() + self.next_poll_in(order, order.tracking)) < end:
            report = await self._poll_in_turn(order, order.tracking, due, over)
            if report is None or report.overdue:
                break
            if report.ending:
                return report
        return None

    async def poll_again(self, job: JobRecord) -> PollReport | None:
        """Poll a job that has failed, and so holds no slot. None if that cannot be done quickly."""
        if job.tracking is None or job.call.handler not in self._calls.catalog.handlers:
            return None
        order = TrackOrder(
            call=job.call,
            grant=job.grant,
            tracking=job.tracking,
            deadline=math.inf,
            report_news=False,
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(self._calls.deployment.timings.second_look):
                return await self._poll_in_turn(order, order.tracking, time.monotonic())
        return None

    def next_poll_in(self, order: TrackOrder, tracking: Tracking) -> float:
        now = self._calls.clock.earliest()
        wait = max(tracking.next_poll - now, tracking.asked_wait) if tracking.next_poll else 0
        return max(0, min(wait, order.deadline - now))

    async def _follow(
        self, order: TrackOrder, tracking: Tracking, heartbeats: Heartbeats
    ) -> PollReport | float:
        """Return a report, or the seconds after which the activity's next attempt is to go on."""
        calls, handler, checked = self._calls, order.call.handler, time.monotonic()
        calls.announcements.began(handler, tracking)
        while True:
            if (wait := self.next_poll_in(order, tracking)) > _LONG_WAIT:
                return wait
            due = time.monotonic() + wait
            # A callback starts this activity anew, and the SDK would tell the old one too late.
            if due > checked + _CHECK_SECONDS and calls.catalog.config.public_url:
                await self._wait_unless_replaced(order, tracking, due)
                checked = time.monotonic()
            details, shown = _details(tracking), _shown(tracking)
            if not (report := await self._poll_in_turn(order, tracking, due)):
                return due - time.monotonic()
            now = calls.clock.earliest()
            if report.ending and not tracking.cancel:
                calls.announcements.ended(handler, tracking, now)
            changed = _details(tracking) != details
            news = _status(tracking) != _status(order.tracking)
            if report.ending or report.overdue or (news and order.report_news):
                return report
            # Whoever sets an interval wants old jobs followed as closely as young ones.
            age = now - tracking.submitted
            age = age if calls.catalog.for_call(order.call).poll_interval is None else 0
            # Only a new activity can have another timeout.
            timeout = heartbeat_timeout(age, calls.deployment.timings.unnoticed_share)
            if order.renewable and timeout > tracking.heartbeat_timeout:
                tracking.heartbeat_timeout = timeout
                return report
            if changed and tracking.prompt_saves < _PROMPT_SAVES:
                tracking.prompt_saves += 1
                heartbeats.hasten(0)
            elif _shown(tracking) != shown:
                heartbeats.hasten(_FRESH_SECONDS)

    async def _wait_unless_replaced(
        self, order: TrackOrder, tracking: Tracking, due: float
    ) -> None:
        """Wait for the next poll's time, or if that is another activity's now, to be cancelled."""
        calls = self._calls
        await unless_stopped(sleep_until(due))
        replaceable = calls.announcements.arrive_for(order.call.handler)
        if replaceable and await is_unwanted(calls.deployment, tracking):
            activity.heartbeat(tracking)  # so that the SDK hears of it too
            await activity.wait_for_worker_shutdown()

    async def _poll_in_turn(
        self, order: TrackOrder, tracking: Tracking, due: float, *stops: asyncio.Event
    ) -> PollReport | None:
        """None if the worker, or one of `stops`, cut the wait for the poll short."""
        if tracking.unsaved:
            waited = await unless_stopped(sleep_until(due), *stops)
            if not waited.done():
                return None
            return await self._save_files(order, tracking, briefly=bool(stops))
        with ExitStack() as permit:
            turn = self._paces[order.call.provider].turn(due, permit)
            if not (await unless_stopped(turn, *stops)).done():
                return None
            left = order.deadline - self._calls.clock.earliest()
            poll = Poll(self._calls, self.http, order.call, tracking)
            ending = await poll.run(within=max(left, 0) + _LAST_POLL)
        if poll.symptom:
            self._observe(order, tracking, poll.symptom)
        if ending or tracking.unsaved:
            tracking.freed = None  # the slot may be free already, but how the job ended is news
        if tracking.unsaved:
            return await self._save_files(order, tracking, briefly=bool(stops))
        if ending or tracking.finished:
            await self._release(order, tracking, ending)
        if ending is None:
            return PollReport(tracking=tracking, overdue=left <= 0)
        return PollReport(tracking=tracking, ending=ending, released=tracking.freed == order.grant)

    async def _save_files(
        self, order: TrackOrder, tracking: Tracking, *, briefly: bool
    ) -> PollReport | None:
        """The job's slot is freed meanwhile, since a large file takes long."""
        left, had_error = order.deadline - self._calls.clock.earliest(), bool(tracking.error)
        over = asyncio.Event()
        if briefly:
            asyncio.get_running_loop().call_later(_BRIEF_SAVE, over.set)
        _, saving = await asyncio.gather(
            self._release(order, tracking, tracking.unsaved),
            unless_stopped(self.keeper.save(order.call, tracking, overdue=left <= 0), over),
        )
        if not saving.done() or saving.cancelled():
            return None
        if had_error or tracking.error:
            self._observe(order, tracking, Symptom.SHOWN)
        if (ending := saving.result()) is None:
            return PollReport(tracking=tracking, overdue=left <= 0)
        # After a failure the task sends a release too, which says that the result is missing.
        released = tracking.freed == order.grant and ending.error is None
        if released:  # Only the outcome is news, and the result need not wait for that.
            self._outbox.hint(order.call.provider, self._job_release(order, tracking, ending))
        return PollReport(tracking=tracking, ending=ending, released=released)

    def _observe(self, order: TrackOrder, tracking: Tracking, symptom: Symptom) -> None:
        reason = tracking.error or tracking.warning or ""
        news, call = f"{symptom} {bool(reason)}", order.call
        if reason and tracking.finished:  # With no slot to go by, admission forgets it soon.
            news += f" {time.time() // 60}"
        # `resume` makes admission forget a refused key, so that is said again now and then.
        key, now = (call.handler, call.account), time.monotonic()
        if symptom is Symptom.KEY_REFUSED and now >= self._remind_at.get(key, 0):
            tracking.told, self._remind_at[key] = None, now + _REMINDER_SECONDS
        if news != tracking.told:
            routine = tracking.told is None and not reason
            self._outbox.observe(call, order.grant, symptom, reason, routine=routine)
            tracking.told = news

    async def _release(self, order: TrackOrder, tracking: Tracking, ending: Ending | None) -> None:
        """Free the slot once. A stopping worker does not wait, and leaves it to the workflow."""
        if tracking.freed == order.grant:
            return
        release = self._job_release(order, tracking, ending)
        mail: list[Message] = [order.settle, release] if order.settle else [release]
        telling = await unless_stopped(self._outbox.post(order.call.provider, mail))
        if telling.done() and telling.exception() is None:
            tracking.freed = order.grant

    def _job_release(self, order: TrackOrder, tracking: Tracking, ending: Ending | None) -> Release:
        age = max(0, self._calls.clock.earliest() - tracking.submitted)
        # A job that was cut short says nothing of how long an unknown one may run. Its failure may
        # be our own cancel, which polls that outlive their task know nothing of.
        cut_short = tracking.cancel or (ending and ending.status is not Status.SUCCEEDED)
        seconds = None if cut_short else age
        call = order.call
        used = call.used(call.usage(ending), counting(ending, tracking)) if ending else None
        return Release(order.grant, tenant=False, job_seconds=seconds, used=used)

    async def _keep_if_orphaned(self, order: TrackOrder, tracking: Tracking) -> None:
        """Leave the job to a job workflow if no audit will find it.

        That is so once its task has been deleted, or terminated while the job's slot is free
        and its result, with its usage, is still to come.
        """
        deployment = self._calls.deployment
        if tracking.unsaved and tracking.freed:  # An erased task's files must not return.
            return
        run = await describe(deployment.task(order.call.task_id))
        if run is None or (tracking.finished and run.status == WorkflowExecutionStatus.TERMINATED):
            job = JobRecord(
                call=order.call,
                grant=order.grant,
                attempt=order.grant,
                unknown_hold=0,
                job_timeout=order.deadline - tracking.submitted,
                tracking=tracking,
            )
            await hand_over(deployment, HandOver(job=job, cancel=True))


def _status(tracking: Tracking) -> tuple[bool, bool]:
    """What the search index shows of a job."""
    return tracking.running, tracking.error is None


def _details(tracking: Tracking) -> tuple[object, ...]:
    return tracking.provider_status, tracking.warning, tracking.state


def _shown(tracking: Tracking) -> tuple[object, ...]:
    return *_status(tracking), tracking.provider_status, tracking.progress
