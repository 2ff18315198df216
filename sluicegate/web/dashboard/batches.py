"""The batches of `run` and `map`, as far as their tasks show them.

A batch's own state is on the machine that runs it. Each of its tasks says how many rows it has.
"""

import asyncio
import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from fastapi import APIRouter, HTTPException, Response
from temporalio.client import WorkflowExecution

from sluicegate.client.listing import searching
from sluicegate.model.records import Status, TaskError, TaskSummary
from sluicegate.model.reports import SUCCEEDED
from sluicegate.model.usage import TASKS, Usage, total
from sluicegate.store.bundles import read_answers, unpack_calls
from sluicegate.store.deployment import Deployment
from sluicegate.store.jobs import find_job
from sluicegate.store.missing import unless_missing
from sluicegate.store.queries import NOT_CONTINUED, all_tasks, quoted, with_prefix
from sluicegate.store.tasks import describe_task, read_memos, read_request, read_summary
from sluicegate.web.dashboard.page import PageRoute, StaffPage, rows

BATCH = re.compile(r"batch-([0-9a-f]{12})-(bundle-[0-9a-f]{12}$)?")
"""How the ids of a batch's tasks begin."""
_MOST_LISTED = 20
_WHOLE_ID = re.compile(r"[A-Za-z0-9]{1,39}-[0-9a-f]{16}")
"""A key that begins with its row's id as it is. Other ids are abridged, and may then look alike."""

router = APIRouter(route_class=PageRoute)


class Failure(NamedTuple):
    key: str
    task: str
    error: TaskError


@dataclass
class Tally:
    """A batch so far. A run that has ended is read only once."""

    latest: TaskSummary | None = None
    began: datetime | None = None
    rows: int | None = None
    """None for a batch of a release that did not say."""
    passed: set[str] = field(default_factory=set)
    unnamed_passed: int = 0
    under_way: int = 0
    failed: dict[str, Failure] = field(default_factory=dict)
    """By row, until it is sent again."""
    last_failed: dict[str, str] = field(default_factory=dict)
    """By how it begins, the key of the latest failure. A corrected row's new key begins alike."""
    maybe_corrected: set[str] = field(default_factory=set)
    unnamed: Counter[str] = field(default_factory=Counter)
    """By error code, the failures in a vendor's batch, whose rows only the output names."""
    purchases: dict[str, Usage] = field(default_factory=dict)
    counted: set[str] = field(default_factory=set)

    def note(self, key: str, task: str, error: TaskError | None, *, ended: bool = True) -> None:
        """Replace what is known of a row."""
        content = key.partition("~")[0]  # The rest names the prompt.
        self.passed.discard(content)
        self.failed.pop(content, None)
        if earlier := self.last_failed.pop(id := content.rpartition("-")[0], None):
            self.maybe_corrected.add(earlier)
            if _WHOLE_ID.fullmatch(earlier):
                self.failed.pop(earlier, None)
        if error:
            self.maybe_corrected.discard(content)
            self.last_failed[id] = content
            self.failed[content] = Failure(key, task, error)
        elif ended:
            self.passed.add(content)

    @property
    def succeeded(self) -> int:
        """An edited row may have been counted twice."""
        count = len(self.passed) + self.unnamed_passed
        return min(count, self.rows or count)

    @property
    def still_failed(self) -> list[Failure]:
        """A row that may have been corrected has been, as far as there are too many."""
        count = self.succeeded + self.under_way + len(self.failed)
        doubtful = (key for key in self.failed if key in self.maybe_corrected)
        stale = set(islice(doubtful, max(0, count - (self.rows or count))))
        return [failure for key, failure in self.failed.items() if key not in stale]

    @property
    def still_unnamed(self) -> Counter[str]:
        """Nothing says which of them have been run again, but they are no more than are left."""
        left = self.rows and self.rows - self.succeeded - self.under_way - len(self.still_failed)
        return Counter(islice(self.unnamed.elements(), left and max(left, 0)))


@dataclass
class _Kept:
    tally: Tally = field(default_factory=Tally)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


@router.get("/batches")
async def batches(page: StaffPage) -> Response:
    found = await page.read("batches", lambda: _list(page.client.deployment), every=5)
    return page.render("batches.html", batches=await page.seen(found), most=_MOST_LISTED)


