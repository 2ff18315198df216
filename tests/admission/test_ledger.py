"""Tenant quotas across providers."""

from collections import Counter

from sluicegate.admission.ledger import LEDGER, Ledger, LedgerState
from sluicegate.admission.messages import Borrow, Room, Want, Withdraw
from sluicegate.admission.terms import TenantTerms
from tests.admission.rig import Rig, names, set_plans


class Desk:
    """Borrows one tenant's slots in the name of any provider."""

    def __init__(self, quota):
        self.ledger = Ledger(LedgerState(file={"t": TenantTerms(quota)}))
        self._versions = Counter()

    def borrow(self, provider, using, more, epoch="e"):
        self._versions[provider] += 1
        self.last = Borrow(provider, epoch, self._versions[provider], {"t": Want(using, more)})
        self.ledger = Ledger(LEDGER.unpack(LEDGER.pack(self.ledger.dump())))
        return sum(loan.slots for loan in self.ledger.lend(self.last).values())

    def offers(self):
        offers = dict(self.ledger.state.unacknowledged)
        self.ledger.acknowledge(offers)
        return [provider for provider, _ in offers.values()]


def test_a_quota_spans_providers():
    desk = Desk(quota=3)

    assert [desk.borrow(provider, 0, 2) for provider in "pqr"] == [2, 1, 0]


def test_providers_take_turns_at_a_full_tenant():
    desk = Desk(quota=1)
    for provider in "pqr":
        desk.borrow(provider, 0, 5)

    holder, turns = "p", []
    for _ in range(6):
        if not desk.borrow(holder, 0, 5):
            [holder] = desk.offers()
            assert desk.borrow(holder, 0, 5) == 1
        turns.append(holder)

    assert "".join(turns) == "pqrpqr"


def test_an_offer_that_is_not_taken_passes_on():
    desk = Desk(quota=1)
    for provider in "pqr":
        desk.borrow(provider, 0, 1)

    desk.borrow("p", 0, 0)
    assert desk.offers() == ["q"]
    desk.borrow("q", 0, 0)
    assert desk.offers() == ["r"]


def test_a_repeat_gets_the_same_answer_and_a_stale_request_changes_nothing():
    desk = Desk(quota=5)
    desk.borrow("p", 0, 0)
    stale = desk.last
    desk.borrow("p", 0, 3)

    assert desk.ledger.lend(desk.last)["t"].slots == 3
    assert desk.ledger.lend(stale) == {}
    assert desk.ledger.status("t").active == 3


def test_a_new_quota_counts_the_running_and_raising_it_wakes_waiters():
    desk = Desk(quota=None)
    desk.borrow("p", 0, 4)
    set_plans(desk.ledger, {"t": TenantTerms(quota=2)})

    assert desk.borrow("q", 0, 1) == 0
    set_plans(desk.ledger, {"t": TenantTerms(quota=5)})
    assert desk.offers() == ["q"]


def test_the_slots_of_a_deleted_admission_are_freed_by_its_successor():
    desk = Desk(quota=2)
    desk.borrow("p", 0, 2)

    desk.ledger.lend(Borrow("p", "successor", 1, {"another": Want(0, 1)}))

    assert desk.ledger.status("t").active == 0


def test_run_time_beats_the_file_and_a_tenants_own_entry_beats_the_default():
    ledger = Ledger(LedgerState(file={"*": TenantTerms(1, 2), "big": TenantTerms(quota=20)}))
    set_plans(ledger, {"*": TenantTerms(quota=3), "banned": TenantTerms(quota=0)})

    assert [ledger.terms(t)[:2] for t in ("any", "big", "banned")] == [(3, 2), (20, 2), (0, 2)]


def test_a_waiting_task_holds_no_slot():
    rig = Rig(accounts={"closed": 0}, tenants={"full": TenantTerms(quota=0)})
    rig.ask("waits for its account", "a", "closed")
    rig.ask("waits for its tenant", "full", "open")
    rig.grants()

    assert (rig.ledger.status("a").active, rig.core.meters.running("")) == (0, 0)


def test_room_that_overtakes_the_answer_full_is_not_lost():
    rig = Rig(tenants={"a": TenantTerms(quota=0)})
    rig.ask("t", "a")
    rig.core.decide(rig.now)
    borrow = rig.core.state.loans.borrow
    full = rig.ledger.lend(borrow)
    set_plans(rig.ledger, {"a": TenantTerms(quota=1)})
    rig.offer()
    rig.core.lent(borrow.version, full)

    assert names(rig.grants()) == ["t"]


def test_a_full_tenant_is_not_asked_about_again_after_a_carry_over():
    rig = Rig(tenants={"a": TenantTerms(quota=0)})
    rig.ask("t", "a")
    rig.grants()
    rig.carry_over()
    rig.core.decide(rig.now)

    assert rig.core.state.loans.borrow is None
    rig.tell(Room(["a"]))
    rig.core.decide(rig.now)
    assert {t: want[:2] for t, want in rig.core.state.loans.borrow.tenants.items()} == {"a": (0, 1)}


def test_a_full_tenant_whose_tasks_have_left_is_forgotten():
    rig = Rig(tenants={"*": TenantTerms(quota=0)})
    entry = rig.ask("t", "a")
    rig.grants()
    rig.tell(Withdraw(entry))
    rig.grants()

    assert rig.ledger.state.tenants == {}
