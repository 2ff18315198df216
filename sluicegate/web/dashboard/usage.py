"""Usage over some days, as a page and as CSV."""

import asyncio
import csv
import io
from collections import defaultdict
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Response

from sluicegate.model.cells import defused
from sluicegate.model.errors import BadInput
from sluicegate.model.periods import zone_of
from sluicegate.model.reports import UsageKey, UsageReport, UsageRow
from sluicegate.model.usage import ZERO, format_amount, total
from sluicegate.web.dashboard import charts, formats, gauges
from sluicegate.web.dashboard.page import AnyPage, Page, PageRoute, rows

Period = Literal["today", "yesterday", "month", "last_month", "31d", "1y"]

PERIODS: dict[Period, str] = {
    "today": "Today",
    "yesterday": "Yesterday",
    "month": "This month",
    "last_month": "Last month",
    "31d": "31 days",
    "1y": "1 year",
}
_MOST_DAYS = 1000
_COLOURS = 5
"""So many handlers have a part of each bar. All others share one."""

router = APIRouter(route_class=PageRoute)


@dataclass(frozen=True)
class Asked:
    period: Period = "month"
    first: str = ""
    last: str = ""
    """Either of these two days outweighs the period."""
    tenant: str = ""
    provider: str = ""
    by: UsageKey | None = None
    unit: str = ""
    sort: Literal["amount", "name"] | None = None


class Table:
    """What the page and its CSV both show."""

    def __init__(self, page: Page, asked: Asked) -> None:
        self._page, self._asked = page, asked
        self.only = {"tenant": asked.tenant.strip(), "provider": asked.provider.strip()}
        self.by: UsageKey = asked.by or (
            "day" if asked.tenant or page.role == "tenant" else "tenant"
        )
        self.sort = asked.sort or ("name" if self.by == "day" else "amount")
        self.days = days_of(page, asked.period, asked.first, asked.last)

    async def read(self, *, wait: bool = False) -> UsageReport | None:
        report = await read(self._page, self.days, self.by, wait=wait, **self.only)
        found = [(row.group[self.by] or "", row.usage) for row in report or ()]
        self.totals = total(used for _, used in found)
        self.units = formats.by_interest(self.totals)
        asked = self._asked.unit
        self.unit = asked if asked in self.units else formats.main_unit(self.totals)
        self.places = {u: formats.places((x.get(u, 0) for _, x in found), u) for u in self.units}
        if self.sort == "amount":
            found.sort(key=lambda row: -row[1].get(self.unit, ZERO))
        self.rows = found
        return report

    def cell(self, used: dict[str, Decimal], unit: str) -> str:
        return f"{used.get(unit, ZERO):,.{self.places[unit]}f}"


@router.get("/usage")
async def usage(page: AnyPage, asked: Annotated[Asked, Depends()], p: int = 1) -> Response:
    table, budgets = Table(page, asked), None
    report, days = await asyncio.gather(
        table.read(), read(page, table.days, "day", "handler", wait=False, **table.only)
    )
    if page.role == "tenant":
        ask = page.client.for_tenant(page.name).budgets
        budgets = await page.seen(await page.read(("budgets", page.name), ask, 5))
    return page.render(
        "usage.html",
        asked=asked,
        periods=PERIODS,
        table=table,
        report=report,
        shown=rows(table.rows, p),
        estimated=total(row.estimated for row in report or ()),
        chart=days and table.days[1:] and chart(days, table.days, table.unit),
        doubt=await page.doubt_about(table.only["tenant"]) if report == [] else None,
        budgets=gauges.of_limits(gauges.Owner(tenant=page.name), budgets or ()),
    )


@router.get("/usage.csv")
async def usage_csv(page: AnyPage, asked: Annotated[Asked, Depends()]) -> Response:
    report = await (table := Table(page, asked)).read(wait=True)
    if error := page.readings[-1].error:
        raise error
    writer = csv.writer(file := io.StringIO())
    writer.writerow([table.by, *table.units])
    for name, used in table.rows:
        writer.writerow([defused(name), *(format_amount(used.get(u, 0)) for u in table.units)])
    name = f"usage-by-{table.by}-{table.days[0]}-to-{table.days[-1]}"
    if report is not None and report.whole_since:
        name += f"-whole-only-from-{report.whole_since:%Y-%m-%d-%H%M}-UTC"
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    # Excel takes a file for UTF-8 only if it has a byte-order mark.
    return Response(file.getvalue().encode("utf-8-sig"), headers=headers, media_type="text/csv")


async def read(
    page: Page,
    when: Period | list[date],
    *by: UsageKey,
    tenant: str = "",
    provider: str = "",
    wait: bool = False,
) -> UsageReport | None:
    days, zone = days_of(page, when) if isinstance(when, str) else when, page.client.config.timezone
    since = datetime.combine(days[0], time(), zone_of(zone))
    until = datetime.combine(days[-1] + timedelta(days=1), time(), zone_of(zone))
    await page.check_query({"by": by, "tenant": tenant, "provider": provider})

    async def ask() -> UsageReport:
        return await page.view.usage(
            by=by, since=since, until=until, tenant=tenant or None, provider=provider or None
        )

    found = await page.search(("usage", since, until, by, tenant, provider), ask, 10, wait=wait)
    if found is None:
        return None
    report = UsageReport(await page.seen(list(found)))
    report.whole_since = found.whole_since
    return report


def days_of(page: Page, period: Period, first: str = "", last: str = "") -> list[date]:
    today, day = datetime.now(zone_of(page.client.config.timezone)).date(), timedelta(days=1)
    month = today.replace(day=1)
    start, end = {
        "today": (today, today),
        "yesterday": (today - day, today - day),
        "month": (month, today),
        "last_month": ((month - day).replace(day=1), month - day),
        "31d": (today - 30 * day, today),
        "1y": (today - 364 * day, today),
    }[period]
    try:
        end = date.fromisoformat(last) if last else today if first else end
        start = date.fromisoformat(first) if first else end.replace(day=1) if last else start
    except ValueError:
        raise BadInput(f"write a day as {today}") from None
    if not (0 <= (end - start).days < _MOST_DAYS and 2000 <= end.year < 3000):
        raise BadInput(f"choose 1 to {_MOST_DAYS:,} days of this age, with the earlier day first")
    return [start + count * day for count in range((end - start).days + 1)]


def chart(found: list[UsageRow], days: list[date], unit: str) -> str:
    """A bar for each day, with a part for each handler."""
    sizes = defaultdict[str | None, Decimal](Decimal)
    for row in found:
        sizes[row.group["handler"]] += row.usage.get(unit, ZERO)
    named = sorted(sizes, key=lambda name: -sizes[name])[:_COLOURS]
    series: dict[str, dict[str | None, Decimal]] = {}
    for row in found:
        if used := row.usage.get(unit):
            name = row.group["handler"] if row.group["handler"] in named else None
            amounts = series.setdefault(name or "Others", {})
            amounts[row.group["day"]] = amounts.get(row.group["day"], ZERO) + used
    labels = list(map(str, days))
    values = {name: [series[name].get(day, ZERO) for day in labels] for name in sorted(series)}
    return charts.bars(labels, values, unit)
