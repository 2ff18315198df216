"""Promise 11: parameters must be storable, and credentials are never stored."""

import io
import logging
from collections import Counter
from pathlib import Path
from typing import Any

import httpx
import pytest
from pydantic import BaseModel, SecretStr

from sluicegate import (
    Config,
    ConfigError,
    Failed,
    Handler,
    InvalidTask,
    NotSent,
    Running,
    Status,
    Submitted,
    Succeeded,
    TaskNotFound,
)
from sluicegate.handlers.catalog import Catalog
from sluicegate.testing import until
from tests.tasks import acme, all_succeed, outcomes, submit

KEY = "sk-planted/0123456789+abcdef"


class Params(BaseModel):
    name: str = ""
    pages: int = 1
    anything: Any = None
    path: Path | None = None
    token: SecretStr | None = None


class Echo(Handler[Params]):
    key = "echo"

    async def submit(self, params, ctx):
        return Succeeded(params.name)

    async def poll(self, job, ctx):
        raise AssertionError


def looped():
    items = []
    items.append(items)
    return items


REFUSED = {
    "wrong type": ({"pages": "many"}, r"params\.pages: .*integer"),
    "bytes": ({"name": b"%PDF"}, r"params\.name is bytes.*upload it and pass a URL"),
    "nested": ({"anything": {"a": [1, b""]}}, r"params\.anything\.a\[1\] is bytes"),
    "in a model": (Params(anything=bytearray(1)), r"params\.anything is bytes"),
    "file": ({"anything": io.BytesIO()}, r"params\.anything is an open file"),
    "stream": ({"anything": iter("ab")}, r"params\.anything is an open file or a stream"),
    "path": ({"anything": Path("a.pdf")}, r"params\.anything is a local path"),
    "text made a path": ({"path": "a.pdf"}, r"params\.path is a local path"),
    "file URL": ({"name": "file:///a.pdf"}, r"params\.name is a local path"),
    "secret": (Params(token="hunter2"), r"params\.token is a secret.*api_key_env"),
    "text made a secret": ({"token": "hunter2"}, r"params\.token is a secret"),
    "client": ({"anything": httpx.Client()}, r"params\.anything is a Client"),
    "large": ({"name": "x" * 300_000}, r"params\.name is larger than 256 KiB"),
    "large in sum": ({"anything": ["x" * 1000] * 300}, r"params\.anything is larger"),
    "not a number": ({"anything": float("nan")}, r"params\.anything is nan"),
    "half a character": ({"name": "\ud800"}, r"params\.name is not valid Unicode"),
    "loop": ({"anything": looped()}, "nested more than"),
}


async def test_unstorable_parameters_are_refused_before_a_task_exists(deploy):
    client = await deploy("", [Echo()], worker=False)
    for params, message in REFUSED.values():
        with pytest.raises(InvalidTask, match=message) as refusal:
            await client.submit("echo", params, id="x")
        assert "hunter2" not in str(refusal.value)
    with pytest.raises(InvalidTask, match=r"metadata\.scan is bytes"):
        await client.submit("echo", id="x", metadata={"scan": b""})

    with pytest.raises(TaskNotFound):
        await client.get("x")


async def test_names_that_are_not_configured_are_refused(deploy, provider):
    client = await deploy(acme(provider, accounts={"main": {}}), worker=False)
    for arguments, message in [
        ({"handler": "orc"}, r"unknown handler 'orc'.*'ocr'"),
        ({"provider": "acne"}, r"unknown provider 'acne'.*'acme'"),
        ({"account": "mian"}, r"unknown account 'mian'.*'main'"),
        ({"tenant": "a\nb"}, "tenant: must be printable"),
        ({"priorty": 1}, "priorty: unknown key"),
    ]:
        with pytest.raises(InvalidTask, match=message):
            await submit(client, "x", **arguments)


@pytest.mark.parametrize("typo", ["acne", "ACME"])
def test_a_misspelled_provider_does_not_run_without_its_limits(provider, typo):
    config = Config.parse(acme(provider, {"provider": typo}, rate="1/s"))
    with pytest.raises(ConfigError, match=f"{typo!r} has no table.*'acme'"):
        Catalog(config)


async def test_each_account_sends_its_own_key(deploy, provider, monkeypatch):
    monkeypatch.setenv("ACME_KEY", "of-the-handler")
    monkeypatch.setenv("MAIN_KEY", "of-the-account")
    accounts = {"*": {}, "main": {"api_key_env": "MAIN_KEY"}}
    client = await deploy(acme(provider, {"api_key_env": "ACME_KEY"}, accounts=accounts))

    await all_succeed([await submit(client, name, account=name) for name in ("main", "other")])

    keys = {(entry.name, entry.api_key) for entry in provider.log.submits + provider.log.polls}
    assert keys == {("main", "of-the-account"), ("other", "of-the-handler")}


