"""List calls. A cluster allows only ten a second, for all of its clients together."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest

from sluicegate.recovery.peers import count_workers
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import unless_unsupported
from sluicegate.store.retries import warning_on_failure

_BETWEEN_PAGES = 0.25
_LISTS_PER_SECOND = 1.0
"""For one kind of round and all workers together: the more there are, the rarer each one's."""


def interval(workers: int, pages: int, least: float) -> float:
    """Seconds until the next round. It varies, so that workers come to take turns."""
    return max(least, workers * pages / _LISTS_PER_SECOND) * random.uniform(0.8, 1)


async def in_turns(
    deployment: Deployment, identity: str, what: str, round: Callable[[], Awaitable[int]]
) -> None:
    """Repeat a round that any worker can do for all. It returns how many pages it lists."""
    workers = pages = 1
    while True:
        await asyncio.sleep(interval(workers, pages, deployment.timings.between_rounds))
        with warning_on_failure(what):
            workers = await count_workers(deployment, identity)
            pages = await round()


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


async def first_page(
    deployment: Deployment,
    query: str,
    wanted: Callable[[WorkflowExecutionInfo], bool] = lambda _: True,
) -> list[WorkflowExecutionInfo]:
    """A page's worth of the wanted runs. Open ones come first, and then those that closed last."""
    found: list[WorkflowExecutionInfo] = []
    async for page in list_pages(deployment, query):
        found += filter(wanted, page)
        if len(found) >= len(page):
            break
    return found
