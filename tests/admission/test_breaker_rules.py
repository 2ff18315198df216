"""Throttling and the circuit breaker."""

import pytest

from sluicegate.admission.messages import Ask, Need, Outcome, Resume
from tests.admission.rig import START, Rig, names


def fail(rig, grant, outcome, need=Need.SUBMIT, **details):
    """The task gives its slots back, and asks again with its old place."""
    rig.finish(grant, outcome, **details)
    lane, ticket = grant.entry
    again = lane._replace(need=need), ticket._replace(attempt=ticket.attempt + 1)
    rig.tell(Ask(grant.entry._make(again)))


def next_grants(rig):
    while not (grants := rig.grants()):
        assert rig.core.wake_at, "admission would sleep for ever"
        rig.now = rig.core.wake_at
    return grants


def tripped(outcome=Outcome.UNREACHABLE):
    rig = Rig()
    rig.ask_many("t", 3)
    for grant in rig.grants():
        fail(rig, grant, outcome)
    return rig


def test_a_throttle_holds_for_retry_after_and_the_task_keeps_its_place():
    rig = Rig(concurrency=1)
    rig.ask("throttled")
    rig.ask("other")
    fail(rig, *rig.grants(), Outcome.THROTTLED, Need.SUSPECT, retry_after=30)
    rig.carry_over()

    grants = rig.serve()

    assert names(grants) == ["throttled", "other"]
    assert grants[0].term.not_before == START + 30
    assert rig.core.breaker.stops == {}


@pytest.mark.parametrize("outcome", [Outcome.THROTTLED, Outcome.ACCOUNT_REJECTED])
def test_an_accounts_refusal_stops_that_account_only(outcome):
    rig = Rig()
    rig.ask("refused", account="x")
    fail(rig, *rig.grants(), outcome)
    rig.ask("same", account="x")
    rig.ask("other", account="y")

    assert names(rig.grants()) == ["other"]
    assert names(rig.serve()) == ["refused", "same"]


def test_refusals_of_one_burst_count_as_one():
    rig = Rig()
    rig.ask_many("t", 10)
    for grant in rig.grants():
        fail(rig, grant, Outcome.THROTTLED)

    assert next_grants(rig)[0].term.not_before == START + 1


def test_an_answer_that_was_already_on_its_way_lifts_no_stop():
    rig = Rig()
    rig.ask_many("t", 3)
    throttled, answered, lapsed = rig.grants()
    fail(rig, throttled, Outcome.THROTTLED, retry_after=30)
    rig.finish(answered)

    assert rig.grants() == []
    assert rig.core.renew(lapsed.id, rig.now + 5) is None


def test_a_retry_after_is_never_cut_short():
    rig = Rig(concurrency=1)
    rig.ask("told to wait", need=Need.SUSPECT)
    fail(rig, *rig.grants(), Outcome.THROTTLED, Need.SUSPECT, retry_after=3600)
    rig.ask("fresh")
    fail(rig, *rig.grants(), Outcome.THROTTLED, Need.SUSPECT)

    assert next_grants(rig)[0].term.not_before >= START + 3600


def test_only_failures_in_a_row_trip_the_breaker():
    rig = Rig(concurrency=1)
    rig.ask_many("t", 7)
    for outcome in [Outcome.UNKNOWN, Outcome.UNKNOWN, Outcome.ANSWERED] * 2:
        rig.finish(*rig.grants(), outcome)

    assert names(rig.grants()) == ["t6"]


def test_a_breaker_stops_its_handler_only():
    rig = tripped()
    rig.ask("other", handler="g")

    assert names(rig.grants()) == ["other"]


def test_a_breaker_probes_with_one_task_at_growing_intervals_and_reopens():
    rig = tripped()
    waits = []
    for _ in range(8):
        before = rig.now
        [probe] = next_grants(rig)
        waits.append(rig.now - before)
        rig.carry_over()
        assert rig.grants() == []
        fail(rig, probe, Outcome.UNREACHABLE)

    assert waits == [1, 2, 4, 8, 16, 32, 60, 60]
    rig.finish(*next_grants(rig))
    assert names(rig.grants()) == ["t1", "t2"]


def test_a_probe_that_comes_back_unused_is_replaced():
    rig = tripped()
    rig.finish(*next_grants(rig), Outcome.UNUSED)

    assert names(rig.grants()) == ["t1"]


def test_resume_reopens_a_breaker():
    rig = tripped()
    rig.tell(Resume())

    assert len(rig.grants()) == 3


def test_an_hours_outage_burns_few_of_a_large_backlog():
    rig = Rig()
    rig.ask_many("t", 1000)
    burnt = 0
    while rig.now < START + 3600:
        for grant in next_grants(rig):
            rig.finish(grant, Outcome.UNKNOWN)
            burnt += 1

    assert burnt < 70
    assert len(rig.serve()) == 1000 - burnt


def test_a_task_that_can_never_be_sent_holds_up_no_fresh_one():
    rig = Rig(concurrency=1)
    rig.ask("hopeless")
    for _ in range(10):
        fail(rig, *next_grants(rig), Outcome.UNREACHABLE, Need.SUSPECT)
    rig.ask("fresh")

    assert names(rig.grants()) == ["fresh"]


def test_tasks_that_can_never_be_sent_do_not_keep_the_breaker_shut():
    rig = Rig()
    rig.ask_many("hopeless", 3)
    for _ in range(8):
        for grant in next_grants(rig):
            fail(rig, grant, Outcome.UNREACHABLE, Need.SUSPECT)
    rig.ask_many("fresh", 3)
    before = rig.now

    rig.finish(*next_grants(rig))

    assert rig.now == before
    assert {"fresh1", "fresh2"} <= set(names(rig.grants()))
