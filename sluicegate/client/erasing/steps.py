"""The order of an erase. A task's own runs lead to all the rest, so they are deleted last, and an
erase that was cut short can be repeated."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence

from sluicegate.client.connection import reaching_temporal
from sluicegate.client.erasing.admissions import Admissions
from sluicegate.client.erasing.footprints import Footprint, footprints, started_again
from sluicegate.client.runs import Run, list_runs, pauses
from sluicegate.model.errors import BadInput, TaskNotFound
from sluicegate.model.groups import batched
from sluicegate.store.deployment import Deployment
from sluicegate.store.files import delete_files
from sluicegate.store.missing import describe
from sluicegate.store.purchases import write_receipt
from sluicegate.store.tasks import read_details

_AT_ONCE = 40
"""Tasks that share their list calls, of which a cluster allows only ten a second."""


async def erase(
    deployment: Deployment,
    seen: Mapping[str, str | None],
    deleting: set[str],
    *,
    keep_uploads: bool = False,
) -> AsyncIterator[tuple[str, BadInput | None]]:
    """Yield each id with the reason why it is left alone, or with None once it is gone.

    `seen` gives the run that each task was seen in, if any. A task with a later one is left alone.
    `deleting` has the ids whose deletion has begun and that have not been yielded yet.
    """
    ids = list(seen)
    batches: list[tuple[list[Footprint], list[Run]]] = []
    with reaching_temporal():
        await deployment.keys.before_write()
        admissions = Admissions(deployment)
        for group in batched(ids, _AT_ONCE):
            some = {id: seen[id] for id in group}
            tasks, refusals = await footprints(deployment, some)
            for id, refusal in refusals.items():
                gone = isinstance(refusal, TaskNotFound)
                erased = gone and await _delete_remains(deployment, id, keep_uploads)
                yield id, None if erased else refusal
            if tasks:
                runs = await _delete(deployment, tasks, admissions, deleting, keep_uploads)
                batches.append((tasks, runs))
        # Temporal takes a while to delete a run, so all are asked for before any is waited for.
        for tasks, runs in batches:
            await _until_gone(deployment, runs)
            for task in tasks:
                refused = await _unless_retried(deployment, task)
                deleting.remove(task.id)
                yield task.id, refused


async def _delete(
    deployment: Deployment,
    tasks: list[Footprint],
    admissions: Admissions,
    deleting: set[str],
    keep_uploads: bool,
) -> list[Run]:
    quoting = await admissions.quoting(tasks)
    await _leave_receipts(deployment, tasks)

    async def one_by_one(runs: Sequence[Run]) -> None:
        for run in runs:
            await deployment.delete(*run)

    async def delete_stored(task: Footprint) -> None:
        storage = deployment.storage
        for id in (task.id, *task.rows):
            await delete_files(storage, id, task.receipt.tenant, keep_uploads=keep_uploads)
        for key in () if keep_uploads else task.uploads:  # No worker may have listed them yet.
            await storage.delete(key)

    deleting.update(task.id for task in tasks)
    await asyncio.gather(*map(delete_stored, tasks))
    await one_by_one(quoting)
    await asyncio.gather(*(one_by_one(task.runs) for task in tasks))
    return [*quoting, *(run for task in tasks for run in task.runs)]


async def _delete_remains(deployment: Deployment, id: str, keep_uploads: bool) -> bool:
    """Files and webhooks' events outlast a task's record. False if it has left none."""
    events = await list_runs(deployment, (), (deployment.names.events_of(id),))
    for run in events:
        await deployment.delete(run.id, run.run_id)
    return await delete_files(deployment.storage, id, keep_uploads=keep_uploads) or bool(events)


async def _leave_receipts(deployment: Deployment, tasks: list[Footprint]) -> None:
    """Returns when lists show them, since that is how a rebuild finds what was spent."""
    receipts = {
        deployment.names.receipt(task.runs[-1].run_id): task.receipt
        for task in tasks
        if task.receipt.purchases
    }
    await asyncio.gather(*(write_receipt(deployment, *each) for each in receipts.items()))
    async for _ in pauses("list what the tasks have used"):
        if {run.id for run in await list_runs(deployment, receipts)} == receipts.keys():
            return


async def _until_gone(deployment: Deployment, runs: list[Run]) -> None:
    """From the store, and from the search index, which has a copy of each memo."""
    handle = deployment.temporal.get_workflow_handle
    left = list(runs)
    async for _ in pauses("delete the tasks, and will still do so"):
        while left and not await describe(handle(left[-1].id, run_id=left[-1].run_id)):
            left.pop()
        if not left:
            listed = await list_runs(deployment, {run.id for run in runs})
            if {Run(run.id, run.run_id) for run in listed}.isdisjoint(runs):
                return


async def _unless_retried(deployment: Deployment, task: Footprint) -> BadInput | None:
    run = await describe(deployment.task(task.id))
    if run and (await read_details(run)).created_at:
        return started_again(task.id)
    return None
