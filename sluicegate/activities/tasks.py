"""A task's check, which also joins the line, and passing its job from one run to another."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import datetime

from temporalio import activity
from temporalio.client import WorkflowExecutionDescription
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from sluicegate.activities.calls import Calls
from sluicegate.activities.events import Events
from sluicegate.activities.outbox import Outbox
from sluicegate.activities.track import Tracker
from sluicegate.admission.messages import Ask
from sluicegate.handlers.contract import describe_error
from sluicegate.model.errors import InvalidTask, StorageError, WorkersDiffer, unknown_name
from sluicegate.model.records import ErrorCode, TaskSpec, TaskSummary
from sluicegate.store.files import Manifest, own_uploads, write_manifest
from sluicegate.store.jobs import read_progress
from sluicegate.store.lives import inherit
from sluicegate.store.missing import unless_missing
from sluicegate.store.names import CHECK_ACTIVITY
from sluicegate.store.repeats import repeated_run
from sluicegate.store.shapes import CheckOrder, HandOver, Inheritance, Verdict
from sluicegate.store.slots import hand_over
from sluicegate.store.tasks import describe_task


class TaskActivities:
    def __init__(
        self,
        calls: Calls,
        outbox: Outbox,
        tracker: Tracker,
        events: Events,
        carry_over: Callable[[WorkflowExecutionDescription], Awaitable[Inheritance | None]],
    ) -> None:
        """`carry_over` gives the past of a run that an upgrade has made, and None for others."""
        self._carry_over = carry_over
        self._calls = calls
        self._outbox = outbox
        self._tracker = tracker
        self._events = events
        self._deployment = calls.deployment

    @activity.defn(name=CHECK_ACTIVITY)
    async def check(self, order: CheckOrder) -> Verdict:
        verdict = await self._verdict(order)
        may_run = order.spec and not verdict.problem  # if only on a worker that has its handler
        if may_run and order.opening and not order.prechecked and await self._is_repeat():
            verdict.repeats = True
            return verdict
        if order.spec and not order.plan:
            await self._list_uploads(order.spec, order.created)
        if (plan := verdict.plan) is None:
            return verdict
        if order.failed:
            self._calls.clock.stamped(order.created.timestamp())  # a local activity brings no time
            verdict.polled = await self._tracker.poll_again(order.failed)
        joins = order.failed is None or (verdict.polled is not None and verdict.polled.failed)
        # Under a policy, a task joins the line only once that has let it.
        if joins and order.entry and not plan.policy:
            ask = Ask(plan.complete(order.entry), plan.max_waiting)
            verdict.grant = await self._outbox.ask(plan.provider, ask)
        return verdict

    async def _list_uploads(self, spec: TaskSpec, created: datetime) -> None:
        """Put them into the task's manifest, so that `erase` finds them past retention too."""
        storage, id = self._deployment.storage, activity.info().workflow_id or ""
        with suppress(InvalidTask):  # A plain Temporal client may have sent anything.
            uploads = own_uploads(spec.params, spec.tenant)
            # A worker with the wrong `storage` must not begin to fill it.
            if uploads and not storage.is_absent:
                task = TaskSummary.of(spec, self._deployment.names.task_id(id), created)
                try:
                    await write_manifest(storage, Manifest(task=task, uploads=uploads))
                except StorageError as error:  # The task may only need to read, so it goes on.
                    self._calls.complain(task.id, "cannot list its uploads for `erase`", error)

    async def _is_repeat(self) -> bool:
        info, deployment = activity.info(), self._deployment
        id = deployment.names.task_id(info.workflow_id or "")
        run = await describe_task(deployment, id, info.workflow_run_id)
        return await repeated_run(deployment, run) is not None

    async def _verdict(self, order: CheckOrder) -> Verdict:
        catalog, prefix = self._calls.catalog, self._deployment.names.task("")
        id = activity.info().workflow_id or ""
        if not id.startswith(prefix) or len(id.removeprefix(prefix).encode()) > 200:
            problem = f"a task's workflow id must be {prefix!r} and an id of at most 200 bytes"
            return Verdict(announce=[], problem=problem)
        verdict = Verdict(announce=self._events.receivers, plan=order.plan)
        if (spec := order.spec) is None or order.plan:
            return verdict
        if spec.handler in catalog.handlers:
            try:
                if not order.has_job:
                    catalog.check_same_kind(spec)
                verdict.plan = catalog.plan(spec, order.created, accepted=order.prechecked)
            except WorkersDiffer as error:
                verdict.problem, verdict.code = str(error), ErrorCode.WORKERS_DIFFER
            except InvalidTask as error:
                verdict.problem = self._calls.text(error)
            except Exception as error:  # a validator's own bug must not leave the task hanging
                verdict.problem = self._calls.text(describe_error(error))
        elif not order.prechecked:
            known = {*catalog.handlers, *(await self._deployment.directory()).handlers}
            if spec.handler not in known:
                verdict.problem = unknown_name("handler", spec.handler, known)
        return verdict

    @activity.defn(name="sluicegate.hand_over")
    async def hand_over(self, order: HandOver) -> None:
        job = order.job
        run = await describe_task(self._deployment, job.call.task_id)
        progress = await read_progress(self._deployment, run)
        # A task that hands over a spare job goes on polling its own.
        if progress and progress.tracking and (job.unknown or job.is_tracked_by(progress.tracking)):
            job.tracking = progress.tracking
        await hand_over(self._deployment, order)

    @activity.defn(name="sluicegate.inherit")
    async def inherit(self) -> Inheritance:
        info, deployment = activity.info(), self._deployment
        run = await describe_task(deployment, deployment.names.task_id(info.workflow_id or ""))
        if past := await self._carry_over(run):
            past.asked_by = info.workflow_run_id
            return past
        past = await inherit(deployment, run)
        past.asked_by, job = info.workflow_run_id, past.carried.earlier
        if job and job.unknown and info.started_time.timestamp() < job.answer_by:
            waiting = "The submit of the run before the reset has not yet been answered."
            raise ApplicationError(waiting, category=ApplicationErrorCategory.BENIGN)
        if job and job.ending and job.ending.error and job.ending.error.code == ErrorCode.NO_JOB:
            past.carried.earlier = None
        return past

    @activity.defn(name="sluicegate.take_back")
    async def take_back(self, grant: str) -> None:
        with unless_missing():
            await self._deployment.job(grant).signal("dismiss")
