"""A converter of one's own, with a codec that uses the serialization context."""

import pytest
import temporalio.client

from sluicegate import Client, ConfigError, Status
from sluicegate.store.missing import describe
from sluicegate.testing import Fault, until
from tests.privacy import bound_codec
from tests.tasks import acme, all_succeed, nothing_is_held, reaches, submit

OWN = {"data_converter": "tests.privacy.bound_codec:converter"}


@pytest.fixture(autouse=True)
def _every_payload_is_read_in_its_context():
    bound_codec.mismatches.clear()
    yield
    assert bound_codec.mismatches == []


async def test_histories_heartbeats_and_replays_are_read(deploy, make_provider, caplog):
    provider = make_provider(job_seconds=None, findable=True)
    client = await deploy(acme(provider, concurrency=1) | OWN)
    provider.on_submit.inject(Fault.dropped())
    found = await submit(client, "found", tenant="t")
    await reaches(found, Status.RUNNING)
    queued = await submit(client, "queued", params={"seconds": 0, "result_bytes": 1_200_000})

    for singleton in (client.deployment.admission("acme"), client.deployment.ledger):
        await singleton.terminate()
    await client.deployment.task("found").terminate()
    assert (await found.get()).job_id == "j1"
    await client.retry("found")
    await client.resume("acme")
    await reaches(found, Status.RUNNING)
    provider.finish()

    await all_succeed([found, queued])
    await nothing_is_held(client)
    assert provider.log.names == ["found", "queued"]
    assert (await client.usage())[0].usage == {"tasks": 2}
    assert "does not replay" not in caplog.text
    await client.erase("found")


async def test_a_failures_message_goes_through_the_codec(deploy, provider):
    client = await deploy(acme(provider) | OWN)

    record = await (await submit(client, "x", params={"fail": True})).wait()

    history = await client.deployment.task("x").fetch_history()
    stored = b"".join(event.SerializeToString() for event in history.events)
    assert record.error.message.encode() not in stored
    assert record.error.message.encode()[::-1] in stored


async def test_commands_use_it_and_refuse_without_it(cli, serve, config_file, provider):
    client = await serve(acme(provider) | OWN)
    assert (await cli("submit", "ocr", "{}", "--id", "x", "--wait")).status == 0
    # Release 0.1 kept no record of the keys, so the ledger has to show that there is a codec.
    record = await client.temporal.get_workflow_handle(client.deployment.names.keys).describe()
    await client.deployment.delete(record.id, record.run_id)
    await until(lambda: is_gone(client, record.id))
    assert (await cli("resume", "acme")).status == 0
    config_file(acme(provider))

    for command in (["pause", "acme"], ["submit", "ocr", "{}", "--id", "y"]):
        outcome = await cli(*command)
        assert (outcome.status, "binary/bound" in outcome.err) == (2, True)

    assert (await client.status()).providers[0].pause is None
    assert await is_gone(client, client.deployment.names.task("y"))


async def is_gone(client, id):
    return await describe(client.temporal.get_workflow_handle(id)) is None


async def test_a_connections_own_codec_is_not_replaced(deploy, provider, keys, temporal_server):
    config = (await deploy(keys(acme(provider), "a"), worker=False)).config
    temporal = await temporalio.client.Client.connect(
        temporal_server.address, data_converter=bound_codec.converter
    )

    with pytest.raises(ConfigError, match="a codec of its own"):
        Client(temporal, config)
