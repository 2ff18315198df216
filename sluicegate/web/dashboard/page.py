"""What every page is made with: its caller, its readings, its links and its template."""

import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from typing import Annotated, Any, Generic, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlencode

from fastapi import Depends, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from temporalio.service import RPCError

from sluicegate.client import Client, TenantClient
from sluicegate.client.actions.base import Role
from sluicegate.client.attention import unanswered
from sluicegate.handlers.configured import Configured
from sluicegate.model.alerts import Alert
from sluicegate.model.errors import (
    BadInput,
    ConfigError,
    SluicegateError,
    Unavailable,
    unknown_name,
)
from sluicegate.model.filters import FILTERS
from sluicegate.model.records import ErrorCode, Record, Status
from sluicegate.model.reports import DeploymentStatus
from sluicegate.model.segments import segment
from sluicegate.model.units import utc
from sluicegate.web import errors
from sluicegate.web.auth import Caller, Tokens, identify, one_of
from sluicegate.web.caps import search_in_turn
from sluicegate.web.dashboard import assets, formats, gauges
from sluicegate.web.dashboard.filters import typed_filters
from sluicegate.web.dashboard.gauges import Owner
from sluicegate.web.dashboard.readings import PATIENCE, Reading, Readings
from sluicegate.web.hiding import Viewer
from sluicegate.web.tenants import check_query

T = TypeVar("T")

ROWS = 50
MOST_READ = 500
"""Putting tasks in order, or grouping them by cause, takes a reading of each."""
STATUS_EVERY = 2.0
_OPENS_WITHIN = 0.3
"""A browser gets a page after so long with what is known, and its script fetches the rest."""
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'"
}
_NOTICE = "sluicegate_notice"
EXPECTED = (SluicegateError, RPCError)
"""Errors whose message is meant for the user."""

templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters |= formats.FILTERS
templates.globals |= {
    "gauges": gauges,
    "utc": utc,
    "ASSETS": assets.VERSION,
    "MOST_READ": MOST_READ,
}


class Rows(NamedTuple, Generic[T]):
    """One page of a long table."""

    items: Sequence[T]
    number: int
    first: int
    total: int


