"""Rate, slots, pause and `max_waiting`, in named cases."""

from dataclasses import replace
from itertools import pairwise

import pytest

from sluicegate.admission.explain import standing
from sluicegate.admission.journal import WRITE_INTERVAL
from sluicegate.admission.messages import (
    Configure,
    Need,
    NotReady,
    Outcome,
    Pause,
    Release,
    Resume,
    Sent,
    Settle,
    Slack,
    Withdraw,
)
from sluicegate.admission.provider import LONGEST_TERM
from sluicegate.admission.status import provider_status
from sluicegate.admission.terms import Layers, TenantTerms
from sluicegate.model.limits import parse_budget, parse_rate
from tests.admission.rig import (
    FILE,
    START,
    Rig,
    names,
    set_budget,
    set_plans,
    set_rate,
    set_slots,
    settings,
)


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
    rig.tell(set_rate(parse_rate("3/h")), Configure(settings(parse_rate("100/min")), FILE))
    rig.ask("late")

    assert rig.grants() == []
    rig.tell(set_rate(None))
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
        lambda grant: set_slots("x", 1),
        lambda grant: Configure(settings(concurrency=1), FILE),
        lambda grant: set_rate(parse_rate("1/min")),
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
    rig.tell(set_slots("x", 1))
    rig.finish(running[0])
    rig.finish(running[1])

    assert (rig.grants(), rig.core.meters.running("")) == ([], 1)
    rig.tell(set_slots("x", None))
    assert names(rig.grants()) == ["t3", "t4"]


def test_tasks_without_an_account_or_tenant_take_no_part_in_those_limits():
    rig = Rig(accounts={"*": 0}, tenants={"*": TenantTerms(quota=0)})
    rig.ask_many("t", 3)

    assert len(rig.grants()) == 3


def test_a_job_that_outlives_its_task_keeps_its_slot_and_its_tenants_share_of_the_slots():
    rig = Rig(accounts={"x": 1, "y": 1}, tenants={"a": TenantTerms(quota=1)})
    rig.ask("cancelled", "a", "x")
    waiting = [rig.ask(f"account {account}", "a", account) for account in "xy"]
    rig.ask("no limit", "a", "z")
    [cancelled] = rig.grants()
    rig.settle(cancelled)
    rig.tell(Release(cancelled.id, job=False))

    assert names(rig.serve()) == ["no limit"]
    rig.carry_over()
    assert (rig.grants(), standing(rig.core, waiting[1], rig.now).reason) == ([], "tenant_quota")
    set_plans(rig.ledger, {"a": TenantTerms(quota=2)})
    assert names(rig.serve()) == ["account y"]
    rig.tell(Release(cancelled.id, tenant=False))
    assert names(rig.serve()) == ["account x"]


def test_a_tenant_whose_tasks_time_out_leaves_the_other_slots_free():
    rig = Rig(concurrency=4, tenants={"a": TenantTerms(quota=1)})
    rig.ask_many("a", 6, tenant="a")
    while grants := rig.grants():
        for grant in grants:
            rig.settle(grant)
            rig.tell(Release(grant.id, job=False))
    rig.ask_many("other", 6)

    assert names(rig.grants()) == ["other0", "other1", "other2"]


@pytest.mark.parametrize(
    ("orders", "in_force"),
    [
        ([("1/s", False)], "1/s, 100/day"),
        ([("1/s", False), ("9/min", False)], "9/min, 1/s, 100/day"),
        ([("1/s", True), ("9/min", False)], "9/min, 1/s"),
        ([("1/s", True), (None, False)], "5/s, 100/day"),
    ],
)
def test_a_change_replaces_only_the_rate_with_its_unit_and_span(orders, in_force):
    rig = Rig(rate=["5/s", "100/day"])

    rig.tell(*(set_rate(rate and parse_rate(rate), replace=whole) for rate, whole in orders))

    assert rig.core.limits.limits("", "rate") == parse_rate(in_force)


