"""Finding tasks through Temporal's visibility, which may lag by a moment."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from temporalio.client import WorkflowExecution, WorkflowExecutionStatus
from temporalio.service import RPCError

from sluicegate.client.connection import NoWorker, reaching_temporal
from sluicegate.client.explaining import directory
from sluicegate.model.errors import BadInput, unknown_name
from sluicegate.model.filters import Filters, describes
from sluicegate.model.records import Status, TaskSummary
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import describe
from sluicegate.store.names import (
    ACCOUNT,
    FIRST_RUN,
    HANDLER,
    PROVIDER,
    STATUS,
    TENANT,
    digest,
)
from sluicegate.store.queries import (
    NOT_CONTINUED,
    OPEN,
    all_tasks,
    is_exact,
    one_of,
    open_since,
    quoted,
    searchable,
    with_name,
    with_prefix,
)
from sluicegate.store.tasks import read_summary

# A workflow that was cut short never got to update its status attribute.
_CUT_SHORT = {
    Status.CANCELED: "ExecutionStatus IN ('Canceled', 'Terminated')",
    Status.TRACKING_TIMED_OUT: "ExecutionStatus = 'TimedOut'",
}
LATER_RUN = f"{FIRST_RUN.name} IS NULL"
"""A query for the runs that may not be their tasks' first."""
LARGEST_PAGE = 1000
_SMALLEST_PAGE = 100
"""Some filters are not in the index, so a list of one task may have to read many."""
_LAST_CHARACTER = "\uffff"
_FINAL = [status for status in Status if status.final]
_POLLED = (Status.SUBMITTED, Status.RUNNING)
_NEVER_RETRIED = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.COMPLETED)


@contextmanager
def searching() -> Iterator[None]:
    with reaching_temporal():
        try:
            yield
        except RPCError as error:
            if "invalid search attribute" in error.message:  # the first worker registers them
                raise NoWorker("no worker of this release has run here yet") from error
            raise


async def check_names(deployment: Deployment, provider: str | None, handler: str | None) -> None:
    if provider is None and handler is None:
        return
    with reaching_temporal():
        known = await directory(deployment)
    if provider is not None and provider not in known.providers:
        raise BadInput(unknown_name("provider", provider, known.providers))
    if handler is not None and handler not in known.handlers:
        raise BadInput(unknown_name("handler", handler, known.handlers))


class Doubt(NamedTuple):
    """Two queries that divide the runs found for a filter, by whether they may fail to match it."""

    some: str
    none: str


_EVERY_RUN = Doubt("WorkflowId IS NOT NULL", "WorkflowId IS NULL")


@dataclass(frozen=True)
class Search:
    """Checked filters as a query of the index, which finds all their tasks and may find others."""

    deployment: Deployment
    filters: Filters
    query: str
    doubts: list[Doubt]
    reset: set[str]

    @classmethod
    async def begin(cls, deployment: Deployment, filters: Filters) -> Self:
        terms = list(_terms(deployment, filters))
        tasks = f"{all_tasks(deployment.names)} AND {NOT_CONTINUED}"
        query = " AND ".join([tasks, *(term for term, _ in terms)])
        doubts = [doubt for _, doubt in terms if doubt]
        await check_names(deployment, filters.get("provider"), filters.get("handler"))
        return cls(deployment, filters, query, doubts, await _reset_tasks(deployment))

    def accepts(self, task: TaskSummary) -> bool:
        return describes(self.filters, task)

    async def match(self, run: WorkflowExecution) -> TaskSummary | None:
        """The task of a run that the query found, unless it is to be left out."""
        await asyncio.sleep(0)  # A page of runs is read with no pause, and would hold up the loop.
        task = await read_summary(self.deployment, run)
        polled = task.status in _POLLED
        # The index hears of a job's status, but not of its progress or of a failing poll.
        if not (self.accepts(task) or (polled and "error" in self.filters)):
            return None
        if polled or run.status not in _NEVER_RETRIED or run.id in self.reset:
            # The index lists every run of a task.
            latest = await describe(self.deployment.task(task.id))
            if latest is None or latest.run_id != run.run_id:
                return None
            fresh = await read_summary(self.deployment, latest)
            task = fresh if fresh.status is task.status else task
        return task if self.accepts(task) else None


