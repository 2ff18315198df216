"""What jobs have used and how they have fared, added up from the providers' journals."""

import asyncio
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from itertools import groupby
from typing import Any, Literal, NamedTuple, get_args
from weakref import WeakKeyDictionary

from temporalio.client import WorkflowQueryFailedError

from sluicegate.admission.cost import add
from sluicegate.admission.journal import (
    HEALTH,
    STARTED,
    UNCONFIRMED,
    WAITED,
    Book,
    Segment,
    names_in,
)
from sluicegate.client.connection import NoWorker, needing_a_worker, reaching_temporal
from sluicegate.client.listing import check_names
from sluicegate.model.errors import BadInput, Unavailable, unknown_name
from sluicegate.model.periods import QUARTER, Period, period_of, quarter_of
from sluicegate.model.reports import SUCCEEDED, HealthRow, UsageKey, UsageReport, UsageRow
from sluicegate.model.units import utc
from sluicegate.model.usage import Usage
from sluicegate.store.deployment import Deployment
from sluicegate.store.journal import Journal, Row, providers_with_journals, read_book, read_latest
from sluicegate.store.missing import describe

Step = Literal["quarter", "hour", "day"]
Sums = dict[tuple[Any, ...], Usage]
"""By the values of a question's `by`."""

_WORKER_PATIENCE = timedelta(seconds=5)
_BACKFILL_PATIENCE = 10
_BLOCK = 30 * 86400
"""The pages of so many seconds are added up together, and that sum is kept."""
_MOST_KEPT = 150_000
"""Rows of such sums, which is about 100 MB."""

_kept: WeakKeyDictionary[Deployment, dict[object, Sums]] = WeakKeyDictionary()


class _Question(NamedTuple):
    by: tuple[str, ...]
    only: tuple[tuple[str, str], ...]
    timezone: str | None
    step: Step = "day"


async def usage(
    deployment: Deployment,
    by: Sequence[UsageKey],
    filters: Mapping[str, Any],
    timezone: str | None,
) -> UsageReport:
    """`filters` are those of `USAGE_FILTERS`, checked."""
    for key in by:
        if key not in get_args(UsageKey):
            raise BadInput(unknown_name("grouping", key, get_args(UsageKey)))
    only = {key: filters[key] for key in get_args(UsageKey) if key in filters}
    await check_names(deployment, only.get("provider"), only.get("handler"))
    since, until = filters.get("since"), filters.get("until")
    if since and until and since > until:
        raise BadInput(
            f"`since` ({since:%Y-%m-%d %H:%M %Z}, or 30 days ago unless given) is after `until`"
        )
    # Both are rounded down, so that two reports which meet at any time count no job twice.
    start = quarter_of(since.timestamp()) if since else 0
    end = quarter_of(until.timestamp()) if until else math.inf
    question = _Question(tuple(by), tuple(only.items()), timezone)
    used, estimated, whole_since = await _add_up(deployment, question, start, end)
    report = UsageReport(
        UsageRow(
            group=dict(zip(by, group, strict=True)),
            usage=dict(sorted(used[group].items())),
            estimated=dict(sorted(estimated.get(group, {}).items())),
        )
        for group in sorted(used, key=lambda group: [name or "" for name in group])
        if used[group]
    )
    report.whole_since = utc(whole_since) if whole_since > start else None
    return report


async def health(
    deployment: Deployment, start: float, step: Step, timezone: str | None
) -> tuple[list[HealthRow], float]:
    """A row for each handler and each step since `start` in which something has happened.

    With them comes the time from which the journals are whole.
    """
    question = _Question(("start", "provider", "handler", "is_health"), (), timezone, step)
    sums, _, whole_since = await _add_up(deployment, question, start, math.inf)
    rows = []
    for at, provider, handler in sorted({group[:3] for group in sums}, key=lambda g: g[0]):
        counts = sums.get((at, provider, handler, True), {})
        row = HealthRow(
            start=utc(at),
            provider=provider,
            handler=handler or "",
            succeeded=int(counts.pop(SUCCEEDED, 0)),
            started=int(counts.pop(STARTED, 0)),
            waited=float(counts.pop(WAITED, 0)),
            failed={code: int(count) for code, count in counts.items()},
            usage=sums.get((at, provider, handler, False), {}),
        )
        rows.append(row)
    return rows, whole_since


def step_at(step: Step, timezone: str | None, time: float) -> Period:
    """The quarter of an hour, the hour or the day that a time lies in."""
    start = quarter_of(time)
    if step == "quarter":
        return Period("", start, start + QUARTER)
    return period_of(step, timezone, start)


