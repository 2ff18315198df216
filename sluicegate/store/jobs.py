"""Finding a task's job. Whoever may start a task again or free its slot asks here first.

Histories decide, and not memos, since a history has every order and report in it whether or not
the task lived to read them.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import (
    WorkflowExecution,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
)
from temporalio.converter import ActivitySerializationContext

from sluicegate.model.errors import Unavailable
from sluicegate.store.deployment import Deployment, Handle, until_signals_show, was_reset
from sluicegate.store.job_record import (
    Checkpoint,
    JobRecord,
    PollReport,
    Search,
    SubmitReport,
    Tracking,
)
from sluicegate.store.markers import local_result
from sluicegate.store.missing import describe
from sluicegate.store.names import CHECK_ACTIVITY, FIND_ACTIVITY, SUBMIT_ACTIVITY, TRACK_ACTIVITY
from sluicegate.store.outcomes import read_outcome
from sluicegate.store.shapes import (
    JOB_MEMO,
    Carried,
    FindOrder,
    HandOver,
    SubmitOrder,
    TrackOrder,
)

_INDEX_SECONDS = 10
"""How long the search index is given to learn of a new run."""
_OPENING = 3
"""The events of a run whose first workflow task has not ended."""
_ACTIVITY_ENDS = {
    f"activity_task_{end}" for end in ("completed", "failed", "timed_out", "canceled")
}


@dataclass
class Trace:
    """What one run's history says about its job and its grants."""

    run: WorkflowExecutionDescription
    request: Any = None
    """The run's first input."""
    job: JobRecord | None = None
    carried: Carried = field(default_factory=Carried)
    was_reset: bool = False
    received: set[str] = field(default_factory=set)
    """The grants that reached the run."""
    sent: set[str] = field(default_factory=set)
    """The grants under which a request may have left."""
    providers: set[str] = field(default_factory=set)
    """Those that its submits were meant for."""
    first_activity: float | None = None
    """When it first had a worker do something that may reach a provider."""


async def find_job(deployment: Deployment, run: WorkflowExecutionDescription) -> JobRecord | None:
    """The job that the task has or may have, with all that is known of it."""
    return (await trace_job(deployment, run)).job


async def trace_job(deployment: Deployment, run: WorkflowExecutionDescription) -> Trace:
    trace = await scan(deployment, run)
    if trace.was_reset:
        trace = await before_reset(deployment, run) or trace
    job = trace.job
    if job and not job.ending and (watcher := await describe(deployment.job(job.grant))):
        latest = (await read_hand_over(deployment, watcher)).job
        # Once a person has corrected the job's id, its job workflow has the wrong one.
        if job.same_as(latest):
            job.tracking, job.ending = latest.tracking or job.tracking, latest.ending
    return trace


async def read_hand_over(deployment: Deployment, watcher: WorkflowExecutionDescription) -> HandOver:
    """A job workflow's order, with what the workflow has learnt since."""
    handle = deployment.handle(watcher)
    order: HandOver = (await deployment.input(handle, HandOver))[0]
    if watcher.status == WorkflowExecutionStatus.COMPLETED:
        order.job = JobRecord.model_validate(await read_outcome(deployment, handle))
        return order
    if order.job.unknown:
        order = await _learnt(deployment, handle) or order
    if (shown := await shown_job(watcher)) and shown.tracking:
        # A memo has no result, so a job that has just ended is polled once more.
        if told := order.job.tracking:  # But no poll can give a direct call's result again.
            shown.tracking.unsaved = told.unsaved
        order.job.tracking = shown.tracking
    return order


async def _learnt(deployment: Deployment, watcher: Handle) -> HandOver | None:
    """What a late report has told a job workflow, whether or not a worker has read it yet."""
    await until_signals_show(watcher)
    async for event in watcher.fetch_history_events():
        signal = event.workflow_execution_signaled_event_attributes
        if signal.signal_name == "learn":
            order: HandOver = (await deployment.decode(watcher, signal.input.payloads, HandOver))[0]
            if not order.job.unknown:
                return order
    return None


