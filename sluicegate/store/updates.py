"""Sending an update to admission or the ledger, whose run may just have continued as new."""

from typing import Any

from temporalio.client import WorkflowUpdateFailedError
from temporalio.exceptions import ApplicationError

from sluicegate.store.deployment import Handle

RUN_ENDED = "RunEnded"
"""The type of the error with which a run that has continued as new refuses an update."""


async def send_update(singleton: Handle, name: str, *args: object, **options: Any) -> Any:
    """As `execute_update`. What a run refuses because it has ended goes to the next run."""
    while True:
        try:
            return await singleton.execute_update(name, args=args, **options)
        except WorkflowUpdateFailedError as error:
            if not refused_as(error, RUN_ENDED):
                raise


def refused_as(error: WorkflowUpdateFailedError, kind: str) -> bool:
    return isinstance(error.cause, ApplicationError) and error.cause.type == kind
