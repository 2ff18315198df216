"""The task's state machine, on cases that the simulation seldom or never meets."""

from decimal import Decimal
from random import Random

import pytest

from sluicegate import Status, TaskSpec
from sluicegate.admission.messages import (
    Entry,
    Grant,
    Need,
    Outcome,
    Refusal,
    Release,
    Settle,
    Term,
    Used,
)
from sluicegate.store.job_record import Callback, Ending, NoReport, SubmitReport, Tracking
from sluicegate.store.shapes import (
    Carried,
    CheckOrder,
    Details,
    FindOrder,
    HandOver,
    Inheritance,
    Plan,
    SubmitOrder,
    TrackOrder,
    Verdict,
)
from sluicegate.workflows.task.life import Run
from sluicegate.workflows.task.machine import Machine
from sluicegate.workflows.task.states import (
    BackingOff,
    Closed,
    CutOff,
    Finding,
    HandedOver,
    InLine,
    Submitting,
)
from sluicegate.workflows.task.steps import Activity, ContinueAsNew, Do, InheritOrder

START = 1_800_000_000.0
PLAN = Plan(provider="acme", submit_timeout=5, job_timeout=60, idempotent=False, max_waiting=None)
JOB = Tracking(job_id="j1", submitted=START)
CONFLICT = Ending.because(Status.FAILED, "rejected", "HTTP 409")


def run(m, until=Closed, result=None, **inbox):
    """Put things in the inbox, and return the steps up to the next wait, or the state `until`.

    An activity stands in the steps as its order. `result` is that of the one that was started last.
    """
    vars(m.life.inbox).update(inbox)
    if result:
        m.started.result = result
    steps = []
    while not isinstance(m.state, until) and (more := m.advance()) is not None:
        steps += more
        assert len(steps) < 100
    m.started = next(
        (s for s in reversed(steps) if isinstance(s, Activity)), vars(m).get("started")
    )
    return [step.order if isinstance(step, Activity) else step for step in steps]


def wake_at(m):
    return m.state.wake_at(m.life)


def in_line(plan=PLAN, **request):
    inputs = ({"handler": "ocr", **request},)
    m = Machine(Run("x", "run-1", START, inputs, prechecked=True, details=Details()), Random(0))
    run(m)
    run(m, result=Verdict(announce=[], plan=plan))
    return m


def grant(m, id="g1", **more):
    m.life.place.granted(
        Grant(id, m.life.place.entry, Term(START, START + 1), unknown_hold=60, **more), "acme"
    )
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

    assert m.state == InLine(None)
    assert m.life.place.mail[:2] == [Settle("g1"), Release("g1", used=Used("g1"))]


def test_a_submit_that_said_it_was_sending_is_never_repeated_though_its_checkpoint_is_gone():
    m = in_line()
    grant(m)

    run(m, sending={"g1": START}, result=NoReport([]))
    run(m, now=wake_at(m))

    assert m.life.summary.status is Status.SUBMIT_UNKNOWN


def test_a_lost_worker_is_awaited_only_while_it_shows_life():
    m = in_line(PLAN.model_copy(update={"submit_timeout": 300}))
    grant(m)
    run(m, result=NoReport(None))

    for _ in range(5):
        now = wake_at(m) - 1
        run(m, now=now, sending={"g1": now})
    assert (type(m.state), now) == (CutOff, START + 95)
    run(m, now=now + 20)

    assert m.life.summary.status is Status.SUBMIT_UNKNOWN


@pytest.mark.parametrize("outcome", [Outcome.ACCOUNT_REJECTED, Outcome.THROTTLED])
def test_a_task_fails_only_when_it_meets_again_a_refusal_that_others_do_not(outcome):
    m, statuses = in_line(), []
    for n, fails_on in enumerate([[outcome], [], [outcome]]):
        grant(m, f"g{n}", fails_on=fails_on)
        run(m, result=SubmitReport(settle=Settle(f"g{n}", outcome, True, reason="not this prompt")))
        statuses.append(m.life.summary.status)

    assert statuses == [Status.PENDING_SUBMIT, Status.PENDING_SUBMIT, Status.FAILED]
    assert (m.life.summary.error.code, m.life.details.purchases) == ("rejected", [])


