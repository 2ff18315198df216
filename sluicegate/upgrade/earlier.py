"""Recognising formats 1 and 2, and reading their histories as plain JSON."""

import json
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal, NamedTuple

from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowExecution, WorkflowQueryFailedError
from temporalio.converter import ActivitySerializationContext
from temporalio.service import RPCError

from sluicegate.store.deployment import Deployment
from sluicegate.store.jobs import activity_context
from sluicegate.store.markers import local_result
from sluicegate.store.missing import unless_unsupported
from sluicegate.store.names import CHECK_ACTIVITY, FORMAT, Names
from sluicegate.store.roll_call import describe_queue

BY_AN_OLD_WORKER = "BuildIds = 'unversioned:sluicegate'"
"""A list query for the runs that a worker of an earlier format has advanced."""
IDENTITY_MARK = f"/format-{FORMAT}/"
"""Today's workers have this in their identity, which a history records for each step."""

_ANSWER_TIMEOUT = timedelta(seconds=5)
"""Longer than a query first waits for a worker that has gone."""


class Event(NamedTuple):
    """An event of a history that carries data."""

    kind: Literal["start", "message", "reply", "order", "result", "cancel"]
    """A message is a signal or an update, a reply answers an update, and an order is an
    activity's input."""
    name: str
    """Of the signal, the update or the activity."""
    args: list[Any]
    time: float
    """When the workflow saw it, or else when it came."""


def admission_queue(names: Names) -> str:
    return f"{names.task_queue}/admission"


def is_old(run: WorkflowExecution, names: Names) -> bool:
    """Of any workflow but a task or a page. Those keep their queue in every format."""
    return run.task_queue in (names.task_queue, admission_queue(names))


def first_old_step(history: Sequence[HistoryEvent]) -> int | None:
    """The event that ended a task's first step, if a worker of an earlier format took any step."""
    steps = [e for e in history if e.HasField("workflow_task_completed_event_attributes")]
    workers = (step.workflow_task_completed_event_attributes.identity for step in steps)
    return None if all(IDENTITY_MARK in worker for worker in workers) else steps[0].event_id


async def last_poll(deployment: Deployment) -> float:
    """When an old worker last asked for work. It is 0 if none has in the last five minutes."""
    with unless_unsupported():
        queue = await describe_queue(deployment, admission_queue(deployment.names), stats=False)
        return max((p.last_access_time.ToNanoseconds() / 1e9 for p in queue.pollers), default=0)
    return 0


async def old_worker_answers(deployment: Deployment, run: WorkflowExecution) -> bool:
    """`run` is an old admission or ledger, which only an old worker is asked about."""
    before, began = await last_poll(deployment), time.monotonic()
    with suppress(RPCError, WorkflowQueryFailedError):
        query = "__temporal_workflow_metadata"
        await deployment.handle(run).query(query, rpc_timeout=_ANSWER_TIMEOUT)
        return True
    # One that is too busy to answer has at least taken the query, and asked for more.
    waited = time.monotonic() - began > _ANSWER_TIMEOUT.total_seconds() / 2
    return waited and await last_poll(deployment) > before


def unpack(state: bytes) -> Any:
    return json.loads(zlib.decompress(state))


async def read_events(deployment: Deployment, run: WorkflowExecution) -> list[Event]:
    """Of the local activities, only the check is included."""
    handle, events = deployment.handle(run), list[Event]()
    seen, step = 0, 0.0
    activities: dict[int, ActivitySerializationContext] = {}

    async def decode(payloads: Sequence[Payload]) -> list[Any]:
        return await deployment.decode(handle, payloads)

    async for event in handle.fetch_history_events():
        attributes = event.WhichOneof("attributes") or ""
        about, at = getattr(event, attributes), event.event_time.ToNanoseconds() / 1e9
        match attributes.removesuffix("_event_attributes"):
            case "workflow_execution_started":
                events.append(Event("start", "", await decode(about.input.payloads), at))
            case "workflow_task_started":
                step = at
            case "workflow_task_completed":
                events[seen:] = [each._replace(time=step) for each in events[seen:]]
                seen = len(events)
            case "workflow_execution_signaled":
                args = await decode(about.input.payloads)
                events.append(Event("message", about.signal_name, args, at))
            case "workflow_execution_update_accepted":
                update = about.accepted_request.input
                events.append(
                    Event("message", update.name, await decode(update.args.payloads), step)
                )
                seen = len(events)
            case "workflow_execution_update_completed" if about.outcome.HasField("success"):
                events.append(Event("reply", "", await decode(about.outcome.success.payloads), at))
            case "activity_task_scheduled":
                activity = activity_context(run, about, about.task_queue.name)
                activities[event.event_id] = activity
                args = await deployment.decode_activity(activity, about.input.payloads)
                events.append(Event("order", about.activity_type.name, args, at))
            case "activity_task_completed":
                activity = activities[about.scheduled_event_id]
                args = await deployment.decode_activity(activity, about.result.payloads)
                events.append(Event("result", activity.activity_type or "", args, at))
            case "marker_recorded":
                if check := await local_result(deployment, run, event, CHECK_ACTIVITY, dict):
                    events.append(Event("result", CHECK_ACTIVITY, [check], at))
            case "workflow_execution_cancel_requested":
                events.append(Event("cancel", "", [], at))
    return events
