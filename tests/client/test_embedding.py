"""Sluicegate inside an application: workflows, codecs and code without a loop."""

import asyncio
import dataclasses

import pytest
import temporalio.client
import temporalio.converter
import temporalio.worker
from temporalio import workflow
from temporalio.api.common.v1 import Payload

from sluicegate import BlockingClient, Client, Status, TaskNotFound, Worker
from sluicegate.testing import Fault, until
from sluicegate.workflows import run_task
from tests.tasks import acme, submit


@workflow.defn(sandboxed=False)
class Invoice:
    @workflow.run
    async def run(self, queue: str) -> list:
        records = [
            await run_task("ocr", {"name": "good"}, id="good", tenant="t", task_queue=queue),
            await run_task("ocr", {"fail": True}, task_queue=queue),
            await run_task("orc", {}, task_queue=queue),
        ]
        return [[r.status, r.result, r.error and r.error.code] for r in records]


async def test_a_users_workflow_runs_a_task_in_one_call(deploy, provider):
    client = await deploy(acme(provider))
    queue = client.config.task_queue
    async with temporalio.worker.Worker(
        client.temporal, task_queue=f"app-{queue}", workflows=[Invoice]
    ):
        records = await client.temporal.execute_workflow(
            Invoice.run, queue, id=f"invoice-{queue}", task_queue=f"app-{queue}"
        )

    assert records == [
        ["SUCCEEDED", {"name": "good"}, None],
        ["FAILED", None, "job_failed"],
        ["FAILED", None, "invalid_request"],
    ]
    assert (await client.get("good")).tenant == "t"


class Scrambler(temporalio.converter.PayloadCodec):
    async def encode(self, payloads):
        metadata = {"encoding": b"binary/scrambled"}
        return [Payload(metadata=metadata, data=p.SerializeToString()[::-1]) for p in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(payload.data[::-1]) for payload in payloads]


async def test_a_users_own_client_with_its_codec(deploy, provider, temporal_server):
    converter = dataclasses.replace(temporalio.converter.default(), payload_codec=Scrambler())
    temporal = await temporalio.client.Client.connect(
        temporal_server.address, data_converter=converter
    )
    client = Client(temporal, (await deploy(acme(provider), worker=False)).config)
    async with Worker(client):
        await client.deployment.admission("acme").terminate()
        params = {"text": "confidential", "result_bytes": 1_500_000}
        record = await (await submit(client, "x", tenant="t", params=params)).wait()

    assert record.result == provider.result_of(provider.log.jobs[0])
    assert [task.id async for task in client.list()] == ["x"]
    history = await client.deployment.task("x").fetch_history()
    stored = b"".join(event.SerializeToString() for event in history.events)
    assert b"confidential" not in stored
    assert b"confidential"[::-1] in stored


async def test_the_blocking_client_has_the_same_methods(deploy, provider, temporal_server):
    config = (await deploy(acme(provider))).config

    def script():
        with BlockingClient.connect(temporal_server.address, config=config) as client:
            view = client.for_tenant("t")
            record = view.submit("ocr", {"name": "x"}, id="1").wait()
            return (
                record.status,
                [task.id for task in view.list()],
                client.status().providers[0].name,
            )

    assert await asyncio.to_thread(script) == (Status.SUCCEEDED, ["1"], "acme")


@workflow.defn(sandboxed=False)
class Reminder:
    @workflow.run
    async def run(self, queue: str) -> list:
        records = await asyncio.gather(
            *(run_task("ocr", {}, id=id, delay="1h", task_queue=queue) for id in "ab")
        )
        return [[r.id, r.status, r.error.code] for r in records]


async def test_a_users_workflow_goes_on_when_somebody_else_ends_its_task(deploy, provider):
    client = await deploy(acme(provider))
    queue = client.config.task_queue

    async def started():
        return await client.count() == 2

    async with temporalio.worker.Worker(
        client.temporal, task_queue=f"app-{queue}", workflows=[Reminder]
    ):
        caller = await client.temporal.start_workflow(
            Reminder.run, queue, id=f"reminder-{queue}", task_queue=f"app-{queue}"
        )
        await until(started)
        await client.cancel("a")
        await client.deployment.task("b").terminate()

        assert await caller.result() == [
            ["a", "CANCELED", "canceled"],
            ["b", "CANCELED", "terminated"],
        ]


async def test_a_worker_runs_until_it_is_cancelled_and_a_tenant_retries_its_own_task(
    deploy, provider
):
    client = await deploy(acme(provider), worker=False)
    view = client.for_tenant("ann")
    provider.on_submit.inject(Fault.error(400))
    serving = asyncio.create_task(Worker(client).run())
    try:
        assert (await (await view.submit("ocr", {}, id="x")).wait()).status == Status.FAILED
        with pytest.raises(TaskNotFound):
            await client.for_tenant("bob").retry("x")
        record = await (await view.retry("x")).wait()
    finally:
        serving.cancel()
        await asyncio.wait([serving])

    assert (record.id, record.status, len(provider.log.jobs)) == ("x", Status.SUCCEEDED, 1)
    assert serving.cancelled()
