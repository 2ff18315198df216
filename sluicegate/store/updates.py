"""Sending an update to a workflow that may be continuing as new at that moment."""

import asyncio
from typing import Any

from temporalio.client import WorkflowUpdateFailedError
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from sluicegate.store.deployment import Handle

RUN_ENDED = "RunEnded"
"""The type of the error with which a run that has continued as new refuses an update."""

_DROPPED = "unexpected workflow task failure"
"""Temporal drops the updates of a workflow task that it refuses, as when a signal meets a
continue-as-new. If a workflow keeps failing, Temporal soon refuses updates in other words."""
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


def refused_as(error: WorkflowUpdateFailedError, kind: str) -> bool:
    return isinstance(error.cause, ApplicationError) and error.cause.type == kind
