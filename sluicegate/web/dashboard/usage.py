"""Usage by day and tenant, as a page and as CSV."""

import csv
import io
from collections import defaultdict
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response

from sluicegate.model.cells import defused
from sluicegate.model.periods import zone_of
from sluicegate.model.reports import UsageKey, UsageReport, UsageRow, units_of
from sluicegate.model.usage import TASKS, ZERO, Usage, format_amount, total
from sluicegate.web.dashboard import gauges
from sluicegate.web.dashboard.limits import budgets_of
from sluicegate.web.dashboard.page import AnyPage, Page, PageRoute, rows

_COLOURS = 5
"""So many tenants have a part of each bar. All others share one."""

router = APIRouter(route_class=PageRoute)


@dataclass(frozen=True)
class Asked:
    days: Annotated[int, Query(ge=1, le=366)] = 30
    tenant: str = ""
    provider: str = ""


@router.get("/usage")
async def usage(
    page: AnyPage, asked: Annotated[Asked, Depends()], unit: str = TASKS, p: int = 1
) -> Response:
    found, whole_since = await _read(page, asked)
    units = units_of(found or [])
    unit = unit if unit in units else TASKS
    by_tenant: defaultdict[str | None, Usage] = defaultdict(dict)
    for row in found or ():
        by_tenant[row.group["tenant"]] = total([by_tenant[row.group["tenant"]], row.usage])
    tenants = sorted(by_tenant.items(), key=lambda pair: -pair[1].get(unit, ZERO))
    named = {name: index for index, (name, _) in enumerate(tenants[:_COLOURS])}
    series = [name or "No tenant" for name in named] + ["Others"] * (len(tenants) > _COLOURS)
    days: dict[str | None, list[Decimal]] = {
        str(day): [ZERO] * len(series) for day in _days(page, asked)
    }
    for row in found or ():
        if parts := days.get(row.group["day"]):
            parts[named.get(row.group["tenant"], _COLOURS)] += row.usage.get(unit, ZERO)
    budgets = await budgets_of(page, page.name) if page.role == "tenant" else None
    return page.render(
        "usage.html",
        asked=asked,
        loaded=found is not None,
        whole_since=whole_since,
        estimated=total(row.estimated for row in found or ()),
        unit=unit,
        units=units,
        series=series,
        days=days,
        tenants=rows(tenants, p),
        totals=total(by_tenant.values()),
        budgets=gauges.of_limits(gauges.Owner(tenant=page.name), budgets or ()),
    )


@router.get("/usage.csv")
async def usage_csv(page: AnyPage, asked: Annotated[Asked, Depends()]) -> Response:
    found = (await _read(page, asked, wait=True))[0] or []
    if error := page.readings[-1].error:
        raise error
    units, file = units_of(found), io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["day", "tenant", *units])
    for row in found:
        amounts = (format_amount(row.usage.get(unit, ZERO)) for unit in units)
        writer.writerow([row.group["day"], defused(row.group["tenant"] or ""), *amounts])
    headers = {"Content-Disposition": 'attachment; filename="usage.csv"'}
    # Excel takes a file for UTF-8 only if it has a byte-order mark.
    return Response(file.getvalue().encode("utf-8-sig"), headers=headers, media_type="text/csv")


async def _read(
    page: Page, asked: Asked, *, wait: bool = False
) -> tuple[list[UsageRow] | None, datetime | None]:
    """The rows, and from when the journal is whole if that is later than was asked."""
    since = datetime.combine(_days(page, asked)[0], time(), zone_of(page.client.config.timezone))
    tenant, provider = asked.tenant.strip() or None, asked.provider.strip() or None
    await page.check_query({"tenant": tenant, "provider": provider})

    async def ask() -> UsageReport:
        by: list[UsageKey] = ["day", "tenant"]
        return await page.view.usage(by=by, since=since, tenant=tenant, provider=provider)

    found = await page.search(("usage", since, tenant, provider), ask, every=30, wait=wait)
    if found is None:
        return None, None
    return await page.seen(list(found)), found.whole_since


def _days(page: Page, asked: Asked) -> list[date]:
    today = datetime.now(zone_of(page.client.config.timezone)).date()
    return [today - timedelta(days=back) for back in reversed(range(asked.days))]
