"""The list of tenants, and one tenant."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Literal

from fastapi import APIRouter, Response

from sluicegate.client.explaining import ask_tenant, ask_tenants
from sluicegate.model.reports import TenantStatus
from sluicegate.model.usage import Usage, total
from sluicegate.web.dashboard import formats, gauges, tasks, usage
from sluicegate.web.dashboard.overview import read_changes
from sluicegate.web.dashboard.page import PageRoute, StaffPage, rows

Order = Literal["waiting", "active", "spent", "budget", "name"]

router = APIRouter(route_class=PageRoute)


@router.get("/tenants")
async def tenants(page: StaffPage, q: str = "", sort: Order = "waiting", p: int = 1) -> Response:
    status, report = await asyncio.gather(page.status(), usage.read(page, "month", "tenant"))
    spent: dict[str | None, Usage] = {row.group["tenant"]: row.usage for row in report or ()}
    unit, found = formats.main_unit(total(spent.values())), None
    orders: dict[Order, Callable[[TenantStatus], float]] = {
        "waiting": lambda tenant: tenant.waiting,
        "active": lambda tenant: tenant.active,
        "spent": lambda tenant: float(spent.get(tenant.name, {}).get(unit, 0)),
        "budget": lambda tenant: gauges.fullest_budget(tenant.limits),
        "name": lambda _: 0,
    }
    if status:
        listed = {tenant.name: tenant for tenant in status.tenants}
        # A status leaves out a tenant that is idle and has no limits of its own.
        named = (*spent, *(alert.tenant for alert in status.attention))
        if idle := [name for name in named if name and name not in listed]:
            ask = partial(ask_tenants, page.client.deployment, idle)
            more = await page.read(("idle", report is None), ask, 10)
            listed = {tenant.name: tenant for tenant in await page.seen(more) or ()} | listed
        matches = (listed[n] for n in sorted(listed) if q.strip().casefold() in n.casefold())
        found = rows(sorted(matches, key=orders[sort], reverse=True), p)
    return page.render("tenants.html", tenants=found, q=q, sort=sort, spent=spent, unit=unit)


@router.get("/tenants/{name:segment}")
async def tenant(page: StaffPage, name: str) -> Response:
    failed = {"tenant": name, "status": tasks.UNSUCCESSFUL, "ended_since": "7d"}
    status, found, changes, days, causes = await asyncio.gather(
        page.status(),
        page.read(("tenant", name), lambda: ask_tenant(page.client.deployment, name), 2),
        read_changes(page),
        usage.read(page, "31d", "day", "handler", tenant=name),
        tasks.read_causes(page, failed),
    )
    dates = usage.days_of(page, "31d")
    spent = {
        label: total(r.usage for r in days or () if str(r.group["day"]).startswith(start))
        for label, start in (("Today", f"{dates[-1]}"), ("This month", f"{dates[-1]:%Y-%m}"))
    }
    unit = formats.main_unit(total(row.usage for row in days or ()))
    return page.render(
        "tenant.html",
        name=name,
        status=status,
        tenant=await page.seen(found),
        doubt=None if days != [] or causes or name == "*" else await page.doubt_about(name),
        spent=None if days is None else spent,
        unit=unit,
        chart=days and usage.chart(days, dates, unit),
        causes=causes,
        failed=failed,
        changes=[change for change in changes or () if change.tenant == name],
    )
