"""What the actions of several stages share."""

from sluicegate.admission.messages import POOL, Release, Used
from sluicegate.model.records import Status
from sluicegate.store.job_record import Call, JobRecord, Ruling, Tracking
from sluicegate.workflows.task.machine import Machine
from sluicegate.workflows.task.steps import CountGrant, Do

SUSPECT_AFTER = 6
"""Setbacks after which a task may itself be the cause: it backs off and lets others by."""


def nothing(m: Machine) -> None:
    pass


def publish(m: Machine) -> None:
    m.inbox.slow = False
    m.do(Do.PUBLISH)


def flush(m: Machine) -> None:
    m.do(Do.FLUSH)


def job_of(m: Machine) -> JobRecord:
    assert m.job is not None
    return m.job


def take_grant(m: Machine) -> JobRecord:
    """Take the grant, and return the record of a job that would hold its slot."""
    m.grant = grant = m.place.take_grant()
    m.do(CountGrant(m.inbox.now - m.due))
    lane = grant.entry.lane
    m.summary.account = (grant.account if lane.account == POOL else lane.account) or None
    earlier = m.earlier and m.earlier.call
    call = Call(
        task_id=m.summary.id,
        handler=m.spec.handler,
        provider=m.plan.provider,
        account=m.summary.account,
        tenant=m.spec.tenant,
        idempotency_key=earlier.idempotency_key if earlier else m.idempotency_key,
        metadata=m.spec.metadata,
        purchase=earlier.purchase if earlier else grant.id,
        estimate=earlier.estimate if earlier else m.plan.usage,
    )
    return JobRecord(
        call=call,
        grant=grant.id,
        attempt=grant.id,
        # Should the task be terminated now, its request may still be under way.
        unknown_hold=grant.unknown_hold + m.plan.submit_timeout,
        job_timeout=m.plan.job_timeout,
        key_lasts=m.plan.idempotent_for,
        first_sent_at=m.inbox.now,
        settled_by="find" if m.plan.can_find else "resend" if m.plan.idempotent else None,
    )


def drop(m: Machine, job: JobRecord, used: Used | None) -> None:
    """Give the job's slots back, and wait for a grant as a task that has none."""
    m.place.mail.append(Release(job.grant, used=used))
    m.summary.account = m.spec.account
    m.job, m.summary.status, m.carried.buy_after = None, Status.PENDING_SUBMIT, "nothing"


def write_off(m: Machine, job: JobRecord) -> None:
    """The job of an earlier life will give no result, and another is to be bought."""
    if job.tracking:  # The provider would answer the same key with the same job.
        m.carried.idempotency_key = m.carried.account = None
    m.carried.key_in_doubt, m.carried.buy_after = False, "nothing"
    m.details.book(job, m.inbox.now)


def show(m: Machine, job: JobRecord, tracking: Tracking) -> None:
    tracking.show(m.summary)
    m.details.warning, m.summary.account = tracking.warning, job.call.account
    m.details.book(job, m.inbox.now)
    m.summary.submitted_at = m.summary.submitted_at or job.submitted_at
    m.details.note(tracking.job_id, m.summary.submitted_at, tracking.polls)


def heed(m: Machine, ruling: Ruling) -> None:
    m.summary.error, m.approved = ruling.error, ruling.error is None
    m.policy_waits = 0 if m.approved else m.policy_waits + 1
    m.ask_after = m.inbox.now + (ruling.wait or 0)