def rows(items: Sequence[T], number: int) -> Rows[T]:
    """A number past the end gives the last page, since a live table may shrink."""
    number = max(1, min(number, -(-len(items) // ROWS)))
    start = (number - 1) * ROWS
    return Rows(items[start : start + ROWS], number, start + 1, len(items))


class Page:
    def __init__(self, request: Request, caller: Caller | None) -> None:
        self.request = request
        self.caller = caller
        self.role = caller.role if caller else None
        self.name = caller.name if caller else ""
        self._tenant = self.name if self.role == "tenant" else None
        self.client: Client = request.app.state.client
        self._viewer = Viewer(request, caller) if caller else None
        self.shared: Readings = request.app.state.readings
        self.has_sign_in = isinstance(request.app.state.authenticate, Tokens)
        self.readings: list[Reading[Any]] = []
        """Those that the page shows. It says so if one is old, or has failed."""
        self.alerts: list[Alert] = []
        """Those that the tab's title counts."""
        is_opened = "text/html" in request.headers.get("accept", "")
        self._due = time.monotonic() + (_OPENS_WITHIN if is_opened else 2 * PATIENCE)

    @property
    def handlers(self) -> Mapping[str, Configured]:
        """An operator's configuration may have none, or some that do not import here."""
        with suppress(ConfigError):
            return self.client.catalog.handlers
        return {}

    @property
    def view(self) -> Client | TenantClient:
        """The tasks that the caller may see."""
        return self.client.for_tenant(self._tenant) if self._tenant else self.client

    async def seen(self, report: T, task: Record | None = None) -> T:
        """A report as the caller may see it. With an explanation, give its `task`."""
        assert self._viewer is not None
        return await self._viewer.show(report, task)

    async def check_query(self, query: Mapping[str, Any]) -> None:
        """Refuse a filter that the caller may not use."""
        assert self.caller is not None
        await check_query(self.client, self.caller, query)

    def may_filter_by(self, code: str) -> bool:
        """A tenant sees all of a handler's own error codes as one, which is no filter."""
        return not self._tenant or code in [*ErrorCode]

    async def read(
        self, key: Hashable, ask: Callable[[], Awaitable[T]], every: float, *, wait: bool = False
    ) -> T | None:
        """None while it is loading, or if it has failed."""
        left = self._due - time.monotonic()
        reading = await self.shared.read((self._tenant, key), ask, every, wait=wait, within=left)
        self.readings.append(reading)
        return reading.value

    async def search(
        self, key: Hashable, ask: Callable[[], Awaitable[T]], every: float, *, wait: bool = False
    ) -> T | None:
        """As `read`, for a question that may read many tasks."""
        return await self.read(key, partial(search_in_turn, self.request, ask), every, wait=wait)

    async def status(self, *, wait: bool = False) -> DeploymentStatus | None:
        reading = await self._read_status(wait=wait, within=self._due - time.monotonic())
        self.readings.append(reading)
        await self._note_alerts(reading)
        return await self.seen(reading.value)

    async def glance(self) -> None:
        """Learn what needs attention, without waiting for it."""
        await self._note_alerts(await self._read_status(within=0))

    async def _read_status(self, **how: Any) -> Reading[DeploymentStatus]:
        return await self.shared.read((None, "status"), self.client.status, STATUS_EVERY, **how)

    async def _note_alerts(self, status: Reading[DeploymentStatus]) -> None:
        if isinstance(status.error, Unavailable):
            self.alerts = await self.seen([unanswered(status.error)])
        elif status.value:
            self.alerts = await self.seen(status.value.attention)

    async def doubt_about(self, tenant: str | None) -> str | None:
        """A warning if nothing is known of a tenant, since any name gives an empty result."""

        async def ask() -> str:
            status = await self._read_status(wait=True)
            known = {each.name for each in status.value.tenants} if status.value else set()
            if tenant in known or (await self.client.page(limit=1, tenant=tenant)).tasks:
                return ""
            report = await self.client.usage(by="tenant", since=None)
            if tenant in (known := known | {row.group["tenant"] or "*" for row in report}):
                return ""
            near = "".join(
                f" Did you mean “{n}”?" for n in get_close_matches(tenant or "", known, 1)
            )
            return f"No tenant “{tenant}” has limits of its own, tasks or usage.{near}"

        return await self.read(("doubt", tenant), ask, 10) if tenant and not self._tenant else None

    def link_for(self, alert: Alert) -> tuple[str, str] | None:
        """The words and the address of the page on which an alert is dealt with."""
        if alert.task:
            return "Open the task", self.url("tasks", alert.task)
        if alert.kind == "unknown_outcome":
            return "Review", self.url("tasks", status=Status.SUBMIT_UNKNOWN)
        if alert.kind == "failing":
            return "See why", self.url("tasks", status=Status.FAILED, handler=alert.handler)
        if alert.tenant and alert.kind != "stopped":
            return f"Open {alert.tenant}", self.url("tenants", alert.tenant)
        if alert.provider:
            return f"Open {alert.provider}", self.url("providers", alert.provider)
        return None

    @property
    def current(self) -> bool:
        return all(reading.current for reading in self.readings)

    @property
    def failure(self) -> tuple[int, errors.Problem] | None:
        failed = (each.error for each in self.readings if each.error)
        return next((errors.describe(error, self.request) for error in failed), None)

    @property
    def outdated_since(self) -> float | None:
        """When the oldest figure that is shown, and should have been renewed, was read."""
        return min((r.at for r in self.readings if r.at and not r.current), default=None)

    def url(self, *segments: str, **query: object) -> str:
        path = f"{self.request.scope.get('root_path', '')}/{'/'.join(map(segment, segments))}"
        return path + _query(query)

    def url_of(self, owner: Owner, **query: object) -> str:
        if owner.tenant:
            return self.url("tenants", owner.tenant, **query)
        return self.url("providers", owner.provider or "", **query)

    def here(self, **changes: object) -> str:
        """This page, with some of its query changed."""
        given = self.request.query_params
        query = {name: ",".join(filter(None, given.getlist(name))) for name in given}
        return _query({**query, "done": None, "id": None, **changes}) or "?"

    def html(self, template: str, **values: Any) -> str:
        text = templates.get_template(template).render(page=self, **values)
        return text.encode(errors="backslashreplace").decode()  # JSON can hold lone surrogates

    def render(self, template: str, code: int | None = None, /, **values: Any) -> Response:
        code = code or (self.failure[0] if self.failure else 200)
        return HTMLResponse(self.html(template, **values), code, HEADERS)

    def changed(self, url: str, notice: str) -> Response:
        """Go on to a page that says what has changed. A link could forge that, but no cookie."""
        self.shared.forget(self._tenant)
        response = RedirectResponse(f"{url}?done", 303)
        words, path = quote(notice[:300], safe=""), self.request.scope.get("root_path") or "/"
        response.set_cookie(_NOTICE, words, max_age=30, path=path, httponly=True)
        return response

    @property
    def notice(self) -> str:
        asked = "done" in self.request.query_params
        return unquote(self.request.cookies.get(_NOTICE, "")) if asked else ""


def _query(values: dict[str, object]) -> str:
    given = {name: value for name, value in values.items() if value not in (None, "")}
    return f"?{urlencode(given, safe=',')}" if given else ""


def _page_for(*roles: Role) -> Callable[[Request], Awaitable[Page]]:
    async def page(request: Request) -> Page:
        made = Page(request, await one_of(*roles)(request))
        if made.role != "tenant" and request.method == "GET":
            await made.glance()
        return made

    return page


AnyPage = Annotated[Page, Depends(_page_for("operator", "reader", "tenant"))]
StaffPage = Annotated[Page, Depends(_page_for("operator", "reader"))]
OperatorPage = Annotated[Page, Depends(_page_for("operator"))]
OwnerPage = Annotated[Page, Depends(_page_for("operator", "tenant"))]


class PageRoute(APIRoute):
    """Answers an error with a page, and a stranger with the sign-in form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        known = set(_query_names(self.dependant))

        async def handle(request: Request) -> Response:
            try:
                if self.path != "/sign-in":  # FastAPI reads a form before it asks who calls.
                    await identify(request)
                for name in request.query_params.keys() - known - {"done"}:
                    raise BadInput(unknown_name("part of the address", name[:60], known))
                return await handler(request)
            except (*EXPECTED, RequestValidationError, HTTPException) as error:
                return _error_page(request, error)

        return handle


def _query_names(route: Dependant) -> Iterator[str]:
    yield from FILTERS if route.call is typed_filters else (p.alias for p in route.query_params)
    for each in route.dependencies:
        yield from _query_names(each)


async def unrouted(request: Request, error: Exception) -> Response:
    """A browser that asks for an address which nothing has gets a page, and a program JSON."""
    if "text/html" not in request.headers.get("accept", "") or "route" in request.scope:
        return await errors.reply(request, error)
    try:
        await identify(request)
    except (*EXPECTED, HTTPException) as refusal:
        return _error_page(request, refusal)
    return _error_page(request, HTTPException(404, "no page has this address"))


def _error_page(request: Request, error: Exception) -> Response:
    code, problem = errors.describe(error, request)
    page = Page(request, getattr(request.state, "sluicegate_caller", None))
    if code == 401 and page.has_sign_in:
        wanted = request.scope["raw_path"] + b"?" + request.scope["query_string"]
        after = wanted.decode("latin-1").rstrip("?") if request.method == "GET" else ""
        return page.render("sign_in.html", code, after=after, name="", problem=None)
    return page.render("error.html", code, code=code, problem=problem)