@router.get("/batches/{id}")
async def batch(page: StaffPage, id: str, p: int = 1) -> Response:
    tally = None
    if is_id := BATCH.fullmatch(prefix := f"batch-{id}-"):
        tally = await page.read(("batch", id), lambda: _read(page.client.deployment, prefix), 3)
    if not is_id or (tally and not tally.latest):
        raise HTTPException(404, f"no task belongs to a batch {id[:40]!r}")
    failed = rows(tally.still_failed if tally else [], p)
    return page.render(
        "batch.html",
        id=id,
        prefix=prefix,
        tally=tally,
        used=tally and total(tally.purchases.values()),
        failed=failed,
        errors=await page.seen([failure.error for failure in failed.items]),
    )


def _runs_of(deployment: Deployment, prefix: str) -> str:
    names = deployment.names
    return f"{all_tasks(names)} AND {NOT_CONTINUED} AND {with_prefix(names.task(prefix))}"


async def _list(deployment: Deployment) -> dict[str, TaskSummary]:
    """A task of each of the latest batches. Each search leaves out those that were found."""
    found: dict[str, TaskSummary] = {}
    with searching():
        while len(found) < _MOST_LISTED:
            starts = (quoted(deployment.names.task(f"batch-{id}-")) for id in found)
            terms = [
                _runs_of(deployment, "batch-"),
                *(f"WorkflowId NOT STARTS_WITH {s}" for s in starts),
            ]
            before = len(found)
            async for run in deployment.temporal.list_workflows(
                " AND ".join(terms), limit=50, page_size=50
            ):
                match = BATCH.match(deployment.names.task_id(run.id))
                if match and match[1] not in found:
                    found[match[1]] = await read_summary(deployment, run)
            if len(found) == before:
                break
    return found


@lru_cache(maxsize=8)
def _kept_for(deployment: Deployment, prefix: str) -> _Kept:
    return _Kept()


async def _read(deployment: Deployment, prefix: str) -> Tally:
    async with (kept := _kept_for(deployment, prefix)).turn:
        with searching():
            found = deployment.temporal.list_workflows(_runs_of(deployment, prefix))
            listed = {run.run_id: run async for run in found}
            if not kept.tally.counted <= listed.keys():  # What was erased must not show.
                kept.tally = Tally()
            tally = kept.tally
            runs = [run for id, run in listed.items() if id not in tally.counted]
            # A row is sent again only after its last try has ended, so the later try counts.
            runs.sort(key=lambda run: run.start_time)
            under_way = 0
            for run in runs:
                await asyncio.sleep(0)
                with unless_missing():
                    under_way += await _count(deployment, tally, run, prefix)
            if runs:
                with unless_missing():
                    id = deployment.names.task_id(runs[-1].id)
                    tally.rows = (await read_request(deployment, id, runs[-1].run_id)).batch_rows
        tally.under_way = under_way
    return tally


async def _count(deployment: Deployment, tally: Tally, run: WorkflowExecution, prefix: str) -> int:
    """Add a run to the tally, and return how many of its rows are still under way."""
    task, details = await read_memos(deployment, run)
    tally.latest, tally.began = task, min(tally.began or run.start_time, run.start_time)
    tally.purchases |= {each.grant: each.usage for each in details.purchases}
    ended = {task.id: task.error} if task.status is not Status.CANCELED else {}
    if (match := BATCH.match(task.id)) and match[2]:
        if not (bundle := (await read_request(deployment, task.id, run.run_id)).bundle):
            return 0
        if not run.close_time:
            for call in unpack_calls(bundle.calls) if tally.failed else ():
                tally.note(call.id.removeprefix(prefix), task.id, None, ended=False)
            return int(bundle.usage.get(TASKS, 0))
        job = await find_job(deployment, await describe_task(deployment, task.id, run.run_id))
        ended = {}
        if job and job.ending and job.ending.answers:
            calls = unpack_calls(bundle.calls)
            answers = await read_answers(deployment, job.ending.answers)
            ended = {calls[each.call].id: each.ending.error for each in answers if each.ending}
        elif job and job.ending and job.ending.outcomes:
            tally.unnamed_passed += job.ending.outcomes.get(SUCCEEDED, 0)
            tally.unnamed.update({c: n for c, n in job.ending.outcomes.items() if c != SUCCEEDED})
    elif not run.close_time:
        tally.note(task.id.removeprefix(prefix), task.id, None, ended=False)
        return 1
    for id, error in ended.items():
        tally.note(id.removeprefix(prefix), task.id, error)
    tally.counted.add(run.run_id)
    return 0
