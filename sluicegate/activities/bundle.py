"""A bundle's use of its grant: each call at its time, with the answers saved as they come.

A call that goes wrong is not tried again here. Its answer says so, and its command puts it into a
later bundle, which admission then judges afresh.
"""

import asyncio
import json
import math
import time
from collections import Counter
from dataclasses import replace
from functools import partial

from temporalio import activity

from sluicegate.activities.attempt import Attempt
from sluicegate.activities.billed import BilledCall
from sluicegate.activities.guard import GrantUnusable
from sluicegate.activities.wire import Wire
from sluicegate.admission.breaker import TRIP_AFTER
from sluicegate.admission.cost import add, encode
from sluicegate.admission.messages import Answered, Outcome, Sent, Settle
from sluicegate.handlers.contract import Context, Copies
from sluicegate.model.records import Status
from sluicegate.model.usage import TASKS, ZERO, Usage, total
from sluicegate.store.blobs import PIECE, write_result
from sluicegate.store.bundles import Answer, BundledCall, pack
from sluicegate.store.job_record import Answers, Ending, SubmitReport

_TICK = 0.1
"""How often admission may be told. A worker's bundles share their ticks, and so their messages."""
_SAVE_AFTER = 1.3
"""The longest that an answer waits to be saved, so that one from 2 s before a kill is safe."""
_STRAGGLING = 0.3
"""How long the arrivals of a bundle's requests wait for that of a slow one."""
_LAST_TO_GET_READY = 1.0
"""How long after its time a call may take to get ready, once others have gone."""


class BundleAttempt(Attempt):
    async def _use_grant(self, ctx: Context) -> SubmitReport:
        assert self._order.bundle
        calls = self._calls.catalog.calls_of(self._order.bundle, self._call.handler)
        self._tally = tally = _Tally(self._order.grant.id, calls)
        self._guard.checkpoints.ending = tally.ending()
        self._preparing: set[asyncio.Task[object]] = set()
        self._failures = 0
        """In a row."""
        async with asyncio.TaskGroup() as group:
            work = [group.create_task(self._make(n, call, ctx)) for n, call in enumerate(calls)]
            reporting = group.create_task(self._keep_reporting())
            await asyncio.wait(work)
            reporting.cancel()
        if not tally.reports:
            raise GrantUnusable
        await self._pack()
        self.misconfigured = tally.misconfigured
        return SubmitReport(settle=tally.settle(), ending=tally.ending(), sent_at=tally.first_sent)

    async def _make(self, place: int, bundled: BundledCall, shared: Context) -> None:
        tally, key, task = self._tally, bundled.idempotency_key, asyncio.current_task()
        assert task
        call = self._call.model_copy(update={"estimate": bundled.estimate})
        ctx = replace(shared, task_id=bundled.id, idempotency_key=key, copies=Copies())
        traced = self._handler.single_request
        wire = Wire(self._guard, partial(tally.arrive, place), traced=traced, call=place)
        billed = BilledCall(self._calls, self._handler, self._order, call, ctx, wire)
        self._preparing.add(task)
        try:
            try:
                prepared = await billed.prepare(bundled.params)
            finally:
                self._preparing.discard(task)
            if isinstance(prepared, SubmitReport):
                return tally.note(place, prepared, billed)
            await self._guard.wait(place)
        except (GrantUnusable, asyncio.CancelledError):
            return tally.note(place, SubmitReport(settle=self._unused), None)
        except Exception as error:
            return tally.note(place, self._not_sent(error), billed)
        report = await billed.send(prepared)
        settle = report.settle
        is_sound = settle.outcome is Outcome.ANSWERED and not billed.misconfigured
        self._failures = 0 if is_sound else self._failures + 1
        if settle.outcome is Outcome.THROTTLED or self._failures >= TRIP_AFTER:
            self._guard.withdrawn.set()
        tally.note(place, report, billed)
        if self._handler.keep_files and report.ending and not report.ending.error:
            await self._keeper.save_row(call, bundled.params, report.ending, ctx)
        return None

    async def _keep_reporting(self) -> None:
        guard, tally, grant = self._guard, self._tally, self._order.grant
        tell = partial(guard.outbox.hint, self._call.provider)
        arrived, answered, is_sending = 0, 0, True
        while True:
            await asyncio.sleep(_TICK - time.monotonic() % _TICK)
            # One that is slow to get ready must not hold the rate tokens of those that have gone.
            is_late = tally.arrivals and guard.is_past(_LAST_TO_GET_READY)
            if is_late or guard.withdrawn.is_set() or activity.is_worker_shutdown():
                for task in self._preparing:
                    task.cancel()
            if is_sending and tally.arrivals and not tally.unsent:
                is_sending, settle = False, tally.settle()
                is_urgent = settle.outcome is Outcome.THROTTLED
                tell(settle if is_urgent else Sent(grant.id, settle.at, settle.each))
            elif is_sending and len(tally.arrivals) > arrived and guard.is_past(_STRAGGLING):
                arrived = len(tally.arrivals)
                tell(Sent(grant.id, *tally.arrived(), more=True))
            if grant.frees_slots and len(tally.calls) - len(tally.open) > answered:
                answered = len(tally.calls) - len(tally.open)
                tell(Answered(grant.id, encode(tally.over)))
            if time.monotonic() > tally.unsaved_since + _SAVE_AFTER - _TICK:
                await asyncio.shield(self._pack())
                guard.checkpoints.keep(tally.ending())

    async def _pack(self) -> None:
        """Pack the latest answers. Those that would swell a message go on to pages."""
        tally = self._tally
        async with tally.packing:
            answers = tally.take_unsaved()
            if sum(map(len, answers.pieces)) > PIECE // 2:
                data = json.dumps(answers.pieces).encode()
                pages = await write_result(self._calls.deployment, self._call.task_id, data)
                tally.answers = Answers(pages=[*answers.pages, pages])


