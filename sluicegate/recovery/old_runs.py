"""Ending the old runs of workflows that stay open for good, so that a retired key can be dropped.

A run keeps its history under the keys that wrote it. Its successor has only today's key.
"""

import time

from sluicegate.recovery.listing import first_page
from sluicegate.store.addresses import store_secret_again
from sluicegate.store.deployment import Deployment
from sluicegate.store.journal import store_segments_again
from sluicegate.store.missing import unless_missing
from sluicegate.store.names import (
    ADMISSION_WORKFLOW,
    CHANGES_WORKFLOW,
    CONTROLS_WORKFLOW,
    JOURNAL_WORKFLOW,
    LEDGER_WORKFLOW,
)
from sluicegate.store.queries import OPEN, at, runs_on

INTERVAL = 600.0
_OPEN_FOR_GOOD = (
    ADMISSION_WORKFLOW,
    LEDGER_WORKFLOW,
    CONTROLS_WORKFLOW,
    CHANGES_WORKFLOW,
    JOURNAL_WORKFLOW,
)


async def renew_old_runs(deployment: Deployment) -> None:
    before = time.time() - deployment.timings.longest_run
    await store_secret_again(deployment, older_than=before)
    await store_segments_again(deployment)
    for kind in _OPEN_FOR_GOOD:  # Asked for all at once, SQLite would read every task.
        runs = runs_on(deployment.names.admission_queue, kind)
        for run in await first_page(deployment, f"{runs} AND {OPEN} AND StartTime < {at(before)}"):
            id, run_id = run.execution.workflow_id, run.execution.run_id
            with unless_missing():
                await deployment.temporal.get_workflow_handle(id, run_id=run_id).signal("end_run")
