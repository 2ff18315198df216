"""A worker that is about to stop must cause no more work that Temporal could hand back to it."""

import asyncio
import threading

from sluicegate.workflows.threads import WorkflowThreads


async def test_a_workflow_task_that_arrives_during_a_stop_runs_only_once_the_polls_have_ended():
    events, ran = [], threading.Event()

    class Worker:
        async def shutdown(self):
            events.append(f"polls ended; the task had run: {ran.is_set()}")
            await asyncio.to_thread(ran.wait)

    with WorkflowThreads() as threads:
        stopping = asyncio.create_task(threads.stop([Worker()]))
        await asyncio.sleep(0)
        threads.submit(ran.set)
        await stopping

    assert events == ["polls ended; the task had run: False"]
