"""Holds a copy of the controls of admission or the ledger. It stays open, to outlast retention."""

from typing import Any

from temporalio import workflow

from sluicegate.store.controls import NOTES, Note
from sluicegate.store.names import CONTROLS_WORKFLOW
from sluicegate.workflows.common import history_is_long

_MOST_BYTES = 1_800_000
"""What the next run's input may take of Temporal's 2 MiB."""


@workflow.defn(name=CONTROLS_WORKFLOW)
class ControlsWorkflow:
    @workflow.init
    def __init__(self, saved: bytes, saved_at: float, notes: bytes) -> None:
        self._saved, self._saved_at, self._notes = saved, saved_at, NOTES.unpack(notes)
        self._end_run = False

    @workflow.run
    async def run(self, saved: bytes, saved_at: float, notes: bytes) -> None:
        await workflow.wait_condition(lambda: self._end_run or history_is_long())
        notes = NOTES.pack(self._notes)
        if len(self._saved) + len(notes) > _MOST_BYTES:
            # A copy without its notes must not pass for a whole one.
            self._saved, notes = b"", NOTES.pack([])
        workflow.continue_as_new(args=[self._saved, self._saved_at, notes])

    @workflow.signal(description="Continue as new now.")
    def end_run(self, *_: Any) -> None:
        self._end_run = True

    @workflow.signal
    def save(self, controls: bytes, at: float) -> None:
        if at >= self._saved_at:  # a frozen worker may bring an old one late
            self._saved, self._saved_at = controls, at
            self._notes = [note for note in self._notes if note.time > at]

    @workflow.signal
    def note(self, name: str, argument: Any) -> None:
        # No save follows a change that changed nothing, so its repeats must not pile up.
        self._notes = [note for note in self._notes if note[:2] != (name, [argument])]
        self._notes.append(Note(name, [argument], workflow.time()))

    @workflow.query
    def saved(self) -> bytes:
        return self._saved

    @workflow.query
    def notes(self) -> list[Note]:
        return self._notes
