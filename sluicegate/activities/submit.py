"""The billed call: made at most once per grant, and its answer never dropped."""

import asyncio
import json
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import httpx
from pydantic import ValidationError
from temporalio import activity
from temporalio.client import WorkflowExecutionStatus

from sluicegate.activities.calls import Calls, number, unless_stopped
from sluicegate.activities.guard import (
    GrantUnusable,
    Guard,
    Route,
    attach_guard,
    current_guard,
)
from sluicegate.activities.outbox import Outbox
from sluicegate.activities.track import poll_delay
from sluicegate.admission.messages import Outcome, Settle
from sluicegate.handlers.connections import http_client
from sluicegate.handlers.contract import (
    AccountRejected,
    Context,
    Failed,
    Handler,
    NotSent,
    Submitted,
    Succeeded,
    Throttled,
)
from sluicegate.handlers.credentials import mask
from sluicegate.model.errors import InvalidTask, describe_invalid
from sluicegate.model.logs import log
from sluicegate.model.records import ErrorCode
from sluicegate.store.deployment import describe, unless_missing
from sluicegate.store.jobs import SUBMIT_ACTIVITY, hand_over, with_report
from sluicegate.store.retries import persistently
from sluicegate.store.shapes import HandOver, Report, SubmitOrder, Tracking

PREPARE_TIMEOUT = 600.0

_NEVER_CONNECTED = (
    httpx.ConnectError,
    httpx.ConnectTimeout,
    httpx.PoolTimeout,
    httpx.ProxyError,
    httpx.UnsupportedProtocol,
)


