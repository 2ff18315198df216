"""What `why` and `status` are told."""

import pytest

from sluicegate.admission.explain import standing
from sluicegate.admission.messages import Outcome, Pause, Withdraw
from sluicegate.admission.status import provider_status
from sluicegate.admission.terms import TenantTerms
from tests.admission.rig import SMALL, Rig, set_slots


@pytest.mark.parametrize(
    ("limits", "reason", "message"),
    [
        ({"accounts": {"x": 1}}, "account_concurrency", "account x runs 1 of 1 jobs"),
        ({"concurrency": 1}, "provider_concurrency", "provider acme runs 1 of 1 jobs"),
        (
            {"tenants": {"a": TenantTerms(quota=1)}},
            "tenant_quota",
            "tenant a uses all of its quota",
        ),
        ({"rate": ["5/s", "1/min"]}, "rate", "provider acme admits 1/min, and all is in use"),
    ],
)
def test_the_limit_in_the_way_is_named(limits, reason, message):
    rig = Rig(**limits)
    _, second = rig.ask_many("t", 2, tenant="a", account="x")
    rig.settle(*rig.grants())
    rig.grants()

    found = standing(rig.core, second, rig.now)

    assert (found.reason, found.message, found.place) == (reason, message, 1)


def test_a_pause_says_who_why_and_until_when():
    rig = Rig(rate="1/s")
    entry = rig.ask("t")
    rig.tell(Pause("ops", "maintenance", 600))

    found = standing(rig.core, entry, rig.now)

    assert found.message.endswith("paused by ops (maintenance), until 2027-01-15T08:10:00Z")
    assert found.wait == pytest.approx(600, abs=1)
    rig.tell(Pause())
    assert standing(rig.core, entry, rig.now).wait is None


def test_a_stop_gives_the_providers_reason():
    rig = Rig()
    rig.ask("first", account="x")
    rig.finish(*rig.grants(), Outcome.ACCOUNT_REJECTED, reason="no balance")

    found = standing(rig.core, rig.ask("second", account="x"), rig.now)

    assert found.message.startswith("account x is stopped (no balance)")
    [stop] = provider_status(rig.core, rig.now).stops
    assert (stop.scope, stop.name, stop.reason) == ("account", "x", "no balance")


def test_places_and_waits_foretell_the_grants():
    rig = Rig(rate="1/10s")
    entries = [*rig.ask_many("a", 5, tenant="a"), *rig.ask_many("b", 2, tenant="b")]
    entries.append(rig.ask("urgent", "c", priority=1))
    began = rig.now
    told = {entry: standing(rig.core, entry, began) for entry in entries}

    grants = rig.serve()

    assert [told[grant.entry].place for grant in grants] == list(range(1, 9))
    assert all(abs(began + told[g.entry].wait - g.term.not_before) <= 10 for g in grants)


def test_a_place_on_a_page_is_right_to_within_the_page():
    rig = Rig(concurrency=0, sizes=SMALL)
    entries = rig.ask_many("t", 40)
    rig.grants()

    for place, entry in enumerate(entries, 1):
        assert place <= standing(rig.core, entry, rig.now).place <= place + SMALL.page


def test_status_counts_use_and_the_backlog_on_pages():
    rig = Rig(rate="100/min", accounts={"*": 1}, sizes=SMALL)
    rig.tell(set_slots("x", 2))
    entries = rig.ask_many("t", 30, tenant="a", account="x")
    for grant in rig.grants():
        rig.settle(grant)
    rig.tell(Withdraw(entries[20]))

    status = provider_status(rig.core, rig.now + 30)

    assert (status.running, status.waiting, status.waiting_by_tenant) == (2, 27, {"a": 27})
    assert status.oldest_wait == pytest.approx(30, abs=0.1)
    assert [(w.rate, w.used) for w in status.rate] == [("100/min", 2)]
    assert [tuple(account.model_dump().values())[:5] for account in status.accounts] == [
        ("*", 1, False, 0, 0),
        ("x", 2, True, 2, 27),
    ]


def test_a_long_window_with_room_does_not_slow_the_estimate():
    rig = Rig(rate=["5/s", "1000/h"])
    *_, last = rig.ask_many("t", 600)

    assert standing(rig.core, last, rig.now).wait == pytest.approx(120, abs=2)
