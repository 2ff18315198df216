"""Telling in a second that no worker runs, without taking a busy one for gone.

Temporal's list of pollers cannot tell: an idle worker shows there only once a minute, and a dead
one stays for five. Nor can a query, which first waits for the worker that last ran its workflow.
So a roll call puts an empty page on admission's queue, which is never crowded. Any worker's SDK
takes it from there at once, even while Python is held up. A process that is suspended whole counts
as gone, once its one open poll has been used.
"""

import asyncio
from datetime import timedelta

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest, DescribeTaskQueueResponse
from temporalio.common import WorkflowIDConflictPolicy

from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import describe

_ANSWER_SECONDS = 1.0
_LIFETIME = timedelta(minutes=1)
"""All who ask in this time share a call that is still unanswered."""
_FIRST_EVENTS = 2
"""A workflow has these before any worker has taken it."""


async def nobody_answers(deployment: Deployment) -> bool:
    """False in any doubt."""
    handle = await deployment.start_page(
        deployment.names.roll_call,
        "Shows whether any worker is running",
        task_queue=deployment.names.admission_queue,
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        execution_timeout=_LIFETIME,
    )
    await asyncio.sleep(_ANSWER_SECONDS)
    call = await handle.describe()
    if call.history_length > _FIRST_EVENTS:
        return False
    # A slow server may not have offered the page yet, or not have noted that a worker took it.
    queue = await describe_queue(deployment, deployment.names.admission_queue)
    began = call.raw_info.start_time.ToNanoseconds()
    polled = any(each.last_access_time.ToNanoseconds() >= began for each in queue.pollers)
    return queue.stats.approximate_backlog_count > 0 and not polled


async def still_unanswered(deployment: Deployment) -> bool:
    """After `nobody_answers`, whether that still holds. False once the call has expired."""
    call = await describe(deployment.temporal.get_workflow_handle(deployment.names.roll_call))
    return call is not None and call.history_length <= _FIRST_EVENTS


async def describe_queue(
    deployment: Deployment,
    name: str,
    kind: TaskQueueType.ValueType = TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    *,
    stats: bool = True,
) -> DescribeTaskQueueResponse:
    """Its pollers and backlog. The server may repeat the backlog for 5 s."""
    return await deployment.temporal.workflow_service.describe_task_queue(
        DescribeTaskQueueRequest(
            namespace=deployment.temporal.namespace,
            task_queue=TaskQueue(name=name),
            task_queue_type=kind,
            report_stats=stats,
        )
    )
