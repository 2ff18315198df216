"""What earlier versions stored must open on this one, with nothing left out."""

import json
import shutil
import zlib
from decimal import Decimal

import pytest

from sluicegate.admission.ledger import LEDGER, Ledger
from sluicegate.admission.messages import POOL
from sluicegate.admission.provider import Admission
from sluicegate.admission.state import STATE
from sluicegate.admission.status import provider_status
from sluicegate.batch.state import open_state
from sluicegate.model.limits import Limit
from sluicegate.store.addresses import read_token
from sluicegate.store.blobs import read_result
from sluicegate.upgrade.earlier import Event
from sluicegate.upgrade.states import admission_after, ledger_after
from tests.replay.record import HISTORIES, STORED, load, started
from tests.replay.recordings import cut_to, releases

VERSIONS = releases(STORED)
SINCE_0_2 = releases(STORED, since="0.2.0")


def files(folder, pattern):
    found = sorted(folder.glob(pattern))
    assert found
    return found


def as_input(file):
    return [Event("start", "", [file.read_bytes()], 0)]


def admission_in(file):
    return Admission(admission_after(as_input(file), now=0))


def last(folder, name):
    """The state that the last run of a workflow began with."""
    return files(folder, f"{name}.*.zlib")[-1]


def uses(owner):
    return {each.name: (each.used, each.reserved) for each in owner.limits}


def opened(data):
    return json.loads(zlib.decompress(data))


@VERSIONS
def test_a_state_loses_none_of_its_settings_or_counts(folder):
    for pattern, fields, convert in (
        (
            "*.admission.*",
            ("paused", "job_seconds"),
            lambda file: STATE.pack(admission_in(file).dump()),
        ),
        (
            "*.ledger.*",
            ("file", "tenants", "budgets", "providers", "handlers"),
            lambda file: LEDGER.pack(ledger_after(as_input(file))),
        ),
    ):
        for file in files(folder, pattern):
            old = {
                name: value for name, value in opened(file.read_bytes()).items() if name in fields
            }
            assert cut_to(opened(convert(file)), old) == old, file.name


@VERSIONS
def test_admission_keeps_each_limit_and_each_stop(folder):
    for file in files(folder, "*.admission.*"):
        old, admission = opened(file.read_bytes()), admission_in(file)
        limits, given = admission.limits, old["limits"]
        slots = given["accounts"] | old["account_overrides"] | {"": given["concurrency"]}
        rates = given.get("account_rates", {}) | {"": old["rate_override"] or given["rate"]}
        budgets = given.get("account_budgets", {}) | {"": given.get("budget", [])}
        budgets |= old.get("budget_overrides", {})

        assert {owner: limits.slots(owner) for owner in slots} == slots, file.name
        for kind, owners in (("rate", rates), ("budget", budgets)):
            for owner, listed in owners.items():
                expected = {Limit(Decimal(amount), *rest) for amount, *rest in listed}
                assert expected <= set(limits.limits(owner, kind)), file.name
        stops = {
            (s.reach.scope, s.reach.name, s.until) for s in admission.state.stops if s.in_force
        }
        assert stops >= {
            (s["scope"], s["name"], s["until"]) for s in old["stops"]["active"].values()
        }


@VERSIONS
def test_admission_takes_up_its_holders_and_controls(folder):
    busy = admission_in(folder / "still-open.admission.2.zlib")
    paged = admission_in(folder / "pages.admission.2.zlib")

    assert busy.meters.running("") == 7
    # Its tasks ask again, so the old line's pages go.
    assert {notice.kind for notice in paged.state.unacknowledged.values()} == {"discard"}
    assert busy.state.paused.reason == "recording"
    assert (busy.limits.slots("closed"), busy.limits.slots("a")) == (0, 1)
    assert [window.amount for window in busy.limits.limits("", "rate")] == [20, 99]


@SINCE_0_2
def test_admission_takes_up_its_budgets_windows_and_pool(folder):
    admission = admission_in(last(folder, "metered-and-open.admission"))

    status = provider_status(admission, admission.state.paused.since)

    accounts = {account.name: account for account in status.accounts}
    assert status.running == 2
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


@SINCE_0_2
def test_the_ledger_takes_up_its_counts_and_both_layers_of_terms(folder):
    now = admission_in(last(folder, "metered-and-open.admission")).state.paused.since

    ledger = Ledger(ledger_after(as_input(last(folder, "metered-and-open.ledger"))))

    tenant, layers = ledger.status("t", now), ledger.plans.get("t")
    assert (tenant.quota, tenant.active, uses(tenant)) == (3, 2, {"50 pages/month": (19, 14)})
    assert tenant.limits[0].resets_at.hour == 15  # midnight in Tokyo
    assert (layers.plan.quota, layers.operator.quota, ledger.terms("other").quota) == (4, 3, 5)
    assert uses(ledger.status("spent", now)) == {"10 pages/month": (9, 0)}
    assert ledger.terms("spent").over_budget == "wait"


def test_the_pool_that_0_2_implied_is_taken_up():
    """Its file had no `pool`, and only accounts with keys. Later releases have no such pools."""
    admission = admission_in(last(STORED / "0.2.0", "implicit-pool.admission"))

    assert admission.limits.choices(POOL) == ("k1", "k2")
    assert sorted(each.lane.account for each in admission.state.holders.values()) == ["k1", "k2"]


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
    admission = admission_in(last(folder, f"pause-{how}.admission"))
    pause = admission.state.paused
    end = pause.since + (seconds or 10**9)

    assert (pause.by, pause.reason) == ("recorder", reason)
    assert admission.state.pause(end - 0.01) == pause
    assert admission.state.pause(end + 0.01) == (None if seconds else pause)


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
        rows = {
            state.task_id(key): (row, state.stored(key).outcome)
            for key, row in state.tasks().items()
        }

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
