"""What a backlog waits for and when it will have drained, judged by what then happens."""

import pytest

from sluicegate.admission.explain import standing
from sluicegate.admission.messages import Outcome, Pause, Release
from sluicegate.admission.rate import Sends
from sluicegate.admission.status import provider_status
from sluicegate.admission.terms import TenantTerms
from sluicegate.model.limits import parse_budget
from tests.admission.rig import SMALL, START, Rig


def bottlenecks(rig):
    return [
        (b.reason, b.message, b.waiting) for b in provider_status(rig.core, rig.now).bottlenecks
    ]


def test_each_limit_is_named_with_the_tasks_behind_it():
    tenants = {name: TenantTerms(quota=1) for name in "ab"}
    rig = Rig(accounts={"x": 1}, tenants=tenants, sizes=SMALL)
    rig.ask_many("x", 8, account="x")
    rig.ask_many("a", 3, tenant="a")
    for grant in rig.grants():
        rig.settle(grant)
    rig.grants()
    full = ("account_concurrency", "account x runs 1 of 1 jobs", 7)
    assert bottlenecks(rig) == [full, ("tenant_quota", "tenant a uses all of its quota", 2)]

    rig.ask_many("b", 9, tenant="b", handler="other")
    rig.settle(*rig.grants())
    rig.grants()
    assert bottlenecks(rig) == [("tenant_quota", "2 tenants use all of their quotas", 10), full]


def test_a_rate_with_room_is_not_blamed():
    rig = Rig("5/s")
    rig.ask("t")
    assert [reason for reason, _, _ in bottlenecks(rig)] == ["in_line"]
    rig.ask_many("more", 20)
    rig.grants()
    assert [reason for reason, _, _ in bottlenecks(rig)] == ["rate"]


def test_an_empty_line_has_no_bottleneck_and_no_forecast():
    status = provider_status(Rig("1/s").core, START)
    assert (status.bottlenecks, status.drained_at) == ([], None)


@pytest.mark.parametrize(
    ("limits", "cost", "within"),
    [
        ({"rate": "2/s"}, "", 2),
        ({"rate": "100 pages/min"}, "pages=10,tasks=1", 60),
        ({"rate": "5/s", "budget": parse_budget("200 pages/day")}, "pages=10,tasks=1", 10),
    ],
)
def test_the_forecast_foretells_the_last_grant(limits, cost, within):
    rig = Rig(sizes=SMALL, **limits)
    rig.ask_many("t", 90, cost=cost)
    rig.serve(most=5)

    told = provider_status(rig.core, rig.now).drained_at.timestamp()

    assert told == pytest.approx(rig.serve()[-1].term.not_before, abs=within)


@pytest.mark.parametrize("limits", [{"concurrency": 2}, {"accounts": {"x": 2}}])
def test_long_jobs_set_the_pace_though_the_last_submits_came_in_a_burst(limits):
    rig = Rig("5/s", **limits)
    *_, last = rig.ask_many("t", 24, account="x")

    def run_two():
        grants = rig.grants()
        for grant in grants:
            rig.settle(grant)
        return grants

    def end(grants):
        rig.now += 600
        rig.tell(*(Release(grant.id, job_seconds=600) for grant in grants))

    end(run_two())
    running = run_two()
    told = provider_status(rig.core, rig.now).drained_at.timestamp()
    assert rig.now + standing(rig.core, last, rig.now).wait == pytest.approx(told, abs=1)
    while rig.core.backlog.total:
        end(running)
        running = run_two()
    assert told == pytest.approx(rig.now, abs=10)


def test_nobody_can_tell_behind_a_stop_or_an_open_pause():
    rig = Rig("1/s")
    rig.ask("first", account="x")
    [grant] = rig.grants()
    rig.ask_many("t", 3, account="x")
    rig.tell(Pause("ops", "", 600))
    assert provider_status(rig.core, rig.now).drained_at.timestamp() > START + 600
    rig.tell(Pause("ops"))
    assert provider_status(rig.core, rig.now).drained_at is None

    rig.core.state.paused = None
    rig.finish(grant, Outcome.ACCOUNT_REJECTED, reason="no balance")
    assert provider_status(rig.core, rig.now).drained_at is None
    assert [(reason, waiting) for reason, _, waiting in bottlenecks(rig)] == [("stopped", 3)]


def test_a_steady_flow_looks_steady_after_old_sends_were_merged():
    sends = Sends()
    for n in range(5 * 3000):
        sends.add(START + n / 5 + 0.1)
        sends.compact(0, START + n / 5 + 0.1)

    minutes = sends.histogram(START + 3000, width=60, bins=60)

    assert len(sends.times) < 2500
    assert sum(minutes) == 15_000
    assert sum(minutes[:10]) < 150
    assert minutes[11:] == pytest.approx([300] * 49, abs=15)


def test_the_ledger_gives_its_tenants_in_pages():
    ledger = Rig(tenants={name: TenantTerms(quota=1) for name in "ace"}).ledger
    pages = (ledger.statuses("bd", START, after, most=2) for after in ("", "b", "d"))
    assert [[tenant.name for tenant in page] for page in pages] == [["a", "b"], ["c", "d"], ["e"]]


def test_an_estimate_allows_for_a_full_quota_or_says_that_it_cannot_tell():
    rig = Rig(rate="5/s", tenants={"t": TenantTerms(quota=1)})
    *_, last = rig.ask_many("t", 6, tenant="t")
    [first] = rig.grants()
    rig.settle(first)
    rig.grants()
    assert standing(rig.core, last, rig.now).wait is None
    assert provider_status(rig.core, rig.now).drained_at is None

    rig.now += 30
    rig.tell(Release(first.id, job_seconds=30))
    rig.settle(*rig.grants())
    rig.grants()

    assert standing(rig.core, last, rig.now).wait == 4 * 30
    assert provider_status(rig.core, rig.now).drained_at.timestamp() == pytest.approx(
        rig.now + 120, abs=1
    )
