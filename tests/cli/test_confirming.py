"""A command does what its question said, whatever happens while it waits for the answer."""

import asyncio
import sys

import pytest

from sluicegate import Status
from sluicegate.testing import Fault, until
from tests.tasks import acme, outcomes, submit


@pytest.mark.parametrize(
    ("line", "question", "report", "untouched"),
    [
        ("erase --status failed", "Erase 1 task (1 FAILED)?", "Erased 1 task.", Status.FAILED),
        (
            "retry --error rejected --ended-since 1h",
            "Retry 1 task (1 FAILED)? New jobs for all would use about 2 pages, 0.5 usd.",
            "Retried 1 task.",
            Status.FAILED,
        ),
        (
            "resolve --no-job --since 1h",
            "Resolve 1 task (1 SUBMIT_UNKNOWN) to no job?",
            "Resolved 1 task.",
            Status.SUBMIT_UNKNOWN,
        ),
    ],
    ids=["erase", "retry", "resolve"],
)
async def test_tasks_that_match_only_after_the_question_are_left_alone(
    serve, provider, tmp_path, line, question, report, untouched
):
    handler = {"usage": {"pages": 2}, "prices": {"usd": {"pages": 0.25}}}
    client = await serve(acme(provider, handler))
    provider.on_submit.always(Fault.error(400) if untouched is Status.FAILED else Fault.dropped())

    async def end(name, count):
        async def listed():
            return await client.count(status=untouched) == count

        await outcomes([await submit(client, name)])
        await until(listed)

    await end("asked", 1)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    command = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "sluicegate", *line.split(), cwd=tmp_path, **pipes
    )
    assert question in (await command.stderr.readuntil(b"[y/N]")).decode()
    await end("later", 2)
    run = (await client.deployment.task("later").describe()).run_id

    out, _ = await command.communicate(b"y\n")

    assert (command.returncode, out.decode().strip()) == (0, report)
    assert (await client.deployment.task("later").describe()).run_id == run
