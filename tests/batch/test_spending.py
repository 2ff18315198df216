"""What `run` says that a batch will use, and `--max-usage`, judged from the provider's log."""

import asyncio
import json
import signal
import sqlite3
import threading
from contextlib import closing

import pytest
from temporalio.client import WorkflowHandle

from sluicegate.batch.spending import Spending
from sluicegate.testing import Fault, until
from tests.interceptors import UnheardSubmit, intercepted
from tests.support import record_calls
from tests.tasks import let_jobs_end, settles, waits_for

PRICED = {"usage": {"pages": "params.pages"}, "prices": {"usd": {"pages": 0.1}}}


@pytest.fixture
def provider(make_provider):
    return make_provider(usage={"pages": "real"})


@pytest.fixture
def priced(provider):
    return {"ocr": provider.handler(**PRICED)}


def rows(count, pages=10, real=10, **more):
    cells = ",".join(map(str, [pages, real, *more.values()]))
    header = ",".join(["name", "pages", "real", *more])
    return [header, *(f"r{n},{cells}" for n in range(count))]


async def test_a_dry_run_shows_the_usage_and_the_price(batch, config_file, priced):
    config_file({"handlers": priced})
    batch.write(*rows(3))
    said = (await batch.run("--dry-run", "--max-usage", "2.5 usd")).stdout
    assert "Estimated usage: 30 pages, 3 usd." in said
    assert "2 of the 3 rows fit the batch's maximum of 2.5 usd" in said
    shown = json.loads((await batch.run("--dry-run", "--json", "--limit", "1")).stdout)
    assert shown["estimate"] == {"pages": "10", "tasks": "1", "usd": "1"}


@pytest.mark.parametrize(
    ("maximum", "complaint"),
    [
        ("5", "an amount and a unit"),
        ("55", "an amount and a unit"),
        ("-1 usd", "an amount and a unit"),
        ("5 usd/day", "an amount and a unit"),
        ("1.2.3 usd", "not an amount"),
        ("5 uds", "no estimate in that unit"),
    ],
)
async def test_a_bad_maximum_starts_nothing(
    batch, config_file, priced, provider, maximum, complaint
):
    config_file({"handlers": priced})
    batch.write(*rows(1))
    assert complaint in (await batch.run(f"--max-usage={maximum}", status=2)).output
    assert not provider.log.submits


async def test_the_maximum_holds_for_all_runs_of_the_batch(batch, serve, priced, provider):
    await serve(provider, handlers=priced)
    batch.write(*rows(6))
    for _ in range(2):
        said = (await batch.run("--max-usage", "2.5 usd")).stdout
        assert provider.log.used("pages") == 20
    assert "The batch has used 20 pages, 2 usd." in said
    assert "Stopped at the maximum of 2.5 usd, since the next row needs 1 usd" in said
    assert batch.statuses() == ["SUCCEEDED"] * 2 + ["NOT_STARTED"] * 4

    # What was paid for rows that have left the file stays spent.
    header, _, _, *rest = rows(6)
    batch.write(header, *rest)
    asked = await batch.run("--max-usage", "3 usd", "--yes")
    assert "Earlier runs of this batch used 20 pages, 2 usd." in asked.output
    assert provider.log.used("pages") == 30


async def test_more_rows_run_when_they_use_less_than_estimated(batch, serve, priced, provider):
    await serve(provider, handlers=priced)
    batch.write(*rows(8, real=4))
    closing = json.loads((await batch.run("--max-usage", "25 pages", "--json")).stdout)
    assert provider.log.used("pages") == 16  # A fifth row might take it to 26.
    assert (closing["used"]["pages"], closing["stopped_at_maximum"]) == ("16", True)


async def test_a_retry_counts_both_jobs(batch, serve, priced, provider):
    await serve(provider, handlers=priced)
    batch.write(*rows(2, fail="true"))
    await batch.run(status=1)
    await batch.run("--retry-failed", "--max-usage", "35 pages", status=1)
    await batch.run("--retry-failed", "--max-usage", "35 pages", status=1)
    assert provider.log.used("pages") == 30


async def kill_while_all_wait(batch, client, count):
    await client.pause("acme")
    batch.write(*rows(count))
    process = batch.spawn()
    await settles(client, waiting=count)
    process.send_signal(signal.SIGKILL)
    process.wait()


async def test_rows_that_a_kill_left_waiting_are_held_to_it(batch, serve, priced, provider):
    client = await serve(provider, handlers=priced)
    await kill_while_all_wait(batch, client, 5)

    await batch.run("--max-usage", "0 usd")
    await client.resume("acme")
    await batch.run("--max-usage", "2 usd")
    assert provider.log.used("pages") == 20
    await batch.run()
    assert set(provider.log.jobs_per_name().values()) == {1}
    assert batch.statuses() == ["SUCCEEDED"] * 5


async def test_a_row_that_is_sent_just_before_it_is_held_counts(
    batch, serve, make_provider, monkeypatch
):
    provider = make_provider(usage={"pages": "real"}, job_seconds=None)
    config = {"handlers": {"ocr": provider.handler(**PRICED)}}
    client = await serve(provider, **config, providers={"acme": {"concurrency": 1}})
    await kill_while_all_wait(batch, client, 2)
    signal, holding, sent = WorkflowHandle.signal, threading.Event(), threading.Event()

    async def pause_late(handle, name, *args, **options):
        if name == "pause":
            holding.set()
            await until(sent.is_set)
        await signal(handle, name, *args, **options)

    monkeypatch.setattr(WorkflowHandle, "signal", pause_late)
    reserves = record_calls(monkeypatch, Spending, "reserve")
    running = asyncio.create_task(batch.run("--max-usage", "1 usd"))
    try:
        await until(holding.is_set)
        await client.resume("acme")
        await until(lambda: provider.log.polls)
        sent.set()
        await until(lambda: reserves)
    finally:
        sent.set()
        let_jobs_end(provider)
        await running

    assert provider.log.used("pages") == 10
    assert batch.statuses()[0] == "SUCCEEDED"


async def test_a_row_whose_submit_comes_back_unsent_is_held_to_it(
    batch, serve, deploy, priced, provider
):
    provider.on_submit.inject(Fault.error(429))
    client = await serve(provider, worker=False, handlers=priced)
    await intercepted(deploy, client.config, unheard := UnheardSubmit())
    batch.write(*rows(1))
    with unheard:  # The task does not hear of the refusal yet.
        process = batch.spawn()
        await until(lambda: provider.log.submits)
        process.kill()
        process.wait()
        await asyncio.wait_for(batch.run("--max-usage", "0 usd"), 60)

    await waits_for(client, await until(lambda: anext(client.list(), None)), "task_paused")
    assert not provider.log.jobs


async def test_a_batch_of_release_0_1_0_counts_by_its_estimates(batch, serve, priced, provider):
    await serve(provider, handlers=priced)
    batch.write(*rows(4))
    await batch.run("--limit", "2")
    with closing(sqlite3.connect("out.batch")) as state, state:
        state.execute("DELETE FROM usage")
    await batch.run("--max-usage", "3 usd")
    assert provider.log.used("pages") == 30


async def test_the_question_names_the_price(batch, serve, priced, provider):
    await serve(provider, handlers=priced)
    batch.write(*rows(1))
    await batch.run()
    batch.write(*rows(1, pages=20))
    asked = await batch.run(answer="n\n", status=1)
    assert "Pay for 1 row, estimated at 20 pages, 2 usd, of which 1 changed" in asked.output
