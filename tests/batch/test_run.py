"""`run` on a server that is configured."""

import asyncio
import csv
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from sluicegate.batch.state import open_state
from sluicegate.testing import Fault, until
from tests.tasks import delete


def sql(statement):
    with closing(sqlite3.connect("out.batch")) as database, database:
        database.execute(statement)


async def test_each_row_is_joined_to_its_outcome_and_paid_for_once(batch, serve, provider):
    await serve(provider)
    batch.write("id,name,fail,Status", "007,a,,=1+1", "8,b,true,-5")
    options = "--columns", "name,fail", "--set", "model=x", "--set", "pages:=[1]"

    result = await batch.run(*options, status=1)
    assert "2 rows: 0 done, 2 new, 0 changed" in result.stderr
    assert "1  SUCCEEDED" in result.stdout
    assert "1  FAILED" in result.stdout
    good, bad = batch.lines()
    assert good["input"] == {"id": "007", "name": "a", "fail": "", "Status": "=1+1"}
    assert good["result"] == {"name": "a", "model": "x", "pages": [1]}
    assert (bad["status"], bad["error"]["code"]) == ("FAILED", "job_failed")

    result = await batch.run(*options, "--json", out="out.csv", status=1)
    report = json.loads(result.stdout)
    assert (report["done"], report["statuses"]) == (2, {"SUCCEEDED": 1, "FAILED": 1})
    first, second = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert (first["id"], first["Status"], first["output_status"]) == ("007", "'=1+1", "SUCCEEDED")
    assert (second["Status"], second["error_code"]) == ("-5", "job_failed")
    assert provider.log.jobs_per_name() == {"a": 1, "b": 1}


async def test_dry_run_and_limit_bound_what_is_paid_for(batch, serve, provider):
    await serve(provider)
    batch.write("name", "a", "b", "c")
    result = await batch.run("--dry-run", "--limit", "2")
    assert "2 rows would run" in result.stdout
    assert '{"params": {"name": "a"}}' in result.stdout
    assert not list(Path().glob("out*"))
    assert not provider.log.submits

    await batch.run("--limit", "2")
    assert batch.statuses() == ["SUCCEEDED", "SUCCEEDED", "NOT_STARTED"]
    assert sorted(provider.log.names) == ["a", "b"]
    await batch.run()
    assert provider.log.jobs_per_name() == {"a": 1, "b": 1, "c": 1}


@pytest.mark.parametrize("ids", [("id,", "1,", "2,", "3,"), ("", "", "", "")])
async def test_changed_rows_are_paid_for_only_on_consent(batch, serve, provider, ids):
    def write(*cells):
        batch.write(*(id + cell for id, cell in zip(ids, cells, strict=False)))

    await serve(provider)
    write("name", "a", "b")
    await batch.run()
    write("name", "a", "B", "c")
    result = await batch.run(status=2)
    assert "3 rows: 1 done, 1 new, 1 changed" in result.stderr
    assert "--yes" in result.stderr
    await batch.run(answer="n\n", status=1)
    assert len(provider.log.submits) == 2

    await batch.run(answer="y\n")
    assert [line["result"]["name"] for line in batch.lines()] == ["a", "B", "c"]
    assert "3 changed" in (await batch.run("--set", "model=y", status=2)).stderr
    write("name", "a", "b", "c")
    await batch.run()
    assert provider.log.jobs_per_name() == {"a": 1, "b": 1, "B": 1, "c": 1}


async def test_ids_belong_to_their_batch(batch, serve, provider):
    await serve(provider)
    for week in ("one", "two"):
        batch.write("id,name", f"1,{week}")
        await batch.run(out=f"{week}.jsonl")
    await batch.run(out="three.jsonl")
    assert provider.log.names == ["one", "two", "two"]


async def test_retry_failed_runs_only_failed_rows(batch, serve, provider):
    await serve(provider)
    faults = {"rejected": Fault.error(400), "unknown": Fault.error(500)}
    provider.on_submit.rule = lambda request: faults.get(request.name)
    batch.write("name", "fine", "rejected", "unknown")
    await batch.run(status=1)
    faults.clear()
    await batch.run(status=1)
    assert batch.statuses() == ["SUCCEEDED", "FAILED", "SUBMIT_UNKNOWN"]

    await batch.run("--retry-failed", status=1)
    assert batch.statuses() == ["SUCCEEDED", "SUCCEEDED", "SUBMIT_UNKNOWN"]
    assert [request.name for request in provider.log.submits[3:]] == ["rejected"]

    await batch.run("--retry-failed", "--may-pay-twice")
    assert batch.statuses() == ["SUCCEEDED"] * 3
    assert [request.name for request in provider.log.submits[4:]] == ["unknown"]


async def test_the_window_takes_rows_by_priority_and_tenants_in_turn(batch, serve, provider):
    await serve(provider)
    batch.write("tenant,priority,name", "a,,a1", "a,,a2", "b,,b1", "a,9,urgent")
    await batch.run("--window", "1")
    assert provider.log.names == ["urgent", "a1", "b1", "a2"]


