"""One use of a grant: the billed call, and what its outcome says about a job."""

import asyncio
import time
from dataclasses import replace
from typing import Any

import httpx

from sluicegate.activities.calls import Calls, handlers_own, number, stored_params, unless_stopped
from sluicegate.activities.guard import GrantUnusable, Guard, current_guard, reply_headers
from sluicegate.activities.policy import Policy
from sluicegate.admission.messages import POOL, Need, Outcome, Reading, Settle
from sluicegate.handlers.contract import (
    AccountRejected,
    Context,
    Failed,
    NotSent,
    ServerError,
    Submitted,
    Succeeded,
    Throttled,
)
from sluicegate.handlers.http.replies import UnreadableJob
from sluicegate.model.errors import InvalidTask
from sluicegate.model.limits import Limit
from sluicegate.model.records import ErrorCode, Record, Status
from sluicegate.model.units import parse_duration, utc
from sluicegate.model.usage import parse_amount, parse_unit
from sluicegate.store.job_record import Ending, SubmitReport
from sluicegate.store.shapes import PolicyOrder, SubmitOrder

PREPARE_TIMEOUT = 600.0

_MOST_STATED = 8
_PROBE_TIMEOUT = 10.0
_PROBES_TRUSTED = 600.0
"""Some providers always fail a request about a made-up job, so now and then a task tries too."""


