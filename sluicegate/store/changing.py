"""Moving a waiting task to another place in line, for `change` and for a fallback alike."""

from datetime import timedelta

from temporalio.client import WorkflowUpdateFailedError

from sluicegate.model.errors import Unavailable
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import unless_missing
from sluicegate.store.shapes import NOT_WAITING, Change
from sluicegate.store.updates import refused_as, send_update

_WORKER_TIMEOUT = timedelta(seconds=20)


async def change_task(deployment: Deployment, id: str, change: Change) -> bool:
    """False if the task no longer waits, or no longer has the handler that `change` expects."""
    try:
        with unless_missing():
            await send_update(deployment.task(id), "change", change, rpc_timeout=_WORKER_TIMEOUT)
            return True
    except WorkflowUpdateFailedError as error:
        if not refused_as(error, NOT_WAITING):
            raise Unavailable(
                f"the worker of task {id!r} cannot change it: {error.cause}"
            ) from None
    return False
