"""The activities that both a task's workflow and a job workflow start."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError, TimeoutError, TimeoutType

from sluicegate.activities.outbox import Outbox
from sluicegate.activities.track import Tracker
from sluicegate.admission.messages import Message
from sluicegate.store.job_record import NoReport, PollReport
from sluicegate.store.shapes import TrackOrder
from sluicegate.workflows.common import UNTIL_DONE, names

_LAST_POLL_GRACE = timedelta(seconds=10)


async def post(provider: str, messages: list[Message]) -> None:
    await workflow.execute_local_activity_method(
        Outbox.post,
        args=[provider, messages],
        summary=f"Tell admission: {', '.join(dict.fromkeys(m.kind for m in messages))}",
        **UNTIL_DONE,
    )


def start_polling(order: TrackOrder) -> workflow.ActivityHandle[PollReport]:
    """It times out when the deadline passes and no worker has made the last poll.

    Workers may all have been down, so polls that start past the deadline get a moment to be taken.
    """
    left = timedelta(seconds=order.deadline - workflow.time())
    early = left > timedelta()
    return workflow.start_activity_method(
        Tracker.track,
        order,
        task_queue=names().handler_queue(order.call.handler),
        summary="Poll the job",
        start_to_close_timeout=timedelta(days=3650),
        schedule_to_close_timeout=left + _LAST_POLL_GRACE if early else None,
        schedule_to_start_timeout=_LAST_POLL_GRACE if not early else None,
        heartbeat_timeout=timedelta(seconds=order.tracking.heartbeat_timeout),
        retry_policy=RetryPolicy(backoff_coefficient=1),
    )


def abandon(activity: workflow.ActivityHandle[Any]) -> None:
    activity.add_done_callback(result_of)  # or asyncio would log its end
    activity.cancel()


def result_of(activity: workflow.ActivityHandle[Any]) -> Any:
    """What a finished activity returned, or else what is known of how far it got."""
    try:
        return activity.result()
    except ActivityError as error:
        match error.cause:
            case TimeoutError() as timeout:
                started = timeout.type is not TimeoutType.SCHEDULE_TO_START
                return NoReport(list(timeout.last_heartbeat_details), started)
            case CancelledError():  # a submit that has started never reports as cancelled
                return NoReport([])
        return NoReport(None, failure=getattr(error.cause, "message", None))
