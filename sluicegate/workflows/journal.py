"""Holds a provider's journal. It stays open, to outlast retention."""

from contextlib import suppress
from typing import Any

from pydantic import ValidationError
from temporalio import workflow

from sluicegate.activities.delivery import Delivery
from sluicegate.activities.journal import JournalActivities
from sluicegate.admission.journal import BOOK
from sluicegate.admission.messages import Discard, Notice
from sluicegate.model.periods import QUARTER, period_of, quarter_of
from sluicegate.store.journal import Keeping, apply_signal, into_pages
from sluicegate.store.names import JOURNAL_WORKFLOW
from sluicegate.workflows.common import UNTIL_DONE, history_is_long

_MOST_ROWS = 40_000
_MOST_BYTES = 700_000
"""More sums than these go to pages before their day is over."""


@workflow.defn(name=JOURNAL_WORKFLOW)
class JournalWorkflow:
    @workflow.init
    def __init__(self, book: bytes) -> None:
        self._book = BOOK.unpack(book)
        self._end_run = False

    @workflow.run
    async def run(self, book: bytes) -> None:
        await workflow.wait_condition(lambda: self._end_run or history_is_long() or self._new_day())
        if self._book.retention:
            rows = sum(map(len, self._book.spent.values()))
            if self._new_day() or rows > _MOST_ROWS or len(BOOK.pack(self._book)) > _MOST_BYTES:
                await self._move_to_pages()
            await self._forget_before(workflow.time() - self._book.retention)
        workflow.continue_as_new(BOOK.pack(self._book))

    @workflow.signal
    def add(self, *args: Any) -> None:
        apply_signal(self._book, "add", args)
        with suppress(ValidationError, IndexError):
            keeping = Keeping.model_validate(args[1])
            self._book.retention, self._book.timezone = keeping.retention, keeping.timezone

    @workflow.signal
    def end_epochs(self, *args: Any) -> None:
        apply_signal(self._book, "end_epochs", args)

    @workflow.signal
    def fill(self, *args: Any) -> None:
        apply_signal(self._book, "fill", args)

    @workflow.signal(description="Continue as new now.")
    def end_run(self, *_: Any) -> None:
        self._end_run = True

    def _new_day(self) -> bool:
        if not self._book.retention:
            return False
        today = period_of("day", self._book.timezone, quarter_of(workflow.time()))
        return 0 < self._book.oldest_at < today.start

    async def _move_to_pages(self) -> None:
        """Readers go by this run's history, so they see the pages only once the next has begun."""
        book = self._book
        sums, book.spent, book.oldest_at = book.spent, {}, 0
        for segment, data in into_pages(workflow.uuid4().hex, sums, book.timezone):
            await workflow.execute_activity_method(
                JournalActivities.write_segment,
                args=[segment.page, data],
                summary="Store a day of the journal",
                **UNTIL_DONE,
            )
            book.segments.append(segment)

    async def _forget_before(self, time: float) -> None:
        book = self._book
        if old := [segment for segment in book.segments if segment.last + QUARTER <= time]:
            await workflow.execute_activity_method(
                Delivery.notify,
                list[Notice](Discard(segment.page) for segment in old),
                summary="Discard the days past `usage_retention`",
                **UNTIL_DONE,
            )
            book.segments = [segment for segment in book.segments if segment not in old]
            book.whole_since = max(book.whole_since, *(each.last + QUARTER for each in old))