def test_a_task_that_may_pay_twice_keeps_the_first_slot_and_takes_a_late_answer():
    m = in_line(PLAN.model_copy(update={"pays_twice": True}))
    grant(m)
    run(m, result=NoReport(None))
    steps = run(m, now=wake_at(m))
    assert only(HandOver, steps).job.grant == "g1"
    assert Release("g1", job=False) in m.life.place.mail

    paid = Ending(status=Status.SUCCEEDED, result="paid for")
    run(m, late_reports={"g1": SubmitReport(settle=Settle("g1", Outcome.ANSWERED), ending=paid)})
    steps = grant(m, "g2")

    assert m.state.ending.result == "paid for"
    assert not [step for step in steps if isinstance(step, SubmitOrder)]


def waiting_to_resend(**plan):
    m = in_line(PLAN.model_copy(update={"idempotent": True, **plan}), timeout=600)
    first = only(SubmitOrder, grant(m)).job
    run(m, result=NoReport(None))
    run(m, now=wake_at(m))
    run(m, now=wake_at(m) if isinstance(m.state, BackingOff) else m.life.inbox.now)
    assert m.life.place.entry.lane.need is Need.RESEND
    return m, first


def answered(grant, **outcome):
    return SubmitReport(settle=Settle(grant, Outcome.ANSWERED, True), **outcome)


@pytest.mark.parametrize("paused", [False, True])
def test_a_late_answer_ends_the_wait_to_resend(paused):
    m, _ = waiting_to_resend()
    run(m, paused=paused, pause_unseen=paused)

    paid = Ending(status=Status.SUCCEEDED, result="paid for")
    run(m, late_reports={"g1": answered("g1", ending=paid)})

    assert m.state.ending.result == "paid for"


def test_a_resend_that_gets_a_paid_failure_asks_again_under_another_key():
    m, first = waiting_to_resend(reasks=1)
    grant(m, "g2")
    misfit = Ending.because(Status.FAILED, "invalid_output", "not JSON")
    misfit.usage = {"tasks": Decimal(1), "usd": Decimal(2)}

    run(m, result=answered("g2", ending=misfit))

    again = only(SubmitOrder, grant(m, "g3")).job
    assert [each.usage for each in m.life.details.purchases] == [misfit.usage]
    assert again.call.idempotency_key != first.call.idempotency_key


def test_a_failed_call_that_a_retry_has_got_back_is_replaced_under_another_key():
    _, first = waiting_to_resend()
    carried = Carried(earlier=first, buy_after="failure", idempotency_key="run-1")
    inputs = {"handler": "ocr"}, carried.model_dump(mode="json")
    m = Machine(Run("x", "run-2", START, inputs, prechecked=True, details=Details()), Random(0))
    run(m)
    run(m, result=Verdict(announce=[], plan=PLAN.model_copy(update={"idempotent": True})))
    grant(m, "slots")
    assert only(SubmitOrder, grant(m, "resend")).job.call.idempotency_key == "run-1"
    failure = Ending.because(Status.FAILED, "job_failed", "it broke")
    failure.job_id = "j1"

    run(m, result=answered("resend", ending=failure))

    assert only(SubmitOrder, grant(m, "new")).job.call.idempotency_key == "run-2"


@pytest.mark.parametrize("code", ["rejected", "job_failed"])
def test_a_late_answer_outweighs_the_failure_of_a_resend(code):
    m, _ = waiting_to_resend()
    grant(m, "g2")
    paid = Ending(status=Status.SUCCEEDED, result="paid for")
    failure = Ending.because(Status.FAILED, code, "a duplicate")

    run(m, late_reports={"g1": answered("g1", ending=paid)}, result=answered("g2", ending=failure))

    assert m.state.ending.result == "paid for"


