"""The submit, and finding out whether it has created a job."""

from sluicegate.admission.messages import Outcome, Settle, Withdraw
from sluicegate.model.backoff import backoff
from sluicegate.model.records import ErrorCode, Status, TaskError
from sluicegate.model.units import utc
from sluicegate.store.job_record import Checkpoint, JobRecord, NoReport, Search, SubmitReport
from sluicegate.store.shapes import FindOrder, SubmitOrder
from sluicegate.workflows.task import events
from sluicegate.workflows.task.actions.common import (
    SUSPECT_AFTER,
    drop,
    heed,
    job_of,
    show,
    take_grant,
)
from sluicegate.workflows.task.machine import Machine
from sluicegate.workflows.task.steps import CountSubmit, Do

_LATE_REPORT_GRACE = 10
_MOST_DENIALS = 2
"""A `find` that asks the wrong way always says "none", and each resend would then be a bill."""
_SETBACK_CODES = {
    Outcome.THROTTLED: ErrorCode.THROTTLED,
    Outcome.ACCOUNT_REJECTED: ErrorCode.ACCOUNT_REJECTED,
    Outcome.UNKNOWN: ErrorCode.SUBMIT_UNKNOWN,
}


def submit(m: Machine) -> None:
    new = take_grant(m)
    job = m.job = m.job or new
    job.attempt, m.summary.status = m.grant.id, Status.SUBMITTING
    order = SubmitOrder(
        custody=job,
        grant=m.grant,
        params=m.spec.params,
        submit_timeout=m.plan.submit_timeout,
        deadline=m.deadline,
        send_by=None if job is new or job.key_lasts is None else job.key_expires,
        run=m.run.id,
        any_account=m.any_account,
    )
    m.do(order)


def send_again(m: Machine) -> None:
    m.summary.status, m.resends = Status.SUBMITTING, 1
    m.do(Do.PUBLISH)


def withdraw(m: Machine) -> None:
    m.place.mail.append(Withdraw(m.grant.entry))
    m.do(Do.STOP_SUBMIT)


def await_report(m: Machine) -> None:
    """The worker has died, or it lives and could not reach Temporal, and then it will report."""
    m.report = _take_report(m)
    m.place.mail.append(m.report.settle)
    m.alarm = job_of(m).answer_by = m.inbox.now + m.plan.submit_timeout + _LATE_REPORT_GRACE
    m.do(Do.PUBLISH)


def note_report(m: Machine) -> None:
    m.report = _take_report(m)
    _note(m)


def note_late_report(m: Machine) -> None:
    """With none, the stand-in from when the submit was cut off stays."""
    m.report = m.inbox.late_reports.pop(m.grant.id, m.report)
    _note(m)


def _take_report(m: Machine) -> SubmitReport:
    result, grant = m.inbox.take_result(), m.grant.id
    m.inbox.slow = False
    if isinstance(result, SubmitReport):
        return result
    if not result.started:
        reason = "no worker that has the handler took the submit"
        return SubmitReport(settle=Settle(grant, Outcome.UNREACHABLE, reason=reason))
    return Checkpoint.report_for(grant, result.heartbeat, sending=grant in m.inbox.sending)


def _note(m: Machine) -> None:
    report, settle, job = m.report, m.report.settle, job_of(m)
    m.do(CountSubmit(settle.outcome))
    m.released = report.released
    if report.tracking:
        m.unconfirmed = settle
    else:
        m.place.mail.append(settle)
    if settle.outcome is Outcome.ANSWERED or not report.certain:
        m.summary.submitted_at = utc(report.sent_at or settle.at or m.inbox.now)
        job.unknown_hold, job.answer_by = m.grant.unknown_hold, max(job.answer_by, m.inbox.now)

    m.job = job.after(report)
    if m.job and m.job.tracking:
        show(m, m.job, m.job.tracking)
    elif report.ending:
        m.summary.error = report.ending.error
    elif report.held:
        heed(m, report.held)
    else:
        _note_setback(m, settle)
    if m.job is None:
        _drop_unused(m, job)
        return
    m.denied = None
    if settle.sent or settle.outcome is not Outcome.UNUSED:
        m.resends += 1


def _note_setback(m: Machine, settle: Settle) -> None:
    if settle.reason or settle.outcome is not Outcome.UNUSED:
        code = _SETBACK_CODES.get(settle.outcome, ErrorCode.NOT_SENT)
        m.summary.error = TaskError(code=code, message=settle.reason)
    if settle.outcome is Outcome.UNUSED:
        return
    m.refused = (
        settle.outcome if settle.outcome in (Outcome.THROTTLED, Outcome.ACCOUNT_REJECTED) else None
    )
    m.unsendable = m.unsendable + 1 if settle.outcome is Outcome.NOT_SENT else 0
    own_fault = m.unsendable or settle.outcome is Outcome.UNKNOWN
    m.carried.setbacks = max(m.carried.setbacks + 1, SUSPECT_AFTER if own_fault else 0)
    if (beyond := m.carried.setbacks - SUSPECT_AFTER) >= 0:
        m.ask_after = m.inbox.now + backoff(beyond)


def _drop_unused(m: Machine, job: JobRecord) -> None:
    m.details.unbook(job)
    drop(m, job, job.call.used({}))


def find(m: Machine) -> None:
    m.summary.status = Status.SUBMITTING
    order = FindOrder(
        job=job_of(m),
        params=m.spec.params,
        earlier_jobs=[job.id for job in m.details.jobs],
        believe_none=m.carried.denials < _MOST_DENIALS,
    )
    m.do(Do.PUBLISH, order)


def stop_lookups(m: Machine) -> None:
    m.do(Do.STOP_ACTIVITY)
    note_lookups(m)


def note_lookups(m: Machine) -> None:
    report, job = m.inbox.take_result(), job_of(m)
    if events.submit_answered(m):  # its own word outweighs a look-up's
        report = m.inbox.late_reports.pop(job.attempt)
    if isinstance(report, NoReport):
        cause = report.failure or Search.of(report.heartbeat or []).error or "no worker made them"
        message = f"look-ups failed for an hour: {cause}"
        m.summary.error = TaskError(code=ErrorCode.SUBMIT_UNKNOWN, message=message)
    elif not report.certain:
        m.summary.error = TaskError(code=ErrorCode.SUBMIT_UNKNOWN, message=report.settle.reason)
    elif (found := job.after(report)) is None:
        m.denied, m.carried.denials = job, m.carried.denials + 1
        _drop_unused(m, job)
    else:
        m.job = found
        if found.tracking:
            show(m, found, found.tracking)


def adopt(m: Machine) -> None:
    """The job's slots have been given back, so it is taken up like the job of an earlier life."""
    assert m.denied is not None
    m.earlier = m.denied.after(m.inbox.late_reports.pop(m.denied.attempt))
    m.denied, m.ask_after, m.summary.error = None, 0, None
    m.do(Do.PUBLISH)