async def list_tasks(
    deployment: Deployment, filters: Filters, limit: int | None = None
) -> AsyncIterator[TaskSummary]:
    left = math.inf if limit is None else limit
    with searching():
        search = await Search.begin(deployment, filters)
        size = int(min(max(left, _SMALLEST_PAGE), LARGEST_PAGE))
        runs = deployment.temporal.list_workflows(search.query, page_size=size)
        while left > 0 and (run := await anext(runs, None)):
            if task := await search.match(run):
                left -= 1
                yield task


async def _reset_tasks(deployment: Deployment) -> set[str]:
    """The workflow ids of tasks that were reset, which may have more than one completed run.

    Only the run that a reset makes records a patch, before it continues as new.
    """
    terms = "ExecutionStatus = 'ContinuedAsNew' AND TemporalChangeVersion IS NOT NULL"
    query = f"{all_tasks(deployment.names)} AND {terms}"
    return {run.id async for run in deployment.temporal.list_workflows(query)}


def _terms(
    deployment: Deployment, filters: Mapping[str, Any]
) -> Iterator[tuple[str, Doubt | None]]:
    """For each filter, a query that finds all its tasks, with a `Doubt` if it may find others."""
    for field, key in ("tenant", TENANT), ("provider", PROVIDER), ("handler", HANDLER):
        if name := filters.get(field):
            yield with_name(key, name), None if is_exact(name) else _EVERY_RUN
    if statuses := filters.get("status"):
        yield f"({' OR '.join(map(_has_status, statuses))})", None
    if account := filters.get("account"):
        doubt = Doubt(f"{ACCOUNT.name} IS NULL", f"{ACCOUNT.name} IS NOT NULL")
        named = f"{ACCOUNT.name} = {quoted(digest(account))}"
        yield f"({named} OR {doubt.some} AND {LATER_RUN})", doubt
    if prefix := filters.get("id_prefix"):
        start, doubt = deployment.names.task(prefix), _EVERY_RUN
        if searchable(start) == start:
            # SQLite's STARTS_WITH ignores case, and PostgreSQL's order may ignore punctuation. An
            # id that passes both tests has the prefix.
            span = f"BETWEEN {quoted(start)} AND {quoted(start + _LAST_CHARACTER)}"
            doubt = Doubt(f"WorkflowId NOT {span}", f"WorkflowId {span}")
        yield with_prefix(start), doubt
    # The index has neither a task's error nor its end, which comes a little before its run's.
    if "error" in filters:
        yield "ExecutionStatus != 'Completed'", _EVERY_RUN
    if ended := filters.get("ended_since"):
        over = f"(ExecutionStatus != 'Running' OR {STATUS.name} IN {one_of(_FINAL)})"
        yield f"{open_since(ended.timestamp())} AND {over}", _EVERY_RUN
    # A task is older than its run if it has been retried or changed.
    if since := filters.get("since"):
        doubt = Doubt(LATER_RUN, f"{FIRST_RUN.name} IS NOT NULL")
        yield f"StartTime >= {quoted(since.isoformat())}", doubt
    if until := filters.get("until"):
        end = quoted(until.isoformat())
        doubt = Doubt(f"StartTime >= {end}", f"StartTime < {end}")
        yield f"({doubt.none} OR {LATER_RUN})", doubt


def _has_status(status: Status) -> str:
    term = f"{STATUS.name} = {quoted(status)}"
    if not status.final:
        return f"({term} AND {OPEN})"
    if status not in _CUT_SHORT:
        return term
    unfinished = f"({STATUS.name} NOT IN {one_of(_FINAL)} OR {STATUS.name} IS NULL)"
    return f"{term} OR {_CUT_SHORT[status]} AND {unfinished}"
