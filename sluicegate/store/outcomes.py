"""Reading what a workflow that has ended gave back, without a long poll.

The SDK's `result()` is always a long poll, and a namespace allows only so many at once.
"""

import asyncio
from itertools import count
from typing import Any

from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowHistoryEventFilterType
from temporalio.exceptions import ApplicationError

from sluicegate.model.backoff import backoff
from sluicegate.store.deployment import Deployment, Handle


async def read_outcome(deployment: Deployment, handle: Handle) -> Any:
    """What the run returned, or the first detail of its failure. None if it left neither."""
    event = await _close_event(handle)
    if later := event.workflow_execution_continued_as_new_event_attributes.new_execution_run_id:
        return await read_outcome(
            deployment, deployment.temporal.get_workflow_handle(handle.id, run_id=later)
        )
    if event.HasField("workflow_execution_failed_event_attributes"):
        failure = event.workflow_execution_failed_event_attributes.failure
        error = await deployment.converter(handle.id).decode_failure(failure)
        return error.details[0] if isinstance(error, ApplicationError) and error.details else None
    payloads = event.workflow_execution_completed_event_attributes.result.payloads
    return (await deployment.decode(handle, payloads))[0] if payloads else None


async def ended_by_reset(handle: Handle) -> bool:
    """Whether a closed run was terminated to make way for a reset, to itself or an earlier run."""
    ended = (await _close_event(handle)).workflow_execution_terminated_event_attributes
    return ended.identity == "history-resetter"


async def _close_event(handle: Handle) -> HistoryEvent:
    """A run may show its final status a moment before it closes, so this may have to ask again."""
    only, looks = WorkflowHistoryEventFilterType.CLOSE_EVENT, count()
    while not (event := await anext(handle.fetch_history_events(event_filter_type=only), None)):  # noqa: ASYNC110
        await asyncio.sleep(backoff(next(looks), first=0.02, longest=1))
    return event
