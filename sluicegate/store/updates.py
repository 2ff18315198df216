"""Sending an update to a workflow that may be continuing as new at that moment."""

import asyncio
import uuid
from collections.abc import Sequence
from typing import Any, TypeVar

from temporalio.api.enums.v1 import UpdateWorkflowExecutionLifecycleStage as Stage
from temporalio.api.workflowservice.v1 import UpdateWorkflowExecutionRequest
from temporalio.client import WorkflowUpdateFailedError
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from sluicegate.store.deployment import Deployment, Handle

T = TypeVar("T")

RUN_ENDED = "RunEnded"
"""The type of the error with which a run that has continued as new refuses an update."""

_DROPPED = "unexpected workflow task failure"
"""Temporal drops the updates of a workflow task that it refuses, as when a signal meets a
continue-as-new. If a workflow keeps failing, Temporal soon refuses updates in other words."""
_COMPLETED = Stage.UPDATE_WORKFLOW_EXECUTION_LIFECYCLE_STAGE_COMPLETED
_PAUSE = 0.2
"""Temporal turns updates away while a run tries again to end, and the SDK then waits a second."""


async def send_update(workflow: Handle, name: str, *args: object, **options: Any) -> Any:
    """As `execute_update`, but one that the end of a run has cut off is sent again."""
    while True:
        try:
            return await workflow.execute_update(name, args=args, **options)
        except WorkflowUpdateFailedError as error:
            if not refused_as(error, RUN_ENDED):
                raise
        except RPCError as error:
            if _DROPPED not in error.message:
                raise
        await asyncio.sleep(_PAUSE)


async def update_once(
    deployment: Deployment, id: str, name: str, args: Sequence[object], kind: type[T]
) -> T | None:
    """None if the workflow has refused it. Raises `RPCError` where the SDK would wait and retry."""
    await deployment.keys.before_write()
    temporal, converter = deployment.temporal, deployment.converter(id)
    request = UpdateWorkflowExecutionRequest(namespace=temporal.namespace)
    request.workflow_execution.workflow_id = id
    request.wait_policy.lifecycle_stage = _COMPLETED
    request.request.meta.update_id = str(uuid.uuid4())
    request.request.meta.identity = temporal.identity
    request.request.input.name = name
    request.request.input.args.payloads.extend(await converter.encode(args))
    reply = await temporal.workflow_service.update_workflow_execution(request, retry=False)
    if not reply.outcome.HasField("success"):
        return None
    result: T = (await converter.decode(reply.outcome.success.payloads, [kind]))[0]
    return result


def refused_as(error: WorkflowUpdateFailedError, kind: str) -> bool:
    return isinstance(error.cause, ApplicationError) and error.cause.type == kind
