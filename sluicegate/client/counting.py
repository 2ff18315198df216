"""Counting tasks. The index counts all that it can, and only the other runs are read."""

from temporalio.client import WorkflowExecution

from sluicegate.client.listing import LATER_RUN, Search, searching
from sluicegate.client.runs import list_runs
from sluicegate.model.filters import Filters
from sluicegate.model.groups import batched
from sluicegate.store.deployment import Deployment
from sluicegate.store.queries import all_tasks, one_of

_AT_ONCE = 500
"""Ids in one query."""
_FEW = 50
"""Reading this many runs is cheaper than counting the later runs, which takes every task."""


async def count_tasks(deployment: Deployment, filters: Filters) -> int:
    with searching():
        search = await Search.begin(deployment, filters)
        sure = " AND ".join([search.query, *(doubt.none for doubt in search.doubts)])
        count = await _count(deployment, sure) - await _count_replaced(search, sure)
        if doubts := " OR ".join(doubt.some for doubt in search.doubts):
            async for run in deployment.temporal.list_workflows(f"{search.query} AND ({doubts})"):
                count += await search.match(run) is not None
    return count


async def _count_replaced(search: Search, query: str) -> int:
    """How many of the runs that the query finds were followed by another of the same task.

    Such a task has both an unsuccessful run and a later one, so the shorter of those two lists
    names it. A reset terminates a run, and copies it as if the copy were the first.
    """
    deployment, ids = search.deployment, set(search.reset)
    shorter = f"{query} AND ExecutionStatus IN ('Failed', 'Canceled', 'Terminated', 'TimedOut')"
    size = await _count(deployment, shorter)
    if size > _FEW:
        later = f"{all_tasks(deployment.names)} AND ({LATER_RUN} OR ExecutionStatus = 'Terminated')"
        size, shorter = min((size, shorter), (await _count(deployment, later), later))
    if size:
        ids |= {run.id async for run in deployment.temporal.list_workflows(shorter)}

    replaced: list[str] = []
    for some in batched(ids, _AT_ONCE):
        runs = sorted(await list_runs(deployment, set(some)), key=_ending)
        latest = {run.id: run.run_id for run in runs}
        replaced += [run.run_id for run in runs if run.run_id != latest[run.id]]
    parts = (f"{query} AND RunId IN {one_of(some)}" for some in batched(replaced, _AT_ONCE))
    return sum([await _count(deployment, part) for part in parts])


async def _count(deployment: Deployment, query: str) -> int:
    return (await deployment.temporal.count_workflows(query)).count


def _ending(run: WorkflowExecution) -> tuple[object, ...]:
    return run.close_time is None, run.close_time or run.start_time
