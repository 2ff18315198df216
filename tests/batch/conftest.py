import asyncio
import csv
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from pydantic import BaseModel
from typer.testing import CliRunner

from sluicegate import Config, Handler
from sluicegate.batch.input.taskfile import TaskFile
from sluicegate.batch.spool import spooled
from sluicegate.cli.app import app
from sluicegate.handlers.catalog import Catalog
from sluicegate.testing import until


class Page(BaseModel):
    url: str
    page_count: int = 1


class Typed(Handler[Page]):
    key = "typed"

    async def submit(self, params, ctx):
        raise AssertionError("reading a file calls nobody")

    poll = submit


@pytest.fixture
def read(tmp_path):
    plain = {
        "base_url": "http://127.0.0.1:9",
        "submit": {"path": "/jobs", "job_id": "body.id"},
        "poll": {"path": "/jobs/{job_id}", "status": "body.state", "succeeded": ["done"]},
    }
    chat = {"preset": "openai-chat", "defaults": {"model": "m"}}
    handlers = {"plain": plain, "chat": chat, "rate": chat | {"prompt": "{product}: {review}"}}
    catalog = Catalog(Config.parse({"handlers": handlers, "files": str(tmp_path)}), [Typed()])

    def read(content, name="rows.csv", handler="plain", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        read.notes = []
        source = TaskFile(path, handler, catalog, read.notes.append, **options)
        with spooled(source) as spool:
            read.entries = list(spool)
        return [entry.spec for entry in read.entries if not entry.skipped]

    read.catalog = catalog
    return read


class Batch:
    """`sluicegate run` in the test's directory, on rows.csv."""

    def write(self, *lines):
        Path("rows.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")

    def write_reviews(self, count):
        self.write("review", *(f"r{n}" for n in range(count)))

    def arguments(self, *options, out="out.jsonl"):
        return ["run", "ocr", "--file", "rows.csv", "--out", out, *options]

    async def invoke(self, *arguments, answer=None):
        # The command has an event loop of its own.
        return await asyncio.to_thread(
            CliRunner().invoke, app, arguments, input=answer, catch_exceptions=False
        )

    async def run(self, *options, out="out.jsonl", answer=None, status=0):
        result = await self.invoke(*self.arguments(*options, out=out), answer=answer)
        assert result.exit_code == status, result.output
        return result

    def spawn(self, *options, stdin=subprocess.DEVNULL, **how):
        command = [sys.executable, "-m", "sluicegate", *self.arguments(*options)]
        process = subprocess.Popen(command, stdin=stdin, **how)
        self.processes.append(process)
        return process

    async def stop(self, process, signal):
        process.send_signal(signal)
        await until(lambda: process.poll() is not None)
        return process.returncode

    def table(self, out="out.csv"):
        with Path(out).open(newline="", encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))

    def has_own_answers(self):
        """Every row has succeeded, with the answer that `Model` gives to its review."""
        lines = self.lines()
        assert Counter(line["status"] for line in lines) == {"SUCCEEDED": len(lines)}
        return all(line["result"]["data"]["about"] == line["input"]["review"] for line in lines)

    def lines(self, out="out.jsonl"):
        return [json.loads(line) for line in Path(out).read_bytes().splitlines()]

    def statuses(self, out="out.jsonl"):
        return [line["status"] for line in self.lines(out)]


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    batch = Batch()
    batch.processes = []
    yield batch
    for process in batch.processes:
        process.kill()
        process.wait()


@pytest.fixture
def serve(deploy, config_file, temporal_server, monkeypatch):
    """Point the command at the shared server, and give a client whose worker serves there."""

    async def serve(provider, worker=True, **tables):
        config = {"handlers": {"ocr": provider.handler()}, **tables}
        config_file(config)
        monkeypatch.setenv("TEMPORAL_ADDRESS", temporal_server.address)
        return await deploy(config, worker=worker)

    return serve


class Model:
    """A simulated language model whose answers name the review that they are about."""

    def __init__(self, provider):
        self.provider, self.log, self.batches = provider, provider.log, provider.batches
        provider.chat.answer = lambda body: {"about": self.review_in(body), "stars": 4}

    def review_in(self, body):
        return body["messages"][-1]["content"].rpartition(" ")[2]

    def handlers(self, preset="openai-chat", **changes):
        table = {
            "prompt": "Rate {review}",
            "output": {"about": "str", "stars": "int"},
            "defaults": {"model": "simulated", "max_tokens": 50},
            "poll_interval": "100ms",
        }
        return {"ocr": self.provider.chat_handler(preset, **table | changes)}

    def fail(self, review, fault, times=1):
        """Answer the first requests about one review with a fault."""
        faults = [fault] * times
        before = self.provider.on_submit.rule or (lambda _: None)
        self.provider.on_submit.rule = lambda request: (
            faults.pop() if faults and self.review_in(request.params) == review else before(request)
        )

    @property
    def bills(self):
        """How often each review was billed."""
        return Counter(self.review_in(job.params) for job in self.log.jobs)

    def billed_once(self, count):
        return self.bills == {f"r{n}": 1 for n in range(count)}


@pytest.fixture
def model(provider):
    return Model(provider)
