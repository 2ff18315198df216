"""Terms of Temporal's list queries."""

from collections.abc import Iterable

from sluicegate.model.units import utc
from sluicegate.store.names import STATUS, TASK_WORKFLOW, Names, searchable

OPEN = (
    "ExecutionStatus NOT IN "
    "('Completed', 'Failed', 'Canceled', 'Terminated', 'ContinuedAsNew', 'TimedOut')"
)
"""Given `= 'Running'`, SQLite would search by that, and so read every task that waits."""
NOT_CONTINUED = "ExecutionStatus != 'ContinuedAsNew'"
SENT = f"{STATUS.name} IN ('SUBMITTING', 'SUBMITTED', 'RUNNING')"
"""The tasks that showed a submit or a job when they last wrote their status."""


def quoted(text: str) -> str:
    """A string literal."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def one_of(texts: Iterable[str]) -> str:
    """What follows IN."""
    return f"({', '.join(map(quoted, texts))})"


def at(time: float) -> str:
    """A time literal."""
    return quoted(utc(time).isoformat())


def runs_on(task_queue: str, workflow_type: str | None = None) -> str:
    term = f"TaskQueue = {quoted(task_queue)}"
    return f"{term} AND WorkflowType = {quoted(workflow_type)}" if workflow_type else term


def all_tasks(names: Names) -> str:
    return runs_on(names.task_queue, TASK_WORKFLOW)


def open_since(time: float) -> str:
    """The runs that were still open at this time, or began later."""
    return f"(ExecutionStatus = 'Running' OR CloseTime >= {at(time)})"


def with_id(*workflow_ids: str) -> str:
    """Workflows' runs. Where `keyword` would be needed, it finds others too."""
    whole = [id for id in workflow_ids if searchable(id) == id]
    starts = {searchable(id) for id in workflow_ids if searchable(id) != id}
    terms = [f"WorkflowId IN {one_of(whole)}"] if whole else []
    terms += [f"WorkflowId STARTS_WITH {quoted(start)}" for start in sorted(starts)]
    return f"({' OR '.join(terms)})"
