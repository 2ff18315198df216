"""Workers' files that differ."""

from sluicegate.admission.ledger import Ledger, LedgerState
from sluicegate.admission.limits import strictest
from sluicegate.admission.messages import Configure, Lapse
from sluicegate.admission.terms import TenantTerms
from sluicegate.model.limits import parse_rate
from tests.admission.rig import FILE, Rig, settings


def test_each_limit_takes_its_strictest_value():
    one = settings(parse_rate(["5/s", "9/h"]), None, {"big": 9, "own": 1}, 5, 7)
    other = settings(parse_rate("3/s"), 4, {"*": 2}, 30, None)

    merged = strictest([one, other, settings()])

    assert merged == settings(parse_rate(["9/h", "3/s"]), 4, {"big": 2, "own": 1, "*": 2}, 30, 7)


def test_a_file_holds_until_it_lapses_and_the_last_one_stays():
    rig = Rig(concurrency=1)
    rig.tell(Configure(settings(concurrency=3), "new"))
    rig.ask_many("t", 5)
    rig.carry_over()
    assert len(rig.grants()) == 1

    rig.tell(Lapse(FILE), Lapse("new"))

    assert len(rig.grants()) == 2


def test_tenants_get_the_strictest_terms_until_a_file_lapses():
    ledger = Ledger(LedgerState())
    ledger.configure({"*": TenantTerms(5)}, [], [], FILE)
    ledger.configure({"big": TenantTerms(20, 2), "light": TenantTerms(None, 0.5)}, [], [], "new")
    assert (ledger.terms("big")[:2], ledger.terms("light")[:2]) == ((5, 2), (5, 0.5))

    ledger.lapse(FILE)
    ledger.lapse("new")

    assert (ledger.terms("big")[:2], ledger.terms("other")[:2]) == ((20, 2), (None, None))
