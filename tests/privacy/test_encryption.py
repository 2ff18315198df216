"""What encryption keeps out of Temporal's database."""

import logging
import os

import pytest
from temporalio.api.common.v1 import Payload

from sluicegate import ConfigError, Status
from sluicegate.store.encryption import Encryption, new_key
from sluicegate.testing import Fault, until
from tests.privacy.support import in_database
from tests.tasks import acme, submit

PLACES = ["params", "metadata", "result", "large", "failure", "refusal", "pause"]
MARKERS = {place: f"marker-in-{place}" for place in PLACES}


@pytest.mark.parametrize("encrypted", [True, False])
async def test_markers_are_in_the_database_unless_it_is_encrypted(
    private_server, provider, keys, tmp_path, caplog, encrypted
):
    caplog.set_level(logging.INFO)
    config = keys(acme(provider), "a") if encrypted else acme(provider)
    client = await private_server.deploy(config)
    large = {"text": MARKERS["large"] + "." * 1_200_000}
    endings = {
        "small": {"state": "done", "output": MARKERS["result"]},
        "large": {"state": "done", "output": large},
        "failed": {"state": "error", "message": MARKERS["failure"]},
    }
    provider.on_poll.rule = lambda poll: Fault.answer(endings[poll.params["name"]])
    provider.on_submit.inject(Fault.answer({"message": MARKERS["refusal"]}, 429))
    given = {"params": {"text": MARKERS["params"]}, "metadata": {"text": MARKERS["metadata"]}}

    small, big, failed = [await (await submit(client, id, **given)).wait() for id in endings]
    await client.pause("acme", reason=MARKERS["pause"])
    await client.deployment.admission("acme").signal("end_run")
    await until(lambda: client.changes())

    assert (small.result, small.metadata, big.result) == (
        MARKERS["result"],
        given["metadata"],
        large,
    )
    assert (failed.status, failed.error.message) == (Status.FAILED, MARKERS["failure"])
    found = in_database(tmp_path / "server", MARKERS.values())
    assert found == (set() if encrypted else set(MARKERS.values()))
    assert "submit throttled" in caplog.text
    assert ("marker-in" in caplog.text) != encrypted


async def test_the_largest_payload_grows_by_little():
    payload = Payload(metadata={"encoding": b"binary/plain"}, data=os.urandom(2_000_000))
    codec = Encryption(new_key(), "KEYS")

    [sealed] = await codec.encode([payload])

    assert sealed.ByteSize() < payload.ByteSize() + 150
    assert await codec.decode([sealed]) == [payload]


async def test_altered_data_is_refused():
    codec = Encryption(new_key(), "KEYS")
    [sealed] = await codec.encode([Payload(data=b"secret")])
    sealed.data = sealed.data[:30] + bytes([sealed.data[30] ^ 1]) + sealed.data[31:]

    with pytest.raises(ConfigError, match="has been altered"):
        await codec.decode([sealed])


@pytest.mark.parametrize(
    "value", ["hunter2", "none", "{key},", "{key},none", "{key} {key}", "{key}é", "{key}{key}"]
)
def test_a_bad_list_of_keys_is_refused_without_being_shown(value):
    key = new_key()
    with pytest.raises(ConfigError, match=r"entry \d of KEYS is not a key") as refusal:
        Encryption(value.format(key=key), "KEYS")

    assert key not in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


async def test_commands_work_with_a_key_from_keygen(cli, serve, provider, monkeypatch):
    monkeypatch.setenv("KEYS", (await cli("keygen")).out)
    client = await serve(acme(provider) | {"encryption_keys_env": "KEYS"})

    submitted = await cli("submit", "ocr", '{"name": "private"}', "--id", "x", "--wait", "--json")

    assert submitted.json["result"] == {"name": "private"}
    assert [task["id"] for task in await until(lambda: listed(cli))] == ["x"]
    for command in (["status"], ["usage"], ["pause", "acme"], ["changes"], ["why", "x"]):
        assert (await cli(*command)).status == 0
    assert "writes with key" in (await cli("check")).out
    history = await client.deployment.task("x").fetch_history()
    assert b"private" not in b"".join(event.SerializeToString() for event in history.events)


async def listed(cli):
    return (await cli("list", "--json")).lines


@pytest.mark.slow
async def test_run_encrypts_on_a_server_of_its_own(cli, config_file, provider, keys, tmp_path):
    config_file(keys(acme(provider), "a"))
    (tmp_path / "rows.jsonl").write_text('{"text": "marker-in-a-row"}\n')

    outcome = await cli("run", "ocr", "--file", "rows.jsonl", "--out", "out.jsonl", "--yes")

    assert outcome.status == 0, outcome.err
    assert "marker-in-a-row" in (tmp_path / "out.jsonl").read_text()
    markers = ["marker-in-a-row", "SluicegateTask"]
    assert in_database(tmp_path / ".sluicegate", markers) == {"SluicegateTask"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encryption_keys_env": "NO_SUCH_KEYS"}, "NO_SUCH_KEYS is not set"),
        ({"data_converter": "json:dumps"}, "not a temporalio.converter.DataConverter"),
        ({"data_converter": "json:dumps", "encryption_keys_env": "KEYS"}, "not both"),
        ({"encryption_keys_env": "abc-DEF_123="}, "encryption_keys_env: String should match"),
    ],
)
@pytest.mark.parametrize("command", ["check", "status", "worker", "dev"])
async def test_bad_settings_are_refused_before_any_server_is_needed(
    cli, config_file, provider, no_server, settings, message, command
):
    config_file(acme(provider) | settings)

    outcome = await cli(command)

    assert (outcome.status, message in outcome.err) == (2, True), outcome.err
