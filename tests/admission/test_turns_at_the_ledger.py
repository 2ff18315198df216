"""Nobody starves while loans travel between admission and the ledger."""

from collections import Counter
from random import Random

import pytest

from sluicegate.admission.messages import Grant, Release, Room, Withdraw
from sluicegate.admission.terms import TenantTerms
from tests.admission.rig import Rig, names


@pytest.mark.parametrize("tenant", ["bulk", ""])
def test_urgent_tasks_that_keep_coming_hold_up_no_other_where_nothing_is_scarce(tenant):
    rig, started = Rig(), Counter()
    rig.ask("first", tenant="urgent", priority=1)
    rig.ask_many("low", 40, tenant=tenant)
    for n in range(4):
        rig.core.decide(rig.now)
        notices = dict(rig.core.state.unacknowledged)
        rig.core.acknowledge(notices)
        started.update(g.entry.lane.tenant for g in notices.values() if isinstance(g, Grant))
        rig.ask(f"urgent{n}", tenant="urgent", priority=1)  # while the ledger is being asked
        rig.lend()
    assert (started[tenant], started["urgent"]) == (40, 3)


def test_bundles_at_one_provider_share_a_quota_with_single_tasks_at_another():
    singles = Rig(tenants={"t": TenantTerms(quota=32)})
    bundles = Rig(name="other", ledger=singles.ledger)
    rigs, ledger, random = {"acme": singles, "other": bundles}, singles.ledger, Random(0)
    running, started = [], Counter()

    def offer():
        offers = dict(ledger.state.unacknowledged)
        for provider, tenant in offers.values():
            rigs[provider].tell(Room([tenant]))
        ledger.acknowledge(offers)
        return offers

    def start_all():
        for name, rig in [*rigs.items()] * 3:
            for grant in rig.grants():
                rig.settle(grant)
                running.append((rig, grant))
                started[name] += 1

    singles.offer = bundles.offer = offer
    singles.ask_many("s", 200, tenant="t")
    start_all()
    bundles.ask_many("b", 100, tenant="t", cost="tasks=2")
    started.clear()
    for _ in range(100):
        rig, grant = running.pop(random.randrange(len(running)))
        rig.tell(Release(grant.id))
        start_all()
        assert 31 <= sum(2 if rig is bundles else 1 for rig, _ in running) <= 32
    assert min(started["acme"], started["other"]) >= 30


def test_no_room_gathers_for_a_bundle_that_has_left_the_line():
    rig = Rig(tenants={"t": TenantTerms(quota=32)})
    rig.ask_many("long", 31, tenant="t")
    rig.grants()
    bundle = rig.ask("bundle", tenant="t", cost="tasks=4")
    rig.ask("single", tenant="t")
    assert rig.grants() == []

    rig.tell(Withdraw(bundle))

    assert [grant.entry.ticket.task for grant in rig.grants()] == ["single"]


def test_a_task_that_no_longer_fits_needs_no_loan_and_so_holds_up_nobody():
    rig = Rig(accounts={"small": 1, "large": 9})
    rig.ask("lent", tenant="a", account="small")
    rig.core.decide(rig.now)
    rig.ask("urgent", tenant="b", account="small", priority=1)  # while the ledger is being asked
    rig.ask("plain", account="large", priority=-1)
    rig.lend()

    rig.core.decide(rig.now)

    assert names(rig.core.state.unacknowledged.values()) == ["lent", "plain"]
