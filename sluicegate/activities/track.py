"""Polling a job in one long activity, so that polls add nothing to any history."""

import asyncio
import time
from collections import defaultdict
from datetime import timedelta

import httpx
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from sluicegate.activities.calls import Calls, unless_stopped
from sluicegate.activities.checkpoints import is_unwanted, save_heartbeat
from sluicegate.activities.outbox import Outbox
from sluicegate.activities.pace import Pace
from sluicegate.activities.poll import Poll
from sluicegate.admission.messages import Message, Release, Symptom
from sluicegate.handlers.connections import http_client
from sluicegate.model.records import Status
from sluicegate.store.deployment import describe
from sluicegate.store.job_record import Ending, JobRecord, PollReport, Tracking
from sluicegate.store.names import TRACK_ACTIVITY
from sluicegate.store.shapes import HandOver, TrackOrder
from sluicegate.store.slots import hand_over

_LONG_WAIT = 50.0
"""Longer waits are left to the server, as the delay before the activity's next attempt."""
_PROMPT_SAVES = 8
"""Changes of a job that are saved at once. Later ones wait for the next regular heartbeat."""
_FRESH_SECONDS = 3.0
"""What a record shows is saved within this time, since regular heartbeats are 24 s apart."""
_POLL_RATE_HEADROOM = 1.1
_REMINDER_SECONDS = 5.0
_CHECK_SECONDS = 0.5


