"""What a tenant may ask for over HTTP. Whatever is not listed here is refused.

Each check lets operators and readers pass. `hiding` has what a tenant sees of the answers.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from sluicegate.client import Client
from sluicegate.client.connection import reaching_temporal
from sluicegate.client.explaining import directory
from sluicegate.model.errors import BadInput, InvalidInput, InvalidTask
from sluicegate.model.records import ErrorCode, TaskFields
from sluicegate.web.auth import Caller
from sluicegate.web.errors import Forbidden

# With any other option a tenant could use another's key, or get round a limit or a budget.
# Here and in the filters, the tenant's view refuses any `tenant` but its own.
_OPTIONS = {"handler", "params", "id", "tenant", "metadata", "delay", "at", "timeout", "priority"}
# With any other filter or grouping, a tenant could work out what its records do not show.
_FILTERS = {"status", "tenant", "handler", "id_prefix", "error", "since", "until", "ended_since"}
_PAGING = {"limit", "cursor"}
GROUPINGS = {"tenant", "handler", "day"}


@contextmanager
def submitting(client: Client, caller: Caller, task: TaskFields) -> Iterator[None]:
    """Refuse a task that its tenant may not submit, and reword the block's errors for a tenant."""
    if caller.role != "tenant":
        yield
        return
    _check_task(client, task)
    try:
        yield
    except InvalidInput:
        raise
    except InvalidTask as error:  # It may name a provider, an account, a model or a price.
        raise InvalidTask(f"handler {task.handler!r} cannot take this task") from error


def _check_task(client: Client, task: TaskFields) -> None:
    for name, field in type(task).model_fields.items():
        unset = field.get_default(call_default_factory=True)
        if name not in _OPTIONS and getattr(task, name) != unset:
            raise Forbidden(f"a tenant may not set {name}")
    if task.priority > 0:
        raise Forbidden("a tenant may not set a priority above 0")
    handler = client.catalog.handlers.get(task.handler)
    if handler is None or handler.tenant_access is None:
        raise _closed(task.handler)
    if param := handler.tenant_access.forbidden_param(task.params):
        raise Forbidden(f"a tenant may not set {param}")


def check_handler(client: Client, caller: Caller, handler: str) -> None:
    """Refuse a tenant a handler that is not open to tenants, nor a fallback of one that is.

    Call it before a retry: the application may have created the task, at its own expense.
    """
    if caller.role == "tenant" and not client.catalog.tenant_access(handler):
        raise _closed(handler)


async def check_query(client: Client, caller: Caller, query: Mapping[str, Any]) -> None:
    """Refuse a tenant's filter or grouping by something that it does not see."""
    if caller.role != "tenant":
        return
    given = {name: value for name, value in query.items() if value not in (None, "", [], ())}
    if hidden := set(given.pop("by", ())) - GROUPINGS:
        raise Forbidden(f"a tenant may not group by {min(hidden)}")
    if hidden := given.keys() - _FILTERS - _PAGING:
        raise Forbidden(f"a tenant may not filter by {min(hidden)}")
    if given.get("error") not in (None, *ErrorCode):
        raise Forbidden(f"a tenant may filter only by the error codes {', '.join(ErrorCode)}")
    if handler := given.get("handler"):
        check_handler(client, caller, handler)
        with reaching_temporal():
            served = (await directory(client.deployment)).handlers
        if handler not in served:  # The client's own message would list the other handlers.
            raise BadInput(f"no worker has had the handler {handler!r} yet")


def _closed(handler: str) -> Forbidden:
    """The same for a handler that does not exist, so that a tenant cannot tell which do."""
    return Forbidden(f"no handler {handler[:100]!r} is open to tenants")
