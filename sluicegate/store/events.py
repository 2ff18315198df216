"""The workflows that owe a receiver an event: starting them, and finding them again.

A receiver is `on_final`, a webhook, or the exporter of traces.
"""

import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from pydantic import BaseModel
from temporalio.client import WorkflowExecution, WorkflowExecutionStatus
from temporalio.common import SearchAttributePair, TypedSearchAttributes, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.store.deployment import Deployment
from sluicegate.store.markers import local_result
from sluicegate.store.missing import describe
from sluicegate.store.names import (
    ANNOUNCE_ACTIVITY,
    CHECK_ACTIVITY,
    EVENT_WORKFLOW,
    FINAL_BATCH_WORKFLOW,
    HANDLER,
    RECEIVERS_ACTIVITY,
    Names,
)
from sluicegate.store.queries import OPEN, at, quoted, runs_on

ON_FINAL, TRACES = "on_final", "traces"
WEBHOOK = "webhook "
"""With its name, a webhook as a receiver."""

_MOST_RECEIVERS = 20


class Ended(NamedTuple):
    """A task's run that has closed, or is about to."""

    task_id: str
    run_id: str
    receivers: tuple[str, ...] = (ON_FINAL,)


class Event(BaseModel):
    """What one receiver is owed."""

    receiver: str
    id: str
    """A repeat has the same. For a task's end it is the run's id."""
    task_id: str | None = None
    body: str = ""
    """A webhook's. It is kept here, since Temporal may forget the task before it is delivered."""

    def workflow_id(self, names: Names) -> str:
        if self.receiver == ON_FINAL:
            return names.on_final(self.id)
        return f"{names.events_of(self.task_id)}{self.id}/{self.receiver.removeprefix(WEBHOOK)}"


@dataclass
class Announcement:
    """What a run's history says about those who are to hear of its end."""

    receivers: list[str] = field(default_factory=list)
    batches: list[str] = field(default_factory=list)
    """The ids of the workflows that it told of its end."""


async def start_batch(deployment: Deployment, runs: list[Ended], name: str = "") -> str:
    """Returns the id of the workflow that will try each receiver once."""
    id = deployment.names.ends(name or uuid.uuid4().hex)
    await _start(deployment, FINAL_BATCH_WORKFLOW, id, runs, "Tells of several tasks' ends")
    return id


async def start_event(deployment: Deployment, event: Event, **options: Any) -> None:
    """Give the event a workflow that tries until it is taken, unless it has had one."""
    id, summary = event.workflow_id(deployment.names), f"Tries {event.receiver} until it succeeds"
    attributes = TypedSearchAttributes([SearchAttributePair(HANDLER, event.receiver)])
    await _start(
        deployment, EVENT_WORKFLOW, id, event, summary, search_attributes=attributes, **options
    )


async def overdue_events(deployment: Deployment, before: float) -> dict[str, int]:
    """By receiver, how many events that began before this time it has yet to take."""
    temporal, counts = deployment.temporal, dict[str, int]()
    query = f"{runs_on(deployment.names.work_queue, EVENT_WORKFLOW)} AND {OPEN}"
    query += f" AND StartTime < {at(before)}"
    for _ in range(_MOST_RECEIVERS):
        if (run := await anext(temporal.list_workflows(query, limit=1, page_size=1), None)) is None:
            break
        receiver = run.typed_search_attributes[HANDLER]
        counted = await temporal.count_workflows(f"{query} AND {HANDLER.name} = {quoted(receiver)}")
        counts[receiver] = max(1, counted.count)
        query += f" AND {HANDLER.name} != {quoted(receiver)}"
    return counts


async def settle_end(deployment: Deployment, run: WorkflowExecution) -> list[str]:
    """The ids of the workflows that may owe receivers a closed run, in the order of their starts.

    A run that was cut short has told nobody of its end, so this does it.
    """
    said, alone = await _read_announcement(deployment, run), deployment.names.on_final(run.run_id)
    cut_short = WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.TIMED_OUT
    # Earlier formats gave such a run a workflow of its own at once.
    handle = deployment.temporal.get_workflow_handle(alone)
    if said.receivers and run.status in cut_short and not await describe(handle):
        ended = Ended(deployment.names.task_id(run.id), run.run_id, tuple(said.receivers))
        said.batches.append(await start_batch(deployment, [ended], run.run_id))
    names, task_id = deployment.names, deployment.names.task_id(run.id)
    hooks = (each for each in said.receivers if each.startswith(WEBHOOK))
    events = (Event(receiver=each, id=run.run_id, task_id=task_id) for each in hooks)
    return [*said.batches, alone, *(event.workflow_id(names) for event in events)]


async def _read_announcement(deployment: Deployment, run: WorkflowExecution) -> Announcement:
    said = Announcement()
    async for event in deployment.handle(run).fetch_history_events():
        result = partial(local_result, deployment, run, event)
        if verdict := await result(CHECK_ACTIVITY, dict):
            in_format_2 = [ON_FINAL] if verdict.get("verdict", {}).get("on_final") else []
            said.receivers = verdict.get("announce") or in_format_2
        elif receivers := await result(RECEIVERS_ACTIVITY, list):
            said.receivers = receivers
        elif batch := await result(ANNOUNCE_ACTIVITY, str):
            said.batches.append(batch)
    return said


async def _start(
    deployment: Deployment, workflow: str, id: str, argument: object, summary: str, **options: Any
) -> None:
    options.setdefault("id_reuse_policy", WorkflowIDReusePolicy.REJECT_DUPLICATE)
    with suppress(WorkflowAlreadyStartedError):
        await deployment.temporal.start_workflow(
            workflow,
            argument,
            id=id,
            task_queue=deployment.names.work_queue,
            static_summary=summary,
            **options,
        )
