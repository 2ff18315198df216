"""Writing to a provider's journal and reading it.

The book is the input of the journal's workflow plus the signals in its history, so reading it
needs no worker. Earlier days are on pages, which stay open and so outlast Temporal's retention.
"""

import asyncio
import hashlib
import json
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from io import BytesIO
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from temporalio.common import WorkflowIDConflictPolicy

from sluicegate.admission.cost import Cost
from sluicegate.admission.journal import (
    BATCH,
    BOOK,
    HEALTH,
    SNAPSHOT,
    Book,
    Segment,
    Snapshot,
    Sums,
    without_tenants,
)
from sluicegate.admission.packing import Packer
from sluicegate.model.markdown import code
from sluicegate.model.periods import QUARTER, period_of
from sluicegate.model.usage import Amount, total
from sluicegate.store.blobs import PIECE, read_page, write_page
from sluicegate.store.deployment import Deployment, start_of, until_signals_show
from sluicegate.store.key_check import key_of
from sluicegate.store.missing import describe, unless_missing, unless_unsupported
from sluicegate.store.names import JOURNAL_WORKFLOW
from sluicegate.store.queries import OPEN, runs_on, with_prefix

Row = tuple[str, int, Cost]
"""A payer, a quarter of an hour, and what it has spent then."""
Together = Callable[[int, int], bool]

_PAGES = "journal/"
_SUMMARY = "Part of a provider's journal of usage"
_LENGTH_BYTES = 4
_PAGES_AT_ONCE = 8
_QUERY_TIMEOUT = timedelta(seconds=10)
_SUMS, _TOTALS = Packer(Sums), Packer(dict[str, dict[str, Amount]])
_SEGMENTS = TypeAdapter(list[Segment])


class Keeping(BaseModel):
    """How the file says that the journal is to be kept."""

    timezone: str | None = None
    retention: float


def apply_signal(book: Book, name: str, args: Sequence[Any]) -> None:
    """Change a book as its workflow does. Anyone may send a signal, so it may hold anything."""
    with suppress(ValidationError, ValueError, TypeError, IndexError, zlib.error):
        if name == "add":
            book.add(BATCH.unpack(args[0]))
        elif name == "end_epochs":
            book.end_epochs(list(map(str, args[0])))
        elif name == "fill":
            book.fill(_SEGMENTS.validate_python(args[0]), float(args[1]))


async def add_batch(deployment: Deployment, provider: str, batch: bytes, keeping: Keeping) -> None:
    await _signal(deployment, provider, "add", [batch, keeping])


async def end_epochs(deployment: Deployment, provider: str, epochs: list[str]) -> None:
    await _signal(deployment, provider, "end_epochs", [epochs])


async def fill(
    deployment: Deployment, provider: str, segments: list[Segment], whole_since: float
) -> None:
    await _signal(deployment, provider, "fill", [segments, whole_since])


async def keep_open(deployment: Deployment, provider: str) -> None:
    """Start a terminated journal again, since Temporal would forget it after its retention.

    And end an old run, since a journal drops its old days only then.
    """
    id = deployment.names.journal(provider)
    run = await describe(deployment.temporal.get_workflow_handle(id))
    if run and run.close_time:
        await end_epochs(deployment, provider, [])
    elif run and run.start_time.timestamp() < time.time() - deployment.timings.longest_run:
        with unless_missing():
            await deployment.handle(run).signal("end_run")


async def _signal(deployment: Deployment, provider: str, name: str, args: list[Any]) -> None:
    id = deployment.names.journal(provider)
    with unless_missing():
        return await deployment.temporal.get_workflow_handle(id).signal(name, args=args)
    # One that was terminated goes on from its history.
    await deployment.temporal.start_workflow(
        JOURNAL_WORKFLOW,
        BOOK.pack(await read_book(deployment, provider)),
        id=id,
        task_queue=deployment.names.admission_queue,
        start_signal=name,
        start_signal_args=args,
        static_summary=f"Keeps what has been bought from provider {code(provider)}",
    )
    return None


async def read_book(deployment: Deployment, provider: str, *, at_once: bool = False) -> Book:
    """It is empty if nothing has been written.

    With `at_once`, it may lack what was written while a worker had the journal's workflow task.
    """
    handle = deployment.temporal.get_workflow_handle(deployment.names.journal(provider))
    book = Book()
    with unless_missing():
        if not at_once:
            await until_signals_show(handle)
        async for event in handle.fetch_history_events():
            signal = event.workflow_execution_signaled_event_attributes
            if carried := event.workflow_execution_started_event_attributes.input.payloads:
                book = BOOK.unpack(*await deployment.decode(handle, carried))
            elif signal.signal_name:
                args = await deployment.decode(handle, signal.input.payloads)
                apply_signal(book, signal.signal_name, args)
    return book


async def read_snapshot(deployment: Deployment, provider: str) -> Snapshot | None:
    """None if the provider has no admission. Otherwise it needs a worker."""
    admission = deployment.admission(provider)
    if (run := await describe(admission)) is None or run.close_time:
        return None
    packed = await admission.query("unwritten", result_type=bytes, rpc_timeout=_QUERY_TIMEOUT)
    return SNAPSHOT.unpack(packed)


async def read_latest(deployment: Deployment, provider: str) -> tuple[Book, Snapshot | None]:
    """The book with what admission has yet to write, as of the moment of the snapshot."""
    gap = None
    while True:
        book = await read_book(deployment, provider)
        if (snapshot := await read_snapshot(deployment, provider)) is None:
            return book, None
        first = snapshot.batches[0]
        last = book.batches.get(first.epoch, 0)
        # A gap is a batch that was written between the two readings, unless it stays.
        if first.number <= last + 1 or gap == last:
            if first.number > last + 1 and not first.at:  # It has no time until it is written.
                book.whole_since = time.time()
            for batch in snapshot.batches:
                book.add(batch)
            return book, snapshot
        gap = last


