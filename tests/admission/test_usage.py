"""Weighted rates, budgets and pools on a fake clock."""

from decimal import Decimal

import pytest

from sluicegate.admission import tenant_budgets
from sluicegate.admission.closures import is_closed
from sluicegate.admission.ledger import Ledger, LedgerState
from sluicegate.admission.limits import strictest
from sluicegate.admission.messages import (
    POOL,
    Configure,
    Lane,
    Need,
    Release,
    Used,
)
from sluicegate.admission.terms import TenantTerms
from sluicegate.model.limits import parse_budget, parse_rate
from tests.admission.rig import FILE, SMALL, START, Rig, names, set_rate, settings

HOUR = 3600


def pages(count):
    return f"pages={count},tasks=1"


def test_a_large_task_claims_its_window_and_tasks_without_the_unit_go_on():
    rig = Rig("100 pages/min")
    rig.ask("first", "a", cost=pages(60))
    rig.ask("large", "b", cost=pages(90))
    rig.ask("small", "c", handler="other", cost=pages(1))
    rig.ask("video", "d", handler="video")

    served = rig.serve()

    assert names(served) == ["first", "video", "large", "small"]
    assert served[2].term.not_before >= START + 60


@pytest.mark.parametrize("owner", ["provider", "tenant"])
def test_a_budget_reserves_both_kinds_of_token_where_a_rate_counts_the_larger(owner):
    budget = parse_budget("250 tokens/day")
    limits = (
        {"budget": budget}
        if owner == "provider"
        else {"tenants": {"t": TenantTerms(budget=budget)}}
    )
    rig = Rig("120 tokens/min", **limits)
    rig.ask_many("call", 3, tenant="t", cost="input_tokens=60,output_tokens=60,tasks=1,tokens=60")

    assert len(rig.grants()) == 2
    rig.now += HOUR / 4
    rig.tell(set_rate(parse_rate("1000 tokens/min")))
    assert rig.grants() == []


def test_a_lane_that_does_not_fit_a_budget_leaves_the_rest_to_others():
    rig = Rig(budget=parse_budget("10 pages/hour"))
    for name, count in (("a", 6), ("b", 6), ("c", 4)):
        rig.ask(name, name, cost=pages(count))

    served = rig.serve()

    assert names(served) == ["a", "c", "b"]
    assert [grant.term.not_before - START for grant in served] == [0, 0, HOUR]


def test_a_request_cannot_arrive_in_a_period_that_it_is_not_counted_in():
    rig = Rig(budget=parse_budget("10 pages/hour"))
    rig.now = START + HOUR - 1
    rig.ask("early", cost=pages(10))
    [early] = rig.grants()
    rig.now += 0.5
    rig.ask("late", cost=pages(10))
    [late] = rig.grants()

    assert early.term.not_after < START + HOUR <= late.term.not_before
    assert rig.core.renew(early.id, START + HOUR + 1) is None


def test_a_new_budget_counts_the_work_under_way_and_a_correction_counts_once():
    rig = Rig()
    rig.ask("running", cost=pages(8))
    [running] = rig.grants()
    rig.settle(running)
    rig.tell(Configure(settings(budget=parse_budget("10 pages/day")), FILE))
    rig.ask_many("t", 3, cost=pages(3))
    assert rig.grants() == []

    report = Release(running.id, used=Used(running.id, {"pages": Decimal(4)}))
    rig.tell(report, report)
    rig.carry_over()

    assert names(rig.grants()) == ["t0", "t1"]


def test_a_spent_tenant_holds_neither_other_units_nor_a_job_that_exists():
    terms = TenantTerms(budget=parse_budget("5 pages/day"), over_budget="wait")
    rig = Rig(tenants={"t": terms})
    rig.ask_many("ocr", 2, tenant="t", cost=pages(5))
    rig.ask("video", "t", handler="video")
    rig.ask("resolved", "t", need=Need.TRACK, cost=pages(5))

    assert names(rig.grants()) == ["ocr0", "video", "resolved"]
    rig.carry_over()
    rig.core.decide(rig.now)
    assert rig.core.state.loans.borrow is None


