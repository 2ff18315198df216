"""Bulk changes keep to the pace of workers that are slow, and do not wait for absent ones."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from temporalio.worker import Worker as TemporalWorker

from sluicegate import TaskSpec, Worker
from sluicegate.cli import render
from sluicegate.client import connection
from sluicegate.client.pressure import BackPressure
from sluicegate.store.registration import register_search_attributes
from sluicegate.testing import until
from sluicegate.worker import ADMISSION_WORKFLOWS, RUNNER
from sluicegate.workflows.page import PageWorkflow
from tests.tasks import acme, all_succeed, answered


@asynccontextmanager
async def busy_worker(client):
    """As a worker with no slot free for tasks: it serves admission's queue, and takes no task."""
    async with TemporalWorker(
        client.deployment.temporal,
        task_queue=client.deployment.names.admission_queue,
        workflows=[*ADMISSION_WORKFLOWS, PageWorkflow],
        workflow_runner=RUNNER,
        build_id="busy",
    ):
        yield


@pytest.fixture
def roll_calls(monkeypatch):
    """For each roll call from now on, whether a worker answered."""
    answers, nobody_answers = [], connection.nobody_answers

    async def recording(deployment):
        answers.append(not await nobody_answers(deployment))
        return not answers[-1]

    monkeypatch.setattr(connection, "nobody_answers", recording)
    return answers


def importing(client, count, tasks):
    async def run():
        async for task in client.submit_many(TaskSpec(handler="ocr") for _ in range(count)):
            tasks.append(task)

    return asyncio.create_task(run())


async def test_imports_wait_for_a_busy_worker_with_a_small_lead_each(deploy, provider, roll_calls):
    clients = [await deploy(acme(provider), worker=False) for _ in range(4)]
    tasks = []
    async with busy_worker(clients[0]):
        imports = asyncio.gather(*(importing(client, 12, tasks) for client in clients))
        await until(lambda: imports.done() or sum(roll_calls) >= 2 * len(clients))
        assert len(tasks) == 4 * 8

        await deploy(acme(provider))
        await imports
        await all_succeed(tasks)


async def test_an_import_waits_only_while_a_worker_runs(deploy, provider, roll_calls):
    client = await deploy(acme(provider), worker=False)
    created = client.submit_many(TaskSpec(handler="ocr") for _ in range(1000))
    tasks = [await anext(created) for _ in range(100)]

    async def go_on():
        while len(tasks) < 200:
            tasks.append(await anext(created))

    async with busy_worker(client):
        call = client.temporal.get_workflow_handle(client.deployment.names.roll_call)
        await call.result()
        roll_calls.clear()
        rest = asyncio.create_task(go_on())
        await until(lambda: rest.done() or any(roll_calls))
        assert len(tasks) <= 100 + 15

    await rest


async def test_a_crowded_queue_shortens_the_lead(deploy, provider, roll_calls):
    client = await deploy(acme(provider), worker=False)
    tasks = []
    async with busy_worker(client):
        rest = importing(client, 40, tasks)
        await until(lambda: rest.done() or any(roll_calls))
        first = len(tasks)
        for task in tasks[: first // 2]:
            await client.deployment.task(task.id).terminate()
        await until(lambda: rest.done() or len(tasks) > first)
        roll_calls.clear()
        await until(lambda: rest.done() or any(roll_calls))
        assert (first, len(tasks)) == (8, 9)  # An unchanged lead would have reached 12.

    await rest


async def test_a_task_that_is_gone_is_not_waited_for(deploy, provider):
    pressure = BackPressure((await deploy(acme(provider), worker=False)).deployment)
    for n in range(40):
        await pressure.after(f"erased-{n}")


async def test_an_import_without_a_worker_ends_on_the_time_skipping_server(time_skipping, provider):
    client, tasks = await time_skipping.deploy(acme(provider), worker=False), []
    await register_search_attributes(client.temporal)
    await importing(client, 40, tasks)
    assert len(tasks) == 40


async def test_status_counts_the_tasks_that_no_worker_has_taken_up(deploy, provider):
    client = await deploy(acme(provider), worker=False)
    async with Worker(await deploy(acme(provider), worker=False)):
        assert (await answered(client.status)).waiting_for_worker == 0

    async with busy_worker(client):
        tasks = [await client.submit("ocr") for _ in range(5)]
        status = await answered(client.status, lambda status: status.waiting_for_worker == 5)
        assert status.providers[0].waiting == 0
        assert "none has taken up yet: about 5" in "".join(render.notes(status))

        await deploy(acme(provider))
        await all_succeed(tasks)
        await answered(client.status, lambda status: status.waiting_for_worker == 0)
