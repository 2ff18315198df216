"""One billed call, of a task or of a bundle: making it, and what its outcome says about a job."""

import asyncio
import time
from dataclasses import dataclass, replace
from typing import Any

from sluicegate.activities.calls import Calls, handlers_own, number, stored_params
from sluicegate.activities.wire import Wire, current_wire
from sluicegate.admission.messages import Need, Outcome, Reading, Settle
from sluicegate.handlers.configured import Configured
from sluicegate.handlers.contract import (
    Context,
    Failed,
    ServerError,
    Submitted,
    Succeeded,
    Throttled,
)
from sluicegate.handlers.endings import outcome_of
from sluicegate.handlers.http.replies import UnreadableJob
from sluicegate.model.errors import InvalidTask
from sluicegate.model.limits import Limit
from sluicegate.model.records import ErrorCode
from sluicegate.model.units import parse_duration
from sluicegate.model.usage import parse_amount, parse_unit
from sluicegate.store.job_record import Call, Ending, SubmitReport, Tracking
from sluicegate.store.shapes import SubmitOrder

PREPARE_TIMEOUT = 600.0

_MOST_STATED = 8


@dataclass
class BilledCall:
    calls: Calls
    handler: Configured
    order: SubmitOrder
    call: Call
    ctx: Context
    wire: Wire
    misconfigured: bool = False
    """The provider does not know the submit's path or model."""

    async def prepare(self, params: object) -> Any:
        """Return what to submit, or the report of a call that can never be sent."""
        stored = stored_params(self.handler, params)
        try:
            async with asyncio.timeout(PREPARE_TIMEOUT):
                prepared = await handlers_own(self.handler.prepare(stored, self.ctx))
        except InvalidTask as error:
            prepared = Failed(str(error), code=ErrorCode.INVALID_REQUEST)
        if not isinstance(prepared, Failed):
            return prepared
        ending = await self.calls.ending(prepared, ErrorCode.REJECTED, self.call)
        return SubmitReport(settle=Settle(self.order.grant.id), ending=ending)

    async def send(self, prepared: object) -> SubmitReport:
        grant, started, sent_at = self.order.grant.id, time.monotonic(), self.calls.clock.earliest()
        current_wire.set(self.wire)
        try:
            try:
                async with asyncio.timeout(self.order.submit_timeout):
                    answer = await handlers_own(self.handler.submit(prepared, self.ctx))
            finally:
                current_wire.set(None)
                at = self.wire.close()
            rejected = isinstance(answer, Failed) and answer.usage is None and not answer.job_id
            seconds = time.monotonic() - started
            settle = Settle(grant, Outcome.ANSWERED, True, at, seconds, rejected=rejected)
            if isinstance(answer, Succeeded | Failed):
                self.misconfigured = isinstance(answer, Failed) and answer.misconfigured
                ctx = None if self.order.bundle else self.ctx  # A bundle saves its own files.
                ending = self.calls.ending(answer, ErrorCode.REJECTED, self.call, ctx)
                del answer
                report = self._ended(await ending, settle)
            elif isinstance(answer, Submitted):
                tracking = self.calls.tracking(answer, self.call, self.ctx)
                report = SubmitReport(settle=settle, tracking=tracking)
            else:
                raise TypeError("submit must return Submitted, Succeeded or Failed")
        except Exception as error:
            report = SubmitReport(settle=self._failed(error, Settle(grant, at=at)))
        report.sent_at = sent_at if report.settle.sent else None
        return report

    def stated(self) -> tuple[Reading, ...]:
        """The limits in the last reply that has any. A paid answer must not be lost over them."""
        try:
            replies = reversed(self.wire.headers)
            stated = next(filter(None, map(self.handler.limits_in, replies)), ())
            limits = (
                (Limit(parse_amount(s.amount), parse_duration(s.seconds), parse_unit(s.unit)), s)
                for s in stated[:_MOST_STATED]
            )
            return tuple(
                Reading(limit, None if s.remaining is None else parse_amount(s.remaining))
                for limit, s in limits
                if limit.amount and limit.seconds
            )
        except Exception as error:
            self.calls.complain(self.ctx.task_id, "its stated limits are of no use", error)
            return ()

    def _ended(self, ending: Ending, settle: Settle) -> SubmitReport:
        if not ending.links:
            return SubmitReport(settle=settle, ending=ending)
        # From here on it is a job whose polls have only its files to save.
        sent = self.calls.clock.earliest() - settle.seconds
        tracking = Tracking(job_id=ending.job_id or "", submitted=sent)
        tracking.save_first(ending)
        return SubmitReport(settle=settle, tracking=tracking)

    def _failed(self, error: Exception, settle: Settle) -> Settle:
        wire, order, outcome = self.wire, self.order, outcome_of(error)
        if wire.refused and not wire.began:
            return Settle(settle.grant)
        if outcome is Outcome.UNKNOWN and wire.requested and not wire.began:
            outcome = Outcome.UNREACHABLE
        if isinstance(error, TimeoutError):
            error = TimeoutError(f"no answer within {order.submit_timeout:g} s")
        # A reply of 2xx has probably bought a job, and a task can be looked up only a few times.
        findable = (
            outcome is Outcome.UNKNOWN
            and order.job.settled_by == "find"
            and order.grant.entry.lane.need is Need.SUBMIT
            and not isinstance(error, UnreadableJob)
        )
        what = f"submit {outcome.replace('_', ' ')}"
        asked_wait = error.retry_after if isinstance(error, Throttled | ServerError) else None
        if outcome is Outcome.THROTTLED:
            wire.guard.route.hold(wire.guard.lane, number(asked_wait) or 1)
        return replace(
            settle,
            harmless=findable or outcome is Outcome.UNREACHABLE,
            outcome=outcome,
            sent=outcome is not Outcome.UNREACHABLE,
            reason=self.calls.complain(self.ctx.task_id, what, error),
            retry_after=number(asked_wait),
        )