@pytest.mark.parametrize(
    ("status", "age", "outcome"),
    [("STARTED", 0, "UNKNOWN"), ("STARTING", 31, "UNKNOWN"), ("STARTING", 0, "SUCCEEDED")],
)
async def test_a_missing_task_is_started_only_if_it_cannot_have_run(
    batch, serve, provider, status, age, outcome
):
    await serve(provider)
    batch.write("name", "a")
    await batch.run()
    # Under another id the batch finds none of its tasks, as when Temporal has forgotten them.
    sql("UPDATE batch SET id = '0123456789ab'")
    sql(f"UPDATE tasks SET status = '{status}', intended_at = intended_at - {age} * 86400")
    await batch.run("--retry-failed", status=int(outcome == "UNKNOWN"))
    assert batch.statuses() == [outcome]
    assert len(provider.log.jobs) == (1 if outcome == "UNKNOWN" else 2)


async def test_without_a_worker_no_task_is_created(batch, serve, provider):
    client = await serve(provider, worker=False)
    batch.write("name", "a")
    assert "worker" in (await batch.run(status=1)).stderr
    assert await client.count() == 0


async def test_nothing_of_the_users_is_overwritten(batch, serve, provider):
    await serve(provider, worker=False)
    batch.write("name", "a")
    Path("old.csv").write_text("last year's results")
    with closing(sqlite3.connect("other.batch")) as database:
        database.execute("CREATE TABLE mine (x)")
    for out, message in {
        "rows.csv": "the task file itself",
        "old.csv": "no old.batch beside it",
        "other.csv": "not a batch's state",
        "out.ods": "must end in .xlsx, .csv",
        "missing/out.csv": "no directory missing",
    }.items():
        assert message in (await batch.run(out=out, status=2)).stderr
    assert Path("old.csv").read_text() == "last year's results"


async def test_state_that_is_in_use_or_from_a_later_release_is_refused(batch, serve, provider):
    await serve(provider, worker=False)
    batch.write("name", "a")
    with open_state(Path("out.batch")):
        assert "another `sluicegate run`" in (await batch.run(status=2)).stderr
    sql("PRAGMA user_version = 4")
    assert "has format 4" in (await batch.run(status=2)).stderr


async def test_state_of_format_1_still_opens(batch, serve, provider):
    await serve(provider, worker=False)
    with closing(sqlite3.connect("out.batch")) as database:
        database.executescript(Path(__file__).with_name("format_1.sql").read_text())
    batch.write("id,name", "1,a", ",b", "3,c")
    assert "3 rows: 2 done, 1 new, 0 changed" in (await batch.run("--dry-run")).stdout


async def test_submitting_a_file_again_creates_nothing(batch, serve, provider):
    client = await serve(provider)
    submit = "submit", "ocr", "--file", "rows.csv", "--tenant", "t1", "--json"
    batch.write("name,priority", "a,1", "a,1", "b,high")
    result = await batch.invoke(*submit)
    assert result.exit_code == 2
    assert "line 4: priority" in result.stderr
    assert await client.count() == 0

    batch.write("name,fail", "a,", "a,", "b,true")
    tasks = [json.loads(line) for line in (await batch.invoke(*submit)).stdout.splitlines()]
    assert [task["created"] for task in tasks] == [True] * 3
    result = await batch.invoke(*submit, "--wait")
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.exit_code == 1
    assert "0 created, 3 there already" in result.stderr
    assert [(record["id"], record["tenant"]) for record in records] == [
        (task["id"], "t1") for task in tasks
    ]
    assert provider.log.jobs_per_name() == {"a": 2, "b": 1}


async def test_a_row_that_temporal_has_forgotten_is_not_submitted_again(batch, serve, provider):
    client = await serve(provider)
    submit = "submit", "ocr", "--file", "rows.csv", "--wait"
    batch.write("id,name", "1,a")
    await batch.invoke(*submit)
    await delete(client, client.deployment.task("1"))  # as at the end of its retention

    batch.write("id,name", "1,a", "2,b")
    result = await batch.invoke(*submit)

    assert (result.exit_code, result.stdout) == (1, "1  UNKNOWN\n2  SUCCEEDED\n")
    assert provider.log.jobs_per_name() == {"a": 1, "b": 1}
    # Without their column `id`, the rows would seem new.
    refused = await batch.invoke(*submit, "--columns", "name")
    assert (refused.exit_code, "--columns leaves out 'id'" in refused.stderr) == (2, True)
    assert (await batch.invoke(*submit, "--may-pay-twice")).exit_code == 0
    assert provider.log.jobs_per_name() == {"a": 2, "b": 1}


async def test_a_tenant_that_must_wait_does_not_fill_the_window(
    batch, serve, provider, monkeypatch
):
    monkeypatch.setattr("sluicegate.batch.feed.AHEAD", 2)
    client = await serve(provider, tenants={"full": {"quota": 0}})
    rows = (f"{tenant},{tenant}{n}" for tenant in ("full", "free") for n in range(4))
    batch.write("tenant,name", *rows)
    running = asyncio.create_task(batch.run("--window", "3"))
    try:
        await until(lambda: len(provider.log.jobs) == 4)
        assert await client.count(tenant="full") == 2
    finally:
        await client.limit_tenant("full", 9)
        await running
    assert len(provider.log.jobs) == 8
