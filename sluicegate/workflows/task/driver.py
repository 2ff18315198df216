"""A task's workflow. It fills the machine's inbox and takes its steps, and decides nothing."""

import asyncio
from datetime import timedelta
from typing import Any, assert_never

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from sluicegate.activities.billed import PREPARE_TIMEOUT
from sluicegate.activities.events import Events
from sluicegate.activities.lookups import Lookups
from sluicegate.activities.policy import POLICY_TIMEOUT, Policy
from sluicegate.activities.submit import Submits
from sluicegate.activities.tasks import TaskActivities
from sluicegate.admission.messages import Grant, Refusal
from sluicegate.store.job_record import Callback, Ending, SubmitReport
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
    Verdict,
    Waiting,
)
from sluicegate.workflows.calls import abandon, post, result_of, start_polling
from sluicegate.workflows.common import (
    UNTIL_DONE,
    cancel_requested,
    history_is_long,
    names,
    uninterrupted,
)
from sluicegate.workflows.task.display import Display
from sluicegate.workflows.task.life import Inbox, Run
from sluicegate.workflows.task.machine import Machine
from sluicegate.workflows.task.states import Closed
from sluicegate.workflows.task.steps import (
    Activity,
    ContinueAsNew,
    CountGrant,
    CountSubmit,
    CountUsage,
    Do,
    InheritOrder,
    Step,
    TakeBack,
)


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
            prechecked=SUMMARY_MEMO in workflow.memo(),
            details=workflow.memo_value(DETAILS_MEMO, Details(), type_hint=Details),
        )
        self._machine = Machine(run, workflow.random())
        self._inbox, self._place = self._machine.life.inbox, self._machine.life.place
        self._display = Display(self._machine)
        self._in_copied_past = info.run_id != run.id
        """A reset has made this run, and only the events that it copied have been seen so far."""
        self._running: tuple[Activity[Any, Any], workflow.ActivityHandle[Any]] | None = None
        self._timer: tuple[float, asyncio.Task[None]] | None = None
        self._news = False

    @workflow.run
    async def run(self, request: Any = None, *more: Any) -> TaskOutcome:
        if self._in_copied_past:
            asyncio.create_task(self._await_present())  # noqa: RUF006 (the SDK keeps it)
        return self._display.outcome(await uninterrupted(self._drive()))

    # Signals that people send take any arguments, since one too many would fail the workflow task.

    @workflow.signal(description="Hold this task before its submit.")
    def pause(self, *by: Any) -> None:
        self._inbox_with_news().pause(by_tenant=BY_TENANT in by)

    @workflow.signal(description="Let a paused task go on.")
    def resume(self, *by: Any) -> None:
        self._inbox_with_news().resume(by_tenant=BY_TENANT in by)

    @workflow.signal
    def grant(self, grant: Grant, provider: str) -> None:
        self._inbox_with_news()
        self._place.granted(grant, provider)

    @workflow.signal
    def refusal(self, refusal: Refusal) -> None:
        self._inbox_with_news()
        self._place.refused(refusal)

    @workflow.signal
    def report(self, report: SubmitReport) -> None:
        self._inbox_with_news().late_reports[report.settle.grant] = report

    @workflow.signal
    def sending(self, grant: str) -> None:
        self._inbox_with_news().sending[grant] = workflow.time()

    @workflow.signal
    def slow(self) -> None:
        self._inbox_with_news().slow = True

    @workflow.signal
    def callback(self, callback: Callback) -> None:
        self._inbox_with_news().callbacks.append(callback)

    @workflow.update
    def change(self, change: Change) -> None:
        self._inbox_with_news().change |= change.model_dump()["fields"]

    @change.validator
    def _check_change(self, change: Change) -> None:
        if not self._machine.may_change(change.was, change.had_account):
            raise ApplicationError("the task no longer waits", type=NOT_WAITING)

    @workflow.query(description="What the task waits for.")
    def waiting(self) -> Waiting:
        return self._display.waiting()

    def _inbox_with_news(self) -> Inbox:
        """The inbox, for a handler that puts something there. The machine will then look again."""
        self._news = True
        return self._inbox

    async def _drive(self) -> Ending:
        machine = self._machine
        while not isinstance(machine.state, Closed):
            self._fill_inbox()
            if (steps := machine.advance()) is not None:
                for step in steps:
                    await self._take(step)
            elif self._place.has_mail:
                await self._take(Do.FLUSH)
            else:
                await self._wait()
        self._display.explain()
        assert machine.state.ending is not None  # or else it has continued as new
        return machine.state.ending

    def _fill_inbox(self) -> None:
        inbox, self._news = self._inbox, False
        self._notice_reset()
        inbox.now, inbox.history_is_long = workflow.time(), history_is_long()
        inbox.cancelled = cancel_requested() or self._machine.life.carried.cancelled
        if self._running and self._running[1].done():
            (activity, handle), self._running = self._running, None
            activity.result = result = result_of(handle)
            if isinstance(result, Inheritance) and not inbox.cancelled:
                inbox.reset = result.asked_by != workflow.info().run_id

    async def _wait(self) -> None:
        """Until anything happens. One timer serves for as long as the time to wake is the same."""
        self._display.explain()
        time, cancelled = self._machine.state.wake_at(self._machine.life), cancel_requested()
        if self._timer and (self._timer[0] != time or self._timer[1].done()):
            self._timer[1].cancel()
            self._timer = None
        if time is not None and self._timer is None:
            why = "the deadline" if time == self._machine.life.deadline else "the wait is over"
            sleep = workflow.sleep(max(time - workflow.time(), 0.001), summary=f"Until {why}")
            self._timer = time, asyncio.create_task(sleep)
        awaited = [each[1] for each in (self._running, self._timer) if each]
        await workflow.wait_condition(
            lambda: self._news or cancel_requested() != cancelled or any(a.done() for a in awaited)
        )

    async def _take(self, step: Step) -> None:
        own: dict[str, Any] = {"task_queue": names().work_queue, **UNTIL_DONE}
        match step:
            case Do.PUBLISH:
                self._display.publish()
            case Do.FLUSH:
                while self._place.has_mail:
                    await post(*self._place.take_mail())
            case Activity(CheckOrder(opening=True) as order):
                step.result = await self._open(order)
            case Activity(InheritOrder()):
                self._inbox.announces = await workflow.execute_local_activity_method(
                    Events.list_receivers, summary="Ask who hears of its end", **UNTIL_DONE
                )
                summary = "Find the job of earlier runs"
                handle = workflow.start_activity_method(
                    TaskActivities.inherit, summary=summary, **own
                )
                self._running = step, handle
            case Activity(order):
                self._running = step, self._start(order)
            case Do.STOP_SUBMIT:
                assert self._running is not None
                self._running[1].cancel()
            case Do.STOP_ACTIVITY:
                if self._running:
                    abandon(self._running[1])
                self._running = None
            case TakeBack(grant):
                await workflow.execute_activity_method(
                    TaskActivities.take_back, grant, summary="Take the job back", **own
                )
            case HandOver():
                summary = "Leave the job's slot to a job workflow"
                await workflow.execute_activity_method(
                    TaskActivities.hand_over, step, summary=summary, **own
                )
            case ContinueAsNew(request, carried, memo):
                kept = self._display.for_next_run()
                workflow.continue_as_new(args=[request, carried], memo=memo, search_attributes=kept)
            case CountGrant() | CountSubmit() | CountUsage():
                self._display.count(step)
            case Do.ANNOUNCE:
                await workflow.execute_local_activity_method(
                    Events.announce, self._inbox.announces, summary="Tell of its end", **UNTIL_DONE
                )
            case _:
                assert_never(step)

    async def _open(self, order: CheckOrder) -> Verdict:
        """Have this worker check the task, and put it in line."""
        verdict = await workflow.execute_local_activity_method(
            TaskActivities.check, order, summary="Check the task", **UNTIL_DONE
        )
        if verdict.repeats:  # Lists know by a patch that a task may have succeeded twice.
            self._inbox.reset = workflow.patched("started again")
        return verdict

    def _start(
        self, order: CheckOrder | PolicyOrder | SubmitOrder | FindOrder | TrackOrder
    ) -> workflow.ActivityHandle[Any]:
        match order:
            case CheckOrder():
                return workflow.start_activity_method(
                    TaskActivities.check, order, task_queue=self._handler_queue(), **UNTIL_DONE
                )
            case PolicyOrder():
                return workflow.start_activity_method(
                    Policy.ask,
                    order,
                    task_queue=self._handler_queue(),
                    summary="Ask the policy",
                    start_to_close_timeout=timedelta(seconds=POLICY_TIMEOUT + 5),
                )
            case SubmitOrder():
                return self._submit(order)
            case FindOrder():
                return self._find(order)
            case TrackOrder():
                return start_polling(order)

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
        return names().handler_queue(self._machine.life.spec.handler)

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
            self._in_copied_past, self._inbox_with_news().reset = False, True
            self._place.abandon()
