"""What people do to tasks and workflows, with our client or with Temporal's own tools."""

import asyncio
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    ResetWorkflowExecutionRequest,
)
from temporalio.service import RPCError, RPCStatusCode

from sluicegate import BadInput, Status, TaskNotFound
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.names import JOB_WORKFLOW, PAGE_WORKFLOW
from tests.chaos.plan import PROVIDERS, in_storm
from tests.chaos.stage import insist

_OPEN = [status for status in Status if not status.final]
_DELETIONS = 5


class WorkflowFaults:
    def __init__(self, stage):
        self._stage = stage
        self._client = stage.client
        self._deployment = stage.client.deployment
        self._evidence = stage.evidence
        self._turns = defaultdict(asyncio.Lock)
        """By task, so that the evidence has what was done to it in the true order."""
        self.all = {
            "tasks cancelled": (partial(self._stop_tasks, self._client.cancel), 6),
            "tasks terminated": (partial(self._stop_tasks, self._terminate_task), 4),
            "tasks retried": (self._retry_tasks, 5),
            "tasks reset": (self._reset_tasks, 6),
            "admission terminated": (partial(self._strike_admission, _terminate), 3),
            "admission reset": (partial(self._strike_admission, self._reset), 2),
            "admission deleted": (partial(self._strike_admission, self._delete_singleton), 2),
            "ledger terminated": (partial(self._strike_ledger, _terminate), 2),
            "ledger reset": (partial(self._strike_ledger, self._reset), 1),
            "ledger deleted": (partial(self._strike_ledger, self._delete_singleton), 1),
            "job workflow terminated": (partial(self._strike_job, _terminate), 3),
            "job workflow deleted": (partial(self._strike_job, self._delete), 2),
            "page deleted": (self._delete_page, 2),
        }

    # Tasks.

    async def _each_kind(self, statuses, strike, rng):
        """Strike the task whose job has longest to run, and one in each status."""

        async def listed(status):
            tasks = self._client.list(status=status, limit=20)
            return [task.id async for task in tasks if in_storm(task.id)]

        strike = partial(_unless_vanished, strike)
        struck = [id for id in self._longest_job(rng.choice(PROVIDERS)) if await strike(id)]
        for status in statuses:
            if (ids := await insist(listed, status)) and await strike(id := rng.choice(ids)):
                struck.append(id)
        return " ".join(struck)

    def _longest_job(self, provider):
        return self._stage.providers.running(provider)[:1]

    async def _stop_tasks(self, stop, rng):
        return await self._each_kind(_OPEN, partial(self._stop, stop), rng)

    async def _stop(self, stop, id):
        async with self._turns[id]:
            self._evidence.stopped.add(id)
            self._evidence.revived.discard(id)
            await insist(stop, id)
        return True

    async def _terminate_task(self, id):
        return await _terminate(self._deployment.task(id))

    async def _retry_tasks(self, rng):
        """Retry some tasks that were stopped a while ago, and others as soon as they are."""

        async def stop_and_retry(id):
            await self._stop(rng.choice([self._client.cancel, self._terminate_task]), id)
            await insist(self._client.task(id).wait)
            return await self._retry(id)

        stopped = sorted(self._evidence.stopped - self._evidence.revived)
        chosen = rng.sample(stopped, min(3, len(stopped)))
        old = [id for id in chosen if await _unless_vanished(self._retry, id)]
        return " ".join([*old, await self._each_kind(_OPEN, stop_and_retry, rng)]).strip()

    async def _retry(self, id):
        async with self._turns[id]:
            if not await self._note_end_of_life(id):
                return False
            self._evidence.retries[id] += 1
            with suppress(BadInput):  # it has succeeded, or nobody can tell if it has a job
                await insist(self._client.retry, id)
                self._evidence.revived.add(id)
                return True
        return False

    async def _reset_tasks(self, rng):
        async def reset(id):
            async with self._turns[id]:
                if await self._is_about_to_vanish(id):
                    return False
                if not await self._note_end_of_life(id):
                    self._evidence.life_ends[id].append(time.monotonic())
                task = self._deployment.task(id)
                runs = await insist(self._list, f"WorkflowId = '{task.id}'")
                return runs and await insist(self._reset, task, rng, rng.choice(runs).run_id)

        return await self._each_kind(Status, reset, rng)

    async def _is_about_to_vanish(self, id):
        """A reset that has lost the runs before it rightly ends as unknown."""
        ended_at = (await insist(self._client.get, id)).ended_at
        return ended_at and datetime.now(UTC) - ended_at > self._stage.server.retention / 4

    async def _note_end_of_life(self, id):
        """False if the task has not ended."""
        if ended_at := (await insist(self._client.get, id)).ended_at:
            self._evidence.life_ends[id].append(self._evidence.monotonic(ended_at))
        return bool(ended_at)

    # Sluicegate's own workflows.

    async def _strike_admission(self, strike, rng):
        return await _when_back(strike, self._deployment.admission(rng.choice(PROVIDERS)), rng)

    async def _strike_ledger(self, strike, rng):
        return await _when_back(strike, self._deployment.ledger, rng)

    async def _strike_job(self, strike, rng):
        while not self._stage.all_ended.is_set():
            for handle in await insist(self._running, JOB_WORKFLOW):
                if await insist(strike, handle, rng):
                    return handle.id
            # Beta cannot cancel, so this job outlives its task and gets a job workflow.
            for id in self._longest_job("beta"):
                await self._stop(self._client.cancel, id)
            await asyncio.sleep(1)
        return None

    async def _delete_page(self, rng):
        """One of the backlog. The others hold the callbacks' secret and the journal's days."""
        running, name = await insist(self._running, PAGE_WORKFLOW), self._deployment.names.page
        others = name("callback-secret"), name("journal/")
        if pages := [
            h for h in running if h.id.startswith(name("")) and not h.id.startswith(others)
        ]:
            await insist(self._delete, page := rng.choice(pages))
            return page.id
        return None

    async def _running(self, kind):
        runs = await self._list(f"WorkflowType = '{kind}' AND ExecutionStatus = 'Running'")
        return [self._client.temporal.get_workflow_handle(run.id) for run in runs]

    async def _list(self, query):
        return [run async for run in self._client.temporal.list_workflows(query)]

    # Temporal's tools. Each is false if it found nothing to work on.

    async def _reset(self, handle, rng, run_id=None):
        """To any point that the web UI offers, by default of the current run."""
        temporal = self._client.temporal
        with unless_missing():
            run_id = run_id or (await handle.describe()).run_id
            history = await temporal.get_workflow_handle(handle.id, run_id=run_id).fetch_history()
            done = "workflow_task_completed_event_attributes"
            if points := [event.event_id for event in history.events if event.HasField(done)]:
                request = ResetWorkflowExecutionRequest(
                    namespace=temporal.namespace,
                    workflow_execution=WorkflowExecution(workflow_id=handle.id, run_id=run_id),
                    workflow_task_finish_event_id=(point := rng.choice(points)),
                    request_id=uuid.uuid4().hex,
                    reason=f"chaos, to event {point}",
                )
                try:
                    await temporal.workflow_service.reset_workflow_execution(request)
                except RPCError as error:
                    if error.status != RPCStatusCode.INVALID_ARGUMENT:
                        raise
                    self._stage.note(f"Temporal refused to reset {handle.id}: {error.message}")
                    return False
                cancel = "workflow_execution_cancel_requested_event_attributes"
                if any(event.HasField(cancel) for event in history.events[:point]):
                    # The new run has a copy of that request, which undoes a later retry.
                    self._evidence.revived.discard(self._deployment.names.task_id(handle.id))
                return True
        return False

    async def _delete(self, handle, _rng=None):
        temporal = self._client.temporal
        with unless_missing():
            run = WorkflowExecution(workflow_id=handle.id, run_id=(await handle.describe()).run_id)
            await temporal.workflow_service.delete_workflow_execution(
                DeleteWorkflowExecutionRequest(namespace=temporal.namespace, workflow_execution=run)
            )
            deleted = temporal.get_workflow_handle(handle.id, run_id=run.run_id)
            while await insist(describe, deleted):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            return True
        return False

    async def _delete_singleton(self, handle, _rng):
        """Temporal terminates it first, and a worker that sees that in time simply restarts it."""
        for _ in range(_DELETIONS):
            if not await self._delete(handle):
                return False
            if await describe(handle) is None:
                break
        return True


async def _unless_vanished(strike, id):
    with suppress(TaskNotFound):
        return await strike(id)
    return False


async def _when_back(strike, handle, rng):
    while not await insist(strike, handle, rng):  # noqa: ASYNC110 (it is being brought back)
        await asyncio.sleep(0.5)
    return handle.id


async def _terminate(handle, _rng=None):
    with unless_missing():
        await handle.terminate(reason="chaos")
        return True
    return False