def denied(**plan):
    """Look-ups have found no job for its first submit, so it waits for another."""
    m = in_line(PLAN.model_copy(update={"can_find": True, **plan}))
    first = only(SubmitOrder, grant(m)).job
    run(m, result=NoReport(None))
    run(m, result=SubmitReport(settle=Settle("g1")))
    run(m, now=wake_at(m) or START)
    assert m.state == InLine(None)
    return m, [Callback(mark=first.call.mark, job_id="j1")]


def test_a_denied_job_that_turns_up_does_not_move_to_another_handler():
    m, callbacks = denied()
    run(m, callbacks=callbacks)

    steps = run(m, change={"handler": "other"}, result=answered("g1", tracking=JOB))

    assert ContinueAsNew not in map(type, steps)
    assert only(TrackOrder, grant(m, "g2")).call.handler == "ocr"


def test_a_denied_job_that_turns_up_stops_the_second_submit_or_is_counted_beside_it():
    named, callbacks = denied()
    grant(named, "g2")
    assert Do.STOP_SUBMIT in run(named, callbacks=callbacks)

    m, _ = denied()
    grant(m, "g2")
    second = answered("g2", tracking=JOB.model_copy(update={"job_id": "j2"}))
    steps = run(m, late_reports={"g1": answered("g1", tracking=JOB)}, result=second)

    assert (only(HandOver, steps).job.tracking, only(HandOver, steps).cancel) == (JOB, True)
    assert {each.job_id for each in m.life.details.purchases} == {"j1", "j2"}


@pytest.mark.parametrize("unknown_at_first", [False, True])
def test_a_denied_job_that_turns_up_while_the_second_is_polled_is_counted(unknown_at_first):
    m, _ = denied()
    grant(m, "g2")
    if unknown_at_first:
        run(m, result=NoReport(None))
    run(m, result=answered("g2", tracking=JOB.model_copy(update={"job_id": "j2"})))

    steps = run(m, late_reports={"g1": answered("g1", tracking=JOB)})

    assert (only(HandOver, steps).job.tracking, only(HandOver, steps).cancel) == (JOB, True)
    assert {each.job_id for each in m.life.details.purchases} == {"j1", "j2"}
    assert (m.state.job.record.job_id, run(m)) == ("j2", [])


@pytest.mark.parametrize("during_look_ups", [False, True])
def test_a_denied_job_that_turns_up_replaces_an_unknown_second_which_still_counts(during_look_ups):
    m, _ = denied()
    grant(m, "g2")
    late = {"g1": answered("g1", tracking=JOB)}

    run(m, until=Finding if during_look_ups else Submitting, result=NoReport(None))
    steps = run(m, late_reports=late)
    steps += run(m, now=wake_at(m) or m.life.inbox.now)
    steps += grant(m, "g3")

    assert (only(TrackOrder, steps).tracking, only(HandOver, steps).job.grant) == (JOB, "g2")
    assert {each.grant for each in m.life.details.purchases} == {"g1", "g2"}


@pytest.mark.parametrize("seed", range(3))
def test_whenever_lost_submits_report_the_task_comes_to_rest_and_counts_every_job(seed):
    random = Random(seed)
    for _ in range(300):
        flags = {name: random.random() < 0.5 for name in ("can_find", "pays_twice")}
        m, lost, reported = in_line(PLAN.model_copy(update=flags)), [], set()
        for turn in range(12):
            order, inbox = m.started.order, m.life.inbox
            if isinstance(m.state, Closed):
                break
            if lost and random.random() < 0.3:
                id = lost.pop(random.randrange(len(lost)))
                reported.add(id)
                job = Tracking(job_id=f"job-{id}", submitted=START)
                inbox.late_reports[id] = answered(id, tracking=job)
                run(m)
            elif isinstance(m.state, InLine):
                grant(m, f"g{turn}")
            elif isinstance(m.state, Submitting) and random.random() < 0.6:
                lost.append(order.grant.id)
                run(m, result=NoReport(None))
            elif isinstance(m.state, Submitting):
                job = Tracking(job_id=f"job-{order.grant.id}", submitted=START)
                run(m, result=answered(order.grant.id, tracking=job))
            elif isinstance(m.state, Finding):
                run(m, result=SubmitReport.no_job(order.job.grant))
            else:
                run(m, now=wake_at(m) or inbox.now)
        known = {each.grant for each in m.life.details.purchases}
        own = m.state.job and m.state.job.record.call.purchase
        assert reported <= {*known, own}


