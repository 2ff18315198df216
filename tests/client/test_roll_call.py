"""Telling a worker that has gone from one that is slow to answer."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from sluicegate import Worker
from sluicegate.client.connection import NoWorker
from sluicegate.store.names import PAGE_WORKFLOW
from sluicegate.store.roll_call import nobody_answers
from sluicegate.testing import until
from tests.tasks import acme


async def test_a_worker_whose_python_is_held_up_still_answers(deploy, provider):
    """SIGSTOP is no model of this: it stops the SDK too, which then has one poll open at most."""
    client = await deploy(acme(provider))
    queue = client.deployment.names.admission_queue

    async def call_behind_other_work():
        other = await deploy(acme(provider), worker=False)
        for n in range(3):
            await other.temporal.start_workflow(
                PAGE_WORKFLOW, args=[b"", False], id=f"{queue}/{n}", task_queue=queue
            )
        return await nobody_answers(other.deployment)

    # Waiting for the thread blocks the worker's event loop.
    with ThreadPoolExecutor() as thread:
        assert not thread.submit(asyncio.run, call_behind_other_work()).result()


async def test_only_the_last_workers_end_means_no_worker(deploy, spawn_worker, provider):
    first = await spawn_worker(acme(provider))
    client = await deploy(acme(provider), worker=False)

    async with Worker(client):
        first.kill()
        # The question waits some seconds for the dead worker before it reaches the idle one.
        assert [each.name for each in (await client.status()).providers] == ["acme"]

    # Temporal lists both as pollers for minutes yet.
    await until(lambda: nobody_answers(client.deployment))
    with pytest.raises(NoWorker):
        await client.limit_budget("30 tasks/month", tenant="t")  # which retries its update