class Attempt:
    def __init__(
        self,
        calls: Calls,
        http: httpx.AsyncClient,
        policy: Policy,
        order: SubmitOrder,
        guard: Guard,
    ) -> None:
        self.misconfigured = False
        """The provider does not know the submit's path or model."""
        self._calls = calls
        self._http = http
        self._policy = policy
        self._order = order
        self._guard = guard
        self._call = order.job.call
        self._handler = calls.catalog.for_call(self._call)
        self._unused = Settle(order.grant.id)

    async def run(self) -> SubmitReport:
        calls, guard, unused = self._calls, self._guard, self._unused
        try:
            self._check_account()
            with guard.getting_ready():
                ctx = calls.context(self._call, self._http)
                if self._order.grant.probe and (down := await self._probe(ctx)):
                    return SubmitReport(settle=down)
                if found := await self._job_from_before_restore(ctx):
                    return found
                preparing = await unless_stopped(self._prepare(ctx), guard.withdrawn)
                if not preparing.done():
                    raise GrantUnusable
                if isinstance(params := preparing.result(), Failed):
                    ending = await calls.ending(params, ErrorCode.REJECTED, self._call)
                    return SubmitReport(settle=unused, ending=ending)
                if held := await self._ask_policy():
                    return held
            await guard.wait()
        except GrantUnusable:
            return SubmitReport(settle=unused)
        except Exception as error:
            reason = calls.complain(self._call.task_id, "not sent", error)
            return SubmitReport(settle=replace(unused, outcome=Outcome.NOT_SENT, reason=reason))
        sent_at = calls.clock.earliest()
        report = await self._send(params, ctx)
        report.sent_at = sent_at if report.settle.sent else None
        return report

    def _check_account(self) -> None:
        """Send a task that names no account only with one that it may use."""
        lane = self._order.grant.entry.lane
        wanted = self._order.any_account
        # A resend keeps its account, or it could pay twice. Only a retry's waits for the pool.
        retried = self._call.purchase != self._order.job.grant
        if not wanted or (lane.need is Need.RESEND and not retried):
            return
        if wanted not in (POOL, self._call.account):
            # A retried task first joins the whole pool's line. It now asks for its own account.
            raise GrantUnusable
        try:
            self._calls.catalog.check_pooled(self._call)
        except InvalidTask as error:
            raise NotSent(str(error)) from None

    async def _probe(self, ctx: Context) -> Settle | None:
        """The outcome of the attempt, if a request that costs nothing shows it to be hopeless."""
        since, handler = self._guard.route.probes_failed_since, self._call.handler
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT):
                await handlers_own(self._handler.probe(ctx))
        except Exception as error:
            if time.monotonic() < since.setdefault(handler, time.monotonic()) + _PROBES_TRUSTED:
                refused = isinstance(error, AccountRejected)
                return replace(
                    self._unused,
                    outcome=Outcome.ACCOUNT_REJECTED if refused else Outcome.UNREACHABLE,
                    reason=self._calls.complain(self._call.task_id, "not sent", error),
                    harmless=not refused,
                )
        since.pop(handler, None)
        return None

    async def _job_from_before_restore(self, ctx: Context) -> SubmitReport | None:
        """A look-up that fails counts as not sent, so the task asks again and never guesses."""
        if not (self._calls.catalog.config.restored and self._handler.can_find):
            return None
        job = await self._calls.find(self._call, self._order.params, ctx)
        if job is None or job.job_id in self._order.earlier_jobs:
            return None
        return SubmitReport(settle=replace(self._unused, outcome=Outcome.ANSWERED), tracking=job)

    async def _prepare(self, ctx: Context) -> Any:
        """Return what to submit, or `Failed` if the task can never be sent."""
        params = stored_params(self._handler, self._order.params)
        try:
            async with asyncio.timeout(PREPARE_TIMEOUT):
                return await handlers_own(self._handler.prepare(params, ctx))
        except InvalidTask as error:
            return Failed(str(error), code=ErrorCode.INVALID_REQUEST)

    async def _ask_policy(self) -> SubmitReport | None:
        """The report of an attempt that the policy stops. A resend is past its say."""
        order, (lane, ticket) = self._order, self._order.grant.entry
        if lane.need is Need.RESEND or not self._calls.catalog.config.policy:
            return None
        task = Record(
            **self._call.model_dump(
                include={"handler", "provider", "account", "tenant", "metadata"}
            ),
            id=ticket.task,
            priority=-ticket.rank,
            status=Status.SUBMITTING,
            created_at=utc(ticket.created / 1000),
            params=order.params,
        )
        ruling = await self._policy.ask(PolicyOrder(task=task))
        if ruling.error is None:
            return None
        if ruling.wait is None:
            rejected = Ending(status=Status.FAILED, error=ruling.error)
            return SubmitReport(settle=self._unused, ending=rejected)
        return SubmitReport(settle=self._unused, held=ruling)

    async def _send(self, params: object, ctx: Context) -> SubmitReport:
        guard, started = self._guard, time.monotonic()
        # Only such a handler lets us stop its request, or infer that none has left.
        current_guard.set(guard if self._handler.single_request else None)
        reply_headers.set(headers := list[httpx.Headers]())
        try:
            try:
                async with asyncio.timeout(self._order.submit_timeout):
                    answer = await handlers_own(self._handler.submit(params, ctx))
            finally:
                current_guard.set(None)
                reply_headers.set(None)
                guard.close()
                sent = replace(self._unused, sent=True, at=guard.arrived_by())
                sent = replace(sent, stated=self._stated(headers))
            sent = replace(sent, outcome=Outcome.ANSWERED, seconds=time.monotonic() - started)
            return await self._answered(answer, ctx, sent)
        except Exception as error:
            return SubmitReport(settle=self._failed(error, sent))

    def _stated(self, replies: list[httpx.Headers]) -> tuple[Reading, ...]:
        """The limits in the last reply that has any. A paid answer must not be lost over them."""
        try:
            stated = next(filter(None, map(self._handler.limits_in, reversed(replies))), ())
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
            self._calls.complain(self._call.task_id, "its stated limits are of no use", error)
            return ()

    async def _answered(self, answer: object, ctx: Context, settle: Settle) -> SubmitReport:
        if isinstance(answer, Succeeded | Failed):
            ending = await self._calls.ending(answer, ErrorCode.REJECTED, self._call)
            self.misconfigured = isinstance(answer, Failed) and answer.misconfigured
            unbilled = isinstance(answer, Failed) and answer.usage is None and not answer.job_id
            return SubmitReport(settle=replace(settle, rejected=unbilled), ending=ending)
        if not isinstance(answer, Submitted):
            raise TypeError("submit must return Submitted, Succeeded or Failed")
        return SubmitReport(settle=settle, tracking=self._calls.tracking(answer, self._call, ctx))

    def _failed(self, error: Exception, sent: Settle) -> Settle:
        if (outcome := self._classify(error)) is Outcome.UNUSED:
            return self._unused
        if isinstance(error, TimeoutError):
            error = TimeoutError(f"no answer within {self._order.submit_timeout:g} s")
        # A reply of 2xx has probably bought a job, and a task can be looked up only a few times.
        findable = (
            outcome is Outcome.UNKNOWN
            and self._order.job.settled_by == "find"
            and self._order.grant.entry.lane.need is Need.SUBMIT
            and not isinstance(error, UnreadableJob)
        )
        return replace(
            sent,
            harmless=findable or outcome is Outcome.UNREACHABLE,
            outcome=outcome,
            sent=outcome is not Outcome.UNREACHABLE,
            reason=self._calls.complain(
                self._call.task_id, f"submit {outcome.replace('_', ' ')}", error
            ),
            retry_after=number(error.retry_after)
            if isinstance(error, Throttled | ServerError)
            else None,
        )

    def _classify(self, error: Exception) -> Outcome:
        guard = self._guard
        if guard.refused and not guard.began:
            return Outcome.UNUSED
        if isinstance(error, Throttled):
            return Outcome.THROTTLED
        if isinstance(error, AccountRejected):
            return Outcome.ACCOUNT_REJECTED
        if isinstance(error, ServerError):
            return Outcome.SERVER_ERROR
        if isinstance(error, NotSent):
            return Outcome.NOT_SENT
        return Outcome.UNREACHABLE if guard.requested and not guard.began else Outcome.UNKNOWN