@pytest.mark.parametrize("second", [{"tracking": JOB}, {"ending": CONFLICT}])
def test_a_denied_job_that_turns_up_is_kept_if_the_second_submit_has_made_no_other(second):
    m, _ = denied(idempotent=True)
    grant(m, "g2")

    steps = run(
        m, late_reports={"g1": answered("g1", tracking=JOB)}, result=answered("g2", **second)
    )
    steps += grant(m, "g3") if m.life.place.entry else []

    assert (only(TrackOrder, steps).tracking, HandOver in map(type, steps)) == (JOB, False)
    assert [each.job_id for each in m.life.details.purchases] == ["j1"]


@pytest.mark.parametrize("second_fails", [False, True])
def test_a_paid_answer_that_turns_up_ends_the_task_without_a_slot(second_fails):
    m, _ = denied()
    paid = answered("g1", ending=Ending(status=Status.SUCCEEDED, result="paid for"))
    failure = answered("g2", ending=Ending.because(Status.FAILED, "job_failed", "it broke"))
    if second_fails:
        grant(m, "g2")

    run(m, late_reports={"g1": paid}, result=failure if second_fails else None)

    assert m.state.ending.result == "paid for"
    assert len(m.life.details.purchases) == 1 + second_fails
    [*_, release] = m.life.place.mail
    assert (release.used.grant, release.used.amounts) == ("g1", {"tasks": 1})


def test_two_submits_that_name_one_job_have_bought_one():
    m, _ = denied()
    grant(m, "g2")
    done = answered("g2", ending=Ending(status=Status.SUCCEEDED, job_id="j1"))

    run(m, late_reports={"g1": answered("g1", tracking=JOB)}, result=done)

    assert [each.job_id for each in m.life.details.purchases] == ["j1"]


def test_a_denied_job_that_turns_up_during_a_pause_is_not_forgotten():
    m, _ = denied()
    run(m, paused=True, pause_unseen=True)

    run(m, late_reports={"g1": answered("g1", tracking=JOB)})

    assert not m.may_change("ocr", None)
    assert only(HandOver, run(m, cancelled=True)).job.tracking == JOB


def asking_again():
    m = in_line(PLAN.model_copy(update={"reasks": 2}), timeout=600)
    grant(m)
    misfit = Ending.because(Status.FAILED, "invalid_output", "not JSON")
    misfit.result, misfit.job_id = "{", "j1"
    run(m, result=SubmitReport(settle=Settle("g1", Outcome.ANSWERED, True), ending=misfit))
    return m


def test_an_answer_is_kept_if_another_cannot_be_bought():
    m = asking_again()

    m.life.place.refused(Refusal(m.life.place.ticket, "nothing is left", False, "over_budget"))
    run(m)

    assert (m.state.ending.result, m.life.summary.error.code) == ("{", "invalid_output")
    assert m.life.summary.error.message.endswith("again: nothing is left")


def test_an_answer_is_kept_past_the_deadline_or_a_rejection_and_in_a_new_run():
    late, rejected, changed = asking_again(), asking_again(), asking_again()

    run(late, now=START + 601)
    grant(rejected, "g2")
    refusal = Ending.because(Status.FAILED, "rejected", "too long")
    run(rejected, result=SubmitReport(settle=Settle("g2", Outcome.ANSWERED, True), ending=refusal))
    steps = run(changed, change={"priority": 1})

    for m in (late, rejected):
        assert (m.state.ending.result, m.life.summary.error.code) == ("{", "invalid_output")
    assert only(ContinueAsNew, steps).carried.last_answer.result == "{"


