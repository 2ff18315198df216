"""A task's life: wait until due, get a grant, submit once, track the job, release."""

from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from temporalio import workflow

from sluicegate.activities.tasks import TaskActivities
from sluicegate.admission.messages import (
    Entry,
    Grant,
    Lane,
    Need,
    Outcome,
    Refusal,
    Release,
    Settle,
    Ticket,
)
from sluicegate.model.errors import describe_invalid
from sluicegate.model.records import ErrorCode, Status, TaskError, TaskSpec, TaskSummary
from sluicegate.store.jobs import created_ms, with_report
from sluicegate.store.names import TASK_WORKFLOW
from sluicegate.store.shapes import (
    SUMMARY_MEMO,
    Call,
    Carried,
    CheckOrder,
    Ending,
    HandOver,
    JobRecord,
    Plan,
    Report,
    SubmitOrder,
    TaskOutcome,
    Tracking,
    TrackOrder,
    Waiting,
)
from sluicegate.store.tasks import show_tracking
from sluicegate.workflows.attempt import SubmitSignals, attempt
from sluicegate.workflows.common import (
    UNTIL_DONE,
    cancel_requested,
    history_is_long,
    names,
    start_tracking,
    uninterrupted,
)
from sluicegate.workflows.display import Display, utc
from sluicegate.workflows.on_final import start_on_final
from sluicegate.workflows.seat import Seat

_SUSPECT_AFTER = 6
"""Setbacks after which a task may itself be the cause: it backs off and lets others by."""
_LONGEST_BACKOFF = 60
_RESENDS = 10
_NEWS = 8
"""Changes of a job that reach history. Later ones are read from the heartbeat."""
_SETBACK_CODES = {
    Outcome.THROTTLED: ErrorCode.THROTTLED,
    Outcome.ACCOUNT_REJECTED: ErrorCode.ACCOUNT_REJECTED,
    Outcome.UNKNOWN: ErrorCode.SUBMIT_UNKNOWN,
}


class _Ended(Exception):
    def __init__(self, ending: Ending) -> None:
        self.ending = ending


