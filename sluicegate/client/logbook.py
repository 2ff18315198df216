"""A client's entries in the log of changes."""

import getpass
import socket
from contextlib import suppress

from temporalio.service import RPCError

from sluicegate.model.logs import log
from sluicegate.store.changes import Entries, write_changes
from sluicegate.store.deployment import Deployment
from sluicegate.store.retries import cause


def author(by: str | None) -> str:
    """Who makes a change: the caller's word, or else this process's user and host."""
    if by:
        return by[:200]
    with suppress(KeyError, OSError):  # a container's user may have no name
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()


async def record(deployment: Deployment, entries: Entries) -> None:
    """The changes have been made, so a failure here must not pass for theirs."""
    try:
        if entries:
            await write_changes(deployment, entries)
    except RPCError as error:
        log.warning("the change was made, but may be missing from the log: %s", cause(error))