class Tracker:
    def __init__(self, calls: Calls, outbox: Outbox) -> None:
        self._calls = calls
        self._outbox = outbox
        self._paces: defaultdict[str, Pace] = defaultdict(Pace)
        self._remind_at: dict[tuple[str, str | None], float] = {}
        self.http = http_client(timeout=30, limits=httpx.Limits(max_connections=None))

    def share_poll_rate(self, provider: str, workers: int) -> None:
        rate = self._calls.catalog.providers[provider].poll_rate
        gap = max((window.seconds / int(window.limit) for window in rate), default=0)
        self._paces[provider].gap = gap * workers * _POLL_RATE_HEADROOM

    @activity.defn(name=TRACK_ACTIVITY)
    async def track(self, order: TrackOrder) -> PollReport:
        details = activity.info().heartbeat_details
        tracking = (
            Tracking.model_validate(details[0]) if details else order.tracking.model_copy(deep=True)
        )
        try:
            with self._calls.running(lambda: (tracking,)):
                return await self._follow(order, tracking)
        except asyncio.CancelledError:
            if not ((why := activity.cancellation_details()) and why.not_found):
                raise
            await self._keep_if_deleted(order, tracking)
            # Polls outlive their task as a rule, and the SDK would log a traceback for each.
            raise ApplicationError(
                "nothing waits for these polls any more", category=ApplicationErrorCategory.BENIGN
            ) from None

    async def poll_briefly(self, order: TrackOrder, seconds: float) -> PollReport | None:
        """Make the polls that can start within `seconds`. Return a report if the job has ended."""
        over, end = asyncio.Event(), time.monotonic() + seconds
        asyncio.get_running_loop().call_later(seconds, over.set)
        while self.next_poll_in(order, order.tracking) < end - time.monotonic():
            report = await self._poll_in_turn(order, order.tracking, over)
            if report is None or report.overdue:
                break
            if report.ending:
                return report
        return None

    def next_poll_in(self, order: TrackOrder, tracking: Tracking) -> float:
        return max(0, min(tracking.next_poll, order.deadline) - self._calls.clock.earliest())

    async def _follow(self, order: TrackOrder, tracking: Tracking) -> PollReport:
        saved, saves = _details(tracking), 0
        shown, fresh_until = _shown(tracking), 0.0
        calls, handler, checked = self._calls, order.call.handler, time.monotonic()
        calls.announcements.began(handler, tracking)
        while True:
            wait = self.next_poll_in(order, tracking)
            # A callback starts this activity anew, and the SDK would tell the old one too late.
            due = time.monotonic() + wait > checked + _CHECK_SECONDS
            if due and wait <= _LONG_WAIT and calls.catalog.config.public_url:
                await self._wait_unless_replaced(order, tracking, wait)
                checked = time.monotonic()
            if wait > _LONG_WAIT or not (report := await self._poll_in_turn(order, tracking)):
                activity.heartbeat(tracking)
                raise ApplicationError(
                    "The job is still running. This is the wait before its next poll.",
                    type="NextPoll",
                    next_retry_delay=timedelta(seconds=wait if wait > _LONG_WAIT else 0.01),
                    category=ApplicationErrorCategory.BENIGN,
                )
            if report.ending and not tracking.cancel:
                calls.announcements.ended(handler, tracking, calls.clock.earliest())
            changed = _details(tracking) != saved
            news = _status(tracking) != _status(order.tracking) or (changed and not order.lean)
            if report.ending or report.overdue or (news and order.report_news):
                return report
            can_wait = time.monotonic() + self.next_poll_in(order, tracking) < fresh_until
            if (changed and saves < _PROMPT_SAVES) or (_shown(tracking) != shown and not can_wait):
                saved, saves = _details(tracking), saves + changed
                shown, fresh_until = _shown(tracking), time.monotonic() + _FRESH_SECONDS
                activity.heartbeat(tracking)  # or the SDK might yet send an older one
                await save_heartbeat(self._calls.deployment, tracking)

    async def _wait_unless_replaced(
        self, order: TrackOrder, tracking: Tracking, wait: float
    ) -> None:
        """Wait for the next poll's time, or if that is another activity's now, to be cancelled."""
        calls = self._calls
        await unless_stopped(asyncio.sleep(wait))
        if calls.announcements.arrive_for(order.call.handler):
            activity.heartbeat(tracking)  # or the SDK might yet send an older one
            if await is_unwanted(calls.deployment, tracking):
                await activity.wait_for_worker_shutdown()

    async def _poll_in_turn(
        self, order: TrackOrder, tracking: Tracking, *stops: asyncio.Event
    ) -> PollReport | None:
        """None if the worker, or one of `stops`, cut the wait for the poll short."""
        pace = self._paces[order.call.provider]
        if not (await unless_stopped(pace.turn(self.next_poll_in(order, tracking)), *stops)).done():
            return None
        overdue = self._calls.clock.earliest() >= order.deadline
        poll = Poll(self._calls, self.http, order.call, tracking)
        try:
            ending = await poll.run()
        finally:
            pace.at_once.release()
        if poll.symptom:
            self._observe(order, tracking, poll.symptom)
        if ending and order.call.estimate:
            tracking.freed = None  # the slot may be free already, but the usage is news
        over = ending or tracking.finished
        if over and tracking.freed != order.grant and await self._release(order, tracking, ending):
            tracking.freed = order.grant
        if ending is None:
            return PollReport(tracking=tracking, overdue=overdue)
        return PollReport(tracking=tracking, ending=ending, released=tracking.freed == order.grant)

    def _observe(self, order: TrackOrder, tracking: Tracking, symptom: Symptom) -> None:
        reason = tracking.error or tracking.warning or ""
        news, call = f"{symptom} {bool(reason)}", order.call
        # `resume` makes admission forget a refused key, so that is said again now and then.
        key, now = (call.handler, call.account), time.monotonic()
        if symptom is Symptom.KEY_REFUSED and now >= self._remind_at.get(key, 0):
            tracking.told, self._remind_at[key] = None, now + _REMINDER_SECONDS
        if news != tracking.told:
            routine = tracking.told is None and not reason
            self._outbox.observe(call, order.grant, symptom, reason, routine=routine)
            tracking.told = news

    async def _release(self, order: TrackOrder, tracking: Tracking, ending: Ending | None) -> bool:
        """False leaves it to the workflow: a stopping worker must not wait for admission."""
        age = max(0, self._calls.clock.earliest() - tracking.submitted)
        # A job that was cut short says nothing of how long an unknown one may run. Its failure may
        # be our own cancel, which polls that outlive their task know nothing of.
        cut_short = tracking.cancel or (ending and ending.status is not Status.SUCCEEDED)
        seconds = None if cut_short else age
        used = order.call.used(order.call.usage(ending)) if ending else None
        release = Release(order.grant, tenant=False, job_seconds=seconds, used=used)
        mail: list[Message] = [order.settle, release] if order.settle else [release]
        telling = await unless_stopped(self._outbox.post(order.call.provider, mail))
        return telling.done() and telling.exception() is None

    async def _keep_if_deleted(self, order: TrackOrder, tracking: Tracking) -> None:
        """Once a workflow has been deleted, only this activity still knows its job."""
        deployment = self._calls.deployment
        if not await describe(deployment.task(order.call.task_id)):
            job = JobRecord(
                call=order.call,
                grant=order.grant,
                attempt=order.grant,
                unknown_hold=0,
                job_timeout=order.deadline - tracking.submitted,
                tracking=tracking,
            )
            await hand_over(deployment, HandOver(custody=job, cancel=True))


def _status(tracking: Tracking) -> tuple[bool, bool]:
    """What the search index shows of a job."""
    return tracking.running, tracking.error is None


def _details(tracking: Tracking) -> tuple[object, ...]:
    return tracking.provider_status, tracking.warning, tracking.state


def _shown(tracking: Tracking) -> tuple[object, ...]:
    return *_status(tracking), tracking.provider_status, tracking.progress
