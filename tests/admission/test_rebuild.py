"""Going on after admission or the ledger has lost what it knew."""

import math
from dataclasses import replace
from decimal import Decimal

import pytest

from sluicegate.admission.explain import standing
from sluicegate.admission.journal import WRITE_INTERVAL, Book, Charge, task_key
from sluicegate.admission.ledger import Ledger, LedgerState
from sluicegate.admission.limits import Rule
from sluicegate.admission.messages import Recalled, Release, Used
from sluicegate.admission.pages import rewrite
from sluicegate.admission.provider import Admission
from sluicegate.admission.rebuild import (
    Bought,
    Census,
    complete_journal,
    rebuilt_admission,
    rebuilt_ledger,
)
from sluicegate.admission.terms import TenantTerms
from sluicegate.model.limits import parse_budget
from sluicegate.model.periods import quarter_of
from sluicegate.store.journal import Journal
from tests.admission.rig import SMALL, Rig, names, set_budget, set_plans, set_slots


def test_a_rebuilt_admission_counts_the_census_and_drops_its_old_pages():
    rig = Rig(rate="3/h", concurrency=1, sizes=SMALL, tenants={"t": TenantTerms(quota=5)})
    entries = rig.ask_many("t", 20, tenant="t")
    [running] = rig.grants()
    rig.settle(running)
    census = Census(untimed_sends=1)
    census.hold(running.id, running.entry, job=True, tenant=True)

    rig.core = Admission(rebuilt_admission(rig.core.dump(), "another", census), SMALL)

    assert (rig.grants(), rig.pages, rig.ledger.status("t").active) == ([], {}, 1)
    assert standing(rig.core, entries[1], rig.now).reason == "not_in_line"
    rig.core.recalled(rig.core.state.recall, Recalled(entries[1:], None))
    assert rig.grants() == []
    rig.tell(Release(running.id))
    [grant] = rig.grants()
    rig.finish(grant)
    assert (names([grant]), rig.grants()) == (["t1"], [])


def test_a_recall_after_a_lost_page_refuses_nobody_and_grants_each_task_once():
    rig = Rig(concurrency=0, sizes=SMALL, max_waiting=20)
    entries = rig.ask_many("t", 20)
    rig.grants()
    rig.core.backlog.fetch(entries[0].lane)
    rig.tell(set_slots("", 1))
    served = []
    while not rig.core.backlog.rewrite:
        rig.core.decide(rig.now)
        for grant in list(rig.core.state.unacknowledged.values()):
            rig.finish(grant)
            served.append(grant)
        rig.core.state.unacknowledged.clear()

    rig.core.rewritten(replace(rewrite(rig.core.backlog.rewrite, [])[0], lost=True))
    rig.core.recalled(rig.core.state.recall, Recalled(entries[len(served) :], None))

    assert [grant.entry for grant in served + rig.serve()] == entries
    assert (rig.refusals, rig.core.state.recall) == ([], None)


def test_a_rebuilt_ledger_counts_a_loan_on_its_way_and_then_learns_the_exact_use():
    rig = Rig(tenants={"t": TenantTerms(quota=2)})
    rig.ask("a", tenant="t")
    rig.grants()
    rig.ask_many("b", 3, tenant="t")
    rig.core.decide(rig.now)

    rig.ledger = Ledger(rebuilt_ledger(rig.ledger.state, {"acme": rig.core.loans.upper_bound()}))

    assert rig.ledger.status("t").active == 4
    assert names(rig.grants()) == ["b0"]
    assert rig.ledger.status("t").active == 2


BUDGET = parse_budget("100 pages/month")


def spending_rig():
    return Rig(budget=BUDGET, tenants={"t": TenantTerms(budget=BUDGET)})


def buy(rig, name, estimate, used=None):
    """Without `used`, the job is still running."""
    rig.ask(name, tenant="t", cost=f"pages={estimate},tasks=1")
    [grant] = rig.grants()
    rig.settle(grant)
    if used is not None:
        report(rig, grant, used)
    return grant


def report(rig, grant, used):
    rig.tell(Release(grant.id, used=Used(grant.id, {"pages": Decimal(used), "tasks": Decimal(1)})))


def counted(rig):
    """By the journal, by the provider's budget and by the tenant's."""
    rig.grants()
    rig.now += WRITE_INTERVAL
    rig.grants()
    rows = Journal(rig.book, {}).spent(0, math.inf)
    return (
        sum(amounts.get("pages", 0) for _, _, amounts in rows),
        rig.core.meters.balance(Rule("", BUDGET[0]), rig.now).spent,
        rig.ledger.status("t", rig.now).limits[0].used,
    )


