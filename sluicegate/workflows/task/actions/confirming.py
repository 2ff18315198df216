"""Settling an unknown submit by the job that a callback names, once a poll has shown that job."""

from sluicegate.model.records import Status
from sluicegate.store.job_record import SubmitReport
from sluicegate.store.shapes import FindOrder
from sluicegate.workflows.task.actions.submitting import note_lookups
from sluicegate.workflows.task.machine import Machine
from sluicegate.workflows.task.steps import Do


def confirm(m: Machine) -> None:
    job, named = m.job or m.denied, m.named_job
    assert job is not None
    m.inbox.callbacks = [each for each in m.inbox.callbacks if each.job_id != named]
    if m.job:
        m.summary.status = Status.SUBMITTING
    earlier = [each.id for each in m.details.jobs]
    m.do(Do.PUBLISH, FindOrder(job=job, params=None, earlier_jobs=earlier, named=named))


def confirm_instead(m: Machine) -> None:
    """Whatever the look-ups have said so far, the callback may know better."""
    m.inbox.result = None
    m.do(Do.STOP_ACTIVITY)
    confirm(m)


def note_confirmation(m: Machine) -> None:
    if m.job:
        note_lookups(m)
    elif isinstance(report := m.inbox.take_result(), SubmitReport) and report.tracking:
        assert m.denied is not None
        m.inbox.late_reports[m.denied.attempt] = report


def reopen(m: Machine) -> None:
    """The task was about to close as unknown. It takes the job back from its job workflow."""
    m.earlier, m.job, m.summary.ended_at = m.job, None, None
    m.summary.status, m.ask_after = Status.PENDING_SUBMIT, 0
    m.do(Do.PUBLISH)