@workflow.defn(name=TASK_WORKFLOW)
class TaskWorkflow:
    _plan: Plan

    @workflow.init
    def __init__(self, request: Any = None, *more: Any) -> None:
        """Plain Temporal clients may send anything, and a mistake must fail the task, not hang."""
        info = workflow.info()
        self._request = request
        self._problem: str | None = None
        spec, self._carried = TaskSpec.model_construct(handler=""), Carried()
        try:
            spec = TaskSpec.model_validate(request)
            if more and isinstance(more[0], dict) and "version" in more[0]:
                self._carried = Carried.model_validate(more[0])
            elif more:
                self._problem = "a task takes one input"
        except ValidationError as error:
            self._problem = f"the task's input is not valid: {describe_invalid(error)}"
        self._spec = spec

        created = self._carried.created or info.workflow_start_time.timestamp()
        self._due = max(created + (spec.delay or 0), spec.at.timestamp() if spec.at else 0)
        self._deadline = None if spec.timeout is None else created + spec.timeout
        self._summary = TaskSummary.of(spec, names().task_id(info.workflow_id), utc(created))
        self._display = Display(self._summary, self._carried.earlier)
        due = round(self._due * 1000)
        self._seat = Seat(
            Ticket(
                -spec.priority,
                due,
                created_ms(self._summary),
                self._summary.id,
                self._carried.attempt,
            )
        )
        self._ask_after = 0.0
        self._pause_unseen = False
        self._custody: JobRecord | None = None
        """Set while there may be a job, whose slot is then ours to account for."""
        self._signals = SubmitSignals()
        self._settle: Settle | None = None
        """Of the submit that made the job. It has told admission itself, unless its worker died."""
        self._job_released = False

    @workflow.run
    async def run(self, request: Any = None, *more: Any) -> TaskOutcome:
        return self._display.close(await uninterrupted(self._live()))

    @workflow.signal(description="Hold this task before its submit.")
    def pause(self, *_: Any) -> None:
        self._carried.paused = self._pause_unseen = True

    @workflow.signal(description="Let a paused task go on.")
    def resume(self, *_: Any) -> None:
        self._carried.paused = False

    @workflow.signal
    def grant(self, grant: Grant, provider: str) -> None:
        # A task without a plan must be able to return it, too.
        self._seat.provider = self._seat.provider or provider
        self._seat.receive(grant)

    @workflow.signal
    def refusal(self, refusal: Refusal) -> None:
        self._seat.receive(refusal)

    @workflow.signal
    def report(self, report: Report) -> None:
        self._signals.reports[report.settle.grant] = report

    @workflow.signal
    def sending(self, grant: str) -> None:
        self._signals.sending.add(grant)

    @workflow.query(description="What the task waits for.")
    def waiting(self) -> Waiting:
        return self._display.waiting

    async def _live(self) -> Ending:
        try:
            await self._check()
            earlier = self._carried.earlier
            custody = await (self._take_back(earlier) if earlier else self._buy_job())
            ending = await self._track(custody)
        except _Ended as end:
            ending = end.ending
        await self._leave(ending)
        return ending

    async def _check(self) -> None:
        """Have a worker that knows the handler check the task, however it was started."""
        carried = self._carried
        waits = carried.earlier or carried.paused or workflow.time() < self._due
        self._seat.return_strays()
        order = CheckOrder(
            spec=None if self._problem else self._spec,
            created=self._summary.created_at,
            vouched=SUMMARY_MEMO in workflow.memo(),
            entry=None if waits or self._must_stop() else self._entry(self._need()),
        )
        verdict = await workflow.execute_local_activity_method(
            TaskActivities.check, order, summary="Check the task", **UNTIL_DONE
        )
        self._seat.in_line = bool(order.entry and verdict.plan)
        if verdict.on_final:
            await start_on_final(self._summary.id)
        if not (self._problem or verdict.problem or verdict.plan):
            self._display.publish(None)
            self._display.say("no_worker", "waiting for a worker that has its handler")
            queue = names().handler_queue(self._spec.handler)
            order.entry = None
            checking = workflow.start_activity_method(
                TaskActivities.check, order, task_queue=queue, **UNTIL_DONE
            )
            await self._wait(checking.done)
            verdict = checking.result()
        if verdict.plan is None:
            problem = self._problem or verdict.problem or ""
            raise _Ended(Ending.because(Status.FAILED, ErrorCode.INVALID_REQUEST, problem))
        self._plan = verdict.plan
        self._summary.provider = self._seat.provider = self._display.provider = self._plan.provider

    # Before the job.

    async def _buy_job(self) -> JobRecord:
        resends = 0
        while True:
            need = self._need()
            grant = await self._admission(need)
            custody = self._custody = self._custody or self._take(grant)
            custody.attempt = grant.id
            report = await self._submit(custody, grant)
            if need is Need.RESEND and (end := report.ending) and end.error and not end.job_id:
                self._summary.error = end.error  # which says nothing about the first request
                raise self._unknown()
            if report.tracking or report.ending:
                custody.tracking, custody.ending = report.tracking, report.ending
                return custody

            self._note_setback(report.settle)
            if report.certain and need is not Need.RESEND:
                self._seat.mail.append(Release(custody.grant))
                self._custody, self._summary.status = None, Status.PENDING_SUBMIT
                continue
            resends += report.settle.sent or report.settle.outcome is not Outcome.UNUSED
            if not self._plan.idempotent or resends > _RESENDS:
                raise self._unknown()

    def _need(self) -> Need:
        if self._custody:
            return Need.RESEND
        return Need.RETRY if self._carried.setbacks >= _SUSPECT_AFTER else Need.SUBMIT

    def _entry(self, need: Need) -> Entry:
        spec = self._spec
        lane = Lane(spec.tenant or "", spec.account or "", spec.handler, need)
        return Entry(lane, self._seat.ticket)

    async def _admission(self, need: Need) -> Grant:
        seat, display = self._seat, self._display
        while True:
            display.publish(self._custody)
            if not seat.in_line:
                await self._wait_until_ready()
                if history_is_long() and self._custody is None:
                    await self._continue_as_new()
                seat.return_strays()
            entry = self._entry(need)
            display.say("in_line", "waiting for its provider's grant", None, entry)
            answer = await seat.ask(entry, self._plan.max_waiting, self._must_stop, self._deadline)
            if isinstance(answer, Grant):
                display.count_grant(workflow.time() - self._due)
                return answer
            if answer and not answer.ask_again:
                raise _Ended(Ending.because(Status.FAILED, ErrorCode.BACKLOG_FULL, answer.reason))
            if answer:
                self._ask_after = workflow.time() + workflow.random().uniform(30, 90)

    async def _wait_until_ready(self) -> None:
        carried, say = self._carried, self._display.say
        while True:
            self._pause_unseen = False
            self._end_if_interrupted()
            if carried.paused:
                say("task_paused", "held by the signal `pause`, until `resume`")
                await self._wait(lambda: not carried.paused)
            elif workflow.time() < self._due:
                say("delayed", "not yet due", self._due)
                await self._wait(lambda: carried.paused, self._due)
            elif workflow.time() < self._ask_after:
                say("backing_off", "backing off before it asks again", self._ask_after)
                await self._wait(lambda: carried.paused, self._ask_after)
            else:
                return

    async def _wait(self, condition: Callable[[], object], until: float | None = None) -> None:
        """Wait, but end the task if it is cancelled or its deadline passes."""
        time = min((time for time in (until, self._deadline) if time), default=None)
        summary = "Until the deadline" if time == self._deadline else "Until the task is due"
        await self._seat.wait(lambda: condition() or cancel_requested(), time, summary)
        self._end_if_interrupted()

    def _must_stop(self) -> bool:
        return self._pause_unseen or cancel_requested() or self._overdue()

    def _overdue(self) -> bool:
        return self._deadline is not None and workflow.time() >= self._deadline

    def _end_if_interrupted(self) -> None:
        if cancel_requested() or self._overdue():
            raise self._unknown() if self._custody else self._interrupted()

    async def _continue_as_new(self) -> None:
        await self._seat.flush()
        if not cancel_requested():
            carried = self._carried
            carried.created = self._summary.created_at.timestamp()
            carried.attempt, carried.idempotency_key = self._seat.ticket.attempt, self._key()
            workflow.continue_as_new(args=[self._request, carried])

    def _key(self) -> str:
        return self._carried.idempotency_key or workflow.info().first_execution_run_id

    def _take(self, grant: Grant) -> JobRecord:
        spec, plan = self._spec, self._plan
        call = Call(
            task_id=self._summary.id,
            handler=spec.handler,
            provider=plan.provider,
            account=spec.account,
            tenant=spec.tenant,
            idempotency_key=self._key(),
            metadata=spec.metadata,
        )
        return JobRecord(
            call=call,
            grant=grant.id,
            attempt=grant.id,
            # Should the task be terminated now, its request may still be under way.
            unknown_hold=grant.unknown_hold + plan.submit_timeout,
            job_timeout=plan.job_timeout,
        )

    async def _submit(self, custody: JobRecord, grant: Grant) -> Report:
        self._summary.status = Status.SUBMITTING
        self._display.publish(custody)
        self._display.say("submitting", "its request is being sent to the provider")
        order = SubmitOrder(
            custody=custody,
            grant=grant,
            params=self._spec.params,
            submit_timeout=self._plan.submit_timeout,
            deadline=self._deadline,
        )
        report = await attempt(order, self._seat, self._signals, self._must_stop)
        if report.tracking:
            self._settle = report.settle
        else:
            self._seat.mail.append(report.settle)
        self._display.count_submit(report.settle.outcome)
        if report.settle.outcome is Outcome.ANSWERED or not report.certain:
            self._summary.submitted_at = utc(report.settle.at or workflow.time())
            custody.unknown_hold = grant.unknown_hold
        return report

    def _note_setback(self, settle: Settle) -> None:
        if settle.reason or settle.outcome is not Outcome.UNUSED:
            code = _SETBACK_CODES.get(settle.outcome, ErrorCode.NOT_SENT)
            self._summary.error = TaskError(code=code, message=settle.reason)
        if settle.outcome is Outcome.UNUSED:
            return
        carried = self._carried
        own_fault = settle.outcome in (Outcome.NOT_SENT, Outcome.UNKNOWN)
        carried.setbacks = max(carried.setbacks + 1, _SUSPECT_AFTER if own_fault else 0)
        if (beyond := carried.setbacks - _SUSPECT_AFTER) >= 0:
            self._ask_after = workflow.time() + min(2 ** min(beyond, 10), _LONGEST_BACKOFF)

    async def _take_back(self, earlier: JobRecord) -> JobRecord:
        """Go on with the job of an earlier run, instead of buying another."""
        if earlier.tracking:
            self._show(earlier.tracking)
            self._summary.status = Status.PENDING_SUBMIT
        if earlier.ending is None:
            self._custody = self._take(await self._admission(Need.TRACK))
            self._custody.tracking = earlier.tracking
            self._summary.status = Status.SUBMITTED
            self._display.publish(self._custody)
        await workflow.execute_activity_method(
            TaskActivities.take_back, earlier.grant, summary="Take the job back", **UNTIL_DONE
        )
        self._display.earlier = None
        if earlier.ending:
            raise _Ended(earlier.ending)
        assert self._custody is not None
        return self._custody

    # With the job.

    async def _track(self, custody: JobRecord) -> Ending:
        deadline = self._deadline or workflow.time() + custody.job_timeout
        news = 0
        while custody.ending is None:
            assert custody.tracking is not None
            self._show(custody.tracking)
            if cancel_requested():
                raise self._interrupted()
            self._display.publish(custody)
            self._display.say("running", "its job is being polled")
            news += 1
            order = TrackOrder(
                call=custody.call,
                grant=custody.grant,
                settle=self._settle,
                tracking=custody.tracking,
                deadline=deadline,
                report_news=news <= _NEWS,
            )
            polling = start_tracking(order)
            await self._seat.wait(lambda: polling.done() or cancel_requested())  # noqa: B023
            if polling.done():
                tracked = polling.result()
                custody.tracking, custody.ending = tracked.tracking, tracked.ending
                self._job_released = tracked.released
                if tracked.overdue:
                    self._show(tracked.tracking)
                    raise self._interrupted()
        return custody.ending

    def _show(self, tracking: Tracking) -> None:
        show_tracking(self._summary, tracking)
        self._summary.submitted_at = self._summary.submitted_at or utc(tracking.submitted)

    # The end.

    def _interrupted(self) -> _Ended:
        if cancel_requested():
            return _Ended(
                Ending.because(Status.CANCELED, ErrorCode.CANCELED, "the task was cancelled")
            )
        stage = "its job ended" if self._summary.job_id else "it could be submitted"
        last = f" (last error: {self._summary.error.message})" if self._summary.error else ""
        message = f"the deadline passed before {stage}{last}"
        return _Ended(Ending.because(Status.TRACKING_TIMED_OUT, ErrorCode.DEADLINE, message))

    def _unknown(self) -> _Ended:
        cause = self._summary.error.message if self._summary.error else "no answer"
        message = f"the submit may have created a job ({cause}); ask the provider, then resolve"
        return _Ended(Ending.because(Status.SUBMIT_UNKNOWN, ErrorCode.SUBMIT_UNKNOWN, message))

    async def _leave(self, ending: Ending) -> None:
        """Free the tenant's slot, and the job's too unless the job may still be alive."""
        custody = self._custody
        # First, so that a task whose job goes on is final before its tenant's slot is reused.
        self._display.end(ending, None if custody and custody.ending else custody)
        if self._settle and not self._job_released:
            self._seat.mail.append(self._settle)
        if custody and custody.ending:
            if custody.call.tenant or not self._job_released:
                self._seat.mail.append(Release(custody.grant))
        elif custody:
            await self._hand_over(custody, ending)
            self._seat.mail.append(Release(custody.grant, job=False))
        await self._seat.flush()
        while custody and not custody.tracking and not custody.ending and self._signals.reports:
            custody = with_report(custody, self._signals.reports.popitem()[1])
            await self._hand_over(custody, ending)

    async def _hand_over(self, custody: JobRecord, ending: Ending) -> None:
        await self._seat.flush()
        await workflow.execute_activity_method(
            TaskActivities.hand_over,
            HandOver(custody=custody, cancel=ending.status is not Status.SUBMIT_UNKNOWN),
            summary="Leave the job's slot to a job workflow",
            **UNTIL_DONE,
        )
