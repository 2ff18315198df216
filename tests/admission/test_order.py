"""Promise 5, in named cases."""

from sluicegate.admission.messages import Pause, Resume, Withdraw
from sluicegate.admission.terms import TenantTerms
from tests.admission.rig import SMALL, Rig, names, set_plans, set_slots


def tenants(grants):
    return "".join(grant.entry.lane.tenant or "-" for grant in grants)


def test_the_larger_priority_goes_first():
    rig = Rig(concurrency=1)
    for name, priority in (("low", -(2**63)), ("usual", 0), ("top", 2**63 - 1), ("high", 5)):
        rig.ask(name, tenant=name, priority=priority)
    rig.carry_over()

    assert names(rig.serve()) == ["top", "high", "usual", "low"]


def test_priority_neither_preempts_nor_bypasses_a_limit():
    rig = Rig(concurrency=1)
    rig.ask("running")
    [running] = rig.grants()
    rig.ask("urgent", priority=100)

    assert rig.grants() == []
    rig.finish(running)
    assert names(rig.grants()) == ["urgent"]


def test_a_tenants_tasks_go_by_due_time_then_creation_across_accounts():
    rig = Rig(concurrency=1)
    rig.ask("late", "a", "x", due=9)
    rig.ask("older", "a", "y", due=5)
    rig.ask("newer", "a", "x", due=5)
    rig.ask("early", "a", "y", due=1)

    assert names(rig.serve()) == ["early", "older", "newer", "late"]


def test_tenants_take_turns_and_no_tenant_counts_as_one():
    rig = Rig(concurrency=1)
    for tenant in ("a", "", "b"):
        rig.ask_many(f"{tenant}-", 3, tenant=tenant)

    assert tenants(rig.serve()) == "a-ba-ba-b"


def test_turns_are_in_proportion_to_weight():
    rig = Rig(concurrency=1, tenants={"b": TenantTerms(weight=3), "c": TenantTerms(weight=0.5)})
    for tenant in "abc":
        rig.ask_many(tenant, 40, tenant=tenant)

    order = tenants(rig.serve(45))

    assert [order.count(tenant) for tenant in "abc"] == [10, 30, 5]


def test_idle_time_earns_no_credit():
    rig = Rig(concurrency=1)
    rig.ask("b", "b")
    rig.ask_many("a", 30, tenant="a")
    rig.serve(20)
    rig.ask_many("b", 10, tenant="b")

    assert tenants(rig.serve(6)) == "bababa"


def test_a_round_goes_on_where_it_was_after_a_carry_over():
    rig = Rig(concurrency=1)
    for tenant in "abc":
        rig.ask_many(tenant, 2, tenant=tenant)
    rig.serve(2)
    rig.carry_over()

    assert tenants(rig.serve()) == "cabc"


def test_a_blocked_task_never_blocks_one_that_fits():
    rig = Rig(accounts={"closed": 0}, tenants={"broke": TenantTerms(quota=0)})
    rig.ask("no slot", "a", "closed", priority=9)
    rig.ask("no quota", "broke", "open", priority=9)
    rig.ask("fits", "a", "open")

    assert names(rig.serve()) == ["fits"]
    rig.tell(set_slots("closed", 1))
    assert names(rig.serve()) == ["no slot"]
    set_plans(rig.ledger, {"broke": TenantTerms(quota=1)})
    assert names(rig.serve()) == ["no quota"]


def test_an_urgent_task_passes_a_backlog_on_pages():
    rig = Rig(concurrency=1, sizes=SMALL)
    rig.ask_many("bulk", 50)
    rig.serve(5)
    rig.ask("urgent", priority=1)

    assert len(rig.pages) > 5
    assert names(rig.serve(2)) == ["urgent", "bulk5"]


def test_tasks_withdrawn_from_pages_get_no_grant_and_leave_no_page():
    rig = Rig(sizes=SMALL)
    rig.tell(Pause())
    entries = rig.ask_many("t", 50)
    rig.grants()
    rig.tell(*map(Withdraw, entries[:-1]))

    assert rig.core.backlog.total == 1
    rig.tell(Resume())
    assert names(rig.serve()) == ["t49"]
    assert rig.pages == {}


def test_a_weight_holds_when_the_run_ends_between_a_loan_and_its_use():
    rig = Rig(concurrency=1, tenants={"b": TenantTerms(weight=2)})
    rig.ask_many("a", 3, tenant="a")
    rig.ask_many("b", 4, tenant="b")
    lend = rig.lend

    def lend_and_end_the_run():
        if borrow := lend():
            rig.carry_over()
        return borrow

    rig.lend = lend_and_end_the_run
    assert names(rig.serve()) == ["a0", "b0", "b1", "a1", "b2", "b3", "a2"]
