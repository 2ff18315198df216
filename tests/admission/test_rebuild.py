"""Going on after admission or the ledger has lost what it knew."""

from dataclasses import replace
from decimal import Decimal

import pytest

from sluicegate.admission.explain import standing
from sluicegate.admission.ledger import Ledger, LedgerState, TenantTerms
from sluicegate.admission.messages import Limits, Recalled, Release, Used
from sluicegate.admission.pages import rewrite
from sluicegate.admission.provider import Admission
from sluicegate.admission.rebuild import (
    Bought,
    Census,
    Corrections,
    rebuilt_admission,
    rebuilt_ledger,
    recount_admission,
    recount_ledger,
)
from sluicegate.admission.state import AdmissionState, Charge
from sluicegate.model.budgets import parse_budget, quarter_of
from tests.admission.rig import SMALL, Rig, names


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
    rig.core.state.limits = replace(rig.core.state.limits, concurrency=1)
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


def test_a_job_that_was_granted_before_the_last_run_began_is_not_counted_again():
    limits = Limits(budget=parse_budget("100 pages/month"))
    old = AdmissionState("acme", "e", version=2, limits=limits, grants=1)
    job = Bought("acme", 950, Charge("", "", 900, "pages=7"), final=True, inherited=False)

    recount_admission(old, 940, {"e-1": job, "e-2": job})

    assert old.spending.balance("", limits.budget[0], None, 900).spent == 7


def test_a_later_grant_is_counted_though_its_submit_has_no_time_yet():
    limits = Limits(budget=parse_budget("100 pages/month"))
    old = AdmissionState("acme", "e", version=2, limits=limits, grants=1)
    task_began = 910
    job = Bought("acme", task_began, Charge("", "", 900, "pages=7"), final=False, inherited=False)

    recount_admission(old, 940, {"e-2": job})

    assert old.spending.balance("", limits.budget[0], None, 900).spent == 7


def test_a_rebuilt_ledger_counts_a_reservation_whose_report_never_came():
    terms = TenantTerms(budget=parse_budget("100 pages/month"))
    old = LedgerState(version=2, file={"t": terms})
    old.budgets.reserved = {"acme": {"t": {900: {"pages": Decimal(7 + 5)}}}}
    running = Bought("acme", 930, Charge("t", "", 900, "pages=5"), final=False, inherited=False)

    recount_ledger(old, 940, {"e-2": running}, {}, reserving={"e-2"}, corrections=())

    assert old.budgets.balances("t", terms, 900)[0].spent == 7


@pytest.mark.parametrize("corrected", ["before the rebuild", "after it"])
def test_a_rebuilt_ledger_takes_a_correction_off_once(corrected):
    terms = TenantTerms(budget=parse_budget("100 pages/month"))
    rig = Rig(tenants={"t": terms})
    rig.ask("a", tenant="t", cost="pages=20")
    [grant] = rig.grants()
    rig.finish(grant)  # as a task does whose job goes on
    rig.grants()
    report = Release(grant.id, used=Used(grant.id, {"pages": Decimal(15)}))
    if corrected == "before the rebuild":
        rig.tell(report)
        rig.core.decide(rig.now)
    quarter = quarter_of(rig.now)
    job = Bought("acme", rig.now, Charge("t", "", quarter, "pages=15"), final=True, inherited=False)

    blank = LedgerState(version=2, file={"t": terms})
    recount_ledger(blank, 0, {grant.id: job}, {}, (), [Corrections.of(rig.core.state)])
    rig.ledger = Ledger(blank)
    rig.tell(report)
    rig.grants()

    assert rig.ledger.status("t", rig.now).limits[0].used == 15
