"""`usage`: what jobs have used, added up from the providers' journals."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from typing import Any, get_args

from temporalio.client import WorkflowQueryFailedError

from sluicegate.admission.cost import add
from sluicegate.admission.journal import Book, names_in
from sluicegate.client.connection import NoWorker, needing_a_worker, reaching_temporal
from sluicegate.client.listing import check_names
from sluicegate.model.errors import BadInput, Unavailable, unknown_name
from sluicegate.model.periods import period_of, quarter_of
from sluicegate.model.reports import UsageKey, UsageReport, UsageRow
from sluicegate.model.units import utc
from sluicegate.model.usage import Usage
from sluicegate.store.deployment import Deployment
from sluicegate.store.journal import Journal, Row, providers_with_journals, read_book, read_latest
from sluicegate.store.missing import describe

Group = tuple[str | None, ...]

_WORKER_PATIENCE = timedelta(seconds=5)
_BACKFILL_PATIENCE = 10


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
    start = quarter_of(since.timestamp()) if since else 0
    end = until.timestamp() if until else math.inf
    with reaching_temporal():
        ledger = await describe(deployment.ledger)
        if ledger is None or ledger.task_queue != deployment.names.admission_queue:
            raise NoWorker("no worker of this release has run here yet")
        providers = await providers_with_journals(deployment)
        providers = [each for each in providers if only.get("provider") in (None, each)]
        books = await asyncio.gather(*(_read(deployment, each) for each in providers))
        journals = await asyncio.gather(*(Journal.open(deployment, b, start, end) for b in books))
    table = _Table(by, only, timezone)
    for provider, journal in zip(providers, journals, strict=True):
        await asyncio.to_thread(table.add, provider, journal, start, end)
    report = UsageReport(table.rows())
    if (whole_since := max((book.whole_since for book in books), default=0)) > start:
        report.whole_since = utc(whole_since)
    return report


async def _read(deployment: Deployment, provider: str) -> Book:
    """Without a worker, the book may lack the last seconds of one that was stopped."""
    with suppress(Unavailable, WorkflowQueryFailedError), reaching_temporal():
        for _ in range(_BACKFILL_PATIENCE * 4):
            async with needing_a_worker(deployment, _WORKER_PATIENCE):
                book, _ = await read_latest(deployment, provider)
            if not book.backfill:
                return book
            await asyncio.sleep(0.25)
    book = await read_book(deployment, provider)
    if book.backfill:
        raise Unavailable(
            f"the journal of provider {provider!r} lacks the jobs from before the upgrade until a "
            "worker has added them; keep one running, and ask again"
        )
    return book


class _Table:
    def __init__(
        self, by: Sequence[UsageKey], only: Mapping[UsageKey, str], timezone: str | None
    ) -> None:
        self._by, self._only, self._timezone = by, only, timezone
        self._used: defaultdict[Group, Usage] = defaultdict(dict)
        self._estimated: defaultdict[Group, Usage] = defaultdict(dict)

    def add(self, provider: str, journal: Journal, start: float, end: float) -> None:
        @cache
        def day(quarter: int) -> str:
            by_day = "day" in self._by
            return period_of("day", self._timezone, quarter).name.partition(" ")[2] * by_day

        @cache
        def group(payer: str, day: str) -> Group | None:
            tenant, account, handler = names_in(payer)
            facts: dict[UsageKey, str | None] = {
                "tenant": tenant or None,
                "provider": provider,
                # Two providers may each have an account of one name.
                "account": f"{provider}/{account}" if account else None,
                "handler": handler or None,
                "day": day,
            }
            matches = all(value == facts[key] for key, value in self._only.items())
            return tuple(facts[key] for key in self._by) if matches else None

        def add_up(sums: defaultdict[Group, Usage], rows: Iterable[Row]) -> None:
            for payer, quarter, amounts in rows:
                if (key := group(payer, day(quarter))) is not None:
                    add(sums[key], amounts)

        add_up(self._used, journal.spent(start, end, lambda first, last: day(first) == day(last)))
        for (charge, reserved, _), amounts in journal.book.open_amounts():
            if start <= charge.quarter < end:
                row = [(charge.payer, charge.quarter, amounts)]
                add_up(self._estimated, row)
                add_up(self._used, row if reserved else [])

    def rows(self) -> Iterable[UsageRow]:
        for group in sorted(self._used, key=lambda group: [name or "" for name in group]):
            if used := self._used[group]:
                yield UsageRow(
                    group=dict(zip(self._by, group, strict=True)),
                    usage=dict(sorted(used.items())),
                    estimated=dict(sorted(self._estimated.get(group, {}).items())),
                )
