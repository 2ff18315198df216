"""Ending the old runs of workflows that stay open for good, so that a retired key can be dropped.

A run keeps its history under the keys that wrote it. Its successor has only today's key.
"""

import time

from sluicegate.model.units import utc
from sluicegate.recovery.listing import first_page
from sluicegate.store.addresses import store_secret_again
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import unless_missing
from sluicegate.store.names import quoted

INTERVAL = 600.0
LONGEST_RUN = 86400.0


async def renew_old_runs(deployment: Deployment) -> None:
    before = time.time() - LONGEST_RUN
    await store_secret_again(deployment, older_than=before)
    query = (
        f"TaskQueue = {quoted(deployment.names.admission_queue)} AND "
        f"ExecutionStatus = 'Running' AND StartTime < {quoted(utc(before).isoformat())}"
    )
    for run in await first_page(deployment, query):
        id, run_id = run.execution.workflow_id, run.execution.run_id
        with unless_missing():
            await deployment.temporal.get_workflow_handle(id, run_id=run_id).signal("roll_over")
