"""Real `run` processes that are interrupted and killed, judged from the provider's log."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sluicegate import Client, Status
from sluicegate.cli.app import app
from sluicegate.embedded import embedded_server
from sluicegate.handlers.catalog import Catalog
from sluicegate.testing import until
from sluicegate.worker import Worker
from tests.tasks import acme

ONE_AT_A_TIME = {"providers": {"acme": {"concurrency": 1}}}


async def ended(process):
    await until(lambda: process.poll() is not None)
    return process.returncode


@pytest.mark.slow
async def test_a_killed_embedded_batch_pays_only_for_what_the_next_run_asks(
    batch, make_provider, config_file
):
    provider = make_provider(job_seconds=0)
    # Tasks that start together may swap places, so a closed account keeps the last three waiting.
    config_file(acme(provider, accounts={"x": {"concurrency": 0}}))
    head = "id,name,seconds,account", "1,a,3600,", "2,b,3600,"
    batch.write(*head, "3,c,,x", "4,d,,x", "5,e,,x")
    process = batch.spawn()
    await until(lambda: {poll.name for poll in provider.log.polls} == {"a", "b"})
    assert "another `sluicegate run`" in (await batch.run(out="other.jsonl", status=2)).stderr
    process.kill()
    await ended(process)
    provider.finish()
    config_file(acme(provider))
    await batch.run("--dry-run")

    # Another batch starts a worker on the same server, which the first one's rows must not use.
    Path("rows.csv").rename("first.csv")
    batch.write("name", "other")
    await batch.run(out="other.jsonl")
    assert sorted(provider.log.names) == ["a", "b", "other"]

    batch.write(*head, "3,C,,x", "4,d,,x", "5,e,,x")
    await batch.run("--limit", "1", "--yes")
    assert provider.log.names[3:] == ["C"]

    Path("first.csv").replace("rows.csv")
    await batch.run("--yes")
    assert batch.statuses() == ["SUCCEEDED"] * 5
    assert provider.log.jobs_per_name() == dict.fromkeys(["other", *"abcdeC"], 1)

    shutil.rmtree(".sluicegate")
    assert "another server" in (await batch.run(status=2)).stderr


async def test_ctrl_c_holds_the_waiting_rows_of_a_shared_server(batch, serve, make_provider):
    provider = make_provider(job_seconds=None)
    client = await serve(provider, **ONE_AT_A_TIME)
    batch.write("name", "a", "b", "c")
    process = batch.spawn()

    async def two_wait():
        return provider.log.polls and await client.count(status=Status.PENDING_SUBMIT) == 2

    await until(two_wait)
    process.send_signal(signal.SIGINT)
    assert await ended(process) == 130
    assert batch.statuses() == ["UNFINISHED"] * 3

    provider.job_seconds = 0
    provider.finish()
    await (await client.submit("ocr", {"name": "behind them"}, priority=-1)).wait()
    assert provider.log.names[1:] == ["behind them"]

    await batch.run("--limit", "1")
    assert sorted(batch.statuses()) == ["SUCCEEDED", "SUCCEEDED", "UNFINISHED"]
    await batch.run()
    assert provider.log.jobs_per_name() == dict.fromkeys(["behind them", *"abc"], 1)


@pytest.mark.slow
async def test_a_batch_joins_the_dev_server_of_its_directory(batch, provider, config_file):
    config = config_file({"handlers": {"ocr": provider.handler()}})
    batch.write("name", "a")
    async with embedded_server(Path(".sluicegate"), ui=False) as server:
        client = await Client.connect(server.address, config=config)
        async with Worker(client):
            await batch.run()
        assert (await client.get(batch.lines()[0]["task_id"])).status is Status.SUCCEEDED


async def test_in_a_terminal_a_large_batch_needs_a_yes(batch, provider, config_file, capfd):
    config_file({"handlers": {"ocr": provider.handler()}})
    batch.write("name", *map(str, range(100)))
    keyboard, terminal = os.openpty()
    try:
        os.write(keyboard, b"n\n")
        assert await ended(batch.spawn(stdin=terminal)) == 1
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert "Pay for 100 rows?" in capfd.readouterr().err
    assert not provider.log.submits


def test_ctrl_c_does_not_wait_until_every_row_is_read(batch, provider, config_file, monkeypatch):
    config_file({"handlers": {"ocr": provider.handler()}})
    batch.write("name", "a", "b", "c")
    check, checked = Catalog.check_and_estimate, []

    def press_at_the_first(catalog, spec, *args, **options):
        checked.append(spec.params["name"])
        if len(checked) == 1:
            signal.raise_signal(signal.SIGINT)
        return check(catalog, spec, *args, **options)

    monkeypatch.setattr(Catalog, "check_and_estimate", press_at_the_first)
    result = CliRunner().invoke(app, batch.arguments("--dry-run"))  # Only this thread gets signals.

    assert (result.exit_code, checked) == (130, ["a"])
