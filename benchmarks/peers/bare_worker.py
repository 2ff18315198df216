"""The least that runs a job on Temporal. Its one argument holds `serve`'s, as JSON.

Its worker and its HTTP clients are set up as Sluicegate's are. It keeps the SDK's eager activities,
since doing without them is part of what Sluicegate's promises cost.
"""

import asyncio
import gc
import json
import random
import sys
from datetime import timedelta
from functools import partial

import httpx
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from sluicegate.handlers.connections import http_client

QUEUE = "bare"
LIMITED_QUEUE = "limited"
_TIMEOUT = timedelta(minutes=1)


@workflow.defn
class Bare:
    @workflow.run
    async def run(self, name: str, submit_queue: str) -> None:
        job = await workflow.execute_activity(
            "submit", name, task_queue=submit_queue, start_to_close_timeout=_TIMEOUT
        )
        await workflow.execute_activity("track", job, start_to_close_timeout=_TIMEOUT)


async def serve(address: str, url: str, poll_wait: float, rate: int | None) -> None:
    submits = http_client(timeout=60, limits=httpx.Limits(max_connections=None, keepalive_expiry=1))
    polls = http_client(timeout=60, limits=httpx.Limits(max_connections=None))
    polls_at_once = asyncio.Semaphore(32)

    @activity.defn
    async def submit(name: str) -> str:
        return str((await submits.post(f"{url}/jobs", json={"name": name})).json()["id"])

    @activity.defn
    async def track(job: str) -> None:
        while True:
            await asyncio.sleep(poll_wait * random.uniform(0.9, 1.1))
            async with polls_at_once:
                if (await polls.get(f"{url}/jobs/{job}")).json()["state"] == "done":
                    return

    worker = partial(
        Worker,
        await Client.connect(address),
        build_id="bare",
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_workflow_tasks=40,
        max_concurrent_activities=50_000,
    )
    workers = [worker(task_queue=QUEUE, workflows=[Bare], activities=[submit, track])]
    if rate:
        # A queue apart, or polls would count against the limit.
        workers.append(
            worker(
                task_queue=LIMITED_QUEUE,
                activities=[submit],
                max_task_queue_activities_per_second=rate,
            )
        )
    print("ready", flush=True)
    await asyncio.gather(*(each.run() for each in workers))


if __name__ == "__main__":
    gc.freeze()  # as the `sluicegate` command does
    asyncio.run(serve(**json.loads(sys.argv[1])))
