"""Listing the runs of workflows, and waiting for Temporal's lists to catch up."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection
from itertools import count
from typing import NamedTuple

from temporalio.client import WorkflowExecution

from sluicegate.model.backoff import backoff
from sluicegate.model.errors import Unavailable
from sluicegate.store.deployment import Deployment
from sluicegate.store.queries import with_id, with_prefix

_PATIENCE = 300


class Run(NamedTuple):
    id: str
    run_id: str


async def list_runs(
    deployment: Deployment, ids: Collection[str], prefixes: tuple[str, ...] = ()
) -> list[WorkflowExecution]:
    """Every run of the workflows with these ids, or ids that begin so. The oldest is first."""
    terms = [with_id(*ids)] if ids else []
    terms += map(with_prefix, prefixes)
    runs = await search(deployment, " OR ".join(terms)) if terms else []
    return [run for run in runs if run.id in ids or run.id.startswith(prefixes)]


async def search(deployment: Deployment, query: str) -> list[WorkflowExecution]:
    runs = [run async for run in deployment.temporal.list_workflows(query)]
    return sorted(runs, key=lambda run: run.start_time)


async def pauses(what: str) -> AsyncIterator[None]:
    """Paces a loop that waits for Temporal. `what` completes "has taken too long to"."""
    give_up = time.monotonic() + _PATIENCE
    for attempt in count():
        yield
        if time.monotonic() > give_up:
            raise Unavailable(f"Temporal has taken over {_PATIENCE} s to {what}")
        await asyncio.sleep(backoff(attempt, first=0.02, longest=1))