async def read_progress(
    deployment: Deployment, run: WorkflowExecutionDescription
) -> Checkpoint | None:
    """What the run's submit or polls have saved that its workflow has not yet heard."""
    heartbeats = await _heartbeats(deployment, run)
    if polled := heartbeats.get(TRACK_ACTIVITY):
        return Checkpoint(tracking=Tracking.model_validate(polled[0]))
    if SUBMIT_ACTIVITY in heartbeats:
        return Checkpoint.of(heartbeats[SUBMIT_ACTIVITY])
    return Search.of(heartbeats[FIND_ACTIVITY]) if FIND_ACTIVITY in heartbeats else None


async def has_unheard_submit(deployment: Deployment, run: WorkflowExecutionDescription) -> bool:
    """Whether a submit has ended, and the workflow has yet to hear of it and publish its job."""
    if not run.raw_description.HasField("pending_workflow_task") or run.history_length <= _OPENING:
        return False
    submit, unheard = None, False
    async for event in deployment.handle(run).fetch_history_events():
        if event.event_id > run.history_length:  # The run's memo is no newer than this.
            break
        kind = event.WhichOneof("attributes") or ""
        about = getattr(event, kind)
        match kind.removesuffix("_event_attributes"):
            case "activity_task_scheduled" if about.activity_type.name == SUBMIT_ACTIVITY:
                submit, unheard = event.event_id, True
            case ending if ending in _ACTIVITY_ENDS and about.scheduled_event_id == submit:
                submit = None
            case "workflow_task_completed" if submit is None:
                unheard = False
    return unheard


async def before_reset(deployment: Deployment, run: WorkflowExecutionDescription) -> Trace | None:
    """The last run that no reset made. A reset run has a copy of an old past, and adds nothing."""
    for _ in range(_INDEX_SECONDS):
        runs = await deployment.runs_of(run.id)
        if any(each.run_id == run.run_id for each in runs):
            break
        await asyncio.sleep(1)
    else:
        raise Unavailable(f"Temporal has not yet indexed the runs of {run.id}")
    for each in runs:
        described = await describe(deployment.handle(each))
        if described and not (trace := await scan(deployment, described)).was_reset:
            return trace
    return None


async def scan(deployment: Deployment, run: WorkflowExecutionDescription) -> Trace:
    """What this very run says, even if it is a reset's copy."""
    reader = _Scan(deployment, run)
    async for event in deployment.handle(run).fetch_history_events():
        await reader.read(event)
    return await reader.finish()


