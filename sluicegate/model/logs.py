"""The logger that all of Sluicegate writes to."""

import logging

log = logging.getLogger("sluicegate")


def loggable(message: str, *, encrypted: bool) -> str:
    """A provider's or a hook's words may quote a task's data, and no codec covers a log."""
    return (
        "(the message is left out, since the deployment is encrypted)"
        if encrypted
        else repr(message)
    )
