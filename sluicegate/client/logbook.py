"""A client's entries in the log of changes."""

import getpass
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from temporalio.service import RPCError, RPCStatusCode

from sluicegate.client.connection import reaching_temporal
from sluicegate.model.errors import Unavailable, Unconfirmed
from sluicegate.model.logs import log
from sluicegate.model.reports import Change
from sluicegate.store.changes import Entries, write_changes
from sluicegate.store.deployment import Deployment
from sluicegate.store.retries import cause

NOT_CONFIRMED = "(not confirmed)"
_UNANSWERED = (
    RPCStatusCode.CANCELLED,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.INTERNAL,
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.UNKNOWN,
)
"""After these Temporal may have taken a request. With the others it has refused it."""


def author(by: str | None) -> str:
    """Who makes a change: the caller's word, or else this process's user and host."""
    if by:
        return by[:200]
    with suppress(KeyError, OSError):  # a container's user may have no name
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()


def new_entry(by: str, action: str, **fields: Any) -> Change:
    return Change(at=datetime.now(UTC), by=by, action=action, **fields)


async def record(deployment: Deployment, entries: Entries) -> None:
    """The changes have been made, so a failure here must not pass for theirs."""
    try:
        if entries:
            await write_changes(deployment, entries)
    except RPCError as error:
        log.warning("the change was made, but may be missing from the log: %s", cause(error))


@asynccontextmanager
async def sending(deployment: Deployment, entries: Entries) -> AsyncIterator[None]:
    """Around an order. If its answer is lost, this logs it and raises `Unconfirmed`."""
    try:
        with reaching_temporal():
            yield
    except Unavailable as error:
        lost = isinstance(error.__cause__, RPCError) and error.__cause__.status in _UNANSWERED
        if not (lost or isinstance(error, Unconfirmed)):
            raise
        await record(
            deployment,
            {
                id: entry.model_copy(update={"after": f"{entry.after} {NOT_CONFIRMED}"})
                for id, entry in entries.items()
            },
        )
        raise Unconfirmed(
            f"the order was sent and may still be carried out, but is not confirmed: {error}"
        ) from error