class _Scan:
    """Follows the job record through one history, by the rules that the task follows itself."""

    def __init__(self, deployment: Deployment, run: WorkflowExecutionDescription) -> None:
        self._deployment = deployment
        self._handle = deployment.handle(run)
        self._trace = Trace(run)
        self._submits: dict[int, SubmitOrder] = {}
        """Those that have not reported, by the event that scheduled them."""
        self._jobs: dict[str, JobRecord] = {}
        """By the grant of each submit, the record that it was sent with."""
        self._sought: JobRecord | None = None
        """The job of the latest look-up."""
        self._polls: set[int] = set()
        self._finds: set[int] = set()
        self._sending: set[str] = set()
        self._activities: dict[int, ActivitySerializationContext] = {}

    async def read(self, event: HistoryEvent) -> None:
        trace, kind = self._trace, event.WhichOneof("attributes") or ""
        about = getattr(event, kind)
        scheduled = getattr(about, "scheduled_event_id", event.event_id)
        if kind == "activity_task_scheduled_event_attributes":
            self._activities[scheduled] = activity_context(trace.run, about, about.task_queue.name)
            trace.first_activity = trace.first_activity or event.event_time.ToSeconds()

        async def decode(payloads: Sequence[Payload], *types: Any) -> list[Any]:
            if activity := self._activities.get(scheduled):
                return await self._deployment.decode_activity(activity, payloads, *types)
            return await self._deployment.decode(self._handle, payloads, *types)

        match kind.removesuffix("_event_attributes"):
            case "workflow_execution_started":
                trace.was_reset = was_reset(trace.run, about)
                trace.request, *more = await decode(about.input.payloads) or [None]
                trace.carried = Carried.of(more)
                trace.job = job = trace.carried.earlier
                if job and trace.carried.resumed:
                    trace.received |= {job.grant, job.attempt}
                    trace.sent |= {job.grant, job.attempt}
            case "marker_recorded" if trace.carried.earlier:
                check = await local_result(self._deployment, trace.run, event, CHECK_ACTIVITY, dict)
                if check and check.get("polled"):
                    self._polled(PollReport.model_validate(check["polled"]))
            case "activity_task_scheduled" if about.activity_type.name == SUBMIT_ACTIVITY:
                [order] = await decode(about.input.payloads, SubmitOrder)
                self._submits[event.event_id] = order
                trace.job = self._jobs[order.grant.id] = order.job
                trace.providers.add(order.job.call.provider)
                trace.received.add(order.grant.id)
                trace.sent.add(order.grant.id)
            case "activity_task_scheduled" if about.activity_type.name == TRACK_ACTIVITY:
                [polling] = await decode(about.input.payloads, TrackOrder)
                self._polls.add(event.event_id)
                self._polled(PollReport(tracking=polling.tracking))
            case "activity_task_scheduled" if about.activity_type.name == FIND_ACTIVITY:
                self._finds.add(event.event_id)
                [search] = await decode(about.input.payloads, FindOrder)
                trace.job = self._sought = search.job
            case "activity_task_completed" if about.scheduled_event_id in self._finds:
                [found] = await decode(about.result.payloads, SubmitReport)
                if trace.job and trace.job.unknown:
                    trace.job = trace.job.after(found)
            case "activity_task_completed" if about.scheduled_event_id in self._submits:
                order = self._submits.pop(about.scheduled_event_id)
                [report] = await decode(about.result.payloads, SubmitReport)
                own = order.job.after(report)
                is_first = order.job.grant == order.grant.id
                if own and own.was_bought and is_first and not _outweighs(trace.job, own):
                    trace.job = order.job  # What has reported meanwhile was a denied job.
                self._reported(report)
            case "activity_task_completed" if about.scheduled_event_id in self._polls:
                self._polled(*await decode(about.result.payloads, PollReport))
            case "activity_task_timed_out" if about.scheduled_event_id in self._submits:
                beat = about.failure.timeout_failure_info.last_heartbeat_details.payloads
                order = self._submits.pop(about.scheduled_event_id)
                self._cut_off(order, await decode(beat))
                if trace.job:
                    timed_out = event.event_time.ToNanoseconds() / 1e9
                    trace.job.answer_by = timed_out + order.submit_timeout
            case "activity_task_canceled" if about.scheduled_event_id in self._submits:
                self._cut_off(self._submits.pop(about.scheduled_event_id), [])
            case "activity_task_cancel_requested":
                # The workflow takes no answer from these once it has replaced them.
                self._polls.discard(about.scheduled_event_id)
                self._finds.discard(about.scheduled_event_id)
            case "activity_task_failed":
                self._submits.pop(about.scheduled_event_id, None)
            case "workflow_execution_signaled" if about.signal_name == "report":
                self._reported(*await decode(about.input.payloads, SubmitReport))
            case "workflow_execution_signaled" if about.signal_name == "sending":
                self._sending.update(await decode(about.input.payloads, str))
            case "workflow_execution_signaled" if about.signal_name == "grant":
                trace.received.add((await decode(about.input.payloads))[0]["id"])

    async def finish(self) -> Trace:
        trace, run = self._trace, self._trace.run
        heartbeats = await _heartbeats(self._deployment, run)
        for order in self._submits.values():
            # While the run is open, a submit that has sent nothing yet may still do so.
            if (beat := heartbeats.get(SUBMIT_ACTIVITY)) or (beat == [] and run.close_time):
                self._cut_off(order, beat or [])
            if trace.job and run.close_time:
                trace.job.answer_by = run.close_time.timestamp() + order.submit_timeout
        if polled := heartbeats.get(TRACK_ACTIVITY):
            self._polled(PollReport(tracking=Tracking.model_validate(polled[0])))
        shown, sought = await shown_job(run), self._sought
        if trace.job is None and shown and sought and shown.grant == sought.grant:
            # The task has not read that there is no job. Only it can strike out an earlier life's
            # purchase, so that job stays unknown until a life has looked for it again.
            trace.job = sought if sought.grant != sought.call.purchase else None
        # A job that was taken back has a new grant, and a hold shrinks once the answer is in.
        if trace.job and shown and (not self._jobs or trace.job.same_as(shown)):
            trace.job.grant, trace.job.unknown_hold = shown.grant, shown.unknown_hold
        return trace

    def _cut_off(self, order: SubmitOrder, heartbeat: list[object]) -> None:
        grant = order.grant.id
        self._reported(Checkpoint.report_for(grant, heartbeat, sending=grant in self._sending))

    def _reported(self, report: SubmitReport) -> None:
        trace = self._trace
        if not report.settle.sent:
            trace.sent.discard(report.settle.grant)
        job, sent = trace.job, self._jobs.get(report.settle.grant)
        if sent and (job is None or sent.call.purchase != job.call.purchase):
            if _outweighs(late := sent.after(report), job):
                trace.job = late
        # A bundle's report has the answers that came after its last checkpoint.
        elif job and (job.unknown or (report.ending and report.ending.answers)):
            trace.job = job.after(report)

    def _polled(self, report: PollReport) -> None:
        if job := self._trace.job:
            job.tracking, job.ending = report.tracking, report.ending


