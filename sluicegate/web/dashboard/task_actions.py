"""One form for every action on tasks: on one, on some that were ticked, or on all that match."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import StreamingResponse
from markupsafe import Markup

from sluicegate.client import Outcome, Preview
from sluicegate.client.actions.applying import apply
from sluicegate.client.actions.base import Actor, TaskAction
from sluicegate.client.actions.preview import Confirmation, by_filter, by_id, with_price
from sluicegate.client.actions.tasks import TASK_ACTIONS
from sluicegate.model.errors import BadInput, TaskNotFound
from sluicegate.model.filters import statuses_of
from sluicegate.model.records import Status
from sluicegate.web import errors
from sluicegate.web.acting import Acting
from sluicegate.web.dashboard import filters
from sluicegate.web.dashboard.filters import Typed
from sluicegate.web.dashboard.page import (
    EXPECTED,
    HEADERS,
    ROWS,
    OperatorPage,
    OwnerPage,
    Page,
    PageRoute,
)
from sluicegate.web.sizes import LARGEST_BODY

Ids = Annotated[list[str], Query(alias="id", default_factory=list, max_length=ROWS)]

_PROGRESS = Markup("<!-- progress -->")
_MOST_REFUSALS = 5
"""So many are quoted after a change to many tasks."""

router = APIRouter(route_class=PageRoute)


def for_task(page: Page, status: Status) -> list[str]:
    return [a.name for a in TASK_ACTIONS.values() if page.role in a.roles and status in a.takes]


def for_filters(page: Page, typed: dict[str, str]) -> list[type[TaskAction]]:
    try:
        wanted = set(statuses_of(filters.parse(typed)))
    except BadInput:  # The list says so.
        return []
    possible = (a for a in TASK_ACTIONS.values() if a.usual and wanted <= set(a.takes))
    return list(possible) if page.role == "operator" else []


@router.get("/tasks/{id:segment}/{action}")
async def form_for_one(page: OwnerPage, id: str, action: str, now: bool = False) -> Response:
    acting = await Acting.begin(page.request, _kind(action), id)
    return await _form(page, await acting.preview(), id=id, typed={"now": now})


@router.post("/tasks/{id:segment}/{action}")
async def act_on_one(page: OwnerPage, id: str, action: str, now: bool = False) -> Response:
    """The form is sent to its own address, where `now` has only ticked a box."""
    acting = await Acting.begin(page.request, _kind(action), id)
    try:
        outcome = await acting.apply(*await _answers(page, acting.kind))
        if not outcome.changed:
            raise BadInput(outcome.message)
    except EXPECTED as error:
        return await _form(page, await acting.preview(), error, id=id)
    then = page.url("tasks") if acting.kind.forgets else page.url("tasks", id)
    return page.changed(then, outcome.message)


@router.get("/many/{action}")
async def form_for_many(page: OperatorPage, action: str, typed: Typed, ids: Ids) -> Response:
    preview = await _preview(page, _kind(action), typed, ids)
    return await _form(page, preview, filters=typed, ids=ids)


@router.post("/many/{action}")
async def act_on_many(page: OperatorPage, action: str, typed: Typed, ids: Ids) -> Response:
    kind = _kind(action)
    try:
        asked, confirmation = await _answers(page, kind)
        if ids:
            now = await _preview(page, kind, typed, ids)
            preview = await confirmation.narrowed(page.client.deployment, now)
        else:
            preview = await confirmation.preview(page.client, kind)
        asked.check_many(preview.counts)
    except BadInput as error:
        preview = await _preview(page, kind, typed, ids)
        return await _form(page, preview, error, filters=typed, ids=ids)
    values = {"action": kind, "count": len(confirmation.digests), "filters": typed}
    stream = _progress(page, apply(Actor(page.client, page.name), asked, preview), **values)
    headers = HEADERS | {"X-Accel-Buffering": "no"}
    return StreamingResponse(stream, media_type="text/html", headers=headers)


async def _preview(
    page: Page, kind: type[TaskAction], typed: dict[str, str], ids: list[str]
) -> Preview:
    """The chosen tasks that the action takes, or with none chosen, all that pass the filters."""
    if not ids:
        return await by_filter(page.client, kind, filters.parse(typed))
    seen = []
    for id in dict.fromkeys(ids):
        with suppress(TaskNotFound):
            seen += (await by_id(page.client, kind, id)).tasks
    return Preview(kind, [task for task in seen if task.status in kind.takes])


def _kind(name: str) -> type[TaskAction]:
    if name not in TASK_ACTIONS:
        raise HTTPException(404)
    return TASK_ACTIONS[name]


async def _answers(page: Page, kind: type[TaskAction]) -> tuple[TaskAction, Confirmation]:
    form = await page.request.form(max_part_size=LARGEST_BODY)
    if not (confirmation := str(form.get("confirmation", ""))):
        raise BadInput("look at what would be changed first")
    given = {each: str(form.get(each.name, "")).strip() for each in kind.arguments()}
    typed = {each.name: each.is_flag or text for each, text in given.items() if text}
    return kind.parse(typed, typed=True), Confirmation.parse(kind, confirmation)


async def _form(
    page: Page, preview: Preview, error: Exception | None = None, **values: Any
) -> Response:
    """After an `error`, the form has what was typed, and shows the tasks as they are by then."""
    code = 200
    if error:
        code, problem = errors.describe(error, page.request)
        values |= {"problem": problem.message, "typed": await page.request.form()}
    if page.role == "operator":
        preview = await with_price(page.client, preview)
    return page.render("act.html", code, action=preview.action, preview=preview, **values)


async def _progress(
    page: Page, outcomes: AsyncIterator[Outcome], **values: Any
) -> AsyncIterator[str]:
    """The work lasts as long as its request, so no server has to remember it."""
    done, problem, refusals = 0, None, list[str]()

    async def work() -> None:
        nonlocal done, problem
        try:
            async for outcome in outcomes:
                done += outcome.changed
                if outcome.error and len(refusals) < _MOST_REFUSALS:
                    refusals.append(outcome.message)
        except EXPECTED as error:
            problem = errors.describe(error, page.request)[1].message

    head, _, tail = page.html("acting.html", progress=_PROGRESS, **values).partition(_PROGRESS)
    step = partial(page.html, "acting_step.html", refusals=refusals, **values)
    # A task of its own is cancelled only once when the browser leaves, and so can tidy up.
    working = asyncio.create_task(work())
    try:
        yield head
        while not (working.done() or page.request.app.state.closing.is_set()):
            yield step(done=done, ended=False, problem=None)
            await asyncio.wait([working], timeout=1)
        if working.done():
            working.result()
        else:
            problem = "the server is shutting down"
    finally:
        working.cancel()
        page.shared.forget()
    yield step(done=done, ended=True, problem=problem) + tail
