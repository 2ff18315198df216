"""The forms that cancel, change, retry and resolve one task, or all that some filters match."""

import asyncio
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal, cast

from fastapi import APIRouter, Form, Response
from fastapi.responses import StreamingResponse
from markupsafe import Markup
from pydantic import BaseModel, ConfigDict

from sluicegate.client import actions
from sluicegate.client.changing import Changes
from sluicegate.model.errors import BadInput
from sluicegate.model.filters import Filters
from sluicegate.model.records import Record, Status
from sluicegate.model.times import parse_moment
from sluicegate.web import errors
from sluicegate.web.dashboard import filters
from sluicegate.web.dashboard.controls import attempt, whole_number
from sluicegate.web.dashboard.filters import Typed
from sluicegate.web.dashboard.page import (
    EXPECTED,
    HEADERS,
    OperatorPage,
    OwnerPage,
    Page,
    PageRoute,
)

Action = Literal["resolve", "retry", "change", "cancel"]

_RULES: dict[Action, actions.Action] = {
    "resolve": actions.RESOLVE,
    "retry": actions.RETRY,
    "change": actions.CHANGE,
    "cancel": actions.CANCEL,
}
_ALLOWED = {"operator": tuple(_RULES), "tenant": ("retry", "cancel")}
_PROGRESS = Markup("<!-- progress -->")

router = APIRouter(route_class=PageRoute)


class Choices(BaseModel):
    """The fields of all these forms."""

    model_config = ConfigDict(str_strip_whitespace=True)

    priority: str = ""
    account: str = ""
    handler: str = ""
    may_pay_twice: bool = False
    outcome: Literal["job", "none"] | None = None
    job_id: str = ""
    counted: int = 0
    created_before: str = ""
    """Later tasks were not counted, so nobody has agreed to change them."""

    def changes(self) -> Changes:
        if not (self.priority or self.account or self.handler):
            raise BadInput("give a new priority, account or handler")
        priority = whole_number("priority", self.priority) if self.priority else None
        return Changes(
            priority=priority, account=self.account or None, handler=self.handler or None
        )

    def job(self) -> str | None:
        if self.outcome is None or (self.outcome == "job") != bool(self.job_id):
            raise BadInput("either give the id of the job, or say that there is none")
        return self.job_id or None


def for_task(page: Page, task: Record) -> list[Action]:
    return [action for action in _allowed(page) if task.status in _RULES[action].possible]


def for_filters(page: Page, typed: dict[str, str]) -> list[Action]:
    wanted = set(filter(None, typed.get("status", "").split(",")))
    allowed = _allowed(page) if page.role == "operator" else []
    return [action for action in allowed if wanted <= set(_RULES[action].possible)]


def _allowed(page: Page) -> list[Action]:
    return [action for action in _RULES if action in _ALLOWED.get(page.role or "", ())]


def _check(page: Page, action: Action) -> None:
    if action not in _allowed(page):
        raise errors.Forbidden(f"a {page.role} may not do this")


@router.get("/tasks/{id:segment}/{action}")
async def form_for_one(page: OwnerPage, id: str, action: Action) -> Response:
    _check(page, action)
    return page.render("act.html", action=action, task=await page.view.get(id))


@router.post("/tasks/{id:segment}/{action}")
async def act_on_one(
    page: OwnerPage, id: str, action: Action, choices: Annotated[Choices, Form()]
) -> Response:
    _check(page, action)
    task = await page.view.get(id)

    async def act() -> None:
        if action == "resolve":
            # The form may be old, and a second resolve would discard the job that the first named.
            if task.status is not Status.SUBMIT_UNKNOWN:
                raise BadInput(f"the task is {task.status} by now, so nothing was changed")
            await page.client.resolve(id, job_id=choices.job(), by=page.name)
        elif action == "retry":
            await page.view.retry(id, may_pay_twice=choices.may_pay_twice)
        elif action == "change":
            await page.client.change(id, **choices.changes())
        elif not await page.view.cancel(id):
            raise BadInput("the task has ended already")

    form = partial(page.render, "act.html", action=action, task=task)
    return await attempt(page, act, page.url("tasks", id, done=action), form)


@router.get("/many/{action}")
async def form_for_many(page: OperatorPage, action: Action, typed: Typed) -> Response:
    return await _counted_form(page, action, typed)


@router.post("/many/{action}")
async def act_on_many(
    page: OperatorPage, action: Action, typed: Typed, choices: Annotated[Choices, Form()]
) -> Response:
    client, chosen = page.client, _chosen(action, typed)
    try:
        if not (choices.counted and choices.created_before):
            raise BadInput("look at the count first")
        chosen["until"] = choices.created_before
        risky = action == "resolve" or choices.may_pay_twice
        if risky and await client.count(**chosen) > choices.counted:
            raise BadInput("more tasks match than were counted, so nothing was done")
        if not risky and set(cast(list[Status], chosen.get("status", []))) & set(
            _RULES[action].risky
        ):
            raise BadInput("these tasks may have jobs; resolve them, or allow paying twice")
        changed: AsyncIterator[object]
        if action == "resolve":
            changed = client.resolve_many(by=page.name, **chosen)
        elif action == "retry":
            changed = client.retry_many(may_pay_twice=choices.may_pay_twice, **chosen)
        elif action == "change":
            changed = client.change_many(choices.changes(), **chosen)
        else:
            changed = client.cancel_many(**chosen)
    except BadInput as error:
        form = await page.request.form()
        return await _counted_form(page, action, typed, 400, problem=str(error), typed=form)
    stream = _progress(page, changed, action=action, count=choices.counted, filters=typed)
    headers = HEADERS | {"X-Accel-Buffering": "no"}
    return StreamingResponse(stream, media_type="text/html", headers=headers)


def _chosen(action: Action, typed: dict[str, str]) -> Filters:
    chosen = filters.parse(typed)
    # The form asks whether the user is willing to pay twice.
    chosen["status"] = _RULES[action].statuses(
        cast(list[Status], chosen.get("status", [])), may_pay_twice=True
    )
    return chosen


async def _counted_form(
    page: Page, action: Action, given: dict[str, str], code: int = 200, **values: Any
) -> Response:
    chosen = _chosen(action, given)
    before = min(
        datetime.now(UTC), parse_moment(given.get("until", "0s"), page.client.config.timezone)
    )
    values |= {"count": await page.client.count(**chosen), "created_before": before.isoformat()}
    values |= {"filters": given, "statuses": cast(list[Status], chosen.get("status", []))}
    return page.render("act.html", code, action=action, task=None, **values)


async def _progress(
    page: Page, changed: AsyncIterator[object], **values: Any
) -> AsyncIterator[str]:
    """The work lasts as long as its request, so no server has to remember it."""
    done, problem = 0, None

    async def work() -> None:
        nonlocal done, problem
        try:
            async for _ in changed:
                done += 1
        except EXPECTED as error:
            problem = errors.describe(error, page.request)[1].message

    head, _, tail = page.html("acting.html", progress=_PROGRESS, **values).partition(_PROGRESS)
    step = partial(page.html, "acting_step.html", **values)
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
        page.monitor.readings.forget()
    yield step(done=done, ended=True, problem=problem) + tail
