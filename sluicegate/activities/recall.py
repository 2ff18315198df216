"""Finding the tasks that wait for a provider, after its admission has lost their places."""

import asyncio
from datetime import timedelta

from temporalio import activity
from temporalio.api.workflowservice.v1 import ListWorkflowExecutionsRequest
from temporalio.client import WorkflowQueryFailedError
from temporalio.service import RPCError

from sluicegate.admission.messages import Entry, Recall, Recalled
from sluicegate.model.backoff import backoff
from sluicegate.model.logs import log
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import unless_missing
from sluicegate.store.names import PROVIDER, STATUS
from sluicegate.store.queries import has_name, runs_on, with_name
from sluicegate.store.retries import cause, persistently, warn_retrying
from sluicegate.store.shapes import Waiting

_BATCH = 100
_AT_ONCE = 20
"""Each query may make a worker replay its task."""
_TRIES = 4
_QUERY_TIMEOUT = timedelta(seconds=15)


class Recaller:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._querying = asyncio.Semaphore(_AT_ONCE)

    @activity.defn(name="sluicegate.recall")
    async def recall(self, order: Recall) -> Recalled:
        names, temporal = self._deployment.names, self._deployment.temporal
        provider = names.provider(activity.info().workflow_id or "")
        request = ListWorkflowExecutionsRequest(
            namespace=temporal.namespace,
            query=f"{runs_on(names.task_queue)} AND ExecutionStatus = 'Running' AND "
            f"{with_name(PROVIDER, provider)} AND {STATUS.name} != 'RUNNING'",
            page_size=_BATCH,
            next_page_token=bytes.fromhex(order.cursor),
        )
        page = await persistently(
            "list waiting tasks",
            lambda: temporal.workflow_service.list_workflow_executions(request),
        )
        runs = (run for run in page.executions if has_name(run, PROVIDER, provider))
        tasks = (names.task_id(run.execution.workflow_id) for run in runs)
        entries = await asyncio.gather(*map(self._entry, tasks))
        more = Recall(page.next_page_token.hex()) if page.next_page_token else None
        return Recalled([entry for entry in entries if entry], more)

    async def _entry(self, task: str) -> Entry | None:
        """The place that a task believes it has. Only a task that is broken is passed over."""
        handle = self._deployment.task(task)
        for failures in range(_TRIES):
            try:
                async with self._querying:
                    with unless_missing():
                        waiting: Waiting = await handle.query(
                            "waiting", result_type=Waiting, rpc_timeout=_QUERY_TIMEOUT
                        )
                        return waiting.entry
                    return None
            except (RPCError, WorkflowQueryFailedError) as error:
                if activity.is_worker_shutdown():
                    raise
                problem = error
                await asyncio.sleep(backoff(failures))
        failing = (await handle.describe()).raw_description.pending_workflow_task.attempt > 1
        if isinstance(problem, RPCError) and not failing:
            warn_retrying("find the waiting tasks", problem)
            raise problem
        advice = "once it is fixed, its signals `pause` and `resume` put it back in line"
        log.error("task %s does not answer (%s); %s", task, cause(problem), advice)
        return None
