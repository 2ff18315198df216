"""The end of a run, and what becomes of its job and its slots."""

from sluicegate.admission.messages import Release
from sluicegate.model.records import ErrorCode, Status, TaskError, TaskSummary
from sluicegate.model.units import utc
from sluicegate.store.job_record import Ending, NoReport, job_is_unwanted
from sluicegate.store.shapes import SUMMARY_MEMO, HandOver, Inheritance, first_memo
from sluicegate.workflows.task.actions.common import job_of
from sluicegate.workflows.task.actions.polling import note_polls
from sluicegate.workflows.task.machine import Machine
from sluicegate.workflows.task.steps import ContinueAsNew, Do


def end_as_job(m: Machine) -> None:
    ending = job_of(m).ending
    assert ending is not None
    m.ending = ending


def end_unknown(m: Machine) -> None:
    cause = m.summary.error.message if m.summary.error else "no answer"
    message = f"the submit may have created a job ({cause}); ask the provider, then resolve"
    m.ending = Ending.because(Status.SUBMIT_UNKNOWN, ErrorCode.SUBMIT_UNKNOWN, message)


def interrupt(m: Machine) -> None:
    if m.job and m.job.unknown:
        end_unknown(m)
    elif m.inbox.cancelled:
        m.ending = Ending.because(Status.CANCELED, ErrorCode.CANCELED, "the task was cancelled")
    else:
        stage = "its job ended" if m.summary.job_id else "it could be submitted"
        last = f" (last error: {m.summary.error.message})" if m.summary.error else ""
        message = f"the deadline passed before {stage}{last}"
        m.ending = Ending.because(Status.TRACKING_TIMED_OUT, ErrorCode.DEADLINE, message)


def time_out(m: Machine) -> None:
    unserved = isinstance(m.inbox.result, NoReport)
    note_polls(m)
    if unserved:
        message = f"no worker has the handler {m.spec.handler!r}"
        m.summary.error = TaskError(code=ErrorCode.POLL_ERROR, message=message)
    interrupt(m)


def release(m: Machine) -> None:
    _finish(m)
    if m.job and (m.job.call.tenant or not m.released):
        m.place.mail.append(Release(m.job.grant, used=m.job.used))
    _last_words(m)


def hand_over(m: Machine) -> None:
    _finish(m)
    _hand_over(m)


def cancel_earlier(m: Machine) -> None:
    assert m.earlier is not None
    release(m)
    m.do(HandOver(custody=m.earlier, cancel=True, replace=True))


def release_tenant(m: Machine) -> None:
    m.place.mail.append(Release(job_of(m).grant, job=False))
    _last_words(m)


def hand_over_again(m: Machine) -> None:
    m.job = job_of(m).after_end(m.inbox.late_reports.popitem()[1])
    _hand_over(m)


def close(m: Machine) -> None:
    m.do(Do.CLOSE)


def _finish(m: Machine) -> None:
    """Publish first, so that a task whose job goes on is final before its tenant's slot is free."""
    task, ending = m.summary, m.ending
    task.status, task.error, task.ended_at = ending.status, ending.error, utc(m.inbox.now)
    task.job_id, m.details.warning = task.job_id or ending.job_id, None
    task.provider_status = ending.provider_status or task.provider_status
    if task.job_id:
        m.details.note(task.job_id, task.submitted_at)
    if m.job:
        m.details.book(m.job, m.inbox.now)
    m.do(Do.PUBLISH)
    if m.unconfirmed and not m.released:
        m.place.mail.append(m.unconfirmed)


def _last_words(m: Machine) -> None:
    m.do(Do.FLUSH, *([Do.ANNOUNCE] if m.announces else []))


def _hand_over(m: Machine) -> None:
    m.do(Do.FLUSH, HandOver(custody=job_of(m), cancel=job_is_unwanted(m.ending.status)))


def inherit(m: Machine) -> None:
    """A reset leaves a copy of an old past, so the task starts again from the true one."""
    m.inbox.reset, m.inbox.change = False, {}
    m.inbox.result = m.inbox.polled = m.job = m.earlier = m.unconfirmed = None
    m.place.abandon()
    m.do(Do.INHERIT)


def restart(m: Machine) -> None:
    past: Inheritance = m.inbox.take_result()
    past.carried.paused, past.carried.tenant_may_resume = m.inbox.paused, m.inbox.tenant_may_resume
    spec = past.spec or m.spec
    summary = TaskSummary.of(spec, m.summary.id, m.summary.created_at)
    memo = first_memo(summary, past.details)
    if past.shown:
        memo[SUMMARY_MEMO] = past.shown.for_memo()
    m.do(ContinueAsNew(spec.request() if past.spec else m.run.inputs[0], past.carried, memo))
