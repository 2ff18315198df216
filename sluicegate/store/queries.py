"""Terms of Temporal's list queries.

Some characters of a literal do not reach the database as they were written:

- SQL stores drop a `'` at either end, so a search for `acme'` finds `acme`.
- They escape `"` and `\\` as only MySQL understands.
- Elasticsearch, before server 1.32, keeps the backslash that escapes any of those three.
- PostgreSQL's store takes every `?` for a placeholder.

So a query has only the text before the first such character, and finds too much. A store may also
ignore case, as SQLite does for `STARTS_WITH` and MySQL always. Whoever lists by an id or a name
must therefore check each run of the answer.
"""

import re
from collections.abc import AsyncIterator, Iterable

from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.client import WorkflowExecution
from temporalio.common import SearchAttributeKey
from temporalio.converter import decode_typed_search_attributes

from sluicegate.model.units import utc
from sluicegate.store.names import STATUS, TASK_WORKFLOW, Names, keyword

OPEN = (
    "ExecutionStatus NOT IN "
    "('Completed', 'Failed', 'Canceled', 'Terminated', 'ContinuedAsNew', 'TimedOut')"
)
"""Given `= 'Running'`, SQLite would search by that, and so read every task that waits."""
NOT_CONTINUED = "ExecutionStatus != 'ContinuedAsNew'"
SENT = f"{STATUS.name} IN ('SUBMITTING', 'SUBMITTED', 'RUNNING')"
"""The tasks that showed a submit or a job when they last wrote their status."""


def searchable(text: str) -> str:
    """As much of its beginning as a list query can match."""
    return re.split(r"""['"\\?]""", text, maxsplit=1)[0]


def quoted(text: str) -> str:
    """A string literal. For an id or a name, use `with_id`, `with_prefix` or `with_name`."""
    if searchable(text) != text:
        raise ValueError(f"a list query cannot match {text!r}")
    return f"'{text}'"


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
    """These workflows' runs, and perhaps others."""
    whole = [id for id in workflow_ids if searchable(id) == id]
    starts = {searchable(id) for id in workflow_ids if searchable(id) != id}
    terms = [f"WorkflowId IN {one_of(whole)}"] if whole else []
    return f"({' OR '.join([*terms, *map(with_prefix, sorted(starts))])})"


def with_prefix(prefix: str) -> str:
    """The runs whose workflow ids begin so, and perhaps others."""
    return f"WorkflowId STARTS_WITH {quoted(searchable(prefix))}"


def with_name(key: SearchAttributeKey[str], name: str) -> str:
    """The runs of a tenant, a provider or a handler, and perhaps others."""
    if is_exact(name):
        return f"{key.name} = {quoted(keyword(name))}"
    start = searchable(name)
    return f"{key.name} STARTS_WITH {quoted(start)}" if start else f"{key.name} IS NOT NULL"


def has_name(run: WorkflowExecutionInfo, key: SearchAttributeKey[str], name: str) -> bool:
    """The check of a run that `with_name` has found."""
    return decode_typed_search_attributes(run.search_attributes).get(key) == keyword(name)


def is_exact(name: str) -> bool:
    """Whether `with_name` can ask for the whole of this name."""
    return searchable(stored := keyword(name)) == stored


async def in_groups(
    runs: AsyncIterator[WorkflowExecution],
) -> AsyncIterator[list[WorkflowExecution]]:
    """A list's runs, as many at a time as can be read together."""
    group = []
    async for run in runs:
        group.append(run)
        if len(group) == 16:
            yield group
            group = []
    yield group
