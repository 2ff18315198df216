"""The copy of the controls of admission or the ledger, which survives that workflow's deletion.

The owner saves its controls whenever they change. A client also notes each change that it makes,
since no worker may be running to let the owner save it.
"""

from datetime import timedelta
from typing import Any, NamedTuple

from sluicegate.admission.packing import Packer
from sluicegate.store.deployment import Deployment, Handle
from sluicegate.store.missing import describe
from sluicegate.store.names import CONTROLS_WORKFLOW

_QUERY_TIMEOUT = timedelta(seconds=20)


class Note(NamedTuple):
    """A signal or an update that a client has sent to the owner."""

    name: str
    args: list[Any]
    time: float


NOTES = Packer(list[Note])


async def save_controls(deployment: Deployment, owner: str, controls: bytes, at: float) -> None:
    await _signal(deployment, owner, "save", [controls, at])


async def note_change(deployment: Deployment, owner: str, name: str, argument: object) -> None:
    await _signal(deployment, owner, "note", [name, argument])


async def read_controls(deployment: Deployment, owner: str) -> tuple[bytes, list[Note]]:
    """What the owner saved last, which is empty if that is lost, and the notes since."""
    handle = _copy(deployment, owner)
    if (run := await describe(handle)) is None or run.close_time:
        return b"", []
    saved = await handle.query("saved", result_type=bytes, rpc_timeout=_QUERY_TIMEOUT)
    return saved, await handle.query("notes", result_type=list[Note], rpc_timeout=_QUERY_TIMEOUT)


async def has_admission(deployment: Deployment, provider: str) -> bool:
    """Also if that workflow was deleted, and only the copy of its controls is left."""
    admission = deployment.admission(provider)
    return bool(await describe(admission) or await describe(_copy(deployment, admission.id)))


def _copy(deployment: Deployment, owner: str) -> Handle:
    return deployment.temporal.get_workflow_handle(deployment.names.controls(owner))


async def _signal(deployment: Deployment, owner: str, signal: str, args: list[Any]) -> None:
    await deployment.temporal.start_workflow(
        CONTROLS_WORKFLOW,
        args=[b"", 0, NOTES.pack([])],
        id=deployment.names.controls(owner),
        task_queue=deployment.names.admission_queue,
        start_signal=signal,
        start_signal_args=args,
        static_summary="Keeps a copy of a pause and of limits that were set at run time",
    )
