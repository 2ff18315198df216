"""From the check, which a worker that knows the handler makes, to a grant."""

from sluicegate.admission.messages import Ask, Entry, Lane, Need, Outcome, Refusal, Release, Settle
from sluicegate.model.records import ErrorCode, Record, Status, TaskError, TaskSummary
from sluicegate.store.job_record import Ending, JobRecord, SubmitReport
from sluicegate.store.shapes import (
    DETAILS_MEMO,
    SUMMARY_MEMO,
    CheckOrder,
    PolicyOrder,
)
from sluicegate.workflows.task import events
from sluicegate.workflows.task.actions.common import SUSPECT_AFTER, heed, job_of, show, write_off
from sluicegate.workflows.task.machine import Machine
from sluicegate.workflows.task.steps import ContinueAsNew, Do, TakeBack

_TO_THE_BACK_AFTER = 3


def check(m: Machine) -> None:
    m.place.return_strays()
    waits = bool(m.job) or events.paused(m) or events.not_due(m) or events.stopped(m)
    failed = m.earlier if not waits and events.earlier_job_failed(m) else None
    m.place.entry = None if waits or (m.earlier and not failed) else _entry(m, None)
    m.do(_check_order(m, failed))


def note_second_look(m: Machine) -> None:
    """A job that has failed again needs no slots to be taken back, which spares three steps."""
    job, report, m.inbox.polled = m.earlier, m.inbox.polled, None
    assert job is not None
    assert report is not None
    job.tracking, job.ending = report.tracking, report.ending
    if report.failed:
        m.details.note(report.tracking.job_id, job.submitted_at, report.tracking.polls)
        write_off(m, job)
        m.earlier = None


def check_elsewhere(m: Machine) -> None:
    _drop_spare_ticket(m)
    m.inbox.result = m.place.entry = None
    m.do(Do.PUBLISH, _check_order(m))


def accept(m: Machine) -> None:
    _drop_spare_ticket(m)
    m.plan = m.inbox.take_result().plan
    m.summary.provider = m.place.provider = m.plan.provider
    m.any_account = (m.plan.pooled and m.carried.account) or m.plan.account
    m.place.ticket = m.place.ticket._replace(cost=m.plan.cost)
    m.place.entry = m.place.entry and m.plan.complete(m.place.entry)
    if events.needs_approval(m):
        m.place.entry = None  # the check has not put it in line after all
    if m.earlier and m.earlier.tracking:
        show(m, m.earlier, m.earlier.tracking)
        m.summary.status = Status.PENDING_SUBMIT
    if not (m.earlier and m.earlier.ending):
        m.do(Do.PUBLISH)


def resume_job(m: Machine) -> None:
    """Go on as if the job's submit had just reported."""
    accept(m)
    job, m.carried.resumed = job_of(m), None
    m.summary.status, m.summary.account = Status.SUBMITTING, job.call.account
    m.summary.submitted_at = job.submitted_at
    m.report, m.resends = SubmitReport(settle=Settle(job.attempt, Outcome.UNKNOWN)), 1
    if job.tracking:
        show(m, job, job.tracking)


def reject(m: Machine) -> None:
    problem = m.problem or m.inbox.take_result().problem or ""
    m.place.entry = None
    m.ending = Ending.because(Status.FAILED, ErrorCode.INVALID_REQUEST, problem)


def take_ending(m: Machine) -> None:
    accept(m)
    assert m.earlier is not None
    assert m.earlier.ending is not None
    m.do(TakeBack(m.earlier.grant))
    m.details.book(m.earlier, m.inbox.now)
    if m.earlier.call.estimate:
        m.place.mail.append(Release(m.earlier.grant, job=False, tenant=False, used=m.earlier.used))
    m.summary.account = m.earlier.call.account
    m.ending, m.earlier = m.earlier.ending, None


def _drop_spare_ticket(m: Machine) -> None:
    """The check was given a ticket in case the earlier job had failed, and has not shown that.

    A workflow task that failed may have asked with it all the same, so it is not used again.
    """
    if m.earlier and m.place.entry:
        m.place.next_ticket()