class _Tally:
    """What has become of a bundle's calls so far."""

    def __init__(self, grant: str, calls: list[BundledCall]) -> None:
        self.calls = calls
        self.open = set(range(len(calls)))
        self.unsent = set(self.open)
        """Those that may yet arrive at the provider."""
        self.arrivals: list[float | None] = []
        self.reports: dict[Outcome, Settle] = {}
        """The latest of each outcome that says anything, or that has ended its call."""
        self.over: Usage = {}
        """The estimates of the calls that are not open."""
        self.misconfigured: str | None = None
        self.first_sent: float | None = None
        self.unsaved_since = math.inf
        self.packing = asyncio.Lock()
        self.answers = Answers()
        self._grant = grant
        self._unsaved: list[Answer] = []
        self._counts: Counter[str] = Counter()
        self._outcomes: Counter[str] = Counter()
        self._last_replied: tuple[int, BilledCall] | None = None
        self._usage = total(_counted(call, call.estimate) for call in calls)
        """Of the saved answers, and by their estimates of all other calls."""

    def arrive(self, place: int, at: float | None) -> None:
        if place in self.unsent:
            self.unsent.remove(place)
            self.arrivals.append(at)

    def note(self, place: int, report: SubmitReport, billed: BilledCall | None) -> None:
        settle, ending, call = report.settle, report.ending, self.calls[place]
        if settle.sent:
            self.arrive(place, settle.at)
            self.first_sent = self.first_sent or report.sent_at
        self.unsent.discard(place)
        self.open.remove(place)
        add(self.over, call.estimate)
        usage = call.estimate if settle.outcome is Outcome.UNKNOWN else {}
        if ending:
            usage = ending.take_usage(call.estimate)
            self._outcomes[ending.outcome] += 1
        self._counts[ending.status if ending else settle.outcome] += 1
        self._counts["accepted"] += settle.outcome is Outcome.ANSWERED
        self._counts["rejected"] += settle.rejected
        if ending or settle.outcome is not Outcome.UNUSED:
            self.reports[settle.outcome] = settle
        if billed and billed.wire.headers and place >= (self._last_replied or [0])[0]:
            self._last_replied = place, billed
        if self._counts[Status.SUCCEEDED]:
            self.misconfigured = None
        elif billed and billed.misconfigured and ending and ending.error:
            self.misconfigured = ending.error.message
        self._unsaved.append(
            Answer(
                call=place,
                outcome=settle.outcome,
                ending=ending,
                reason=settle.reason,
                retry_after=settle.retry_after,
                usage=_counted(call, usage),
            )
        )
        self.unsaved_since = min(self.unsaved_since, time.monotonic())

    def take_unsaved(self) -> Answers:
        for answer in self._unsaved:
            call = self.calls[answer.call]
            add(self._usage, _counted(call, call.estimate), -1)
            add(self._usage, answer.usage)
        if self._unsaved:
            pieces = [*self.answers.pieces, pack(each.line() for each in self._unsaved)]
            self.answers = Answers(pieces=pieces, pages=self.answers.pages)
        self._unsaved, self.unsaved_since = [], math.inf
        return self.answers

    def ending(self) -> Ending:
        """How the bundle ends, if no further answer is saved."""
        return Ending(
            status=Status.SUCCEEDED,
            result={"calls": len(self.calls), "succeeded": self._counts[Status.SUCCEEDED]},
            usage={TASKS: ZERO} | self._usage,
            answers=self.answers,
            outcomes=dict(self._outcomes),
        )

    def arrived(self) -> tuple[float | None, tuple[int, ...]]:
        """The time by which all requests so far had arrived, and how long before it each had."""
        known = [at for at in self.arrivals if at is not None]
        if len(known) < len(self.arrivals) or not known:
            return None, (0,) * len(self.arrivals)
        last = max(known)
        return last, tuple(int(1000 * (last - at)) for at in known)

    def settle(self) -> Settle:
        """Any throttle counts. Otherwise one answer shows that the provider is well."""
        telling = min(self.reports, key=_MOST_TELLING.index, default=Outcome.UNUSED)
        at, each = self.arrived()
        return replace(
            self.reports.get(telling) or Settle(self._grant),
            sent=bool(each),
            at=at,
            each=each,
            accepted=len(each) - self._counts[Outcome.THROTTLED],
            rejected=0 < self._counts["accepted"] == self._counts["rejected"],
            stated=self._last_replied[1].stated() if self._last_replied else (),
        )


_MOST_TELLING = (
    Outcome.THROTTLED,
    Outcome.ANSWERED,
    Outcome.ACCOUNT_REJECTED,
    Outcome.UNKNOWN,
    Outcome.SERVER_ERROR,
    Outcome.UNREACHABLE,
    Outcome.NOT_SENT,
    Outcome.UNUSED,
)


def _counted(call: BundledCall, usage: Usage) -> Usage:
    return {} if call.is_resend else usage
