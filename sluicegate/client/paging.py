"""A list of tasks, a page at a time. The cursor is Temporal's own, so a late page costs no more."""

import base64
import zlib
from contextlib import suppress

from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest
from temporalio.service import RPCError, RPCStatusCode

from sluicegate.client.listing import LARGEST_PAGE, Search, searching
from sluicegate.model.errors import BadInput
from sluicegate.model.filters import Filters
from sluicegate.model.records import TaskPage, TaskSummary
from sluicegate.store.deployment import Deployment
from sluicegate.store.queries import with_id

_MOST_SKIPPED = 5000
"""Some filters are not in the index. A page ends early rather than read past more runs."""
_LONGEST_TOKEN = 4096
_UNREADABLE = (RPCStatusCode.UNKNOWN, RPCStatusCode.INTERNAL, RPCStatusCode.INVALID_ARGUMENT)
_MADE_UP = "the cursor is not one that a page gave"


async def page(
    deployment: Deployment, filters: Filters, limit: int, cursor: str | None
) -> TaskPage:
    if not 1 <= limit <= LARGEST_PAGE:
        raise BadInput(f"a page has 1 to {LARGEST_PAGE:,} tasks, not {limit}")
    token = _token(cursor) if cursor else None
    tasks: list[TaskSummary] = []
    size, read = limit, 0
    with searching():
        search = await Search.begin(deployment, filters)
        if token:
            await _check_token(deployment, token)
        while (room := limit - len(tasks)) and read - len(tasks) < _MOST_SKIPPED:
            runs = deployment.temporal.list_workflows(
                search.query, page_size=size, next_page_token=token
            )
            await runs.fetch_next_page()
            found = []
            for index, run in enumerate(runs.current_page or ()):
                if task := await search.match(run):
                    found.append(task)
                if len(found) > room:  # Temporal has no cursor for the middle of its page.
                    size = index
                    break
            else:
                tasks += found
                read, size = read + size, min(4 * size, LARGEST_PAGE)
                if not (token := runs.next_page_token):
                    break
    return TaskPage(tasks=tasks, next_cursor=_cursor(token) if token else None)


async def _check_token(deployment: Deployment, token: bytes) -> None:
    """Anyone can add the checksum to a token that Temporal cannot read.

    A list would retry that error for seconds, so a cheap search tries the token once. It is
    retried only if Temporal was too busy to look at the token.
    """
    request = ListWorkflowExecutionsRequest(
        namespace=deployment.temporal.namespace,
        query=with_id(deployment.names.keys),
        page_size=1,
        next_page_token=token,
    )
    service = deployment.temporal.workflow_service
    for retry in (False, True):
        try:
            await service.list_workflow_executions(request, retry=retry)
            return
        except RPCError as error:
            if error.status in _UNREADABLE:
                raise BadInput(_MADE_UP) from None
            if retry:
                raise


def _cursor(token: bytes) -> str:
    """With a checksum, since Temporal reports a damaged token as a fault of its own."""
    return base64.urlsafe_b64encode(zlib.crc32(token).to_bytes(4) + token).decode().rstrip("=")


def _token(cursor: str) -> bytes:
    with suppress(ValueError):
        token = base64.urlsafe_b64decode(cursor + "==")[4:]
        if 0 < len(token) <= _LONGEST_TOKEN and _cursor(token) == cursor:
            return token
    raise BadInput(_MADE_UP)
