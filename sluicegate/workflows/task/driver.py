"""A task's workflow. It fills the machine's inbox and takes its steps, and decides nothing."""

import asyncio
from datetime import timedelta
from typing import Any, assert_never

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from sluicegate.activities.attempt import PREPARE_TIMEOUT
from sluicegate.activities.finals import Finals
from sluicegate.activities.lookups import Lookups
from sluicegate.activities.policy import POLICY_TIMEOUT, Policy
from sluicegate.activities.submit import Submits
from sluicegate.activities.tasks import TaskActivities
from sluicegate.admission.messages import Grant, Refusal
from sluicegate.store.job_record import Callback, SubmitReport
from sluicegate.store.names import TASK_WORKFLOW
from sluicegate.store.shapes import (
    BY_TENANT,
    DETAILS_MEMO,
    NOT_WAITING,
    SUMMARY_MEMO,
    Change,
    CheckOrder,
    Details,
    FindOrder,
    HandOver,
    Inheritance,
    PolicyOrder,
    SubmitOrder,
    TaskOutcome,
    TrackOrder,
    Waiting,
)
from sluicegate.workflows.calls import abandon, post, result_of, start_polling
from sluicegate.workflows.common import (
    UNTIL_DONE,
    cancel_requested,
    history_is_long,
    names,
    uninterrupted,
    wait_until,
)
from sluicegate.workflows.task.display import Display
from sluicegate.workflows.task.machine import Machine, Run, State
from sluicegate.workflows.task.steps import (
    ContinueAsNew,
    CountGrant,
    CountSubmit,
    Do,
    Step,
    TakeBack,
)
from sluicegate.workflows.task.transitions import Row, advance, next_row, wake_at


