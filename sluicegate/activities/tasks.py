"""A task's dealings with things other than its provider and admission."""

from collections.abc import Awaitable, Callable

from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from sluicegate.activities.calls import Calls
from sluicegate.activities.outbox import Outbox
from sluicegate.admission.messages import Ask
from sluicegate.handlers.contract import describe_error
from sluicegate.handlers.loading import load_function
from sluicegate.handlers.renewal import call_hook
from sluicegate.model.errors import InvalidTask, unknown_name
from sluicegate.model.records import ErrorCode
from sluicegate.store.deployment import unless_missing
from sluicegate.store.jobs import read_progress
from sluicegate.store.lives import inherit
from sluicegate.store.repeats import repeated_run
from sluicegate.store.shapes import CheckOrder, HandOver, Inheritance, Opening, Verdict
from sluicegate.store.slots import hand_over
from sluicegate.store.tasks import describe_task, read_record


class TaskActivities:
    def __init__(
        self, calls: Calls, outbox: Outbox, meter: Callable[[str | None], Awaitable[None]]
    ) -> None:
        """`meter` readies a provider's admission for costs, or with None, the ledger."""
        self._meter = meter
        self._calls = calls
        self._outbox = outbox
        self._deployment = calls.deployment
        config = calls.catalog.config
        self._on_final = load_function(config.on_final, "on_final", config)

    @activity.defn(name="sluicegate.check")
    async def check(self, order: CheckOrder) -> Opening | Verdict:
        verdict, grant = await self._verdict(order), None
        may_run = order.spec and not verdict.problem  # if only on a worker that has its handler
        if may_run and order.opening and not order.vouched and await self._is_repeat():
            return Opening(verdict=verdict, repeats=True)
        if verdict.plan and verdict.plan.usage:
            await self._meter(verdict.plan.provider)
            if order.spec and order.spec.tenant:
                await self._meter(None)
        # Under a policy, a task joins the line only once that has let it.
        if order.entry and (plan := verdict.plan) and not (plan.policy and order.opening):
            entry = plan.complete(order.entry) if order.opening else order.entry
            grant = await self._outbox.ask(plan.provider, Ask(entry, plan.max_waiting))
        return Opening(verdict=verdict, grant=grant) if order.opening else verdict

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
            return Verdict(on_final=False, problem=problem)
        verdict = Verdict(on_final=self._on_final is not None)
        if (spec := order.spec) is None:
            return verdict
        if spec.handler in catalog.handlers:
            try:
                verdict.plan = catalog.plan(spec, order.created)
            except InvalidTask as error:
                verdict.problem = self._calls.text(error)
            except Exception as error:  # a validator's own bug must not leave the task hanging
                verdict.problem = self._calls.text(describe_error(error))
        elif not order.vouched:
            known = {*catalog.handlers, *(await self._deployment.directory()).handlers}
            if spec.handler not in known:
                verdict.problem = unknown_name("handler", spec.handler, known)
        return verdict

    @activity.defn(name="sluicegate.hand_over")
    async def hand_over(self, order: HandOver) -> None:
        job = order.custody
        run = await describe_task(self._deployment, job.call.task_id)
        if progress := await read_progress(self._deployment, run):
            job.tracking = progress.tracking or job.tracking
        await hand_over(self._deployment, order)

    @activity.defn(name="sluicegate.inherit")
    async def inherit(self) -> Inheritance:
        info, deployment = activity.info(), self._deployment
        run = await describe_task(deployment, deployment.names.task_id(info.workflow_id or ""))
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

    @activity.defn(name="sluicegate.dismiss_on_final")
    async def dismiss_on_final(self, run_id: str) -> str | None:
        """Returns the id of the calling run, if that needs an on_final workflow of its own."""
        deployment = self._deployment
        with unless_missing():
            await deployment.temporal.get_workflow_handle(
                deployment.names.on_final(run_id)
            ).cancel()
        return activity.info().workflow_run_id if self._on_final else None

    @activity.defn(name="sluicegate.on_final")
    async def on_final(self, task_id: str, run_id: str) -> None:
        run = await describe_task(self._deployment, task_id, run_id)
        replaced = run.raw_description.workflow_extended_info.reset_run_id
        if run.status == WorkflowExecutionStatus.CONTINUED_AS_NEW or replaced:
            return  # the run that follows has a workflow like this of its own
        if self._on_final is None or run.close_time is None:
            raise ApplicationError("waiting for the task's end, and for a worker with on_final")
        with self._calls.running():
            record = await read_record(self._deployment, run)
            try:
                await call_hook(self._on_final, record)
            except Exception as error:
                message = self._calls.text(describe_error(error))
                self._calls.warn(task_id, "on_final", message)
                # The SDK would log any other kind of failure again, message and all.
                raise ApplicationError(message, category=ApplicationErrorCategory.BENIGN) from None
