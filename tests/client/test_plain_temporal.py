"""Tasks and providers, driven by the `temporal` program alone."""

import asyncio
import json

import pytest
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError

from sluicegate import Status, Worker
from sluicegate.embedded import find_program
from sluicegate.testing import Fault, until
from tests.tasks import acme, reaches, status_of, submit, waits_for


async def test_the_temporal_cli_starts_pauses_and_cancels(deploy, provider, temporal_server):
    client = await deploy(acme(provider))
    queue = client.config.task_queue

    async def temporal(command, id, *args):
        process = await asyncio.create_subprocess_exec(
            *(find_program("temporal"), "workflow", command, "--address", temporal_server.address),
            *("--workflow-id", f"{queue}/{id}", *args),
        )
        assert await process.wait() == 0

    async def start(id):
        request = json.dumps({"handler": "ocr", "params": {"name": id}, "tenant": "t1"})
        options = "--type", "SluicegateTask", "--task-queue", queue, "--input", request
        await temporal("start", f"task/{id}", *options)
        return client.task(id)

    await temporal("signal", "admission/acme", "--name", "pause")
    kept, dropped = await start("kept"), await start("dropped")
    await waits_for(client, dropped, "provider_paused")
    await temporal("cancel", "task/dropped")
    assert (await dropped.wait()).status == Status.CANCELED
    assert (await status_of(client)).pause.by == "a signal"
    await temporal("signal", "admission/acme", "--name", "resume")

    record = await kept.wait()
    assert (record.status, record.tenant, record.provider) == (Status.SUCCEEDED, "t1", "acme")
    assert provider.log.names == ["kept"]
    runs = [await client.deployment.task(id).describe() for id in ("kept", "dropped")]
    assert [run.status for run in runs] == [
        WorkflowExecutionStatus.COMPLETED,
        WorkflowExecutionStatus.CANCELED,
    ]


async def test_starting_an_id_again_takes_over_its_job_or_its_result(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider))
    queue = client.config.task_queue

    async def start(name):
        request = {"handler": "ocr", "params": {"name": name}}
        options = {"id": f"{queue}/task/x", "task_queue": queue}
        return await client.temporal.start_workflow("SluicegateTask", request, **options)

    first = await start("x")
    await reaches(client.task("x"), Status.RUNNING)
    await first.terminate()
    second = await start("x")
    await reaches(client.task("x"), Status.RUNNING)
    provider.job_seconds = 0
    provider.finish()
    results = [await second.result(), await (await start("x")).result()]

    assert [(each["job_id"], each["result"]) for each in results] == [("j1", {"name": "x"})] * 2

    async def listed_once():
        return [task.status async for task in client.list()] == [Status.SUCCEEDED]

    await until(listed_once)
    assert (await (await start("other")).result())["result"] == {"name": "other"}
    assert provider.log.names == ["x", "other"]


async def test_a_worker_without_the_handler_knows_an_id_that_is_started_again(deploy, provider):
    config = acme(provider)
    client = await deploy(config, worker=False)
    queue, request = client.config.task_queue, {"handler": "ocr", "params": {"name": "x"}}
    options = {"id": f"{queue}/task/x", "task_queue": queue}
    async with Worker(client):
        await client.temporal.execute_workflow("SluicegateTask", request, **options)

    await deploy(config | {"handlers": {"other": config["handlers"]["ocr"]}})
    again = await client.temporal.start_workflow("SluicegateTask", request, **options)
    await waits_for(client, client.task("x"), "no_worker")
    await deploy(config)

    assert (await again.result())["job_id"] == "j1"
    assert provider.log.names == ["x"]


async def test_a_bad_task_fails_with_its_cause(deploy, provider):
    client = await deploy(acme(provider))
    queue = client.config.task_queue
    cases = [
        ([{"handler": "orc"}], "unknown handler 'orc'"),
        ([{"handler": "ocr", "provider": "acne"}], "unknown provider 'acne'"),
        ([{"handler": "ocr", "dealy": 5}], "dealy: unknown key"),
        ([{"handler": "ocr", "delay": "soon"}], "'soon' is not a duration"),
        ([{"handler": "ocr", "delay": 9, "timeout": 5}], "leaves nothing of the timeout"),
        ([{"handler": "ocr", "params": [1]}], "params"),
        (["ocr"], "input is not valid"),
        ([], "input is not valid"),
        ([{"handler": "ocr"}, {"handler": "ocr"}, 3], "one input"),
    ]
    for n, (args, cause) in enumerate(cases):
        with pytest.raises(WorkflowFailureError) as failure:
            await client.temporal.execute_workflow(
                "SluicegateTask", args=args, id=f"{queue}/task/{n}", task_queue=queue
            )
        record = await client.get(str(n))
        assert failure.value.cause.type == record.status == "FAILED"
        assert cause in failure.value.cause.message
        assert cause in record.error.message
    with pytest.raises(WorkflowFailureError) as failure:
        await client.temporal.execute_workflow(
            "SluicegateTask", {"handler": "ocr"}, id=f"my-{queue}", task_queue=queue
        )
    assert f"must be '{queue}/task/'" in failure.value.cause.message
    assert provider.log.submits == []


async def test_a_failure_has_the_status_as_its_type(deploy, provider):
    client = await deploy(acme(provider))
    provider.on_submit.inject(Fault.dropped())
    await submit(client, "x")

    with pytest.raises(WorkflowFailureError) as failure:
        await client.deployment.task("x").result()

    assert failure.value.cause.type == "SUBMIT_UNKNOWN"
