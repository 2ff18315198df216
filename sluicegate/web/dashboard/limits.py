"""The pages about limits: the overview, a provider, tenants, and the log of changes."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Literal

from fastapi import APIRouter, FastAPI, HTTPException, Response
from fastapi.responses import RedirectResponse

from sluicegate.model.errors import unknown_name
from sluicegate.model.reports import Change, DeploymentStatus, LimitUse, Source, TenantStatus
from sluicegate.web.dashboard import gauges
from sluicegate.web.dashboard.page import AnyPage, Page, PageRoute, StaffPage, rows

Order = Literal["waiting", "active", "budget", "name"]

_ORDERS: dict[Order, Callable[[TenantStatus], float]] = {
    "waiting": lambda tenant: -tenant.waiting,
    "active": lambda tenant: -tenant.active,
    "budget": lambda tenant: -gauges.fullest_budget(tenant.limits),
    "name": lambda _: 0,  # the order that they come in
}


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with app.state.monitor.watching():
        yield


router = APIRouter(route_class=PageRoute, lifespan=_lifespan)


@router.get("/")
async def overview(page: AnyPage) -> Response:
    if page.role == "tenant":
        return RedirectResponse(page.url("tasks"), 303)
    return page.render("overview.html", status=await page.status())


@router.get("/providers/{name:segment}")
async def provider(page: StaffPage, name: str, q: str = "", p: int = 1) -> Response:
    status, changes = await asyncio.gather(page.status(), _changes(page))
    known = {each.name: each for each in status.providers} if status else {}
    if status and name not in known:
        raise HTTPException(404, unknown_name("provider", name[:100], known))
    accounts = known[name].accounts if status else []
    return page.render(
        "provider.html",
        name=name,
        provider=known.get(name),
        accounts=rows([each for each in accounts if q.casefold() in each.name.casefold()], p),
        q=q,
        changes=[change for change in changes or () if change.provider == name],
    )


@router.get("/tenants")
async def tenants(page: StaffPage, q: str = "", sort: Order = "waiting", p: int = 1) -> Response:
    found = None
    if status := await page.status():
        wanted = q.strip().casefold()
        matches = (tenant for tenant in status.tenants if wanted in tenant.name.casefold())
        found = rows(sorted(matches, key=_ORDERS[sort]), p)
    return page.render("tenants.html", tenants=found, q=q, sort=sort)


@router.get("/tenants/{name:segment}")
async def tenant(page: StaffPage, name: str) -> Response:
    status, changes = await asyncio.gather(page.status(), _changes(page))
    return page.render(
        "tenant.html",
        name=name,
        status=status,
        tenant=status and await find_tenant(page, status, name),
        changes=[change for change in changes or () if change.tenant == name],
    )


@router.get("/changes")
async def changes(page: StaffPage, q: str = "", p: int = 1) -> Response:
    def matches(change: Change) -> bool:
        words = change.by, change.action, change.subject, change.reason
        return q.strip().casefold() in " ".join(words).casefold()

    log = await _changes(page)
    found = None if log is None else rows(list(filter(matches, log)), p)
    return page.render("changes.html", changes=found, q=q)


async def find_tenant(page: Page, status: DeploymentStatus, name: str) -> TenantStatus | None:
    """A status leaves out a tenant that is idle and has no terms of its own."""
    listed = {each.name: each for each in status.tenants if each.name in (name, "*")}
    if name in listed:
        return listed[name]
    if (limits := await budgets_of(page, name)) is None:
        return None
    quota, weight = (listed["*"].quota, listed["*"].weight) if listed else (None, 1)
    usual = {
        "quota": quota,
        "weight": weight,
        "quota_source": Source(origin="*") if quota else None,
    }
    return TenantStatus(name=name, overridden=False, active=0, limits=limits, **usual)


async def budgets_of(page: Page, tenant: str) -> list[LimitUse] | None:
    budgets = await page.read(("budgets", tenant), page.client.for_tenant(tenant).budgets, 5)
    return await page.seen(budgets)


async def _changes(page: Page) -> list[Change] | None:
    return await page.seen(await page.read("changes", page.client.changes, 3))
