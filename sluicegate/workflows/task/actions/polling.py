"""Following a job that is known, from this life or an earlier one."""

from sluicegate.model.records import Status, TaskSummary
from sluicegate.store.job_record import PollReport, Tracking
from sluicegate.store.shapes import TrackOrder
from sluicegate.workflows.task.actions.common import drop, job_of, show, take_grant, write_off
from sluicegate.workflows.task.machine import Machine
from sluicegate.workflows.task.steps import Do, TakeBack

_NEWS = 8
"""Changes of a job that reach history. Later ones are read from the heartbeat."""


def take_back(m: Machine) -> None:
    """Go on with the job of an earlier life, under a grant of this one."""
    job, earlier = take_grant(m), m.earlier
    assert earlier is not None
    ours = {name: getattr(job, name) for name in ("call", "grant", "attempt", "job_timeout")}
    m.job = earlier.model_copy(update=ours | {"unknown_hold": job.unknown_hold}, deep=True)
    m.earlier, m.summary.status = None, Status.SUBMITTED
    m.do(Do.PUBLISH, TakeBack(earlier.grant))


def poll(m: Machine) -> None:
    job = job_of(m)
    assert job.tracking is not None
    if callbacks := m.callbacks_for(job):
        job.tracking = job.tracking.after(callbacks, m.inbox.now)
    m.inbox.callbacks = []
    m.polls_end = m.polls_end or m.deadline or m.inbox.now + job.job_timeout
    m.polling_rounds, m.last_round = m.polling_rounds + 1, m.inbox.now >= m.polls_end
    show(m, job, job.tracking)
    order = TrackOrder(
        call=job.call,
        grant=job.grant,
        settle=m.unconfirmed,
        tracking=job.tracking,
        deadline=m.polls_end,
        report_news=m.polling_rounds <= _NEWS,
        renewable=True,
    )
    m.do(Do.PUBLISH, order)


def stop_polls(m: Machine) -> None:
    """A sleeping activity cannot be woken, so another takes its place."""
    m.polling_rounds -= 1
    m.do(Do.STOP_ACTIVITY)


def note_polls(m: Machine) -> None:
    report, job = m.inbox.take_result(), job_of(m)
    if isinstance(report, PollReport):
        if job.tracking and report.tracking.heartbeat_timeout > job.tracking.heartbeat_timeout:
            m.polling_rounds -= 1  # the polls returned only to be given that timeout
        job.tracking, job.ending, m.released = report.tracking, report.ending, report.released
    elif report.heartbeat:
        job.tracking = Tracking.model_validate(report.heartbeat[0])
    assert job.tracking is not None
    show(m, job, job.tracking)


def buy_again(m: Machine) -> None:
    job = job_of(m)
    write_off(m, job)
    if job.tracking:
        m.any_account = m.plan.account
    drop(m, job, job.used)
    m.summary = TaskSummary.of(m.spec, m.summary.id, m.summary.created_at)
    m.summary.provider = m.plan.provider
    m.polls_end, m.polling_rounds, m.released = None, 0, False
    m.do(Do.PUBLISH)
