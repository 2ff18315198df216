"""Finding the jobs that may count in a period: in tasks, and in the receipts of erased ones."""

from pydantic import BaseModel
from temporalio.common import WorkflowIDConflictPolicy

from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import unless_unsupported
from sluicegate.store.queries import NOT_CONTINUED, all_tasks, at, open_since, with_prefix
from sluicegate.store.shapes import Purchase

_RECEIPT_MEMO = "sluicegate.receipt"


class Receipt(BaseModel):
    """What an erased task's jobs used. It names neither the task nor the jobs."""

    tenant: str | None
    life_began: float
    ended: float
    purchases: list[Purchase]


def runs_since(deployment: Deployment, since: float) -> str:
    """A list query for the runs of tasks that were still open at this time, or began later."""
    return f"{all_tasks(deployment.names)} AND {NOT_CONTINUED} AND {open_since(max(since, 1))}"


async def write_receipt(deployment: Deployment, id: str, receipt: Receipt) -> None:
    """It closes at once, so retention keeps it at least as long as it would have kept the task."""
    await deployment.start_page(
        id,
        "Says what an erased task used",
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        memo={_RECEIPT_MEMO: receipt},
    )


async def read_receipts(deployment: Deployment, since: float) -> list[Receipt]:
    """Those of the tasks that ended at this time or later."""
    prefix = deployment.names.receipt("")
    query = f"{with_prefix(prefix)} AND StartTime >= {at(max(since, 1))}"
    receipts: dict[str, Receipt] = {}  # an erase that was repeated has left two runs
    with unless_unsupported():
        async for run in deployment.temporal.list_workflows(query):
            if run.id.startswith(prefix):
                receipts[run.id] = await run.memo_value(_RECEIPT_MEMO, type_hint=Receipt)
    return [receipt for receipt in receipts.values() if receipt.ended >= since]