def test_tasks_on_pages_fail_too_when_their_tenant_is_over_budget():
    rig = Rig(tenants={"t": TenantTerms(budget=parse_budget("14 pages/day"))}, sizes=SMALL)
    rig.ask_many("t", 40, tenant="t", cost=pages(7))

    assert len(rig.serve()) == 2
    assert [refusal.code for refusal in rig.refusals] == ["over_budget"] * 38


def test_a_full_ledger_makes_further_tenants_wait(monkeypatch):
    monkeypatch.setattr(tenant_budgets, "MOST_COUNTS", 2)
    rig = Rig(tenants={"*": TenantTerms(budget=parse_budget("9 pages/hour"))})
    for tenant in "abc":
        rig.ask(tenant, tenant, cost=pages(1))

    assert [grant.term.not_before >= START + HOUR for grant in rig.serve()] == [False, False, True]


def test_a_pool_gives_the_least_busy_account_that_has_room_and_is_closed_when_all_are_spent():
    budgets = {"*": parse_budget("20 pages/day"), "c": parse_budget("0 pages/day")}
    rig = Rig(pool=("a", "b", "c"), account_budgets=budgets)
    rig.ask("named", account="a", cost=pages(10))
    rig.ask_many("t", 4, account=POOL, cost=pages(10))

    first, *others = (grant.account for grant in rig.grants()[1:])

    assert (first, sorted(others)) == ("b", ["a", "b"])
    assert is_closed(rig.core, Lane("", POOL, "h"), rig.now, pages(1))
    assert not is_closed(rig.core, Lane("", POOL, "h"), rig.now + 24 * HOUR, pages(1))


def test_the_strictest_file_holds_for_the_new_limits():
    day, month = parse_budget(["5 usd/day", "90 usd/month"])
    [looser] = parse_budget("9 usd/day")
    one = settings(parse_rate("5/s"), budget=(looser, month), pool=("a", "b"))
    other = settings(
        parse_rate("9 pages/s"), budget=(day,), pool=("b", "c"), account_budgets={"*": (day,)}
    )
    ledger = Ledger(LedgerState(files={"one": {"*": TenantTerms(budget=(day,))}}))
    ledger.configure({"t": TenantTerms(budget=(looser, month))}, [], [], "other")

    merged = strictest([one, other])

    assert merged.limits["rate"][""] == parse_rate(["5/s", "9 pages/s"])
    assert (merged.pool, merged.limits["budget"]["*"]) == (("b",), (day,))
    assert set(merged.limits["budget"][""]) == set(ledger.terms("t").budget) == {day, month}


def test_a_task_in_two_units_is_not_starved_by_tasks_in_each():
    rig = Rig(["8 x/4s", "8 y/4s"])
    for unit in "xy":
        rig.ask_many(f"early-{unit}", 2, handler=unit, cost=f"{unit}=4")
        rig.serve()
        rig.now += 2
    rig.now -= 2
    rig.ask("large", handler="both", priority=9, cost="x=8,y=8")
    for unit in "xy":
        rig.ask_many(unit, 10, handler=unit, cost=f"{unit}=4")

    assert names(rig.serve()).index("large") <= 8


@pytest.mark.parametrize("cost", [pages(200), "tasks=1,pages"], ids=["large", "no estimate"])
def test_a_task_that_a_new_limit_shuts_out_waits_and_lets_others_by(cost):
    rig = Rig()
    rig.ask("shut out", cost=cost)
    rig.tell(set_rate(parse_rate("100 pages/min")))
    assert (rig.grants(), rig.refusals) == ([], [])

    rig.ask("small", cost=pages(1))

    assert names(rig.grants()) == ["small"]
    assert [(each.ticket.task, each.ask_again) for each in rig.refusals] == [("shut out", True)]


def test_a_rate_set_at_run_time_leaves_the_windows_in_other_units():
    rig = Rig(["50/s", "100 pages/min"])
    rig.tell(set_rate(parse_rate("5/s")))
    rig.ask_many("t", 2, cost=pages(60))

    first, second = rig.serve()

    assert second.term.not_before >= first.term.not_before + 60
    assert rig.core.limits.limits("", "rate") == parse_rate("5/s, 100 pages/min")
