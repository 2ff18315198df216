"""The workflows that give final records to the application's `on_final` function."""

from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.activities.finals import Finals
from sluicegate.store.finals import Ended
from sluicegate.store.names import FINAL_BATCH_WORKFLOW, FINAL_WORKFLOW
from sluicegate.workflows.common import cancel_requested, names, uninterrupted

_CALLING: dict[str, Any] = {
    "summary": "Call on_final",
    "start_to_close_timeout": timedelta(minutes=10),
    "heartbeat_timeout": timedelta(seconds=30),
    "retry_policy": RetryPolicy(maximum_interval=timedelta(minutes=5)),
}


@workflow.defn(name=FINAL_BATCH_WORKFLOW)
class OnFinalBatchWorkflow:
    """Shared by the tasks that end on one worker at about the same time."""

    @workflow.run
    async def run(self, runs: list[Ended]) -> None:
        await uninterrupted(workflow.execute_activity_method(Finals.call_each, runs, **_CALLING))


@workflow.defn(name=FINAL_WORKFLOW)
class OnFinalWorkflow:
    """For one run: whose call has failed, which was terminated, or which is a legacy run."""

    @workflow.run
    async def run(self, task_id: str, run_id: str, ended: bool = False) -> None:
        await uninterrupted(self._deliver(task_id, run_id, ended))

    async def _deliver(self, task_id: str, run_id: str, ended: bool) -> None:
        # A legacy run starts it as a child, which Temporal asks to cancel when the run closes.
        await workflow.wait_condition(lambda: ended or cancel_requested())
        await workflow.execute_activity_method(Finals.call, args=[task_id, run_id], **_CALLING)


async def start_child(task_id: str, run_id: str) -> None:
    """A reset must replay the same child, so `run_id` must be one that the history has."""
    with suppress(WorkflowAlreadyStartedError):  # by the run before a reset
        await workflow.start_child_workflow(
            FINAL_WORKFLOW,
            args=[task_id, run_id],
            id=names().on_final(run_id),
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
            static_summary="Calls on_final once its task has ended",
        )
