"""The overview, a provider's page, and the log of changes."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Any, Literal

from fastapi import APIRouter, FastAPI, HTTPException, Response
from fastapi.responses import RedirectResponse

from sluicegate.client.usage import Step, health, step_at
from sluicegate.handlers.catalog import provider_of
from sluicegate.model.errors import unknown_name
from sluicegate.model.periods import zone_of
from sluicegate.model.reports import Change, HealthRow, ProviderStatus
from sluicegate.model.units import utc
from sluicegate.model.usage import total
from sluicegate.web.dashboard import charts, formats
from sluicegate.web.dashboard.page import AnyPage, Page, PageRoute, StaffPage, rows

Range = Literal["1h", "6h", "24h", "7d", "30d", "1y"]

RANGES: dict[Range, tuple[str, int, Step]] = {
    "1h": ("1 hour", 3600, "quarter"),
    "6h": ("6 hours", 6 * 3600, "quarter"),
    "24h": ("24 hours", 86400, "hour"),
    "7d": ("7 days", 6 * 86400, "day"),
    "30d": ("30 days", 29 * 86400, "day"),
    "1y": ("1 year", 364 * 86400, "day"),
}
"""Each with its name, how far back its first step lies, and its steps."""


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    try:
        yield
    finally:
        await app.state.readings.close()


router = APIRouter(route_class=PageRoute, lifespan=_lifespan)


@router.get("/")
async def overview(page: AnyPage, range: Range = "24h") -> Response:
    if page.role == "tenant":
        return RedirectResponse(page.url("tasks"), 303)
    status, health = await asyncio.gather(page.status(), _health(page, range))
    states = {each.name: _state(page, each) for each in status.providers} if status else {}
    return page.render("overview.html", status=status, states=states, health=health)


@router.get("/providers/{name:segment}")
async def provider(
    page: StaffPage, name: str, range: Range = "24h", q: str = "", p: int = 1
) -> Response:
    status, changes, health = await asyncio.gather(
        page.status(), read_changes(page), _health(page, range, name)
    )
    known = {each.name: each for each in status.providers} if status else {}
    if status and name not in known:
        raise HTTPException(404, unknown_name("provider", name[:100], known))
    accounts = known[name].accounts if status else []
    return page.render(
        "provider.html",
        name=name,
        provider=known.get(name),
        state=status and _state(page, known[name]),
        health=health,
        accounts=rows([each for each in accounts if q.casefold() in each.name.casefold()], p),
        q=q,
        changes=[change for change in changes or () if change.provider == name],
    )


@router.get("/changes")
async def changes(page: StaffPage, q: str = "", p: int = 1) -> Response:
    def matches(change: Change) -> bool:
        words = change.by, change.action, change.subject, change.reason
        return q.strip().casefold() in " ".join(words).casefold()

    log = await read_changes(page)
    found = None if log is None else rows(list(filter(matches, log)), p)
    return page.render("changes.html", changes=found, q=q)


async def read_changes(page: Page) -> list[Change] | None:
    if (log := await page.seen(await page.read("changes", page.client.changes, 3))) is None:
        return None
    return sorted([*log, *expiries(log)], key=lambda change: change.at, reverse=True)


def expiries(log: list[Change]) -> Iterator[Change]:
    """An entry for each pause that has run out. Nobody gave an order then, so the log has none."""
    next_order: dict[str | None, datetime] = {}
    for change in log:  # newest first
        if change.action in ("pause", "resume") and change.provider:
            if change.until and change.until <= next_order.get(change.provider, datetime.now(UTC)):
                words = {"by": "", "before": "paused", "after": "open", "reason": "Its time was up"}
                yield change.model_copy(update={"at": change.until, "action": "resume", **words})
            next_order[change.provider] = change.at


def _state(page: Page, provider: ProviderStatus) -> Literal["paused", "stopped", "partly", "open"]:
    if provider.pause or not provider.stops:
        return "paused" if provider.pause else "open"
    shut = {(stop.scope, stop.name) for stop in provider.stops if not stop.partial}
    for ways_in in (
        {("provider", provider.name)},
        {("account", each.name) for each in provider.accounts},
        {("handler", key) for key, h in page.handlers.items() if provider_of(h) == provider.name},
    ):
        if ways_in and ways_in <= shut:
            return "stopped"
    return "partly"


async def _health(page: Page, range: Range, provider: str | None = None) -> dict[str, Any]:
    """What the charts of outcomes, waits and spending show. It has no `sums` while it loads."""
    (_, back, step), zone, now = RANGES[range], page.client.config.timezone, time.time()
    steps = [step_at(step, zone, now - back)]
    while steps[-1].end <= now:
        steps.append(step_at(step, zone, steps[-1].end))
    start = steps[0].start
    shown = {"ranges": RANGES, "range": range, "since": utc(start), "sums": None}
    found = await page.read(
        ("health", range), lambda: health(page.client.deployment, start, step, zone), every=5
    )
    if found is None:
        return shown
    by_step: dict[float, list[HealthRow]] = {each.start: [] for each in steps}
    causes = Counter[tuple[str, str]]()
    figures, whole_since = found
    for row in figures:
        if provider in (None, row.provider) and row.start.timestamp() in by_step:
            by_step[row.start.timestamp()].append(row)
            causes.update({(code, row.handler): count for code, count in row.failed.items()})
    parts = list(map(_summed, by_step.values()))
    sums = _summed(parts)
    unit = formats.main_unit(sums.usage)
    labels = [each.name[4:] if step == "day" else f"{utc(each.start):%H:%M}" for each in steps]
    outcomes = {
        "Succeeded": [part.succeeded for part in parts],
        "Failed": [sum(part.failed.values()) for part in parts],
    }
    waits = [part.waited / part.started if part.started else None for part in parts]
    spent = [part.usage.get(unit, 0) for part in parts]
    return shown | {
        "sums": sums,
        "unit": unit,
        "first_day": utc(start).astimezone(zone_of(zone)).date(),
        "whole_since": utc(whole_since) if whole_since > start else None,
        "causes": causes.most_common(),
        "outcomes": charts.bars(labels, outcomes, tones=["good", "bad"]),
        "waits": charts.bars(labels, {"Average wait": waits}, "seconds"),
        "spending": charts.bars(labels, {"Used": spent}, unit),
    }


def _summed(parts: list[HealthRow]) -> HealthRow:
    return HealthRow(
        start=utc(0),
        provider="",
        handler="",
        succeeded=sum(part.succeeded for part in parts),
        failed=sum((Counter(part.failed) for part in parts), Counter()),
        started=sum(part.started for part in parts),
        waited=sum(part.waited for part in parts),
        usage=total(part.usage for part in parts),
    )
