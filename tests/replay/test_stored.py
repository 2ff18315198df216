"""What earlier versions stored must open on this one, with nothing left out."""

import json
import shutil
import zlib
from decimal import Decimal

import pytest

from sluicegate.activities.delivery import PAGE
from sluicegate.admission.explain import provider_status
from sluicegate.admission.ledger import LEDGER, Ledger
from sluicegate.admission.messages import POOL
from sluicegate.admission.provider import Admission
from sluicegate.admission.state import STATE
from sluicegate.batch.state import open_state
from sluicegate.store.addresses import read_token
from sluicegate.store.blobs import read_result
from tests.replay.record import HISTORIES, STORED, load, started
from tests.replay.recordings import cut_to, releases

VERSIONS = releases(STORED)
SINCE_0_2 = releases(STORED, since="0.2.0")


def files(folder, pattern):
    found = sorted(folder.glob(pattern))
    assert found
    return found


def last(folder, name, packer):
    """The state that the last run of a workflow began with."""
    return packer.unpack(files(folder, f"{name}.*.zlib")[-1].read_bytes())


def uses(owner):
    return {each.name: (each.used, each.reserved) for each in owner.limits}


def opened(data):
    return json.loads(zlib.decompress(data))


@VERSIONS
@pytest.mark.parametrize(
    ("pattern", "packer"),
    [("*.admission.*", STATE), ("*.ledger.*", LEDGER), ("pages.page.*", PAGE)],
    ids=["admission", "ledger", "page"],
)
def test_packed_data_loses_nothing(folder, pattern, packer):
    for file in files(folder, pattern):
        old = opened(file.read_bytes())
        new = opened(packer.pack(packer.unpack(file.read_bytes())))
        assert cut_to(new, old) == old, file.name


@VERSIONS
def test_admission_takes_up_its_holders_backlog_and_controls(folder):
    busy = Admission(STATE.unpack((folder / "still-open.admission.2.zlib").read_bytes()))
    paged = Admission(STATE.unpack((folder / "pages.admission.2.zlib").read_bytes()))

    assert (busy.holders.running_total, busy.backlog.total, paged.backlog.total) == (7, 2, 4011)
    assert busy.state.paused.reason == "recording"
    assert (busy.limits.concurrency("closed"), busy.limits.concurrency("a")) == (0, 1)
    assert [window.limit for window in busy.limits.pace] == [20, 99]


@SINCE_0_2
def test_admission_takes_up_its_budgets_windows_and_pool(folder):
    admission = Admission(last(folder, "metered-and-open.admission", STATE))

    status = provider_status(admission, admission.state.paused.since)

    accounts = {account.name: account for account in status.accounts}
    assert (status.running, status.waiting) == (2, 4012)
    assert uses(status) == {
        "600 pages/h": (30, 0),
        "200 pages/month": (28, 14),
        "2 usd/month": (Decimal("0.042"), Decimal("0.021")),
    }
    assert uses(accounts["k1"]) == {"40 pages/month": (8, 3)}
    assert uses(accounts["k2"]) == {"90 pages/h": (20, 0)}
    # The month is that of Los Angeles.
    assert {each.resets_at.hour for each in status.limits if each.kind == "budget"} <= {7, 8}
    assert {name for name, account in accounts.items() if account.pooled} == {"k1", "k2"}
    assert {
        holder.entry.ticket.task: (holder.lane.account, holder.cost["pages"])
        for holder in admission.state.holders.values()
    } == {"named": ("k1", 3), "pooled": ("k2", 11)}
    parked = [lane for lane in admission.backlog.queues if admission.picker.parking.get(lane)]
    assert [lane.tenant for lane in parked] == ["spent"]


