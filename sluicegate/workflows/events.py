"""The workflows that give events to their receivers."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy

from sluicegate.activities.events import LONGEST_CALL, Events
from sluicegate.activities.webhooks import LONGEST_WAIT, TRIED_FOR
from sluicegate.store.events import ON_FINAL, Ended, Event
from sluicegate.store.names import EVENT_WORKFLOW, FINAL_BATCH_WORKFLOW
from sluicegate.workflows.common import uninterrupted

_FOR_EVER: dict[str, Any] = {
    "start_to_close_timeout": LONGEST_CALL,
    "heartbeat_timeout": timedelta(seconds=30),
    "retry_policy": RetryPolicy(maximum_interval=timedelta(minutes=5)),
}
_FOR_A_BATCH: dict[str, Any] = _FOR_EVER | {"start_to_close_timeout": 2 * LONGEST_CALL}
"""Longer than any of its calls, or one that hangs would have all the others made again."""
_FOR_DAYS = _FOR_EVER | {
    "schedule_to_close_timeout": timedelta(seconds=TRIED_FOR),
    "retry_policy": RetryPolicy(maximum_interval=timedelta(seconds=LONGEST_WAIT)),
}


@workflow.defn(name=FINAL_BATCH_WORKFLOW)
class EndsWorkflow:
    """Shared by the tasks that end on one worker at about the same time."""

    @workflow.run
    async def run(self, runs: list[Ended]) -> None:
        await uninterrupted(
            workflow.execute_activity_method(Events.tell_each, runs, **_FOR_A_BATCH)
        )


@workflow.defn(name=EVENT_WORKFLOW)
class EventWorkflow:
    """For one event and one receiver, so that a receiver that is down holds up no other."""

    @workflow.run
    async def run(self, event: Event) -> None:
        options = _FOR_EVER if event.receiver == ON_FINAL else _FOR_DAYS
        await uninterrupted(workflow.execute_activity_method(Events.deliver, event, **options))