def test_a_report_that_comes_during_the_hand_over_follows_the_job():
    m = in_line()
    grant(m)
    run(m, result=NoReport(None))
    first = run(m, until=HandedOver, now=wake_at(m))
    late = SubmitReport(settle=Settle("g1", Outcome.ANSWERED, sent=True), tracking=JOB)

    second = run(m, late_reports={"g1": late})

    assert only(HandOver, first).job.tracking is None
    assert (only(HandOver, second).job.tracking, type(m.state)) == (JOB, Closed)


def test_a_task_that_keeps_failing_before_it_sends_goes_to_the_back_only_in_time():
    m = in_line()
    dues = []
    for n in range(4):
        grant(m, f"g{n}")
        run(m, result=SubmitReport(settle=Settle(f"g{n}", Outcome.NOT_SENT, reason="no hook")))
        run(m, now=wake_at(m))
        dues.append(m.life.place.entry.ticket.due / 1000 - START)

    assert dues == [0, 0, 1 + 2 + 4, 1 + 2 + 4 + 8]


@pytest.mark.parametrize(("code", "has_job"), [("no_result", True), ("job_failed", False)])
def test_a_retried_task_whose_job_had_failed_is_checked_as_one_that_will_buy(code, has_job):
    job = only(SubmitOrder, grant(in_line())).job
    ending = Ending.because(Status.FAILED, code, "so it ended")
    job.tracking = JOB.model_copy(update={"earlier_ending": ending})
    inputs = {"handler": "ocr"}, Carried(earlier=job, buy_after="failure").model_dump(mode="json")
    m = Machine(Run("x", "run-2", START, inputs, prechecked=True, details=Details()), Random(0))

    assert only(CheckOrder, run(m)).has_job == has_job


def test_a_reset_sends_nothing_and_starts_a_life_as_the_task_last_was():
    m = in_line()
    moved = TaskSpec(handler="spare")

    looking = run(m, reset=True, paused=True)
    steps = run(m, result=Inheritance(carried=Carried(), details=Details(), spec=moved))

    restart = only(ContinueAsNew, steps)
    assert list(map(type, looking)) == [InheritOrder]
    assert restart.request == {"handler": "spare"}
    assert restart.carried == Carried(paused=True)


def test_a_reset_task_that_is_cancelled_leaves_the_copied_job_alone():
    m = in_line()
    only(SubmitOrder, grant(m))
    run(m, reset=True)

    steps = run(m, cancelled=True)

    assert m.life.summary.status is Status.CANCELED
    assert not [step for step in steps if isinstance(step, HandOver)]
    assert m.life.place.mail == []


@pytest.mark.parametrize(("made", "returned"), [(-5, False), (5, True)])
def test_a_grant_for_an_earlier_life_goes_back_unless_that_life_may_have_used_it(made, returned):
    m = in_line()
    lane, ticket = m.life.place.entry
    earlier = Entry(lane, ticket._replace(created=ticket.created - 60_000))

    m.life.place.granted(Grant("g0", earlier, Term(START + made, START + made + 1), 60), "before")

    assert m.life.place.has_mail == returned
    assert not returned or m.life.place.take_mail() == ("before", [Settle("g0"), Release("g0")])
    assert m.life.place.entry == (lane, ticket)


def naming(m, job_id):
    return [Callback(mark=m.state.job.record.call.mark, job_id=job_id)]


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
    run(m, until=HandedOver, now=wake_at(m))

    run(m, callbacks=naming(m, "j1"))
    assert (type(m.state), m.life.summary.status) == (InLine, Status.PENDING_SUBMIT)
    assert only(FindOrder, grant(m, "g2")).named == "j1"
    steps = run(m, result=SubmitReport(settle=Settle("g2", Outcome.UNKNOWN, reason="no such job")))

    assert only(HandOver, steps).job.grant == "g2"
    assert (type(m.state), m.life.summary.status) == (Closed, Status.SUBMIT_UNKNOWN)
