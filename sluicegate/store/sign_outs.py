"""The dashboard's sessions that have been signed out.

Each is a workflow that no worker runs: its id is all that it says, and a timeout ends it. It has no
payload, so it needs no encryption key and is written whichever keys this process has. Its id lacks
the deployment's usual prefix, because an old key is kept for as long as anything with that prefix
is older than the new one.
"""

import uuid
from datetime import timedelta

from temporalio.api.common.v1 import WorkflowExecution, WorkflowType
from temporalio.api.enums.v1 import WorkflowIdConflictPolicy
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    DescribeWorkflowExecutionRequest,
    StartWorkflowExecutionRequest,
)

from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import unless_missing

_WORKFLOW = "SluicegateSignOut"
_WRITE_TIMEOUT = timedelta(seconds=10)


async def write_sign_out(deployment: Deployment, session: str, keep: timedelta) -> None:
    temporal = deployment.temporal
    request = StartWorkflowExecutionRequest(
        namespace=temporal.namespace,
        workflow_id=_workflow_id(deployment, session),
        workflow_type=WorkflowType(name=_WORKFLOW),
        task_queue=TaskQueue(name=_queue(deployment)),
        workflow_id_conflict_policy=WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_USE_EXISTING,
        identity=temporal.identity,
        request_id=str(uuid.uuid4()),
    )
    request.workflow_execution_timeout.FromTimedelta(keep)
    await temporal.workflow_service.start_workflow_execution(
        request, retry=True, timeout=_WRITE_TIMEOUT
    )


async def is_signed_out(deployment: Deployment, session: str, within: timedelta) -> bool:
    """One read by id, which sees every earlier write. The search index could lag."""
    request = DescribeWorkflowExecutionRequest(
        namespace=deployment.temporal.namespace,
        execution=WorkflowExecution(workflow_id=_workflow_id(deployment, session)),
    )
    with unless_missing():
        # Without the SDK's retries, a page learns at once that Temporal is away.
        await deployment.temporal.workflow_service.describe_workflow_execution(
            request, retry=False, timeout=within
        )
        return True
    return False


def _queue(deployment: Deployment) -> str:
    """No deployment's name has a colon, so no worker serves this queue."""
    return f"{deployment.names.task_queue}:signed-out"


def _workflow_id(deployment: Deployment, session: str) -> str:
    return f"{_queue(deployment)}/{session}"