def test_a_change_replaces_only_the_budget_with_its_unit_and_period():
    file, new = parse_budget("9 usd/day, 90 usd/month"), parse_budget("5 usd/day")
    rig = Rig(budget=file, account_budgets={"*": file}, tenants={"*": TenantTerms(budget=file)})

    def budgets(owner):
        return rig.core.limits.limits(owner, "budget")

    for whole, in_force in ((False, new + file[1:]), (True, new)):
        rig.tell(*(set_budget(owner, new, replace=whole) for owner in ("", "a")))
        layers = Layers().changed("operator", {"budget": new}, keep_budgets=not whole)
        rig.ledger.set_layers({"t": layers})

        assert budgets("") == budgets("a") == in_force
        assert (rig.ledger.terms("t").budget, budgets("b")) == (in_force, file)


def test_submits_that_are_slow_to_get_ready_hold_up_nobodys_rate():
    rig = Rig(rate="2/s")
    rig.ask_many("slow", 2)
    slow = rig.grants()
    rig.ask_many("quick", 100)
    assert rig.grants() == []

    rig.now += 3
    rig.tell(*(NotReady(grant.id, grant.term.not_after) for grant in slow))
    sent = [grant.term.not_before for grant in rig.serve(10)]
    # They come back while every token is out, and go before the rest of the line.
    out, terms = rig.grants(), {}
    while len(terms) < 2:
        for grant in (each for each in slow if each.id not in terms):
            if term := rig.core.renew(grant.id, rig.now):
                terms[grant.id] = term
                out.append(replace(grant, term=term))
            else:
                assert rig.core.waits_for_token(grant.id, rig.now)
        assert rig.grants() == []
        for grant in out:
            rig.finish(grant)
            sent.append(grant.term.not_before)
        out = []
    sent += [grant.term.not_before for grant in rig.serve(10)]

    sent.sort()
    assert all(third - first >= 1 for first, third in zip(sent, sent[2:], strict=False))


def test_a_scarce_token_is_kept_through_a_slow_start():
    rig = Rig(rate="1/min")
    rig.ask_many("t", 2)
    [slow] = rig.grants()
    rig.now += 3

    rig.tell(NotReady(slow.id, slow.term.not_after))

    assert rig.grants() == []
    assert rig.core.renew(slow.id, rig.now)


@pytest.mark.parametrize("rate", ["10/s", "600/min"])
def test_sends_are_evenly_spaced_once_a_burst_has_been_refused(rate):
    rig = Rig(rate=rate)
    rig.ask_many("t", 100)
    first, *refused = rig.grants()
    rig.finish(first)
    for grant in refused:
        rig.finish(grant, Outcome.THROTTLED)

    rig.now += 1
    grants = rig.grants()
    for sent in range(40):
        rig.finish(grants[sent])
        grants += rig.grants()

    gaps = [later - earlier for earlier, later in pairwise(starts(grants))]

    assert 0.1 < min(gaps) <= max(gaps) < 0.11


@pytest.mark.slow
def test_a_provider_with_the_most_jobs_says_so_and_still_grants_a_resend():
    rig = Rig(concurrency=100_000)
    while rig.core.holders.room.is_free(spare=False):
        for n in range(rig.core.state.grants, rig.core.state.grants + 100):
            rig.ask(f"task {n}", account=f"{n:0>100}")
        for grant in rig.grants():
            rig.settle(grant)
    waiting = rig.ask("waiting")
    rig.ask("resend", need=Need.RESEND)

    assert names(rig.grants()) == ["resend"]
    assert "the most that one provider can" in standing(rig.core, waiting, rig.now).message


def test_a_resend_keeps_its_slots_and_takes_a_new_token():
    rig = Rig(rate="1/min", concurrency=1, accounts={"x": 1}, tenants={"a": TenantTerms(quota=1)})
    rig.ask("t", "a", "x")
    rig.settle(*rig.grants(), Outcome.UNKNOWN)
    rig.ask("t", "a", "x", need=Need.RESEND)

    assert starts(rig.serve()) == [60]
    assert rig.core.meters.running("") == rig.ledger.status("a").active == 1


