"""The task's state machine, on cases that the simulation seldom or never meets."""

from random import Random

import pytest

from sluicegate import Status, TaskSpec
from sluicegate.admission.messages import Entry, Grant, Outcome, Release, Settle, Term, Used
from sluicegate.store.job_record import Callback, NoReport, SubmitReport, Tracking
from sluicegate.store.shapes import (
    Carried,
    Details,
    FindOrder,
    HandOver,
    Inheritance,
    Plan,
    SubmitOrder,
    TrackOrder,
    Verdict,
)
from sluicegate.workflows.task.machine import Machine, Run, State
from sluicegate.workflows.task.steps import ContinueAsNew, Do
from sluicegate.workflows.task.transitions import advance, next_row, wake_at

START = 1_800_000_000.0
PLAN = Plan(provider="acme", submit_timeout=5, job_timeout=60, idempotent=False, max_waiting=None)
JOB = Tracking(job_id="j1", submitted=START)


def run(m, until=None, **inbox):
    """Put things in the inbox, and return the steps up to the next wait, or the state `until`."""
    vars(m.inbox).update(inbox)
    steps = []
    while m.state is not until and (row := next_row(m)):
        steps += advance(m, row)
    return steps


def in_line(**request):
    inputs = ({"handler": "ocr", **request},)
    m = Machine(Run("x", "run-1", START, inputs, vouched=True, details=Details()), Random(0))
    run(m)
    run(m, result=Verdict(announce=False, plan=PLAN))
    return m


def grant(m, id="g1"):
    m.place.granted(Grant(id, m.place.entry, Term(START, START + 1), unknown_hold=60), "acme")
    return run(m)


def only(kind, steps):
    [step] = [step for step in steps if isinstance(step, kind)]
    return step


def test_a_job_id_in_the_checkpoint_of_a_lost_submit_is_tracked():
    m = in_line()
    grant(m)

    steps = run(m, result=NoReport([{"tracking": JOB.model_dump()}]))

    assert only(TrackOrder, steps).tracking == JOB


def test_a_submit_that_is_lost_before_its_checkpoint_asks_again():
    m = in_line()
    grant(m)

    run(m, result=NoReport([]))

    assert (m.state, m.job) == (State.IN_LINE, None)
    assert m.place.mail[:2] == [Settle("g1"), Release("g1", used=Used("g1"))]


def test_a_submit_that_said_it_was_sending_is_never_repeated_though_its_checkpoint_is_gone():
    m = in_line()
    grant(m)

    run(m, sending={"g1"}, result=NoReport([]))
    run(m, now=wake_at(m))

    assert m.summary.status is Status.SUBMIT_UNKNOWN


def test_a_report_that_comes_during_the_hand_over_follows_the_job():
    m = in_line()
    grant(m)
    run(m, result=NoReport(None))
    first = run(m, until=State.HANDING_OVER, now=wake_at(m))
    late = SubmitReport(settle=Settle("g1", Outcome.ANSWERED, sent=True), tracking=JOB)

    second = run(m, late_reports={"g1": late})

    assert only(HandOver, first).custody.tracking is None
    assert (only(HandOver, second).custody.tracking, second[-1]) == (JOB, Do.CLOSE)


def test_a_task_that_keeps_failing_before_it_sends_goes_to_the_back_only_in_time():
    m = in_line()
    dues = []
    for n in range(4):
        grant(m, f"g{n}")
        run(m, result=SubmitReport(settle=Settle(f"g{n}", Outcome.NOT_SENT, reason="no hook")))
        run(m, now=wake_at(m))
        dues.append(m.place.entry.ticket.due / 1000 - START)

    assert dues == [0, 0, 1 + 2 + 4, 1 + 2 + 4 + 8]


def test_a_reset_sends_nothing_and_starts_a_life_as_the_task_last_was():
    m = in_line()
    moved = TaskSpec(handler="spare")

    looking = run(m, reset=True, paused=True)
    steps = run(m, result=Inheritance(carried=Carried(), details=Details(), spec=moved))

    restart = only(ContinueAsNew, steps)
    assert looking == [Do.INHERIT]
    assert restart.request == {"handler": "spare"}
    assert restart.carried == Carried(paused=True)


def test_a_reset_task_that_is_cancelled_leaves_the_copied_job_alone():
    m = in_line()
    only(SubmitOrder, grant(m))
    run(m, reset=True)

    steps = run(m, cancelled=True)

    assert m.summary.status is Status.CANCELED
    assert not [step for step in steps if isinstance(step, HandOver)]
    assert m.place.mail == []


@pytest.mark.parametrize(("made", "returned"), [(-5, False), (5, True)])
def test_a_grant_for_an_earlier_life_goes_back_unless_that_life_may_have_used_it(made, returned):
    m = in_line()
    lane, ticket = m.place.entry
    earlier = Entry(lane, ticket._replace(created=ticket.created - 60_000))

    m.place.granted(Grant("g0", earlier, Term(START + made, START + made + 1), 60), "before")

    assert m.place.has_mail == returned
    assert not returned or m.place.take_mail() == ("before", [Settle("g0"), Release("g0")])
    assert m.place.entry == (lane, ticket)


def naming(m, job_id):
    return [Callback(mark=m.job.call.mark, job_id=job_id)]


def test_a_callback_ends_the_wait_for_a_lost_submit():
    m = in_line()
    grant(m)
    run(m, result=NoReport(None))

    assert only(FindOrder, run(m, callbacks=naming(m, "j1"))).named == "j1"
    steps = run(m, result=SubmitReport(settle=Settle("g1"), tracking=JOB))

    assert only(TrackOrder, steps).tracking == JOB


def test_a_callback_during_the_hand_over_takes_the_job_back():
    m = in_line()
    grant(m)
    run(m, result=NoReport(None))
    run(m, until=State.HANDING_OVER, now=wake_at(m))

    run(m, callbacks=naming(m, "j1"))
    assert (m.state, m.summary.status) == (State.IN_LINE, Status.PENDING_SUBMIT)
    assert only(FindOrder, grant(m, "g2")).named == "j1"
    steps = run(m, result=SubmitReport(settle=Settle("g2", Outcome.UNKNOWN, reason="no such job")))

    assert only(HandOver, steps).custody.grant == "g2"
    assert (m.state, m.summary.status) == (State.CLOSED, Status.SUBMIT_UNKNOWN)
