"""List calls. A cluster allows only ten a second, for all of its clients together."""

import asyncio
from collections.abc import AsyncIterator, Sequence

from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest

from sluicegate.store.deployment import Deployment, unless_unsupported

_BETWEEN_PAGES = 0.25


async def list_pages(
    deployment: Deployment, query: str
) -> AsyncIterator[Sequence[WorkflowExecutionInfo]]:
    """Raw runs, since decoding thousands would stall the worker. None if the server cannot list."""
    temporal = deployment.temporal
    request = ListWorkflowExecutionsRequest(namespace=temporal.namespace, query=query)
    with unless_unsupported():
        while True:
            page = await temporal.workflow_service.list_workflow_executions(request)
            yield page.executions
            if not page.next_page_token:
                return
            request.next_page_token = page.next_page_token
            await asyncio.sleep(_BETWEEN_PAGES)


async def first_page(deployment: Deployment, query: str) -> Sequence[WorkflowExecutionInfo]:
    """Open runs come first, and then those that closed last."""
    async for page in list_pages(deployment, query):
        return page
    return ()