class Leaky(Handler[Params]):
    """Puts its key wherever a careless handler or provider might."""

    key = "leaky"
    api_key_env = "PLANTED_KEY"
    poll_interval = "10ms"

    def __init__(self):
        self.seen = set()

    def first(self, *what):
        return what not in self.seen and not self.seen.add(what)

    async def prepare(self, params, ctx):
        if params.name == "result" and self.first("prepare"):
            raise NotSent(f"cannot sign with {ctx.api_key}")
        return Params(name=params.name, anything=f"https://files.example/a?signature={KEY[::-1]}")

    async def submit(self, params, ctx):
        if params.name == "raises":
            raise RuntimeError(httpx.URL("https://api.example/", params={"key": ctx.api_key}))
        if params.name == "rejects":
            return Failed(f"{ctx.api_key} may not read {params.anything}")
        return Submitted("j", state={"key": ctx.api_key}, provider_status=ctx.api_key)

    async def poll(self, job, ctx):
        if self.first("error"):
            raise RuntimeError(ctx.api_key)
        if self.first("running"):
            return Running(state={"key": ctx.api_key}, provider_status=ctx.api_key)
        return Succeeded({"echo": f"Bearer {ctx.api_key}"})


async def test_a_planted_key_reaches_no_history_log_or_error(deploy, monkeypatch, caplog):
    monkeypatch.setenv("PLANTED_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    client = await deploy("", [Leaky()])
    with pytest.raises(InvalidTask, match="params holds an API key") as refusal:
        await client.submit("leaky", {"name": KEY})

    tasks = [await submit(client, n, "leaky", tenant="t") for n in ("raises", "rejects", "result")]
    assert await outcomes(tasks) == [Status.SUBMIT_UNKNOWN, Status.FAILED, Status.SUCCEEDED]

    async def every_run():
        query = f"WorkflowId STARTS_WITH '{client.config.task_queue}/'"
        runs = [run async for run in client.temporal.list_workflows(query)]
        kinds = Counter(run.workflow_type.removeprefix("Sluicegate") for run in runs)
        return kinds >= Counter(Task=3, Job=1, Admission=1, Ledger=1) and runs

    stored = b""
    for run in await until(every_run):
        history = await client.temporal.get_workflow_handle(run.id).fetch_history()
        stored += b"".join(event.SerializeToString() for event in history.events)
    shown = f"{caplog.text}{refusal.value}{[await task.get() for task in tasks]}".encode()

    assert b"[redacted]" in stored
    assert b"[redacted]" in shown
    for secret in (b"0123456789", b"9876543210"):
        assert secret not in stored + shown


async def test_a_task_cannot_send_one_providers_key_to_another(deploy, make_provider):
    config = acme(make_provider())
    config["handlers"]["video"] = make_provider().handler("other")
    config["providers"] |= {"other": {"accounts": {"main": {"api_key_env": "K"}}}, "spare": {}}
    client = await deploy(config, worker=False)

    with pytest.raises(InvalidTask, match="has keys for other handlers"):
        await submit(client, "x", provider="other", account="main")
    assert (await (await submit(client, "x", provider="spare")).get()).provider == "spare"


class KeyInUrl(Leaky):
    async def submit(self, params, ctx):
        url = str(httpx.URL("https://api.example/j", params={"key": ctx.api_key}))
        return Submitted(url, state={"key": ctx.api_key})

    async def poll(self, job, ctx):
        return Succeeded([httpx.URL(job.id).params["key"] == KEY, job.state["key"] == KEY])


async def test_a_key_inside_a_poll_url_is_usable_but_not_stored(deploy, monkeypatch):
    monkeypatch.setenv("PLANTED_KEY", KEY)
    client = await deploy("", [KeyInUrl()])

    record = await (await client.submit("leaky")).wait()

    assert record.result == [True, True]
    assert "0123456789" not in record.model_dump_json()


async def test_a_short_key_is_kept_out_of_errors_and_poll_urls(deploy, monkeypatch, caplog):
    class Short(KeyInUrl):
        async def poll(self, job, ctx):
            if self.first("error"):
                raise RuntimeError(f"no access for Bearer%20{ctx.api_key}")
            return Failed(f"{httpx.URL(job.id).params['key']!r} is no s3cretary")

    monkeypatch.setenv("PLANTED_KEY", "s3cret")
    caplog.set_level(logging.INFO)
    client = await deploy("", [Short()])

    record = await (await client.submit("leaky")).wait()

    assert record.error.message == "'[redacted]' is no s3cretary"
    assert "Bearer%20[redacted]" in caplog.text
    assert "https://api.example/j?[redacted]" in caplog.text
    assert "s3cret" not in record.job_id + caplog.text