@workflow.defn(name=TASK_WORKFLOW)
class TaskWorkflow:
    @workflow.init
    def __init__(self, request: Any = None, *more: Any) -> None:
        info = workflow.info()
        run = Run(
            task_id=names().task_id(info.workflow_id),
            id=info.original_execution_run_id,
            started=info.workflow_start_time.timestamp(),
            inputs=(request, *more),
            vouched=SUMMARY_MEMO in workflow.memo(),
            details=workflow.memo_value(DETAILS_MEMO, Details(), type_hint=Details),
        )
        self._machine = Machine(run, workflow.random())
        self._inbox, self._place = self._machine.inbox, self._machine.place
        self._display = Display(self._machine)
        self._in_copied_past = info.run_id != run.id
        """A reset has made this run, and only the events that it copied have been seen so far."""
        self._activity: workflow.ActivityHandle[Any] | None = None

    @workflow.run
    async def run(self, request: Any = None, *more: Any) -> TaskOutcome:
        if self._in_copied_past:
            asyncio.create_task(self._await_present())  # noqa: RUF006 (the SDK keeps it)
        await uninterrupted(self._drive())
        return self._display.outcome()

    # Signals that people send take any arguments, since one too many would fail the workflow task.

    @workflow.signal(description="Hold this task before its submit.")
    def pause(self, *by: Any) -> None:
        self._inbox.pause(by_tenant=BY_TENANT in by)

    @workflow.signal(description="Let a paused task go on.")
    def resume(self, *by: Any) -> None:
        self._inbox.resume(by_tenant=BY_TENANT in by)

    @workflow.signal
    def grant(self, grant: Grant, provider: str) -> None:
        self._place.granted(grant, provider)

    @workflow.signal
    def refusal(self, refusal: Refusal) -> None:
        self._place.refused(refusal)

    @workflow.signal
    def report(self, report: SubmitReport) -> None:
        self._inbox.late_reports[report.settle.grant] = report

    @workflow.signal
    def sending(self, grant: str) -> None:
        self._inbox.sending.add(grant)

    @workflow.signal
    def slow(self) -> None:
        self._inbox.slow = True

    @workflow.signal
    def callback(self, callback: Callback) -> None:
        self._inbox.callbacks.append(callback)

    @workflow.update
    def change(self, change: Change) -> None:
        self._inbox.change |= change.model_dump()["fields"]

    @change.validator
    def _check_change(self, change: Change) -> None:
        if not self._machine.may_change(change.was, change.had_account):
            raise ApplicationError("the task no longer waits", type=NOT_WAITING)

    @workflow.query(description="What the task waits for.")
    def waiting(self) -> Waiting:
        return self._display.waiting()

    async def _drive(self) -> None:
        machine = self._machine
        while machine.state is not State.CLOSED:
            self._inbox.now = workflow.time()
            self._notice_reset()
            if row := self._next_row():
                for step in advance(machine, row):
                    await self._take(step)
            elif self._place.has_mail:
                await self._take(Do.FLUSH)
            else:
                self._display.explain()
                await wait_until(
                    lambda: self._next_row() or self._place.has_mail,
                    wake_at(machine),
                    "Until the wait is over" if machine.alarm else "Until the deadline",
                )

    def _next_row(self) -> Row | None:
        inbox = self._inbox
        inbox.clock = workflow.time()
        inbox.cancelled = cancel_requested() or self._machine.carried.cancelled
        inbox.history_is_long = history_is_long()
        if self._activity and self._activity.done():
            inbox.result, self._activity = result_of(self._activity), None
        if isinstance(inbox.result, Inheritance) and not inbox.cancelled:
            inbox.reset = inbox.result.asked_by != workflow.info().run_id
        return next_row(self._machine)

    async def _take(self, step: Step) -> None:
        own: dict[str, Any] = {"task_queue": names().work_queue, **UNTIL_DONE}
        match step:
            case Do.PUBLISH:
                self._display.publish()
            case Do.FLUSH:
                while self._place.has_mail:
                    await post(*self._place.take_mail())
            case CheckOrder() if self._machine.state is State.CHECKING:
                await self._open(step)
            case CheckOrder():
                self._activity = workflow.start_activity_method(
                    TaskActivities.check, step, task_queue=self._handler_queue(), **UNTIL_DONE
                )
            case PolicyOrder():
                self._activity = workflow.start_activity_method(
                    Policy.ask,
                    step,
                    task_queue=self._handler_queue(),
                    summary="Ask the policy",
                    start_to_close_timeout=timedelta(seconds=POLICY_TIMEOUT + 5),
                )
            case SubmitOrder():
                self._activity = self._submit(step)
            case Do.STOP_SUBMIT:
                assert self._activity is not None
                self._activity.cancel()
            case FindOrder():
                self._activity = self._find(step)
            case Do.STOP_ACTIVITY:
                if self._activity:
                    abandon(self._activity)
                self._activity = None
            case TrackOrder():
                self._activity = start_polling(step)
            case TakeBack(grant):
                await workflow.execute_activity_method(
                    TaskActivities.take_back, grant, summary="Take the job back", **own
                )
            case HandOver():
                summary = "Leave the job's slot to a job workflow"
                await workflow.execute_activity_method(
                    TaskActivities.hand_over, step, summary=summary, **own
                )
            case Do.INHERIT:
                self._machine.announces = await workflow.execute_local_activity_method(
                    Finals.is_set, summary="Ask about on_final", **UNTIL_DONE
                )
                self._activity = workflow.start_activity_method(
                    TaskActivities.inherit, summary="Find the job of earlier runs", **own
                )
            case ContinueAsNew(request, carried, memo):
                kept = self._display.for_next_run()
                workflow.continue_as_new(args=[request, carried], memo=memo, search_attributes=kept)
            case CountGrant() | CountSubmit():
                self._display.count(step)
            case Do.ANNOUNCE:
                await workflow.execute_local_activity_method(
                    Finals.announce, summary="Have on_final called", **UNTIL_DONE
                )
            case Do.CLOSE:
                self._display.explain()
            case _:
                assert_never(step)

    async def _open(self, order: CheckOrder) -> None:
        """Have this worker check the task, and put it in line."""
        answer = await workflow.execute_local_activity_method(
            TaskActivities.check,
            order.model_copy(update={"opening": True}),
            summary="Check the task",
            **UNTIL_DONE,
        )
        if answer.repeats:  # Lists know by a patch that a task may have succeeded twice.
            self._inbox.reset = workflow.patched("started again")
        if answer.grant and answer.plan:
            self._place.granted(answer.grant, answer.plan.provider)
        self._inbox.polled, self._machine.announces = answer.polled, answer.announce
        self._inbox.result = answer

    def _submit(self, order: SubmitOrder) -> workflow.ActivityHandle[SubmitReport]:
        return workflow.start_activity_method(
            Submits.submit,
            order,
            task_queue=self._handler_queue(),
            summary="Submit the job",
            schedule_to_start_timeout=timedelta(seconds=30),
            start_to_close_timeout=timedelta(seconds=PREPARE_TIMEOUT + order.submit_timeout + 60),
            heartbeat_timeout=timedelta(seconds=15),
            retry_policy=RetryPolicy(maximum_attempts=1),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )

    def _find(self, order: FindOrder) -> workflow.ActivityHandle[SubmitReport]:
        return workflow.start_activity_method(
            Lookups.find,
            order,
            task_queue=self._handler_queue(),
            summary="Poll the job that a callback named" if order.named else "Look the job up",
            schedule_to_close_timeout=timedelta(hours=1),
            heartbeat_timeout=timedelta(seconds=15),
            retry_policy=RetryPolicy(backoff_coefficient=1),
        )

    def _handler_queue(self) -> str:
        return names().handler_queue(self._machine.spec.handler)

    async def _await_present(self) -> None:
        """Notice a reset even if the first new event is none that the machine waits for."""
        length = workflow.info().get_current_history_length
        while self._in_copied_past:
            seen = length()
            self._notice_reset()
            await workflow.wait_condition(lambda: length() != seen)  # noqa: B023

    def _notice_reset(self) -> None:
        """The copied part of the history must replay as it was, and nothing may follow from it.

        A patch is false while old events replay and true from the first new one, and it stays so
        in later replays. Each workflow task needs its own, since the first answer is remembered.
        """
        length = workflow.info().get_current_history_length()
        if self._in_copied_past and workflow.patched(f"reset at event {length}"):
            self._in_copied_past, self._inbox.reset = False, True
            self._place.abandon()