def _check_order(m: Machine, failed: JobRecord | None = None) -> CheckOrder:
    spec = None if m.problem else m.spec
    created = m.summary.created_at
    return CheckOrder(
        spec=spec,
        created=created,
        vouched=m.run.vouched,
        entry=m.place.entry,
        failed=failed,
        plan=m.carried.resumed and m.carried.resumed.plan,
    )


def wait_until_due(m: Machine) -> None:
    m.alarm = m.due


def back_off(m: Machine) -> None:
    m.alarm = m.ask_after


def continue_as_new(m: Machine) -> None:
    same_life = {
        "created": m.summary.created_at.timestamp(),
        "attempt": m.place.ticket.attempt,
        "idempotency_key": m.idempotency_key,
        "paused": m.inbox.paused,
        "tenant_may_resume": m.inbox.tenant_may_resume,
        "earlier": m.earlier,
    }
    carried = m.carried.model_copy(update=same_life)
    if not (change := m.inbox.change):
        m.do(ContinueAsNew(m.run.inputs[0], carried))
        return
    if "handler" in change:
        carried.account, carried.setbacks, carried.denials = None, 0, 0
        if not m.details.first_handler:
            m.details.first_handler, m.details.first_account = m.spec.handler, m.spec.account
    spec = m.spec.model_copy(update=change)
    summary = TaskSummary.of(spec, m.summary.id, m.summary.created_at)
    memo = {SUMMARY_MEMO: summary.for_memo(), DETAILS_MEMO: m.details}
    m.do(ContinueAsNew(spec.request(), carried, memo))


def ask_policy(m: Machine) -> None:
    fields = dict(m.summary) | m.details.for_record()
    task = Record(**fields, params=m.spec.params, metadata=m.spec.metadata)
    m.do(PolicyOrder(task=task, waits=m.policy_waits))


def note_ruling(m: Machine) -> None:
    heed(m, m.inbox.take_result())
    m.do(Do.PUBLISH)


def end_rejected(m: Machine) -> None:
    m.ending = Ending(status=Status.FAILED, error=m.inbox.take_result().error)


def ask(m: Machine) -> None:
    m.inbox.pause_unseen = False
    m.place.return_strays()
    m.place.entry = _entry(m, m.earlier)
    m.place.mail.append(Ask(m.place.entry, m.plan.max_waiting))


def leave_line(m: Machine) -> None:
    m.place.leave()
    m.do(Do.PUBLISH)


def ask_later(m: Machine) -> None:
    if isinstance(refusal := m.place.answer, Refusal):
        m.summary.error = TaskError(code=ErrorCode.NOT_SENT, message=refusal.reason)
    m.ask_after = m.inbox.now + m.random.uniform(30, 90)
    leave_line(m)


def give_up_line(m: Machine) -> None:
    refusal = m.place.answer
    assert isinstance(refusal, Refusal)
    m.place.leave()
    m.ending = Ending.because(Status.FAILED, refusal.code, refusal.reason)


def _entry(m: Machine, earlier: JobRecord | None) -> Entry:
    if earlier:
        need = Need.TRACK
    elif m.job:
        need = Need.RESEND
    else:
        # One failure before sending may be chance, and must not queue behind the hopeless.
        excused = 1 if m.unsendable == 1 else 0
        need = (
            Need.RETRY
            if m.refused or m.carried.setbacks - excused >= SUSPECT_AFTER
            else Need.SUBMIT
        )
    ticket = m.place.ticket
    if m.unsendable >= _TO_THE_BACK_AFTER:
        # At the back, or tasks that can never be sent would always stand before the others.
        ticket = m.place.ticket = ticket._replace(due=round(max(m.due, m.ask_after) * 1000))
    # All that concerns a job goes to the account that it was sent to.
    job = earlier or m.job
    account = job.call.account if job else m.spec.account or m.any_account
    return Entry(Lane(m.spec.tenant or "", account or "", m.spec.handler, need), ticket)
