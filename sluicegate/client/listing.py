"""Finding tasks through Temporal's visibility, which may lag by a moment."""

import re
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self, TypedDict

from temporalio.client import WorkflowExecution, WorkflowExecutionStatus
from temporalio.service import RPCError

from sluicegate.client.connection import NoWorker, reaching_temporal
from sluicegate.model.errors import BadInput, unknown_name
from sluicegate.model.records import Status, TaskSummary
from sluicegate.model.units import DurationLike, parse_duration
from sluicegate.store.deployment import Deployment, describe
from sluicegate.store.names import HANDLER, PROVIDER, STATUS, TASK_WORKFLOW, TENANT, keyword, quoted
from sluicegate.store.tasks import read_summary


class Filters(TypedDict, total=False):
    status: Status | str | Iterable[Status | str] | None
    tenant: str | None
    provider: str | None
    handler: str | None
    account: str | None
    id_prefix: str | None
    since: datetime | DurationLike | None
    """Created at or after this time, or within this long."""
    until: datetime | DurationLike | None
    """Created before this time, or longer ago than this."""


# A workflow that was cut short never got to update its status attribute.
_CUT_SHORT = {
    Status.CANCELED: "ExecutionStatus IN ('Canceled', 'Terminated')",
    Status.TRACKING_TIMED_OUT: "ExecutionStatus = 'TimedOut'",
}
_UNSEARCHABLE = re.compile(r'["\\].*')
"""The part of a prefix that Temporal's SQL stores cannot match."""
_POLLED = (Status.SUBMITTED, Status.RUNNING)
_NEVER_RETRIED = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.COMPLETED)


def statuses(filters: Filters) -> list[Status]:
    given = filters.get("status") or ()
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        if name not in Status.__members__:
            raise BadInput(unknown_name("status", name, Status.__members__))
    return [Status(name) for name in names]


@contextmanager
def searching() -> Iterator[None]:
    with reaching_temporal():
        try:
            yield
        except RPCError as error:
            if "invalid search attribute" in error.message:  # the first worker registers them
                raise NoWorker from error
            raise


@dataclass(frozen=True)
class Search:
    """Filters as a query of the index, and the checks that the index cannot make.

    It has no account, and has the time at which a task was last retried or changed.
    """

    deployment: Deployment
    query: str
    account: str | None
    id_prefix: str
    since: datetime
    until: datetime
    reset: set[str]

    @classmethod
    async def begin(cls, deployment: Deployment, filters: Filters) -> Self:
        return cls(
            deployment,
            _query(deployment, filters),
            filters.get("account"),
            filters.get("id_prefix") or "",
            _moment(filters.get("since")) or datetime.min.replace(tzinfo=UTC),
            _moment(filters.get("until")) or datetime.max.replace(tzinfo=UTC),
            await _reset_tasks(deployment),
        )

    async def match(self, run: WorkflowExecution) -> TaskSummary | None:
        """The task of a run that the query found, unless it is to be left out."""
        task = await read_summary(self.deployment, run)
        if self.account not in (None, task.account) or not task.id.startswith(self.id_prefix):
            return None
        if not self.since <= task.created_at < self.until:
            return None
        if task.status in _POLLED or run.status not in _NEVER_RETRIED or run.id in self.reset:
            # The index hears of a job's status, but not of its progress.
            if (latest := await _if_latest(self.deployment, run)) is None:
                return None
            fresh = await read_summary(self.deployment, latest)
            return fresh if fresh.status is task.status else task
        return task


async def list_tasks(deployment: Deployment, filters: Filters) -> AsyncIterator[TaskSummary]:
    with searching():
        search = await Search.begin(deployment, filters)
        async for run in deployment.temporal.list_workflows(search.query):
            if task := await search.match(run):
                yield task


async def count_tasks(deployment: Deployment, filters: Filters) -> int:
    unindexed = any(filters.get(name) is not None for name in ("account", "since", "until"))
    if unindexed or _UNSEARCHABLE.search(filters.get("id_prefix") or ""):
        return sum([1 async for _ in list_tasks(deployment, filters)])
    query, temporal = _query(deployment, filters), deployment.temporal
    with searching():
        sure = "ExecutionStatus IN ('Running', 'Completed')"
        doubtful = "ExecutionStatus NOT IN ('Running', 'Completed')"
        if reset := ", ".join(map(quoted, await _reset_tasks(deployment))):
            sure += f" AND WorkflowId NOT IN ({reset})"
            doubtful += f" OR WorkflowId IN ({reset})"
        count = (await temporal.count_workflows(f"{query} AND {sure}")).count
        async for run in temporal.list_workflows(f"{query} AND ({doubtful})"):
            count += await _if_latest(deployment, run) is not None
    return count


async def _reset_tasks(deployment: Deployment) -> set[str]:
    """The workflow ids of tasks that were reset, which may have more than one completed run.

    Only the run that a reset makes records a patch, before it continues as new.
    """
    terms = "ExecutionStatus = 'ContinuedAsNew' AND TemporalChangeVersion IS NOT NULL"
    query = f"{_all_tasks(deployment)} AND {terms}"
    return {run.id async for run in deployment.temporal.list_workflows(query)}


async def _if_latest(deployment: Deployment, run: WorkflowExecution) -> WorkflowExecution | None:
    """Visibility lists every run, and a task that was retried has several."""
    latest = await describe(deployment.temporal.get_workflow_handle(run.id))
    return latest if latest and latest.run_id == run.run_id else None


def _all_tasks(deployment: Deployment) -> str:
    queue = quoted(deployment.names.task_queue)
    return f"WorkflowType = {quoted(TASK_WORKFLOW)} AND TaskQueue = {queue}"


def _query(deployment: Deployment, filters: Filters) -> str:
    if unknown := filters.keys() - Filters.__optional_keys__:
        raise BadInput(unknown_name("filter", min(unknown), Filters.__optional_keys__))
    terms = [_all_tasks(deployment), "ExecutionStatus != 'ContinuedAsNew'"]
    values = filters.get("tenant"), filters.get("provider"), filters.get("handler")
    for key, value in zip((TENANT, PROVIDER, HANDLER), values, strict=True):
        if value is not None:
            terms.append(f"{key.name} = {quoted(keyword(value))}")
    if prefix := _UNSEARCHABLE.sub("", filters.get("id_prefix") or ""):
        terms.append(f"WorkflowId STARTS_WITH {quoted(deployment.names.task(prefix))}")
    if wanted := statuses(filters):
        terms.append(f"({' OR '.join(map(_has_status, wanted))})")
    if since := _moment(filters.get("since")):
        terms.append(f"StartTime >= {quoted(since.isoformat())}")
    return " AND ".join(terms)


def _moment(given: datetime | DurationLike | None) -> datetime | None:
    if given is None or isinstance(given, datetime):
        return given and given.astimezone(UTC)
    return datetime.now(UTC) - timedelta(seconds=parse_duration(given))


def _has_status(status: Status) -> str:
    term = f"{STATUS.name} = {quoted(status)}"
    if not status.final:
        return f"({term} AND ExecutionStatus = 'Running')"
    return f"{term} OR {_CUT_SHORT[status]}" if status in _CUT_SHORT else term
