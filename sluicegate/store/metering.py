"""Making admission or the ledger ready for costs, budgets and pools."""

import asyncio

from temporalio.client import WorkflowUpdateFailedError

from sluicegate.store.deployment import Handle
from sluicegate.store.retries import persistently
from sluicegate.store.updates import send_update

_BETWEEN_RUNS = 1.0


async def start_metering(singleton: Handle, *, until_found: bool = False) -> None:
    """Once this returns, no worker of release 0.1 can take the workflow, and drop what is new.

    A run that such a worker began refuses, and is ended, until a newer worker begins the next.
    """

    async def attempt() -> None:
        try:
            await send_update(singleton, "meter")
        except WorkflowUpdateFailedError:
            await singleton.signal("roll_over")
            await asyncio.sleep(_BETWEEN_RUNS)
            raise

    await persistently("begin counting usage", attempt, until_found=until_found)
