"""The list of tasks, and one task."""

import asyncio
from urllib.parse import quote

from fastapi import APIRouter, Response

from sluicegate.model.records import Record
from sluicegate.web.dashboard import filters, task_actions
from sluicegate.web.dashboard.filters import Typed
from sluicegate.web.dashboard.page import ROWS, AnyPage, Page, PageRoute

router = APIRouter(route_class=PageRoute)


@router.get("/tasks")
async def tasks(page: AnyPage, typed: Typed, cursor: str | None = None) -> Response:
    await page.check_query(typed)
    view, key = page.view, tuple(typed.items())
    found, count = await asyncio.gather(
        page.search(
            ("tasks", key, cursor),
            lambda: view.page(limit=ROWS, cursor=cursor, **filters.parse(typed)),
            every=3,
        ),
        page.search(("count", key), lambda: view.count(**filters.parse(typed)), every=6),
    )
    return page.render(
        "tasks.html",
        typed=typed,
        tasks=found and await page.seen(found.tasks),
        cursor=cursor,
        next_cursor=found and found.next_cursor,
        count=count,
        actions=task_actions.for_filters(page, typed),
    )


@router.get("/tasks/{id:segment}")
async def task(page: AnyPage, id: str) -> Response:
    record, why = await page.view.get(id), None
    if not record.status.final:
        why = await page.read(("why", id, record.status), lambda: page.view.why(id), every=3)
    return page.render(
        "task.html",
        task=await page.seen(record),
        why=await page.seen(why, record),
        actions=task_actions.for_task(page, record.status),
        history=_history(page, record),
    )


def _history(page: Page, task: Record) -> str | None:
    """The address of the task's workflow in Temporal's UI, which shows payloads and has Reset."""
    client = page.client
    if page.role != "operator" or not client.config.temporal_ui_url:
        return None
    namespace = quote(client.temporal.namespace, safe="")
    workflow = quote(client.deployment.names.task(task.id), safe="")
    base = client.config.temporal_ui_url.rstrip("/")
    return f"{base}/namespaces/{namespace}/workflows/{workflow}"
