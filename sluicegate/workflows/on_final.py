"""Gives a task's final record to the application's `on_final` function."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.activities.tasks import TaskActivities
from sluicegate.store.names import FINAL_WORKFLOW
from sluicegate.workflows.common import UNTIL_DONE, cancel_requested, names, uninterrupted


@workflow.defn(name=FINAL_WORKFLOW)
class OnFinalWorkflow:
    """A child of the task. Temporal asks it to cancel when the task closes, however that comes
    about, so it also hears of a terminated task, which runs no code of its own."""

    @workflow.run
    async def run(self, task_id: str, run_id: str) -> None:
        await uninterrupted(self._deliver(task_id, run_id))

    async def _deliver(self, task_id: str, run_id: str) -> None:
        await workflow.wait_condition(cancel_requested)
        await workflow.execute_activity_method(
            TaskActivities.on_final,
            args=[task_id, run_id],
            summary="Call on_final",
            start_to_close_timeout=timedelta(minutes=10),
            heartbeat_timeout=timedelta(seconds=30),
            retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=5)),
        )


class OnFinalChild:
    """A task's side of that workflow. A run of release 0.1 does not replace a terminated one."""

    def __init__(self, task_id: str) -> None:
        self._task_id = task_id
        self._run_id = ""
        self._watched: workflow.ChildWorkflowHandle[OnFinalWorkflow, None] | None = None

    @property
    def terminated(self) -> bool:
        child = self._watched
        return bool(child and child.done() and not child.cancelled() and child.exception())

    async def start(self, run_id: str, *, legacy: bool = False) -> None:
        """A reset must replay the same child, so `run_id` must be one that the history has."""
        self._run_id, self._watched = run_id, None
        with suppress(WorkflowAlreadyStartedError):  # by the run before a reset
            child = await workflow.start_child_workflow(
                OnFinalWorkflow.run,
                args=[self._task_id, run_id],
                id=names().on_final(run_id),
                parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
                static_summary="Calls on_final once its task has ended",
            )
            self._watched = None if legacy else child

    async def restart(self) -> None:
        await self.start(self._run_id)

    async def replace(self) -> None:
        """Temporal tells no child that its parent was reset, so the new run must end the old."""
        if run_id := await workflow.execute_activity_method(
            TaskActivities.dismiss_on_final,
            workflow.info().original_execution_run_id,
            summary="End the on_final workflow of the run before the reset",
            **UNTIL_DONE,
        ):
            await self.start(run_id)
