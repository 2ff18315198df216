"""Reading from tasks' records what was spent while admission or the ledger was not counting."""

import asyncio
import time

from temporalio.client import WorkflowExecution

from sluicegate.admission.cost import encode
from sluicegate.admission.rebuild import Bought
from sluicegate.admission.state import Charge
from sluicegate.model.budgets import quarter_of
from sluicegate.recovery.listing import list_pages
from sluicegate.store.deployment import Deployment, describe
from sluicegate.store.purchases import runs_since
from sluicegate.store.tasks import read_life, read_purchases

_LONGEST_PERIOD = 32 * 86400
_AT_ONCE = 20


async def bought_since(deployment: Deployment, since: float) -> dict[str, Bought]:
    """By grant, the jobs of the tasks that were still open at this time, or began later."""
    temporal, bought = deployment.temporal, {}
    query = runs_since(deployment, max(since, time.time() - _LONGEST_PERIOD))
    listed = [run async for page in list_pages(deployment, query) for run in page]

    async def read(id: str) -> None:
        run: WorkflowExecution | None = await describe(temporal.get_workflow_handle(id))
        if run is None:
            return
        life = await read_life(deployment, run)
        for job in await read_purchases(deployment, run, unpublished=True):
            who = life.tenant or "", job.account or ""
            charge = Charge(*who, quarter_of(job.at), encode(job.usage))
            inherited = job.at < life.created_at.timestamp()
            bought[job.grant] = Bought(job.provider, job.at, charge, job.final, inherited)

    ids = list(dict.fromkeys(run.execution.workflow_id for run in listed))
    for start in range(0, len(ids), _AT_ONCE):
        await asyncio.gather(*map(read, ids[start : start + _AT_ONCE]))
    return bought
