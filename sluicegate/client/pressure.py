"""Back-pressure, so that a change to many tasks does not bury the workers of the running ones.

All tasks of a deployment share one queue to its workers. Bulk changes cannot see each other, but
each sees its own tasks wait in that queue. So they share it as TCP's senders share a link: each
starts with a small lead, adds to it while its tasks are taken promptly, and halves it when not.
"""

import asyncio
import time
from collections import deque

from temporalio.api.enums.v1 import PendingWorkflowTaskState
from temporalio.api.workflow.v1 import PendingWorkflowTaskInfo
from temporalio.client import WorkflowExecutionStatus

from sluicegate.client.connection import NoWorker, needing_a_worker, reaching_temporal
from sluicegate.model.logs import log
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import describe
from sluicegate.store.roll_call import still_unanswered

_SHORTEST_LEAD, _LEAD_STEP, _LONGEST_LEAD = 2, 4, 15
"""A bulk change stays between one and two times its lead ahead of the workers, in tasks.

The longest lets a worker gather their messages to admission, and leaves it some of its 40 workflow
task slots for the tasks that are running."""
_QUEUED_SECONDS, _STEP_SECONDS = 0.25, 2.0
"""The workers are crowded if a task is still queued, or its step is not done, after this long.

A step may take a second on an idle worker, since a retry's first one polls the provider."""
_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.05, 0.5
_ROLL_CALL_SECONDS = 5.0
"""The time between roll calls during one wait, since the last worker may stop meanwhile."""
_WARN_AFTER_ROLL_CALLS = 6


class BackPressure:
    """It waits however slow the workers are, and not at all while none runs."""

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._touched: deque[tuple[str, float]] = deque()
        """The ids of the tasks that are not known to have been taken up, with their times."""
        self._lead = _LEAD_STEP
        self._no_worker = False

    async def after(self, id: str) -> None:
        """Call this after giving a task something to do."""
        self._touched.append((id, time.monotonic()))
        if len(self._touched) < 2 * self._lead:
            return
        while len(self._touched) > self._lead:
            earlier, touched_at = self._touched.popleft()
        with reaching_temporal():
            if self._no_worker and await still_unanswered(self._deployment):
                return
            try:
                crowded = await self._wait_while_workers_run(earlier, touched_at)
            except NoWorker:
                self._no_worker, self._lead = True, _LONGEST_LEAD
                return
        lead = self._lead // 2 if crowded else self._lead + _LEAD_STEP
        self._no_worker, self._lead = False, min(max(lead, _SHORTEST_LEAD), _LONGEST_LEAD)

    async def _wait_while_workers_run(self, id: str, touched_at: float) -> bool:
        """Wait until the workers have taken the task up, and return whether they were crowded."""
        crowded, roll_calls = False, 0
        while True:
            began = time.monotonic()
            async with needing_a_worker(self._deployment):
                while time.monotonic() < began + _ROLL_CALL_SECONDS:
                    if (step := await self._next_step(id)) is None:
                        return crowded
                    age = time.monotonic() - touched_at
                    crowded |= age > (_QUEUED_SECONDS if _is_queued(step) else _STEP_SECONDS)
                    await asyncio.sleep(min(max(_POLL_SECONDS, age / 10), _SLOWEST_POLL_SECONDS))
            if (roll_calls := roll_calls + 1) == _WARN_AFTER_ROLL_CALLS:
                log.warning("waiting for the workers, which have yet to take up task %s", id)

    async def _next_step(self, id: str) -> PendingWorkflowTaskInfo | None:
        """The workflow task to wait for, if there is one."""
        run = await describe(self._deployment.task(id))
        if run is None or run.status is not WorkflowExecutionStatus.RUNNING:
            return None  # A terminated run still shows the workflow task that it had.
        step = run.raw_description.pending_workflow_task
        return step if step.attempt == 1 else None  # One that has failed may fail for ever.


def _is_queued(step: PendingWorkflowTaskInfo) -> bool:
    return step.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_SCHEDULED
