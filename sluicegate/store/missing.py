"""Calls about a workflow that may not exist, or to a server that may not support them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from temporalio.client import WorkflowExecutionDescription, WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode


def unless_missing() -> AbstractContextManager[None]:
    """Skip the rest of the block if its workflow does not exist or, for a signal, has closed."""
    return _unless(RPCStatusCode.NOT_FOUND)


def unless_unsupported() -> AbstractContextManager[None]:
    """Skip the rest of the block on the time-skipping server, which lacks lists and some more."""
    return _unless(RPCStatusCode.UNIMPLEMENTED)


@contextmanager
def _unless(status: RPCStatusCode) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status != status:
            raise


async def describe(handle: WorkflowHandle[Any, Any]) -> WorkflowExecutionDescription | None:
    with unless_missing():
        return await handle.describe()
    return None
