"""The workflows that give final records to the application's `on_final` function."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy

from sluicegate.activities.finals import Finals
from sluicegate.store.finals import Ended
from sluicegate.store.names import FINAL_BATCH_WORKFLOW, FINAL_WORKFLOW
from sluicegate.workflows.common import uninterrupted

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
    """For one run: whose call has failed, or which was terminated."""

    @workflow.run
    async def run(self, task_id: str, run_id: str) -> None:
        call = workflow.execute_activity_method(Finals.call, args=[task_id, run_id], **_CALLING)
        await uninterrupted(call)
