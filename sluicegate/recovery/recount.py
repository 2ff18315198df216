"""Reading from tasks' records what was bought while admission was not counting."""

import asyncio
import time
from collections.abc import Container

from temporalio.client import WorkflowExecution, WorkflowExecutionStatus

from sluicegate.admission.cost import encode
from sluicegate.admission.journal import Book, Charge, task_key
from sluicegate.admission.rebuild import Bought, Records
from sluicegate.model.periods import quarter_of
from sluicegate.recovery.listing import list_pages
from sluicegate.store.deployment import Deployment
from sluicegate.store.jobs import read_hand_over
from sluicegate.store.missing import describe
from sluicegate.store.purchases import read_receipts, runs_since
from sluicegate.store.shapes import Purchase
from sluicegate.store.tasks import read_life, read_purchases

_LONGEST_PERIOD = 32 * 86400
_AT_ONCE = 20


async def records_since(deployment: Deployment, provider: str, since: float) -> Records:
    """The jobs of the tasks that were still open at this time, or began later."""
    temporal = deployment.temporal
    records = Records()
    since = max(since, time.time() - _LONGEST_PERIOD)
    query = runs_since(deployment, since)
    listed = [run async for page in list_pages(deployment, query) for run in page]

    def count(tenant: str | None, purchases: list[Purchase], task: str = "") -> None:
        for job in (each for each in purchases if each.provider == provider):
            whose = tenant or "", job.account or ""
            charge = Charge(*whose, quarter_of(job.at), encode(job.usage), job.handler)
            records.bought[job.grant] = Bought(job.at, charge, job.final, task)

    async def read(id: str) -> None:
        run: WorkflowExecution | None = await describe(temporal.get_workflow_handle(id))
        if run is None:
            return
        life = await read_life(deployment, run)
        # A task that is at another provider has published all that it has bought here.
        purchases = await read_purchases(
            deployment, run, unpublished=life.provider in (None, provider)
        )
        records.created[task := task_key(life.id)] = life.created_at.timestamp()
        count(life.tenant, purchases, task)

    ids = list(dict.fromkeys(run.execution.workflow_id for run in listed))
    for start in range(0, len(ids), _AT_ONCE):
        await asyncio.gather(*map(read, ids[start : start + _AT_ONCE]))
    # Last, since a task that is being erased has its receipt before it goes.
    for receipt in await read_receipts(deployment, since):
        count(receipt.tenant, receipt.purchases)
    return records


async def outlived(deployment: Deployment, book: Book, listed: Container[str]) -> dict[str, Bought]:
    """By grant, what job workflows know of the book's estimates that no task has `listed`."""
    bought = {}
    for grant, (charge, *_) in book.estimates.items():
        if grant in listed or (watcher := await describe(deployment.job(grant))) is None:
            continue
        job = (await read_hand_over(deployment, watcher)).job
        if used := job.used:
            bought[grant] = Bought(charge.quarter, charge._replace(cost=encode(used.amounts)), True)
        # One that has ended with no word has left it to its task, unless that was deleted.
        elif watcher.status != WorkflowExecutionStatus.COMPLETED or not job.call.purchase:
            bought[grant] = Bought(charge.quarter, charge, False)
    return bought
