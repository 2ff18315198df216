"""The log of changes. A workflow of its own holds it, so it outlives admission and the ledger.

A client writes its change there, which needs no worker. Admission writes it again under the same
id once it has carried it out, since only it knows the value before, and sees plain signals.
"""

import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sluicegate.admission.packing import Packer
from sluicegate.model.reports import Change
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import unless_missing
from sluicegate.store.names import CHANGES_WORKFLOW

Entries = dict[str, Change]
"""By id, oldest first."""

ENTRIES = Packer(Entries)
KEPT = 1000
_SENT = TypeAdapter(Entries)


def merge(entries: Entries, sent: Sequence[Any]) -> None:
    """Take in the arguments of a signal, which may come twice, or be anything."""
    with suppress(ValidationError, IndexError):
        for id, change in _SENT.validate_python(sent[0]).items():
            known = entries.get(id, change)
            fuller = known if change.before is None else change
            both = {"at": min(known.at, change.at), "reason": known.reason or change.reason}
            entries[id] = fuller.model_copy(update=both)
    for id in list(entries)[:-KEPT]:
        del entries[id]


def with_ids(changes: Iterable[Change]) -> Entries:
    return {uuid.uuid4().hex: change for change in changes}


async def write_changes(deployment: Deployment, entries: Entries) -> None:
    await deployment.temporal.start_workflow(
        CHANGES_WORKFLOW,
        ENTRIES.pack({}),
        id=deployment.names.changes,
        task_queue=deployment.names.admission_queue,
        start_signal="add",
        start_signal_args=[entries],
        static_summary="Keeps the log that `sluicegate changes` shows",
    )


async def read_entries(deployment: Deployment, run_id: str | None = None) -> Entries:
    """They are read from the history, which needs no worker."""
    handle = deployment.temporal.get_workflow_handle(deployment.names.changes, run_id=run_id)
    entries: Entries = {}
    with unless_missing():
        async for event in handle.fetch_history_events():
            if carried := event.workflow_execution_started_event_attributes.input.payloads:
                entries = ENTRIES.unpack(*await deployment.decode(handle, carried))
            elif sent := event.workflow_execution_signaled_event_attributes.input.payloads:
                merge(entries, await deployment.decode(handle, sent))
    return entries
