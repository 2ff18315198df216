"""Having Temporal forget ended tasks, and reading their records before it does."""

import asyncio
import time
from contextlib import suppress

from sluicegate import TaskNotFound
from sluicegate.store.names import TASK_WORKFLOW
from tests.chaos import plan
from tests.chaos.stage import insist

_ROUNDS = 6
"""How often the ended tasks are listed within one retention."""


async def spend_and_forget(stage, retention):
    """Run the first tasks under the shortest retention, and wait until they are gone.

    So whatever `retention` the later tasks have, each rebuild lacks the records of some jobs.
    """
    tasks = [task async for task in stage.client.submit_many(plan.forgotten())]
    await asyncio.gather(*map(wait_for_end, tasks))
    await insist(stage.retain, retention)
    for task in tasks:
        with suppress(TaskNotFound):
            while await insist(task.get):  # noqa: ASYNC110
                await asyncio.sleep(0.3)
        stage.evidence.vanished[task.id] = time.monotonic()


async def wait_for_end(task):
    """The task's final record, or None if it has vanished already."""
    with suppress(TaskNotFound):
        return await insist(task.wait)
    return None


async def keep_records(stage, retention):
    """Put each task's latest final record into the evidence, until this is cancelled."""
    client, read = stage.client, set()
    query = f"WorkflowType = '{TASK_WORKFLOW}' AND ExecutionStatus != 'Running'"

    async def read_new_ones():
        for run in [run async for run in client.temporal.list_workflows(query)]:
            id = client.deployment.names.task_id(run.id)
            if run.run_id not in read and plan.in_storm(id):
                with suppress(TaskNotFound):
                    if (record := await client.get(id)).status.final:
                        stage.evidence.records[id] = record
                read.add(run.run_id)

    while True:
        await asyncio.sleep(retention / _ROUNDS)
        await insist(read_new_ones)
