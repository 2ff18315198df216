"""An application's tests, which test_plugin.py runs beside a real deployment's settings."""

import asyncio
import os
import sys
from pathlib import Path

import pytest

import sluicegate
from sluicegate import Client, Config, ConfigError, Status
from sluicegate.testing import until

SCRIPT = """
from sluicegate import BlockingClient
with BlockingClient.connect() as client:
    client.submit("ocr", {"name": "subprocess"}, id="subprocess")
"""


async def follow_up(record):
    if record.id == "first":
        await (await Client.connect()).submit("ocr", {"name": "on-final"}, id="on-final")


async def every_client_reaches(deploy, provider):
    config = {"handlers": {"ocr": provider.handler()}, "on_final": f"{__name__}:follow_up"}
    client = await deploy(config)

    await client.submit("ocr", {"name": "first"}, id="first")
    named = await Client.connect(os.environ["TEMPORAL_ADDRESS"], config="sluicegate.toml")
    await named.submit("ocr", {"name": "by-address"}, id="by-address")
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", SCRIPT)
    assert await process.wait() == 0

    await until(lambda: len(provider.log.jobs) == 4, timeout=30)
    for id in ("on-final", "by-address", "subprocess"):
        assert (await client.task(id).wait()).status == Status.SUCCEEDED


@pytest.mark.asyncio
async def test_with_deploy(deploy, provider):
    await every_client_reaches(deploy, provider)


@pytest.mark.asyncio
async def test_with_time_skipping(time_skipping, provider):
    await every_client_reaches(time_skipping.deploy, provider)


@pytest.mark.asyncio
async def test_without_a_deployment():
    with pytest.raises(ConfigError, match="may be a real deployment"):
        await Client.connect()


@pytest.mark.asyncio
async def test_map_leaves_the_developers_own_server_and_batches_alone(
    deploy, provider, monkeypatch
):
    monkeypatch.delenv("TEMPORAL_ADDRESS")
    config = Config.parse({"handlers": {"ocr": provider.handler()}})
    await deploy(config)

    [row] = await asyncio.to_thread(sluicegate.map, "ocr", [{"name": "mapped"}], config=config)

    assert row["status"] == "SUCCEEDED"
    assert [path.name for path in Path(".sluicegate").iterdir()] == ["files"]


def test_map_without_a_deployment(monkeypatch):
    monkeypatch.delenv("TEMPORAL_ADDRESS")
    with pytest.raises(ConfigError, match="may hold real tasks"):
        sluicegate.map("ocr", [{}])


@pytest.mark.asyncio
async def test_a_server_that_the_test_has_started_is_reached_as_asked(temporal_server):
    client = await Client.connect(temporal_server.address, config=Config(task_queue="its-own"))
    assert client.temporal.service_client.config.target_host == temporal_server.address
    assert client.config.task_queue == "its-own"
