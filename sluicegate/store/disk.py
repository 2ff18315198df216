"""Recognising a full disk under the embedded server, whose own errors never mention one."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from temporalio.service import RPCError, RPCStatusCode

DEFAULT_DIRECTORY = Path(".sluicegate")

_FULL_BYTES = 2**20
"""Less than this counts as full, since a write that fails gives back the space that it took."""
_SERVER_FAULTS = (
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.INTERNAL,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.CANCELLED,
)
_FAILED_WRITES = ("shard status unknown", "disk is full", "disk I/O error")

_served: list[Path] = []


@contextmanager
def serving(directory: Path) -> Iterator[None]:
    """Note that a server of this process stores its tasks in `directory`."""
    _served.append(directory)
    try:
        yield
    finally:
        _served.remove(directory)


def full_disk(directory: Path | None = None) -> str | None:
    """Say that the disk is full, or return None if it is not.

    It looks under this process's own servers, and where `sluicegate dev` stores tasks by default.
    """
    for each in [directory] if directory else [*_served, DEFAULT_DIRECTORY]:
        try:
            free = shutil.disk_usage(each).free
        except OSError:
            continue
        if free < _FULL_BYTES:
            return (
                f"the disk that holds {each.absolute()} is full, so the embedded Temporal server"
                " cannot store tasks; free some space"
            )
    return None


def with_disk_cause(message: str, error: RPCError) -> str:
    """Put the disk before the message about `error`, if the disk may be its cause."""
    if error.status not in _SERVER_FAULTS:
        return message
    if full := full_disk():
        return f"{full}. {message}"
    if any(words in error.message for words in _FAILED_WRITES):
        return (
            "the server cannot write to its database; if it is the embedded one, its disk is"
            f" probably full. {message}"
        )
    return message