async def _add_up(
    deployment: Deployment, question: _Question, start: float, end: float
) -> tuple[Sums, Sums, float]:
    """The sums, the part of them that is estimates, and from when the journals are whole."""
    used: Sums = {}
    estimated: Sums = {}
    with reaching_temporal():
        ledger = await describe(deployment.ledger)
        if ledger is None or ledger.task_queue != deployment.names.admission_queue:
            raise NoWorker("no worker of this release has run here yet")
        providers, named = await providers_with_journals(deployment), dict(question.only)
        providers = [each for each in providers if named.get("provider") in (None, each)]
        books = await asyncio.gather(*(_read(deployment, each) for each in providers))
        for provider, book in zip(providers, books, strict=True):
            reader = _Reader(question, provider, start, end)
            pages = sorted(
                (s for s in book.segments if s.last >= start and s.first < end),
                key=lambda segment: segment.first,
            )
            parts = [
                await reader.of_pages(deployment, book, list(block))
                for _, block in groupby(pages, lambda segment: segment.first // _BLOCK)
            ]
            await asyncio.to_thread(reader.finish, book, parts, used, estimated)
    for group, amounts in used.items():
        for unit in [unit for unit in amounts if unit.startswith(UNCONFIRMED)]:
            standing = {unit.removeprefix(UNCONFIRMED): amounts.pop(unit)}
            add(estimated.setdefault(group, {}), standing)
    return used, estimated, max((book.whole_since for book in books), default=0)


async def _read(deployment: Deployment, provider: str) -> Book:
    """Without a worker, the book may lack the last seconds of one that was stopped."""
    with suppress(Unavailable, WorkflowQueryFailedError), reaching_temporal():
        for _ in range(_BACKFILL_PATIENCE * 4):
            async with needing_a_worker(deployment, _WORKER_PATIENCE):
                book, _ = await read_latest(deployment, provider)
            if not book.backfill:
                return book
            await asyncio.sleep(0.25)
    book = await read_book(deployment, provider, at_once=True)
    if book.backfill:
        raise Unavailable(
            f"the usage of provider {provider!r} lacks the jobs from before the upgrade until a "
            "worker has added them; keep one running, and ask again"
        )
    return book


class _Reader:
    """Answers a question from one provider's journal."""

    def __init__(self, question: _Question, provider: str, start: float, end: float) -> None:
        self._question, self._provider, self._start, self._end = question, provider, start, end
        self._is_dated = not {"day", "start"}.isdisjoint(question.by)
        self._facts, self._when = cache(self._facts_of), cache(self._when_is)

    async def of_pages(self, deployment: Deployment, book: Book, pages: list[Segment]) -> Sums:
        """Pages never change, so they are read once for each question."""
        span = max(self._start, pages[0].first), min(self._end, max(p.last for p in pages) + 1)
        kept, key = _kept.setdefault(deployment, {}), (self._question, span, *pages)
        if (sums := kept.pop(key, None)) is None:
            journal, sums = await Journal.open(deployment, Book(segments=pages), *span), {}
            await asyncio.to_thread(self._add, sums, self._rows(journal))
            if lost_until := journal.book.whole_since:
                book.whole_since = max(book.whole_since, lost_until)
                return sums
        kept[key] = sums  # The one that was used last is dropped last.
        size = sum(len(each) + 20 for each in kept.values())
        while size > _MOST_KEPT:
            size -= len(kept.pop(next(iter(kept)))) + 20
        return sums

    def finish(self, book: Book, parts: list[Sums], used: Sums, estimated: Sums) -> None:
        """Add the pages' sums, and what is not on a page yet."""
        for part in parts:
            for group, amounts in part.items():
                add(used.setdefault(group, {}), amounts)
        self._add(used, self._rows(Journal(book, {})))
        for (charge, reserved, _), cost in book.open_amounts():
            if self._start <= charge.quarter < self._end:
                row = [(charge.payer, charge.quarter, cost)]
                self._add(estimated, row)
                self._add(used, row if reserved else [])

    def _rows(self, journal: Journal) -> Iterable[Row]:
        return journal.rows(
            self._start,
            self._end,
            together=lambda first, last: self._when(first) == self._when(last),
            wanted=lambda payer: self._facts(payer) is not None,
            by_tenant="tenant" in (*self._question.by, *dict(self._question.only)),
        )

    def _add(self, sums: Sums, rows: Iterable[Row]) -> None:
        by = self._question.by
        for payer, quarter, amounts in rows:
            if facts := self._facts(payer):
                facts = facts | self._when(quarter) if self._is_dated else facts
                add(sums.setdefault(tuple(map(facts.get, by)), {}), amounts)

    def _when_is(self, quarter: int) -> dict[str, Any]:
        if not self._is_dated:
            return {}
        period = step_at(self._question.step, self._question.timezone, quarter)
        return {"day": period.name.partition(" ")[2], "start": period.start}

    def _facts_of(self, payer: str) -> dict[str, Any] | None:
        """None if the question leaves this payer out."""
        tenant, account, handler = names_in(payer)
        facts = {
            "tenant": tenant or None,
            "provider": self._provider,
            # Two providers may each have an account of one name.
            "account": f"{self._provider}/{account}" if account else None,
            "handler": handler or None,
            "is_health": payer.startswith(HEALTH),
        }
        if facts["is_health"] and "is_health" not in self._question.by:
            return None
        return facts if all(facts[key] == value for key, value in self._question.only) else None
