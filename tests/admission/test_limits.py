"""Rate, slots, pause and `max_waiting`, in named cases."""

from itertools import pairwise

import pytest

from sluicegate.admission.journal import WRITE_INTERVAL
from sluicegate.admission.ledger import TenantTerms
from sluicegate.admission.messages import (
    Configure,
    Limits,
    Need,
    Outcome,
    Pause,
    Release,
    Resume,
    Sent,
    SetAccount,
    SetRate,
    Settle,
    Slack,
    Withdraw,
)
from sluicegate.admission.provider import LONGEST_TERM
from sluicegate.model.units import parse_rate
from tests.admission.rig import FILE, START, Rig, names


def starts(grants):
    return [grant.term.not_before - START for grant in grants]


def test_a_per_second_rate_is_spread_over_the_second_and_fully_used():
    rig = Rig(rate="10/s")
    rig.ask_many("t", 101)

    times = starts(rig.serve())

    assert min(later - earlier for earlier, later in pairwise(times)) > 0.089
    assert min(times[n + 10] - times[n] for n in range(91)) >= 1
    assert times[100] == pytest.approx(10, abs=0.01)


def test_every_window_binds():
    rig = Rig(rate=["2/10s", "3/min"])
    rig.ask_many("t", 6)

    assert starts(rig.serve()) == [0, 0, 10, 60, 60, 70]


def test_a_token_returns_a_window_after_its_send_so_a_stall_makes_no_burst():
    rig = Rig(rate="1/min")
    rig.ask_many("t", 2)
    [first] = rig.grants()
    rig.now += 600

    assert rig.grants() == []
    rig.tell(Sent(first.id, rig.now))
    assert starts(rig.serve()) == [660]


def test_an_unused_grant_spends_no_rate():
    rig = Rig(rate="1/day")
    rig.ask_many("t", 2)
    [first] = rig.grants()
    rig.tell(Settle(first.id))

    assert starts(rig.grants()) == [0]


def test_a_send_at_an_unknown_time_counts_from_the_end_of_its_term():
    rig = Rig(rate="1/min")
    rig.ask_many("t", 2)
    [first] = rig.grants()
    rig.tell(Settle(first.id, sent=True))

    assert rig.serve()[0].term.not_before == first.term.not_after + 60


def test_a_new_rate_counts_earlier_sends_and_a_reset_returns_to_the_file():
    rig = Rig()
    rig.ask_many("early", 3)
    rig.serve()
    rig.tell(SetRate(parse_rate("3/h")), Configure(Limits(parse_rate("100/min")), FILE))
    rig.ask("late")

    assert rig.grants() == []
    rig.tell(SetRate(None))
    assert starts(rig.grants()) == [0]


def test_a_daily_window_holds_through_compaction_and_a_carry_over():
    rig = Rig(rate=["20/s", "3000/day"])
    rig.ask_many("t", 3020)
    early = starts(rig.serve(3000))
    rig.carry_over()

    late = starts(rig.serve())

    assert len(rig.core.state.sends.times) < 2500
    assert (len(early), len(late)) == (3000, 20)
    assert all(86400 <= after - before < 86403 for before, after in zip(early, late, strict=False))


def test_a_lapsed_grant_is_renewed_behind_those_already_made():
    rig = Rig(rate="2/s")
    rig.ask("late")
    [late] = rig.grants()
    rig.now += 10
    rig.ask("prompt")
    [prompt] = rig.grants()

    term = rig.core.renew(late.id, rig.now)

    assert prompt.term.not_before + 0.4 < term.not_before < term.not_after <= rig.now + LONGEST_TERM


@pytest.mark.parametrize(
    "news",
    [
        lambda grant: Pause(),
        lambda grant: SetAccount("x", 1),
        lambda grant: Configure(Limits(concurrency=1), FILE),
        lambda grant: SetRate(parse_rate("1/min")),
        lambda grant: Withdraw(grant.entry),
        lambda grant: Sent(grant.id, None),
    ],
    ids=["paused", "account lowered", "cap lowered", "rate lowered", "withdrawn", "sent"],
)
def test_a_lapsed_grant_is_not_renewed_if_it_could_not_be_made_now(news):
    rig = Rig()
    rig.ask_many("t", 2, account="x")
    grant, _ = rig.grants()
    rig.tell(news(grant))

    assert rig.core.renew(grant.id, rig.now + 10) is None


def test_lowering_kills_nothing_and_raising_wakes_at_once():
    rig = Rig(accounts={"*": 3})
    rig.ask_many("t", 6, account="x")
    running = rig.grants()
    rig.tell(SetAccount("x", 1))
    rig.finish(running[0])
    rig.finish(running[1])

    assert (rig.grants(), rig.core.holders.running_total) == ([], 1)
    rig.tell(SetAccount("x", None))
    assert names(rig.grants()) == ["t3", "t4"]