def test_a_job_is_tracked_again_while_every_token_is_out():
    rig = Rig(rate="1/min")
    rig.ask("new")
    rig.grants()
    rig.ask("old", need=Need.TRACK)

    assert starts(rig.grants()) == [0]
    rig.carry_over()
    assert rig.core.meters.running("") == 2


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
    rig.ask("was admitted before", "b", need=Need.SUSPECT)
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


def test_units_are_held_at_once_and_a_large_task_is_not_starved_by_small_ones():
    rig = Rig(concurrency=[30, "100 tokens"])
    rig.ask_many("small", 2, tenant="a", cost="tasks=1,tokens=40")
    running = rig.grants()
    large = rig.ask("large", "b", handler="g", cost="tasks=1,tokens=90")
    rig.ask("later", "c", cost="tasks=1,tokens=10")
    rig.ask("too large", cost="tasks=1,tokens=101")
    rig.finish(running[0])
    rig.carry_over()

    assert rig.grants() == []
    assert standing(rig.core, large, rig.now).message == "provider acme runs 40 of 100 tokens"
    assert "never fit the 100 tokens at once" in rig.refusals[0].reason
    rig.finish(running[1])
    assert names(rig.grants()) == ["large", "later"]


def test_an_accounts_sends_are_evenly_spaced_once_it_has_refused_a_burst():
    rig = Rig(account_rates={"x": parse_rate("600/min")})
    rig.ask_many("t", 70, account="x")
    first, *refused = rig.grants()
    rig.finish(first)
    for grant in refused:
        rig.finish(grant, Outcome.THROTTLED)

    gaps = [later - earlier for earlier, later in pairwise(starts(rig.serve()))]

    assert min(gaps) > 0.1


def test_a_limit_names_who_set_it_and_not_who_set_another_later():
    rig, layers = Rig(), Layers()
    for by, rate in [("ada", "1/s"), ("bo", "50/min"), ("cy", "900/day"), ("di", "40/min")]:
        rig.tell(set_rate(parse_rate(rate), by=by))
    for by, values in [
        ("ada", {"quota": 1}),
        ("bo", {"budget": parse_budget("9 usd/day")}),
        ("cy", {"budget": parse_budget("90 usd/month")}),
        ("di", {"weight": 2}),
    ]:
        layers = layers.changed("operator", values, keep_budgets=True, by=by)
    rig.ledger.set_layers({"t": layers})
    rig.carry_over()

    provider, tenant = provider_status(rig.core, rig.now), rig.ledger.status("t")

    rates = {window.limit: window.source.by for window in provider.rate}
    assert (rates, tenant.quota_source.by) == ({1: "ada", 40: "di", 900: "cy"}, "ada")
    assert {each.name: each.source.by for each in tenant.limits} == {
        "9 usd/day": "bo",
        "90 usd/month": "cy",
    }


def test_each_limit_says_where_it_comes_from():
    day = parse_budget("9 usd/day")
    tenants = {"*": TenantTerms(quota=2, budget=day), "own": TenantTerms(quota=3)}
    rig = Rig(["5/s", "100/day"], concurrency=4, accounts={"*": 2}, tenants=tenants)
    rig.ask("t", account="x")
    rig.tell(set_rate(parse_rate("1/s"), by="ada"), set_slots("", 6, by="bo"))
    planned = Layers(TenantTerms(quota=7))
    rig.ledger.set_layers({"p": planned, "o": planned.changed("operator", {"quota": 1}, by="cy")})

    status = provider_status(rig.core, rig.now)

    assert [str(window.source) for window in status.rate] == [
        "set at run time by ada, over 5/s",
        "from the file",
    ]
    assert (status.concurrency, status.concurrency_source.beneath) == (6, "4")
    assert [str(each.concurrency_source) for each in status.accounts] == [
        "from the file",
        'from "*"',
    ]
    assert [str(rig.ledger.status(name).quota_source) for name in ("any", "own", "p", "o")] == [
        'from "*"',
        "from the file",
        "from its plan",
        "set at run time by cy, over 7",
    ]
    assert rig.ledger.status("p").limits[0].source.origin == "*"
