"""Webhooks are signed, come at least once, and wait for no other receiver."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from unittest.mock import AsyncMock, patch

import pytest
from standardwebhooks import Webhook

from sluicegate import Alert, Config, ConfigError, Record
from sluicegate.activities.webhooks import attention, load_webhooks, task_ended
from sluicegate.model.under_test import isolated
from sluicegate.recovery.restart import Restarter
from sluicegate.store.queries import with_prefix
from sluicegate.testing import Fault, until
from tests.faults.test_rebuilding import reset
from tests.handlers.stub import Answer, Stub
from tests.tasks import acme, alerts, all_succeed, delete, submit, waits_for

SECRET = "whsec_c2VjcmV0LXRoYXQtaXMtbG9uZy1lbm91Z2g="


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    with Stub(dict.fromkeys(["POST /up", "POST /down", "POST /hangs"], Answer())) as server:
        server.hook = lambda path, event="task.ended": {
            "url": f"{server.url}/{path}",
            "secret_env": "HOOK_SECRET",
            "events": [event],
        }
        server.events = lambda path: [
            Webhook(SECRET).verify(each.content, dict(each.headers))
            for each in list(server.requests)
            if each.target == f"/{path}"
        ]
        yield server


async def test_each_receiver_hears_of_each_end_whatever_the_others_do(deploy, provider, receiver):
    over = threading.Event()
    receiver.routes |= {"POST /down": Answer(status=503), "POST /hangs": lambda _: over.wait(60)}
    hooks = {name: receiver.hook(name) for name in ("up", "down", "hangs")}
    client = await deploy(acme(provider) | {"webhooks": hooks})
    await all_succeed([await submit(client, id, tenant="acme") for id in ("a", "erased")])
    await waits_for(client, await submit(client, "b", delay="1h"), "delayed")
    await client.deployment.task("b").terminate()

    await until(lambda: len(receiver.events("up")) == 3)
    over.set()
    for event in receiver.events("up"):
        assert (event["type"], event["omitted"]) == ("task.ended", [])
        assert Record(**event["data"]) == await client.get(event["data"]["id"])

    await client.erase("erased")
    await delete(client, client.deployment.task("a"))  # as retention does
    [alert] = await alerts(client, "delivery")
    assert "webhook down" in alert.text
    events = client.temporal.list_workflows(with_prefix(client.deployment.names.events_of("a")))
    history = await client.deployment.handle(await anext(events)).fetch_history()
    tries = (each.activity_task_scheduled_event_attributes for each in history.events)
    assert max(each.schedule_to_close_timeout.seconds for each in tries) == 3 * 86400
    failed, receiver.routes["POST /down"] = len(receiver.events("down")), Answer()
    await alerts(client)

    def heard():
        return {event["data"]["id"] for event in receiver.events("down")[failed:]}

    await until(lambda: heard() >= {"a", "b"})
    assert heard() == {"a", "b"}
    assert len({each.headers["webhook-id"] for each in receiver.requests}) == 3
    assert len(receiver.events("up")) == 3


async def test_attention_is_told_once_as_it_starts_and_as_it_ends(deploy, provider, receiver):
    config = acme(provider) | {"webhooks": {"oncall": receiver.hook("up", "attention")}}
    client, _ = await deploy(config), await deploy(config)
    provider.on_poll.always(Fault.ended())
    for task in [await submit(client, f"bad-{n}") for n in range(5)]:
        await task.wait()
    await until(lambda: receiver.requests)

    provider.calm()
    await all_succeed([await submit(client, f"good-{n}") for n in range(5)])
    await until(lambda: len(receiver.requests) > 1)

    started, ended = receiver.events("up")
    assert started["text"].startswith("Needs attention: `5 of the last 5 jobs of handler ocr")
    assert ended["data"] == started["data"] | {"state": "ended"}


async def test_an_alert_ends_although_its_kind_is_too_many_to_list(deploy, provider, receiver):
    config = acme(provider) | {"webhooks": {"oncall": receiver.hook("up", "attention")}}
    client = await deploy(config | {"tenants": {"*": {"quota": 0}}})
    for tenant in "abcdefgh":
        await submit(client, tenant, tenant=tenant)

    def told(state):
        events = (event["data"] for event in receiver.events("up"))
        return {each["tenant"] for each in events if each["state"] == state}

    await until(lambda: told("started") >= {*"abcde", None})
    await client.cancel("a")

    await until(lambda: told("ended") and "f" in told("started"))
    assert told("ended") == {"a"}


async def test_a_status_that_cannot_be_read_is_told_and_ends_no_alert(deploy, provider, receiver):
    config = acme(provider) | {"webhooks": {"oncall": receiver.hook("up", "attention")}}
    client = await deploy(config)
    await client.pause("acme")
    await until(lambda: receiver.requests)

    with patch.object(Restarter, "start_admission", AsyncMock()):
        await reset(client, client.deployment.admission("acme"))
        await until(lambda: len(receiver.requests) > 1)

    told = [(event["data"]["kind"], event["data"]["state"]) for event in receiver.events("up")]
    assert told == [("paused", "started"), ("no_worker", "started")]


async def test_a_receiver_may_answer_at_any_length(receiver):
    receiver.routes["POST /up"] = Answer(bytes(2**21))
    [webhook] = load_webhooks(Config.parse({"webhooks": {"x": receiver.hook("up")}})).values()
    async with webhook.http:
        await webhook.send("id", "{}")
    assert len(receiver.events("up")) == 1


async def test_serve_raises_the_alarm_when_no_worker_runs(
    deploy, provider, receiver, config_file, temporal_server
):
    config = acme(provider) | {"webhooks": {"oncall": receiver.hook("up", "attention")}}
    command = [sys.executable, "-m", "sluicegate", "serve", "--port=0", "-c", config_file(config)]
    env = os.environ | {"TEMPORAL_ADDRESS": temporal_server.address}
    with subprocess.Popen(command, env=env) as serve:  # noqa: ASYNC220
        try:
            await until(lambda: receiver.requests, interval=0.5)
            await deploy(config)
            await until(lambda: len(receiver.requests) > 1, interval=0.5)
        finally:
            serve.terminate()
    told = [(event["data"]["kind"], event["data"]["state"]) for event in receiver.events("up")]
    assert (told, serve.returncode) == ([("no_worker", "started"), ("no_worker", "ended")], 0)


@pytest.mark.slow
async def test_the_wait_for_a_turn_is_not_counted_against_a_slow_receiver(receiver):
    receiver.routes["POST /up"] = lambda _: time.sleep(8) or Answer()
    [webhook] = load_webhooks(Config.parse({"webhooks": {"x": receiver.hook("up")}})).values()

    async with webhook.http:  # One more than are sent at once, so the last ends after 16 s.
        await asyncio.gather(*(webhook.send(str(n), "{}") for n in range(51)))

    assert len(receiver.events("up")) == 51


def test_users_text_stays_text_in_a_chat():
    name = "<!channel> @everyone `*x*` [a](http://b)\n&"
    body = json.loads(attention(Alert.of("refused", f"Tenant {name}", detail="secret"), "started"))
    quoted = "`Tenant &lt;!channel&gt; @\u200beveryone '*x*' [a](http://b)'&amp;`"
    assert (body["text"], "secret" in str(body)) == (f"Needs attention: {quoted}", False)


def test_a_large_body_says_what_it_leaves_out():
    fields = {"id": "x", "handler": "ocr", "created_at": "2030-01-01T00:00Z"}
    body = task_ended(Record(**fields, params={"a": "é" * 20_000}, result="é" * 20_000))
    assert (json.loads(body)["omitted"], len(body.encode()) < 2**16) == (["params"], True)
    assert json.loads(body)["data"]["result"] == "é" * 20_000


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ({}, "either url or url_env"),
        ({"url": "app.example/hooks"}, "not an http"),
        ({"url_env": "UNSET_VARIABLE"}, "UNSET_VARIABLE, which is not set"),
        ({"url": "https://a.example", "events": ["task.end"]}, "'task.ended' or 'attention'"),
        ({"url": "https://a.example", "secret_env": "BAD_SECRET"}, "must hold base64"),
    ],
)
def test_a_wrong_table_is_named(table, problem, monkeypatch):
    monkeypatch.setenv("BAD_SECRET", "!!!")
    with pytest.raises(ConfigError, match=problem):
        load_webhooks(Config.parse({"webhooks": {"x": table}}))


def test_a_tests_deployment_reaches_no_real_webhook_or_bucket():
    hooks = {"real": {"url": "https://app.example"}, "own": {"url": "http://127.0.0.1:9/"}}
    config = isolated(Config.parse({"webhooks": hooks, "storage": "s3://real"}), "test")
    assert (list(config.webhooks), config.storage) == (["own"], Config().storage)
