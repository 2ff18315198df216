"""The workflows that owe `on_final` a task's record: starting them, and finding them again."""

import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from temporalio.client import WorkflowExecution, WorkflowExecutionStatus
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.store.deployment import Deployment
from sluicegate.store.markers import local_result
from sluicegate.store.names import (
    ANNOUNCE_ACTIVITY,
    CHECK_ACTIVITY,
    FINAL_BATCH_WORKFLOW,
    FINAL_WORKFLOW,
    IS_SET_ACTIVITY,
)


class Ended(NamedTuple):
    """A task's run that has closed, or is about to."""

    task_id: str
    run_id: str


@dataclass
class Announcement:
    """What a run's history says about `on_final`."""

    wanted: bool = False
    batches: list[str] = field(default_factory=list)
    """The ids of the workflows that it told of its end."""


async def start_batch(deployment: Deployment, runs: list[Ended]) -> str:
    """Returns the id of the workflow that will try each call once."""
    id = deployment.names.on_final(f"batch/{uuid.uuid4().hex}")
    await _start(deployment, FINAL_BATCH_WORKFLOW, id, [runs], "Calls on_final for several tasks")
    return id


async def start_alone(deployment: Deployment, run: Ended) -> None:
    """Give the run a workflow that tries until the call succeeds, unless it has had one."""
    id = deployment.names.on_final(run.run_id)
    await _start(deployment, FINAL_WORKFLOW, id, [*run], "Calls on_final until it succeeds")


async def settle_on_final(deployment: Deployment, run: WorkflowExecution) -> list[str]:
    """The ids of the workflows that may owe a closed run's call, in the order of their starts.

    A run that was cut short has told nobody of its end, so this starts its workflow.
    """
    said = await _read_announcement(deployment, run)
    cut_short = WorkflowExecutionStatus.TERMINATED, WorkflowExecutionStatus.TIMED_OUT
    if said.wanted and run.status in cut_short:
        await start_alone(deployment, Ended(deployment.names.task_id(run.id), run.run_id))
    return [*said.batches, deployment.names.on_final(run.run_id)]


async def _read_announcement(deployment: Deployment, run: WorkflowExecution) -> Announcement:
    said = Announcement()
    async for event in deployment.handle(run).fetch_history_events():
        result = partial(local_result, deployment, run, event)
        if verdict := await result(CHECK_ACTIVITY, dict):
            said.wanted = verdict.get("announce") or _wanted_in_format_2(verdict)
        elif await result(IS_SET_ACTIVITY, bool):
            said.wanted = True
        elif batch := await result(ANNOUNCE_ACTIVITY, str):
            said.batches.append(batch)
    return said


def _wanted_in_format_2(check: dict[str, Any]) -> bool:
    return bool(check.get("verdict", {}).get("on_final"))


async def _start(
    deployment: Deployment, workflow: str, id: str, args: list[object], summary: str
) -> None:
    with suppress(WorkflowAlreadyStartedError):
        await deployment.temporal.start_workflow(
            workflow,
            args=args,
            id=id,
            task_queue=deployment.names.work_queue,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            static_summary=summary,
        )