def _outweighs(late: JobRecord | None, job: JobRecord | None) -> bool:
    """Whether a task takes up an earlier submit's job that has turned up, in place of `job`."""
    if late is None or not late.was_bought:
        return False
    if job is None or job.unknown:
        return True
    is_same = late.job_id is not None and late.job_id == job.job_id
    return not is_same and _worth(late) > _worth(job)


def _worth(job: JobRecord) -> int:
    """2 if it has or may give a result, 1 if its result is out of reach, and 0 if it has none."""
    if job.ending is None or job.ending.error is None:
        return 2
    return 0 if job.ending.failed_for_good else 1


async def _heartbeats(
    deployment: Deployment, run: WorkflowExecutionDescription
) -> dict[str, list[object]]:
    """The last heartbeat of each activity that has not ended, by the activity's name."""
    stopping = PendingActivityState.PENDING_ACTIVITY_STATE_CANCEL_REQUESTED
    return {
        pending.activity_type.name: await deployment.decode_activity(
            activity_context(run, pending, pending.activity_options.task_queue.name),
            pending.heartbeat_details.payloads,
        )
        for pending in run.raw_description.pending_activities
        # Polls and look-ups that have been replaced linger until their next heartbeat.
        if pending.activity_type.name == SUBMIT_ACTIVITY or pending.state != stopping
    }


def activity_context(
    run: WorkflowExecution, activity: Any, task_queue: str
) -> ActivitySerializationContext:
    """`activity` is Temporal's account of one that is scheduled or pending."""
    return ActivitySerializationContext(
        namespace=run.namespace,
        workflow_id=run.id,
        workflow_type=run.workflow_type,
        activity_id=activity.activity_id,
        activity_type=activity.activity_type.name,
        activity_task_queue=task_queue,
        is_local=False,
    )


async def shown_job(run: WorkflowExecution) -> JobRecord | None:
    stored = await run.memo_value(JOB_MEMO, None)
    return JobRecord.model_validate(stored) if stored else None