class Submits:
    def __init__(self, calls: Calls, outbox: Outbox) -> None:
        self._calls = calls
        self._outbox = outbox
        self._routes = {name: Route(p.rate_margin) for name, p in calls.catalog.providers.items()}
        self.http = http_client(
            timeout=httpx.Timeout(None, connect=10),
            # A connection that the provider closes as we reuse it makes an outcome unknown.
            limits=httpx.Limits(max_connections=None, keepalive_expiry=1),
            event_hooks={"request": [attach_guard]},
        )

    @activity.defn(name=SUBMIT_ACTIVITY)
    async def submit(self, order: SubmitOrder) -> Report:
        call = order.custody.call
        handler = self._calls.catalog.handlers[call.handler]
        route = self._routes.get(call.provider) or Route(0)
        guard = Guard(
            order,
            self._calls.deployment,
            self._calls.clock,
            self._outbox,
            route,
            handler.single_request,
        )
        with self._calls.running(guard.heartbeat_details):
            self._outbox.tighten_clock(call.provider)
            # Cancellation stops a request that has not left, and never one that has.
            work = asyncio.create_task(self._attempt_and_report(order, handler, guard, route))
            while not work.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.shield(work)
                guard.withdrawn.set()
        work.result()
        activity.raise_complete_async()

    async def _attempt_and_report(
        self, order: SubmitOrder, handler: Handler[Any], guard: Guard, route: Route
    ) -> None:
        report = await self._attempt(order, handler, guard)
        call, settle = order.custody.call, report.settle
        if job := report.tracking:
            log.info("task %s: job %r", call.task_id, job.job_id, extra={"task_id": call.task_id})
        if settle.outcome is Outcome.THROTTLED:
            route.hold(call.account, settle.retry_after or 1)
        if settle.outcome is Outcome.ANSWERED:  # ahead of the task, which may be slow to run
            self._outbox.hint(call.provider, settle)
        await self._report(order, guard, report)

    async def _attempt(self, order: SubmitOrder, handler: Handler[Any], guard: Guard) -> Report:
        calls, call, unused = self._calls, order.custody.call, Settle(order.grant.id)
        try:
            ctx = calls.context(call, self.http)
            preparing = await unless_stopped(_prepare(handler, order.params, ctx), guard.withdrawn)
            if not preparing.done():
                raise GrantUnusable
            params = preparing.result()
            if isinstance(params, Failed):
                return Report(settle=unused, ending=await calls.ending(params, ErrorCode.REJECTED))
            await guard.wait()
        except GrantUnusable:
            return Report(settle=unused)
        except Exception as error:
            reason = calls.complain(call, "not sent", error)
            return Report(settle=replace(unused, outcome=Outcome.NOT_SENT, reason=reason))

        current_guard.set(guard)
        started = time.monotonic()
        try:
            try:
                async with asyncio.timeout(order.submit_timeout):
                    answer = await handler.submit(params, ctx)
            finally:
                guard.close()
                sent = replace(unused, sent=True, at=guard.time())
            sent = replace(sent, outcome=Outcome.ANSWERED, seconds=time.monotonic() - started)
            return await self._answered(handler, ctx, answer, sent)
        except Exception as error:
            outcome = _classify(error, guard, handler)
            if outcome is Outcome.UNUSED:
                return Report(settle=unused)
            if isinstance(error, TimeoutError):
                error = TimeoutError(f"no answer within {order.submit_timeout:g} s")
            settle = replace(
                sent,
                outcome=outcome,
                sent=outcome is not Outcome.UNREACHABLE,
                reason=calls.complain(call, f"submit {outcome.replace('_', ' ')}", error),
                retry_after=number(error.retry_after) if isinstance(error, Throttled) else None,
            )
            return Report(settle=settle)

    async def _answered(
        self, handler: Handler[Any], ctx: Context, answer: object, settle: Settle
    ) -> Report:
        calls = self._calls
        if isinstance(answer, Succeeded | Failed):
            return Report(settle=settle, ending=await calls.ending(answer, ErrorCode.REJECTED))
        if not isinstance(answer, Submitted) or answer.job_id in (None, ""):
            raise TypeError("submit must return Succeeded, Failed, or Submitted with a job id")
        now = calls.clock.earliest()
        tracking = Tracking(
            job_id=mask(str(answer.job_id), ctx.api_key),
            state=calls.state(answer.state or {}, ctx),
            submitted=now,
            next_poll=now + poll_delay(handler, 0, number(answer.retry_after)),
            provider_status=calls.label(answer.provider_status),
        )
        return Report(settle=settle, tracking=tracking)

    async def _report(self, order: SubmitOrder, guard: Guard, report: Report) -> None:
        """Get the answer into Temporal, however long it is away. The SDK would give up."""
        deployment, info = self._calls.deployment, activity.info()
        with unless_missing():
            return await persistently(
                "record the answer to a submit", partial(guard.pending.complete, report)
            )
        # The activity has timed out. The task waits a while for this signal.
        task = deployment.task(order.custody.call.task_id, info.workflow_run_id)
        with unless_missing():
            return await persistently(
                "record the answer to a submit", partial(task.signal, "report", report)
            )
        # The task has ended. Its job workflow holds the slot, and keeps the job's id.
        run = await persistently("record the answer to a submit", partial(describe, task))
        unwanted = run is None or run.status != WorkflowExecutionStatus.FAILED
        late = HandOver(custody=with_report(order.custody, report), cancel=unwanted)
        return await persistently(
            "record the answer to a submit", partial(hand_over, deployment, late)
        )


async def _prepare(handler: Handler[Any], stored: object, ctx: Context) -> Any:
    """Return what to submit, or `Failed` if the task can never be sent."""
    try:
        params = handler.params_model.model_validate_json(json.dumps(stored), by_name=True)
    except ValidationError as error:
        # It passed when the task started, so this deploy is at fault, and the next may not be.
        raise NotSent(describe_invalid(error, "params")) from None
    try:
        async with asyncio.timeout(PREPARE_TIMEOUT):
            return await handler.prepare(params, ctx)
    except InvalidTask as error:
        return Failed(str(error), code=ErrorCode.INVALID_REQUEST)


def _classify(error: Exception, guard: Guard, handler: Handler[Any]) -> Outcome:
    if guard.refused and not guard.began:
        return Outcome.UNUSED
    if isinstance(error, Throttled):
        return Outcome.THROTTLED
    if isinstance(error, AccountRejected):
        return Outcome.ACCOUNT_REJECTED
    if isinstance(error, NotSent):
        return Outcome.NOT_SENT
    unwritten = guard.requested and not guard.began
    if unwritten and (handler.single_request or isinstance(error, _NEVER_CONNECTED)):
        return Outcome.UNREACHABLE
    return Outcome.UNKNOWN
