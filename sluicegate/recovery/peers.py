"""How many workers share the polls and the audits."""

from temporalio.api.enums.v1 import TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest

from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import unless_unsupported


async def count_workers(deployment: Deployment, identity: str) -> int:
    """This worker, and those that Temporal has seen in the last five minutes."""
    temporal = deployment.temporal
    request = DescribeTaskQueueRequest(
        namespace=temporal.namespace,
        task_queue=TaskQueue(name=deployment.names.task_queue),
        task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_WORKFLOW,
    )
    with unless_unsupported():
        pollers = (await temporal.workflow_service.describe_task_queue(request)).pollers
        return len({identity, *(poller.identity for poller in pollers)})
    return 1