@pytest.mark.parametrize("written", range(8))
def test_a_rebuild_counts_each_purchase_once_wherever_the_last_batch_ended(written):
    rig, grants = spending_rig(), {}
    steps = [
        lambda: grants.update(done=buy(rig, "done", 9, used=4)),
        lambda: grants.update(late=buy(rig, "late", 20)),
        lambda: grants.update(void=buy(rig, "void", 30)),
        lambda: grants.update(runs=buy(rig, "runs", 10)),
        lambda: report(rig, grants["late"], 15),
        lambda: rig.tell(Release(grants["void"].id)),  # as the audit does after a reset
        lambda: rig.tell(Release(grants["void"].id, used=Used(grants["void"].id))),
    ]
    rig.core.state.journal.last_at = rig.now
    for number, step in enumerate(steps, 1):
        step()
        rig.now += WRITE_INTERVAL * (number == written)
        rig.grants()
    records = {
        grants[name].id: Bought(rig.now, Charge("t", "", quarter_of(rig.now), cost, "h"), final)
        for name, cost, final in [
            ("done", "pages=4,tasks=1", True),
            ("late", "pages=15,tasks=1", True),
            ("runs", "pages=10,tasks=1", False),
        ]
    }
    census, old = Census(bought=records, created={task_key("void"): rig.now}), rig.core.dump()
    census.hold(grants["runs"].id, grants["runs"].entry, job=True, tenant=True)
    rig.book.end_epochs([old.epoch])

    state = rebuilt_admission(old, "another", census)
    complete_journal(state, rig.book, census)
    rig.core = Admission(state)
    rig.book.add(old.journal.gathering)  # A frozen worker brings it late.

    assert counted(rig) == (4 + 15 + 10,) * 3
    report(rig, grants["late"], 15)
    report(rig, grants["runs"], 3)
    assert counted(rig) == (4 + 15 + 3,) * 3
    assert rig.book.estimates == {}


@pytest.mark.parametrize(
    ("created", "pages"),
    [({"unknown": 0}, 0), ({}, 30), ({"other": 0}, 30), ({"unknown": 3600}, 30)],
    ids=["its record has no job", "it is gone", "only others are left", "its id is used again"],
)
def test_a_rebuild_takes_back_an_estimate_only_on_its_own_tasks_word(created, pages):
    rig = spending_rig()
    rig.tell(Release(buy(rig, "unknown", 30).id))
    assert counted(rig) == (30,) * 3
    census = Census(created={task_key(id): rig.now + later for id, later in created.items()})

    state = rebuilt_admission(rig.core.dump(), "another", census)
    complete_journal(state, rig.book, census)
    rig.core = Admission(state)

    assert counted(rig) == (pages,) * 3


@pytest.mark.parametrize("corrected", ["before the rebuild", "after it"])
def test_a_rebuilt_ledger_takes_a_correction_off_once(corrected):
    rig = spending_rig()
    grant = buy(rig, "a", 20)
    rig.tell(Release(grant.id))  # as a task does whose job goes on
    rig.grants()
    if corrected == "before the rebuild":
        report(rig, grant, 15)
        rig.core.decide(rig.now)

    rig.ledger = Ledger(rebuilt_ledger(LedgerState(file=rig.ledger.state.file), {}))
    report(rig, grant, 15)

    assert counted(rig) == (15, 15, 15)


def test_a_budget_counts_what_was_spent_before_it_was_set_or_under_another_period():
    rig, daily = Rig(), parse_budget("100 pages/day")

    def set_budgets(budget):
        rig.tell(set_budget("", budget, replace=True))
        set_plans(rig.ledger, {"t": TenantTerms(budget=budget)})

    buy(rig, "before", 9, used=4)
    set_budgets(BUDGET)
    assert counted(rig) == (4, 4, 4)

    set_budgets(daily)
    buy(rig, "meanwhile", 95, used=95)
    set_budgets(BUDGET)
    rig.ask("too much", tenant="t", cost="pages=2")

    assert rig.grants() == []
    assert counted(rig) == (99, 99, 99)


@pytest.mark.parametrize("owner", ["provider", "tenant"])
def test_a_rebuild_keeps_a_count_that_reaches_back_past_the_journal(owner):
    budget = parse_budget("10 tasks/month")
    rig = (
        Rig(budget=budget)
        if owner == "provider"
        else Rig(tenants={"t": TenantTerms(budget=budget)})
    )
    rig.ask_many("before", 7, tenant="t")
    assert len(rig.serve()) == 7
    rig.book = Book(batches=rig.book.batches, whole_since=rig.now)

    rig.core = Admission(rebuilt_admission(rig.core.dump(), "another", Census()))
    rig.ledger = Ledger(rebuilt_ledger(rig.ledger.state, {}))
    rig.ask_many("after", 7, tenant="t")

    assert len(rig.grants()) == 3
