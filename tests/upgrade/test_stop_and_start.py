"""The release is stopped with work in every state, and today's code finishes it."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
import zlib

import pytest

from sluicegate import Status
from sluicegate.testing import Fault, until
from tests.replay.recordings import cut_to
from tests.tasks import (
    all_succeed,
    nothing_is_held,
    polled_again,
    reaches,
    settles,
    submit,
    waits_for,
)

LARGE = 3_000_000
DELAY = 20
BRIEF = {"seconds": 0.3}
LASTING = {"seconds": None}
BACKLOG = [f"backlog-{n}" for n in range(12)]
ROWS = "name,seconds,account\nrow-done,0,\nrow-running,3600,\nrow-1,0,rows\nrow-2,0,rows\n"

# The release keeps 2,000 tickets in memory, shared between its lanes, and writes a page once it
# has 2,000 more. With these, the backlog's last task tips it over, and all but two go on the page.
# A release with smaller sizes would not do, since no other code could replay its histories.
FILLER = [
    [[f"filler-{n % 999}", "closed", "bulk", "submit"], [0, n, n, f"filler-{n}", 0]]
    for n in range(4001 - len(BACKLOG))
]


class Upgrade:
    """`ocr` has most tasks, `bulk` the paused backlog, and `rare` the submits under way."""

    def __init__(self, make_provider, task_queue, folder):
        self.ocr, self.bulk, self.rare = make_provider(), make_provider(), make_provider()
        self.task_queue, self.folder = task_queue, folder
        self.rows, self.out = folder / "rows.csv", folder / "out.jsonl"
        self.run_batch = "run", "ocr", "--file", self.rows, "--out", self.out

    def config(self, *only):
        handlers = {
            "ocr": self.ocr.handler("acme"),
            "bulk": self.bulk.handler("paged"),
            "rare": self.rare.handler("seldom", submit_timeout="10s"),
        }
        return {
            "handlers": {key: handlers[key] for key in only or handlers},
            # Each limit that binds is an override, so today's code knows it only from Temporal.
            "providers": {
                "acme": {"accounts": {"*": {"concurrency": 9}}},
                "paged": {"rate": "50/s", "accounts": {"closed": {"concurrency": 0}}},
                "seldom": {},
            },
            "tenants": {"t": {"quota": 9}},
        }

    def admission(self, temporal, provider):
        return temporal.get_workflow_handle(f"{self.task_queue}/admission/{provider}")

    async def tell_of_filler(self, temporal, kind):
        messages = [{"kind": kind, "entry": entry} for entry in FILLER]
        await self.admission(temporal, "paged").signal("receive", messages)

    def job_id(self, name):
        return next(job.id for job in self.ocr.log.jobs + self.rare.log.jobs if job.name == name)


@pytest.mark.timeout(420)
async def test_todays_code_finishes_what_the_release_left(
    release, deploy, spawn_worker, make_provider, task_queue, tmp_path, temporal_server
):
    world = Upgrade(make_provider, task_queue, tmp_path)
    client = await deploy(world.config(), worker=False)
    old_worker = await release.worker(world.config("ocr", "bulk"))
    old = await release.client(world.config())
    await leave_overrides(old)
    await leave_a_paged_backlog(world, old, client.temporal)
    await leave_a_batch(world, old, release)
    left = await leave_tasks(world, old) | await leave_submits(world, old, release)
    due = time.monotonic() + DELAY
    await submit(old, "delayed", delay=DELAY)
    assert await old_worker.stop() == 0
    before = {id: await old.call("get", id) for id in left}
    assert {id: record["status"] for id, record in before.items()} == left
    assert set(left.values()) == set(Status)

    # Today's client reads the same records, even before it has a worker.
    for id, record in before.items():
        now = (await client.get(id)).model_dump(mode="json")
        # A submit that was cut off may time out just now, and that changes its record.
        assert cut_to(now, record) == record or cut_to(now, record) == await old.call("get", id)
    assert len(before["large"]["result"]["data"]) == LARGE

    world.ocr.on_poll.rule = None
    worker = await spawn_worker(world.config())
    await nothing_moves_that_was_held(world, client)
    await finish_tasks(world, client)
    await finish_the_backlog(world, client)
    await finish_the_batch(world, client, temporal_server.address)
    await finish_submits(world, client)
    await all_succeed([client.task(id) for id in {*left, "delayed"} - {"failed"}])
    await nothing_is_held(client)

    log = world.ocr.log + world.bulk.log + world.rare.log
    rows = [line.partition(",")[0] for line in ROWS.splitlines()[1:]]
    assert log.jobs_per_name() == dict.fromkeys([*left, *BACKLOG, *rows, "delayed", "new"], 1)
    assert len(log.submits) == len(log.jobs)
    assert log.peak_running(account="main") == log.peak_running(tenant="t") == 1
    assert world.bulk.log.peak_rate() <= 3
    assert next(job.start for job in log.jobs if job.name == "delayed") >= due
    assert (await client.get("failed")).status is Status.FAILED
    assert len((await client.get("running-large")).result["data"]) == LARGE
    assert await worker.stop() == 0


# What the release leaves.


async def leave_overrides(old):
    await old.call("limit_tenant", "t", 1)
    await old.call("limit_rate", "paged", "3/s")
    await old.call("limit_account", "acme", "main", 1)
    await old.call("limit_account", "acme", "rows", 0)
    await old.call("limit_account", "seldom", "later", 0)
    await old.call("pause", "paged", reason="for the upgrade")


async def leave_a_paged_backlog(world, old, temporal):
    await world.tell_of_filler(temporal, "ask")
    for name in BACKLOG:
        await submit(old, name, "bulk")

    async def on_pages():
        ids = set()
        query = f"WorkflowId STARTS_WITH '{world.task_queue}/page/'"
        async for run in temporal.list_workflows(query):
            start = await anext(temporal.get_workflow_handle(run.id).fetch_history_events())
            page = start.workflow_execution_started_event_attributes.input.payloads[0].data
            ids |= {ticket[3] for _, ticket in json.loads(zlib.decompress(page))}
        return ids

    assert len(await until(on_pages, interval=0.2) & {*BACKLOG}) == len(BACKLOG) - 2
    # Today's code then starts from a state that the release packed, as well as from its history.
    await world.admission(temporal, "paged").signal("roll_over")


async def leave_a_batch(world, old, release):
    world.rows.write_text(ROWS)
    batch = await release.command(world.config(), *world.run_batch)

    async def under_way():
        expected = {"SUCCEEDED": 1, "RUNNING": 1, "PENDING_SUBMIT": 2}
        return expected == {s: await old.call("count", handler="ocr", status=s) for s in expected}

    await until(under_way, interval=0.2)
    batch.send_signal(signal.SIGINT)
    assert await batch.wait() == 130


async def leave_tasks(world, old):
    left = {}

    async def leave(name, status, **options):
        await submit(old, name, **options)
        await old.reaches(name, status)
        left[name] = status

    async def cancel(name):
        await old.call("cancel", name)
        await old.reaches(name, Status.CANCELED)
        left[name] = Status.CANCELED

    await submit(old, "timed-out", params=LASTING, timeout="10s")
    await leave("succeeded", Status.SUCCEEDED, metadata={"row": 1})
    await leave("large", Status.SUCCEEDED, params={"result_bytes": LARGE})
    await leave("failed", Status.FAILED, params={"fail": True})
    await leave("running", Status.RUNNING, params=LASTING, tenant="t")
    await leave("running-large", Status.RUNNING, params=LASTING | {"result_bytes": LARGE})
    world.ocr.on_submit.rule = lambda request: Fault.dropped() if request.name == "lost" else None
    await leave("lost", Status.SUBMIT_UNKNOWN, params=LASTING)

    # The provider cannot cancel, so this job keeps the account's only slot without a task.
    await leave("orphaned", Status.RUNNING, params=LASTING, account="main")
    await cancel("orphaned")
    for n in range(2):
        await leave(f"account-{n}", Status.PENDING_SUBMIT, params=BRIEF, account="main")
        await leave(f"tenant-{n}", Status.PENDING_SUBMIT, params=BRIEF, tenant="t")
    await leave("cancelled", Status.PENDING_SUBMIT, tenant="t")
    await cancel("cancelled")
    await leave("paused", Status.PENDING_SUBMIT, tenant="t")
    await old.call("task.pause", "paused")
    await old.reaches("timed-out", Status.TRACKING_TIMED_OUT)
    return left | {"timed-out": Status.TRACKING_TIMED_OUT}


async def leave_submits(world, old, release):
    """Kill the only worker of `rare` with one submit sent, and let another wait to be taken."""
    doomed = await release.worker(world.config("rare"))
    await submit(old, "untaken", "rare", account="later")

    async def in_line():
        return (await old.call("why", "untaken"))["reason"] == "account_concurrency"

    await until(in_line, interval=0.2)
    with world.rare.on_submit.hold():
        await submit(old, "cut-off", "rare")
        await until(lambda: world.rare.log.submits)
        doomed.kill()
    await old.call("limit_account", "seldom", "later", None)
    await old.reaches("untaken", Status.SUBMITTING)

    # A job stays SUBMITTED until a poll succeeds. This comes last, since failed polls back off.
    world.ocr.on_poll.rule = lambda poll: Fault.error() if poll.name == "submitted" else None
    await submit(old, "submitted")
    # From 0.2.0 on, `get` shows that status before the task has stored it, and lists only after.
    await until(lambda: old.call("count", status=Status.SUBMITTED), interval=0.2)
    return dict.fromkeys(["untaken", "cut-off"], Status.SUBMITTING) | {
        "submitted": Status.SUBMITTED
    }


# What today's code makes of it.


async def nothing_moves_that_was_held(world, client):
    sent = set(world.ocr.log.names)
    await all_succeed([await submit(client, "new")])
    await polled_again(world.ocr, times=40)

    status = await client.status()
    providers = {provider.name: provider for provider in status.providers}
    assert providers["paged"].pause.reason == "for the upgrade"
    assert [window.rate for window in providers["paged"].rate] == ["3/s"]
    assert {tenant.name: tenant.quota for tenant in status.tenants}["t"] == 1
    await waits_for(client, client.task("account-0"), "account_concurrency")
    await waits_for(client, client.task("tenant-0"), "tenant_quota")
    assert set(world.ocr.log.names) - sent <= {"new", "delayed"}
    assert not world.bulk.log.submits


async def finish_tasks(world, client):
    await reaches(await client.resolve("lost", job_id=world.job_id("lost")), Status.RUNNING)
    world.ocr.finish()
    await all_succeed(
        [client.task(f"{kind}-{n}") for kind in ("account", "tenant") for n in (0, 1)]
    )
    await client.retry("orphaned")
    await client.retry("timed-out")
    await all_succeed([await client.retry("cancelled")])

    assert (await client.why("paused")).reason == "task_paused"
    await client.task("paused").resume()


async def finish_the_backlog(world, client):
    await client.resume("paged")
    await all_succeed([client.task(name) for name in BACKLOG])
    await world.tell_of_filler(client.temporal, "withdraw")
    await settles(client, "paged", waiting=0)


async def finish_the_batch(world, client, address):
    await client.limit_account("acme", "rows", None)
    command = "-m", "sluicegate", *world.run_batch, "-c", world.folder / "sluicegate.toml"
    finished = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, *command],
        env=os.environ | {"TEMPORAL_ADDRESS": address},
        stdin=subprocess.DEVNULL,
        timeout=120,
    )

    assert finished.returncode == 0
    lines = [json.loads(line) for line in world.out.read_text().splitlines()]
    assert [line["status"] for line in lines] == ["SUCCEEDED"] * 4


async def finish_submits(world, client):
    assert (await client.task("cut-off").wait()).status is Status.SUBMIT_UNKNOWN
    await client.resolve("cut-off", job_id=world.job_id("cut-off"))
