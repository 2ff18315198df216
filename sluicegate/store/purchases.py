"""Finding the tasks whose jobs may count in a period."""

from sluicegate.model.units import utc
from sluicegate.store.deployment import Deployment
from sluicegate.store.names import TASK_WORKFLOW, TENANT, keyword, quoted


def runs_since(deployment: Deployment, since: float, tenant: str | None = None) -> str:
    """A list query for the runs of tasks that were still open at this time, or began later."""
    query = (
        f"WorkflowType = {quoted(TASK_WORKFLOW)} AND "
        f"TaskQueue = {quoted(deployment.names.task_queue)} AND "
        "ExecutionStatus != 'ContinuedAsNew' AND "
        f"(ExecutionStatus = 'Running' OR CloseTime >= {quoted(utc(max(since, 1)).isoformat())})"
    )
    return query if tenant is None else f"{query} AND {TENANT.name} = {quoted(keyword(tenant))}"
