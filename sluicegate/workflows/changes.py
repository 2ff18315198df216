"""Holds the log of changes. It stays open, to outlast retention."""

from typing import Any

from temporalio import workflow

from sluicegate.store.changes import ENTRIES, merge
from sluicegate.store.names import CHANGES_WORKFLOW
from sluicegate.workflows.common import history_is_long

_MOST_BYTES = 1_500_000
"""What the next run's input may take of Temporal's 2 MiB."""


@workflow.defn(name=CHANGES_WORKFLOW)
class ChangesWorkflow:
    @workflow.init
    def __init__(self, entries: bytes) -> None:
        self._entries = ENTRIES.unpack(entries)
        self._end_run = False

    @workflow.run
    async def run(self, entries: bytes) -> None:
        await workflow.wait_condition(lambda: self._end_run or history_is_long())
        kept = list(self._entries.items())
        while len(packed := ENTRIES.pack(dict(kept))) > _MOST_BYTES:
            del kept[: len(kept) // 4 + 1]
        workflow.continue_as_new(packed)

    @workflow.signal(description="Continue as new now.")
    def end_run(self, *_: Any) -> None:
        self._end_run = True

    @workflow.signal
    def add(self, *args: Any) -> None:
        merge(self._entries, args)