async def providers_with_journals(deployment: Deployment) -> list[str]:
    names, found = deployment.names, set((await deployment.directory()).providers)
    query = f"{runs_on(names.admission_queue, JOURNAL_WORKFLOW)} AND {OPEN}"
    with unless_unsupported():
        async for run in deployment.temporal.list_workflows(query):
            if run.task_queue == names.admission_queue:
                found.add(run.id.removeprefix(names.journal("")))
    return sorted(found)


# Pages.


def into_pages(id: str, sums: Sums, timezone: str | None) -> Iterator[tuple[Segment, bytes]]:
    """Divide sums into the pages of their days. `id` makes their names unique."""
    days: dict[str, Sums] = {}
    for payer, dated in sums.items():
        for quarter, amounts in dated.items():
            day = days.setdefault(period_of("day", timezone, quarter).name, {})
            day.setdefault(payer, {})[quarter] = amounts
    parts = list(days.values())
    while parts:
        part = parts.pop()
        # The sums are there in four degrees of detail, so that a report opens only what it needs.
        sections = (*_packed(without_tenants(part)), *_packed(part))
        data = b"".join(len(each).to_bytes(_LENGTH_BYTES) + each for each in sections)
        if len(data) > PIECE and len(part) > 1:
            items = list(part.items())
            parts += dict(items[::2]), dict(items[1::2])
            continue
        quarters = [quarter for dated in part.values() for quarter in dated]
        name = _PAGES + hashlib.sha256(id.encode() + data).hexdigest()[:32]
        yield Segment(name, min(quarters), max(quarters)), data


def _packed(sums: Sums) -> tuple[bytes, bytes]:
    """For the whole day, and by quarter."""
    totals = {payer: total(dated.values()) for payer, dated in sums.items()}
    return _TOTALS.pack(totals), _SUMS.pack(sums)


def _sections(data: bytes) -> Iterator[bytes]:
    file = BytesIO(data)
    while length := file.read(_LENGTH_BYTES):
        yield file.read(int.from_bytes(length))


async def write_segment(deployment: Deployment, page: str, data: bytes) -> None:
    await write_page(deployment, page, data, keep=True, summary=_SUMMARY)


async def store_segments_again(deployment: Deployment) -> None:
    """Move each page that has a retired key to a new run, which has today's key."""
    if not (retired := await deployment.keys.retired()):
        return
    temporal, prefix = deployment.temporal, deployment.names.page(_PAGES)
    for run in [run async for run in temporal.list_workflows(f"{with_prefix(prefix)} AND {OPEN}")]:
        latest = run.id.startswith(prefix) and await describe(deployment.handle(run))
        if not latest or latest.close_time:
            continue
        # Its time would not tell, since workers with the old key go on for a while.
        if key_of((await start_of(deployment.handle(run))).input.payloads[0]) in retired:
            data, _ = await deployment.input(deployment.handle(run))
            anew = WorkflowIDConflictPolicy.TERMINATE_EXISTING
            await deployment.start_page(run.id, _SUMMARY, data, keep=True, id_conflict_policy=anew)


@dataclass
class Journal:
    """A book, with its pages for some time."""

    book: Book
    pages: dict[Segment, bytes]

    @classmethod
    async def open(cls, deployment: Deployment, book: Book, start: float, end: float) -> "Journal":
        journal, turns = cls(book, {}), asyncio.Semaphore(_PAGES_AT_ONCE)

        async def read(segment: Segment) -> None:
            async with turns:
                with unless_missing():
                    journal.pages[segment] = await read_page(deployment, segment.page)
                    return
            book.whole_since = max(book.whole_since, segment.last + QUARTER)  # It was deleted.

        await asyncio.gather(*(read(s) for s in book.segments if s.last >= start and s.first < end))
        return journal

    def spent(self, start: float, end: float) -> Iterator[Row]:
        """The purchases of the quarters that begin in this time."""
        return self.rows(start, end, lambda *_: True, lambda payer: not payer.startswith(HEALTH))

    def rows(
        self,
        start: float,
        end: float,
        together: Together,
        wanted: Callable[[str], bool],
        *,
        by_tenant: bool = True,
    ) -> Iterator[Row]:
        """As `spent`, for some payers. Those that begin with `HEALTH` have outcomes and waits.

        If a page's first and last quarter may go `together`, its rows all come as its first.
        Unless it is `by_tenant`, a page gives all tenants' sums as one, which is far quicker.
        """
        for (_, first, last), data in self.pages.items():
            if last < start or first >= end:
                continue
            sections = list(_sections(data))
            totals, by_quarter = sections[2:] if by_tenant else sections[:2]
            if start <= first and last < end and together(first, last):
                for payer, amounts in _read(totals).items():
                    if wanted(payer):
                        yield payer, first, _amounts(amounts)
                continue
            for payer, dated in _read(by_quarter).items():
                for quarter, amounts in dated.items() if wanted(payer) else ():
                    if start <= int(quarter) < end:
                        yield payer, int(quarter), _amounts(amounts)
        for payer, latest in self.book.spent.items():
            if wanted(payer):
                yield from ((payer, q, sums) for q, sums in latest.items() if start <= q < end)


def _read(packed: bytes) -> Any:
    """As plain JSON, which is several times quicker than a checked type."""
    return json.loads(zlib.decompress(packed))


def _amounts(stored: dict[str, str]) -> Cost:
    return {unit: Decimal(amount) for unit, amount in stored.items()}
