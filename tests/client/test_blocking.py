"""The blocking client: as complete and as well typed as the async one."""

import asyncio
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sluicegate
from sluicegate import (
    BlockingClient,
    BlockingTask,
    BlockingTenantClient,
    Client,
    InvalidTask,
    Status,
    Task,
    TaskSpec,
    TenantClient,
)
from sluicegate.testing import until
from tests.tasks import acme, outcomes

PROGRAM = """
from collections.abc import Iterator
from typing import assert_type

from sluicegate import BlockingClient, BlockingTask, BlockingTenantClient, Record, TaskSummary
from sluicegate import File

with BlockingClient.connect("localhost:7233", config="sluicegate.toml") as client:
    task = client.submit("ocr", {"url": "x"}, priority=1)
    assert_type(task, BlockingTask)
    assert_type(client.for_tenant("t").task("x").wait(), Record)
    assert_type(client.list(tenant="t"), Iterator[TaskSummary])
    assert_type(client.cancel_many(tenant="t"), list[str])
    assert_type(client.retry_many(tenant="t"), list[BlockingTask])
    assert_type(client.count(), int)
    assert_type(client.for_tenant("t").upload(b"a scan", "a.png"), File)
    assert_type(task.open(task.files()[0]).read(), bytes)

    client.sumbit("ocr", {})  # attr-defined
    client.submit("ocr", {}, priority="high")  # arg-type
    client.submit("ocr", {}, tennant="t")  # call-arg
    task.wait().reslt  # attr-defined
    client.for_tenant("t").get()  # call-arg
    BlockingClient.connect(adress="localhost:7233")  # call-arg
"""


PAIRS = [(BlockingClient, Client), (BlockingTask, Task), (BlockingTenantClient, TenantClient)]


def methods(kind):
    return [name for name, _ in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"]


@pytest.mark.slow
def test_mypy_finds_each_mistake_and_knows_each_result(tmp_path):
    reveals = [
        f"def _{blocking.__name__}_{name}(it: {blocking.__name__}) -> None: reveal_type(it.{name})"
        for blocking, original in PAIRS
        for name in methods(original)
        if name != "map"  # It returns what it is given: either kind of frame, or dicts.
    ]
    (program := tmp_path / "program.py").write_text(PROGRAM + "\n".join(reveals))

    report = subprocess.run(
        [sys.executable, "-m", "mypy", "--follow-imports=silent", program],
        cwd=Path(sluicegate.__file__).parent.parent,  # for its settings and its cache
        capture_output=True,
        text=True,
    )

    found = re.findall(r"program\.py:(\d+): error: .*\[([a-z-]+)\]$", report.stdout, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), 1)
    marked = [(str(number), line.partition("  # ")[2]) for number, line in lines if "  # " in line]
    assert found == marked, report.stdout + report.stderr
    results = re.findall(
        r'Revealed type is "def .*\) -> (.*)"|Revealed type is "def ', report.stdout
    )
    assert len(results) == len(reveals)
    assert [each for each in results if re.search(r"Any|Coroutine|Async|\.task\.Task", each)] == []


@pytest.mark.parametrize(("blocking", "original"), PAIRS)
def test_it_has_each_method_of_the_async_client(blocking, original):
    public = {name for name in dir(original) if not name.startswith("_")}
    assert public - set(dir(blocking)) == set()
    for name in set(methods(original)) - {"submit_many"}:  # That one is written out.
        assert getattr(blocking, name).__wrapped__ is getattr(original, name)
        completes = getattr(blocking, name).__code__.co_qualname.startswith("_completed")
        assert completes == name.endswith(("_many", "apply")), name


async def test_methods_for_many_tasks_are_done_when_they_return(deploy, provider, temporal_server):
    client = await deploy(acme(provider))
    specs = [TaskSpec(handler="ocr", id=id, tenant="t", delay=3600) for id in "ab"]

    async def listed(status):
        return await client.count(status=status) == 2

    connect = BlockingClient.connect
    with await asyncio.to_thread(connect, temporal_server.address, config=client.config) as sync:
        with pytest.raises(InvalidTask) as midway:
            await asyncio.to_thread(sync.submit_many, [specs[0], TaskSpec(handler="orc"), specs[1]])
        [first] = midway.value.done
        assert (type(first), first.id, first.created) == (BlockingTask, "a", True)
        # A generator may call the client.
        await asyncio.to_thread(sync.submit_many, (spec for spec in specs[1:] if sync.get("a")))
        await until(lambda: listed(Status.PENDING_SUBMIT))
        await asyncio.to_thread(sync.cancel_many, tenant="t")
        assert await outcomes([client.task(id) for id in "ab"]) == [Status.CANCELED] * 2
        await until(lambda: listed(Status.CANCELED))

        retried = await asyncio.to_thread(sync.retry_many, tenant="t", status="CANCELED")

        assert sorted(task.id for task in retried) == ["a", "b"]
        assert (await asyncio.to_thread(retried[0].get)).status is Status.PENDING_SUBMIT

        async def streamed():
            yield TaskSpec(handler="ocr", id="c", delay=3600)

        assert [task.id for task in await asyncio.to_thread(sync.submit_many, streamed())] == ["c"]