@SINCE_0_2
def test_the_ledger_takes_up_its_counts_and_both_layers_of_terms(folder):
    now = last(folder, "metered-and-open.admission", STATE).paused.since

    ledger = Ledger(last(folder, "metered-and-open.ledger", LEDGER))

    tenant, layers = ledger.status("t", now), ledger.layers["t"]
    assert (tenant.quota, tenant.active, uses(tenant)) == (3, 2, {"50 pages/month": (19, 14)})
    assert tenant.limits[0].resets_at.hour == 15  # midnight in Tokyo
    assert (layers.plan.quota, layers.operator.quota, ledger.terms("other").quota) == (4, 3, 5)
    assert uses(ledger.status("spent", now)) == {"10 pages/month": (9, 0)}
    assert ledger.terms("spent").over_budget == "wait"


@SINCE_0_2
def test_a_page_keeps_the_estimates_of_its_tickets(folder):
    backlog = last(folder, "metered-and-open.admission", STATE).backlog
    (stubs,) = [queue.stubs for queue in backlog.queues if queue.lane.account == "closed"]

    pages = [PAGE.unpack(file.read_bytes()) for file in files(folder, "metered-and-open.page.*")]

    assert {(stub.first, stub.tickets) for stub in stubs} == {(p[0].ticket, len(p)) for p in pages}
    assert {entry.ticket.cost for page in pages for entry in page} == {"pages=2,tasks=1"}


def test_the_pool_that_0_2_implied_is_taken_up():
    """Its file had no `pool`, and only accounts with keys. Later releases have no such pools."""
    admission = Admission(last(STORED / "0.2.0", "implicit-pool.admission", STATE))

    assert admission.limits.choices(POOL) == ("k1", "k2")
    assert sorted(each.lane.account for each in admission.state.holders.values()) == ["k1", "k2"]
    assert [(lane.account, len(q.tickets)) for lane, q in admission.backlog.queues.items()] == [
        (POOL, 1)
    ]


@SINCE_0_2
@pytest.mark.parametrize(
    ("how", "reason", "seconds"),
    [
        ("ending", "recording", 12),
        ("lengthened", "for longer", 3600),
        ("endless", "recording", None),
    ],
)
def test_a_pause_ends_when_it_was_to(folder, how, reason, seconds):
    admission = Admission(last(folder, f"pause-{how}.admission", STATE))
    pause = admission.state.paused
    end = pause.since + (seconds or 10**9)

    assert (pause.by, pause.reason, admission.backlog.total) == ("recorder", reason, 1)
    assert admission.pause(end - 0.01) == pause
    assert admission.pause(end + 0.01) == (None if seconds else pause)


@SINCE_0_2
def test_an_address_that_a_provider_was_given_still_opens(folder):
    (task,) = load(HISTORIES / folder.name, "callback-address.task-note.*")
    address = json.loads(started(task).input.payloads[0].data)["metadata"]["address"]
    secret = (folder / "callback-address.page.1.zlib").read_bytes()

    assert read_token(secret, address.rpartition("/")[2]).task_id == "x"


@VERSIONS
async def test_a_large_result_opens(folder, monkeypatch):
    async def read_page(deployment, name):
        return (folder / name).read_bytes()

    monkeypatch.setattr(f"{read_result.__module__}.read_page", read_page)

    assert len(await read_result(None, ["large-result.page.1.zlib"])) == 1_200_000


@VERSIONS
def test_an_interrupted_batch_remembers_every_row(folder, tmp_path):
    lines = [json.loads(line) for line in (folder / "batch.out.jsonl").read_text().splitlines()]

    with open_state(shutil.copy(folder / "batch.out.batch", tmp_path / "out.batch")) as state:
        rows = {state.task_id(key): (row, state.outcome(key)) for key, row in state.tasks().items()}

    assert sorted(line["status"] for line in lines) == [
        "FAILED",
        *["SUCCEEDED"] * 2,
        *["UNFINISHED"] * 2,
    ]
    assert set(rows) == {line["task_id"] for line in lines}
    for line in lines:
        row, outcome = rows[line["task_id"]]
        assert row.status == line["status"].replace("UNFINISHED", "STARTED")
        for field in ("job_id", "result", "error"):
            assert outcome[field] == line[field]
