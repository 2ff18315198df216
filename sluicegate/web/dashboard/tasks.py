"""The list of tasks, and one task."""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Literal, NamedTuple
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Query, Response

from sluicegate.batch.texts import text_of
from sluicegate.model.filters import Filters
from sluicegate.model.records import ErrorCode, Record, Status, TaskPage, TaskSummary
from sluicegate.model.reports import Change
from sluicegate.web.dashboard import filters, formats, task_actions
from sluicegate.web.dashboard.batches import BATCH
from sluicegate.web.dashboard.filters import Typed
from sluicegate.web.dashboard.overview import read_changes
from sluicegate.web.dashboard.page import MOST_READ, ROWS, AnyPage, Page, PageRoute, rows

UNSUCCESSFUL = "FAILED,SUBMIT_UNKNOWN,TRACKING_TIMED_OUT"
TABS = {
    "PENDING_SUBMIT": "Waiting",
    "SUBMITTING,SUBMITTED,RUNNING": "Running",
    "SUCCEEDED": "Succeeded",
    "FAILED": "Failed",
    "SUBMIT_UNKNOWN": "Unknown outcome",
    "TRACKING_TIMED_OUT": "Timed out",
    "CANCELED": "Canceled",
}
_PAGES_BACK = 10

router = APIRouter(route_class=PageRoute)


class Cause(NamedTuple):
    """Tasks that have ended alike."""

    status: Status
    code: str
    handler: str
    tasks: int
    latest: TaskSummary
    messages: list[tuple[str, int]]


@router.get("/tasks")
async def tasks(
    page: AnyPage,
    typed: Typed,
    cursor: str = "",
    back: str = "",
    p: int = 1,
    chosen: Annotated[str, Query(alias="id", description="It is only for actions.")] = "",
) -> Response:
    """`back` has the cursors of the pages before this one, since Temporal pages only forwards."""
    await page.check_query(typed)
    wanted, others = typed.get("status", ""), {k: v for k, v in typed.items() if k != "status"}
    is_line = wanted == Status.PENDING_SUBMIT and not cursor

    async def list_them() -> TaskPage:
        given = filters.parse(typed)
        if is_line:
            line = await page.view.page(limit=MOST_READ, **given)
            if not line.next_cursor:
                return TaskPage(tasks=in_turn(line.tasks), next_cursor=None)
        return await page.view.page(limit=ROWS, cursor=cursor or None, **given)

    async def count_them() -> dict[str, int]:
        given = (filters.parse(others | {"status": tab}) for tab in TABS)
        return dict(zip(TABS, [await page.view.count(**each) for each in given], strict=True))

    has_causes = "error" in typed or (wanted and {*wanted.split(",")} <= {*UNSUCCESSFUL.split(",")})
    found, counts, causes = await asyncio.gather(
        page.search(("tasks", *typed.items(), cursor), list_them, every=3),
        page.search(("counts", *others.items()), count_them, every=5),
        read_causes(page, typed) if has_causes else asyncio.sleep(0, list[Cause]()),
    )
    earlier, is_empty = back.split(",") if cursor else [], found and not found.tasks
    return page.render(
        "tasks.html",
        typed=typed,
        tabs=TABS,
        codes=list(formats.CAUSES),
        counts=counts,
        causes=causes,
        tasks=found and rows(await page.seen(found.tasks), p),
        in_order=is_line and found and not found.next_cursor,
        previous=earlier and {"cursor": earlier[-1], "back": ",".join(earlier[:-1])},
        next=found
        and found.next_cursor
        and {"cursor": found.next_cursor, "back": ",".join([*earlier, cursor][-_PAGES_BACK:])},
        doubt=await page.doubt_about(typed.get("tenant")) if is_empty else None,
        actions=task_actions.for_filters(page, typed),
    )


