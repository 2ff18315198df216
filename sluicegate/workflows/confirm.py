"""Has a worker poll a job that a person names, since only workers have the provider's keys."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from sluicegate.activities.lookups import Lookups
from sluicegate.store.job_record import Call, PollReport, Tracking
from sluicegate.store.names import CONFIRM_WORKFLOW
from sluicegate.workflows.common import names


@workflow.defn(name=CONFIRM_WORKFLOW)
class ConfirmWorkflow:
    @workflow.run
    async def run(self, call: Call, tracking: Tracking) -> PollReport:
        return await workflow.execute_activity_method(
            Lookups.confirm,
            args=[call, tracking],
            task_queue=names().handler_queue(call.handler),
            summary="Poll the job",
            schedule_to_start_timeout=timedelta(seconds=10),
            start_to_close_timeout=timedelta(minutes=10),
            heartbeat_timeout=timedelta(seconds=30),
            retry_policy=RetryPolicy(backoff_coefficient=1, maximum_attempts=10),
        )
