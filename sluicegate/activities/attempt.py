"""One use of a grant: all that comes before the billed call, and then that call."""

import asyncio
import time
from dataclasses import replace
from functools import cached_property

import httpx

from sluicegate.activities.billed import BilledCall
from sluicegate.activities.calls import Calls, handlers_own, unless_stopped
from sluicegate.activities.guard import GrantUnusable, Guard
from sluicegate.activities.keeping import Keeper
from sluicegate.activities.policy import Policy
from sluicegate.activities.wire import Wire
from sluicegate.admission.messages import POOL, Need, Outcome, Sent, Settle
from sluicegate.handlers.configured import Configured
from sluicegate.handlers.contract import AccountRejected, Context, NotSent
from sluicegate.model.errors import InvalidTask
from sluicegate.model.records import Record, Status
from sluicegate.model.units import utc
from sluicegate.store.job_record import Ending, SubmitReport
from sluicegate.store.shapes import PolicyOrder, SubmitOrder

_PROBE_TIMEOUT = 10.0
_PROBES_TRUSTED = 600.0
"""Some providers always fail a request about a made-up job, so now and then a task tries too."""


class Attempt:
    def __init__(
        self,
        calls: Calls,
        http: httpx.AsyncClient,
        policy: Policy,
        keeper: Keeper,
        order: SubmitOrder,
        guard: Guard,
    ) -> None:
        self.misconfigured: str | None = None
        """The provider's words, if it does not know the submit's path or model."""
        self._calls = calls
        self._http = http
        self._policy = policy
        self._keeper = keeper
        self._order = order
        self._guard = guard
        self._call = order.job.call
        self._unused = Settle(order.grant.id)

    @cached_property
    def _handler(self) -> Configured:
        return self._calls.catalog.for_call(self._call)

    async def run(self) -> SubmitReport:
        try:
            self._check_account()
            with self._guard.getting_ready():
                ctx = self._calls.context(self._call, self._http)
                if self._order.grant.probe and (down := await self._probe(ctx)):
                    return SubmitReport(settle=down)
                return await self._use_grant(ctx)
        except GrantUnusable:
            return SubmitReport(settle=self._unused)
        except Exception as error:
            if self._guard.checkpoints.is_sending:  # Only Temporal's record can say what has left.
                raise
            return self._not_sent(error)

    async def _use_grant(self, ctx: Context) -> SubmitReport:
        guard, order = self._guard, self._order
        if found := await self._job_from_before_restore(ctx):
            return found

        def arrived(at: float | None) -> None:
            guard.outbox.hint(self._call.provider, Sent(order.grant.id, at))

        wire = Wire(guard, arrived, traced=self._handler.single_request)
        billed = BilledCall(self._calls, self._handler, order, self._call, ctx, wire)
        preparing = await unless_stopped(billed.prepare(order.params), guard.withdrawn)
        if not preparing.done():
            raise GrantUnusable
        if isinstance(prepared := preparing.result(), SubmitReport):
            return prepared
        if held := await self._ask_policy():
            return held
        await guard.wait()
        report = await billed.send(prepared)
        report.settle = replace(report.settle, stated=billed.stated())
        if billed.misconfigured and report.ending and report.ending.error:
            self.misconfigured = report.ending.error.message
        return report

    def _not_sent(self, error: Exception) -> SubmitReport:
        reason = self._calls.complain(self._call.task_id, "not sent", error)
        return SubmitReport(settle=replace(self._unused, outcome=Outcome.NOT_SENT, reason=reason))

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
        failing, handler = self._guard.route.failed_probes, self._call.handler
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT):
                await handlers_own(self._handler.probe(ctx))
        except Exception as error:
            now = time.monotonic()
            first, last = failing.get(handler, (now, now))
            if now > last + _PROBES_TRUSTED:  # That was another outage.
                first = now
            failing[handler] = first, now
            if now < first + _PROBES_TRUSTED:
                refused = isinstance(error, AccountRejected)
                return replace(
                    self._unused,
                    outcome=Outcome.ACCOUNT_REJECTED if refused else Outcome.UNREACHABLE,
                    reason=self._calls.complain(self._call.task_id, "not sent", error),
                    harmless=not refused,
                )
        failing.pop(handler, None)
        return None

    async def _job_from_before_restore(self, ctx: Context) -> SubmitReport | None:
        """A look-up that fails counts as not sent, so the task asks again and never guesses."""
        if not (self._calls.catalog.config.restored and self._handler.can_find):
            return None
        job = await self._calls.find(self._call, self._order.params, ctx)
        if job is None or job.job_id in self._order.earlier_jobs:
            return None
        return SubmitReport(settle=replace(self._unused, outcome=Outcome.ANSWERED), tracking=job)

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