def in_turn(waiting: Iterable[TaskSummary]) -> list[TaskSummary]:
    """About as they will start: by priority, then a task of each tenant in turn, oldest first."""
    turns, places = Counter[object](), {}
    for task in (tasks := sorted(waiting, key=lambda task: task.created_at)):
        turns[lane := (task.provider, task.priority, task.tenant)] += 1
        places[task.id] = -task.priority, turns[lane]
    return sorted(tasks, key=lambda task: places[task.id])


async def read_causes(page: Page, typed: dict[str, str]) -> list[Cause] | None:
    """Of the latest tasks that pass the filters, the most frequent first."""

    async def ask() -> list[TaskSummary]:
        given: Filters = filters.parse(typed)
        return [task async for task in page.view.list(limit=MOST_READ, **given)]

    if (found := await page.seen(await page.search(("causes", *typed.items()), ask, 5))) is None:
        return None
    groups = defaultdict[tuple[Status, str, str], list[TaskSummary]](list)
    for task in found:
        if task.error:
            groups[task.status, task.error.code, task.handler].append(task)
    causes = []
    for key, alike in groups.items():
        messages = Counter(task.error.message for task in alike if task.error)
        causes.append(Cause(*key, len(alike), alike[0], messages.most_common()))
    return sorted(causes, key=lambda cause: -cause.tasks)


@router.get("/tasks/{id:segment}")
async def task(page: AnyPage, id: str, download: Literal["text", "json"] | None = None) -> Response:
    record, why = await page.view.get(id), None
    shown = await page.seen(record)
    text = text if isinstance(text := text_of(shown.result), str) else None
    if download:
        return _download(shown, text, download)
    if not record.status.final:
        why = await page.read(("why", id, record.status), lambda: page.view.why(id), every=3)
    log = await read_changes(page) if page.role != "tenant" else None
    changes = [change for change in log or () if (change.task, change.action) == (id, "resolve")]
    actions = task_actions.for_task(page, record.status)
    had_none = record.error and record.error.code == ErrorCode.NO_JOB
    if page.role == "operator" and (changes or had_none) and "resolve" not in actions:
        actions.append("resolve")
    return page.render(
        "task.html",
        task=shown,
        text=text,
        why=await page.seen(why, record),
        actions=actions,
        timeline=_timeline(shown, changes),
        batch=page.role != "tenant" and (match := BATCH.match(id)) and match[1],
        history=_history(page, record),
    )


def _download(task: Record, text: str | None, form: str) -> Response:
    if task.result is None or (form == "text" and text is None):
        raise HTTPException(404, "this task has no such result that you may see")
    content = text if form == "text" else json.dumps(task.result, ensure_ascii=False, indent=2)
    ending, kind = ("txt", "text/plain") if form == "text" else ("json", "application/json")
    headers = {"Content-Disposition": f'attachment; filename="{quote(task.id, safe="")}.{ending}"'}
    return Response((content or "").encode(errors="replace"), headers=headers, media_type=kind)


def _timeline(task: Record, changes: list[Change]) -> list[tuple[datetime, str]]:
    events = [(task.created_at, "Created")]
    for job in task.jobs:
        used = formats.quantities({u: n for u, n in job.usage.items() if u != "tasks"})
        if job.submitted_at:
            events.append((job.submitted_at, f"Sent, as job {job.id}{used and f' ({used})'}"))
    if task.submitted_at and not any(job.id == task.job_id for job in task.jobs):
        events.append((task.submitted_at, "Sent to the provider"))
    events += [(change.at, f"Resolved by {change.by}: {change.after}") for change in changes]
    if task.ended_at:
        events.append((task.ended_at, formats.status_name(task.status)))
    return sorted(events, key=lambda event: event[0])


def _history(page: Page, task: Record) -> str | None:
    """The address of the task's workflow in Temporal's UI, which shows payloads and has Reset."""
    client = page.client
    if page.role != "operator" or not client.config.temporal_ui_url:
        return None
    namespace = quote(client.temporal.namespace, safe="")
    workflow = quote(client.deployment.names.task(task.id), safe="")
    base = client.config.temporal_ui_url.rstrip("/")
    return f"{base}/namespaces/{namespace}/workflows/{workflow}"