def test_tasks_without_an_account_or_tenant_take_no_part_in_those_limits():
    rig = Rig(accounts={"*": 0}, tenants={"*": TenantTerms(quota=0)})
    rig.ask_many("t", 3)

    assert len(rig.grants()) == 3


def test_a_job_that_outlives_its_task_keeps_the_accounts_slot_only():
    rig = Rig(accounts={"*": 1}, tenants={"a": TenantTerms(quota=1)})
    rig.ask("cancelled", "a", "x")
    rig.ask("same account", "a", "x")
    rig.ask("other account", "a", "y")
    [cancelled] = rig.grants()
    rig.settle(cancelled)
    rig.tell(Release(cancelled.id, job=False))

    assert names(rig.serve()) == ["other account"]
    rig.tell(Release(cancelled.id, tenant=False))
    assert names(rig.serve()) == ["same account"]


def test_a_resend_keeps_its_slots_and_takes_a_new_token():
    rig = Rig(rate="1/min", concurrency=1, accounts={"x": 1}, tenants={"a": TenantTerms(quota=1)})
    rig.ask("t", "a", "x")
    rig.settle(*rig.grants(), Outcome.UNKNOWN)
    rig.ask("t", "a", "x", need=Need.RESEND)

    assert starts(rig.serve()) == [60]
    assert rig.core.holders.running_total == rig.ledger.status("a").active == 1


def test_a_job_is_tracked_again_while_every_token_is_out():
    rig = Rig(rate="1/min")
    rig.ask("new")
    rig.grants()
    rig.ask("old", need=Need.TRACK)

    assert starts(rig.grants()) == [0]
    rig.carry_over()
    assert rig.core.holders.running_total == 2


def test_the_hold_of_an_unknown_submit_is_the_slowest_recent_job():
    rig = Rig(concurrency=1)
    rig.ask_many("t", 3)
    holds = []
    for seconds in (200, 5, 5):
        [grant] = rig.grants()
        holds.append(grant.unknown_hold)
        rig.tell(Release(grant.id, job_seconds=seconds))

    assert holds == [60, 200, 200]


def test_a_pause_outlasts_a_carry_over_and_says_when_it_has_taken_hold():
    rig = Rig(rate="2/s")
    rig.ask_many("t", 5)
    out = rig.grants()
    rig.tell(Pause())
    rig.carry_over()

    assert rig.now + rig.core.quiet_in(rig.now) == out[-1].term.not_after
    for grant in out:
        rig.finish(grant)
    assert rig.serve() == []
    rig.tell(Resume())
    assert len(out + rig.serve()) == 5


def test_a_timed_pause_ends_by_itself():
    rig = Rig()
    rig.tell(Pause(seconds=600))
    rig.ask("t")

    assert starts(rig.serve()) == [600]


def test_an_idle_provider_sets_no_timer():
    rig = Rig(rate="1/min", accounts={"closed": 0})
    rig.ask("sent")
    rig.ask("blocked", account="closed")
    rig.finish(*rig.grants())
    rig.grants()
    rig.now += WRITE_INTERVAL  # for the journal's last batch
    rig.grants()

    assert rig.core.wake_at is None


def test_max_waiting_refuses_newcomers_for_good_until_there_is_room():
    rig = Rig(concurrency=0, max_waiting=3)
    first, *_ = rig.ask_many("a", 3, tenant="a", max_waiting=2)
    rig.ask_many("b", 2, tenant="b")
    rig.tell(Withdraw(first))
    rig.ask("fits again", "a", max_waiting=2)
    rig.ask("was admitted before", "b", need=Need.RETRY)
    rig.grants()

    assert [(r.ticket.task, r.reason, r.ask_again) for r in rig.refusals] == [
        ("a2", "tenant a allows 2 waiting tasks", False),
        ("b1", "provider acme allows 3 waiting tasks", False),
    ]


@pytest.mark.parametrize(
    ("limits", "slack"),
    [
        ({}, Slack(settles=True, releases=True)),
        ({"rate": "20/s", "concurrency": 100, "accounts": {"*": 100}}, Slack(True, True)),
        ({"rate": "20/s", "concurrency": 1}, Slack(settles=False, releases=False)),
        ({"rate": "1/min"}, Slack(settles=True, releases=True)),
        ({"rate": "1/s", "concurrency": 1}, Slack(settles=False, releases=False)),
        ({"accounts": {"main": 3}}, Slack(settles=True, releases=False)),
    ],
)
def test_reports_may_come_late_only_if_nothing_would_idle_for_it(limits, slack):
    rig = Rig(**limits)
    rig.ask_many("task", 2, account="main")
    rig.grants()

    assert rig.core.slack(rig.now) == slack
