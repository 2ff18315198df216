"""The actions of the table. Each changes the machine's data and leaves steps for the driver."""

from dataclasses import replace

from sluicegate.admission.messages import (
    POOL,
    Ask,
    Entry,
    Lane,
    Need,
    Outcome,
    Refusal,
    Release,
    Settle,
    Used,
    Withdraw,
)
from sluicegate.model.backoff import backoff
from sluicegate.model.records import ErrorCode, Record, Status, TaskError, TaskSummary
from sluicegate.model.units import utc
from sluicegate.store.job_record import (
    Call,
    Checkpoint,
    Ending,
    JobRecord,
    NoReport,
    PollReport,
    Ruling,
    SubmitReport,
    Tracking,
    job_is_unwanted,
)
from sluicegate.store.shapes import (
    DETAILS_MEMO,
    SUMMARY_MEMO,
    CheckOrder,
    FindOrder,
    HandOver,
    Inheritance,
    PolicyOrder,
    SubmitOrder,
    TrackOrder,
    first_memo,
    hidden_from_0_1,
)
from sluicegate.workflows.task import events
from sluicegate.workflows.task.machine import Machine
from sluicegate.workflows.task.steps import ContinueAsNew, CountGrant, CountSubmit, Do, TakeBack

_SUSPECT_AFTER = 6
"""Setbacks after which a task may itself be the cause: it backs off and lets others by."""
_TO_THE_BACK_AFTER = 3
_LATE_REPORT_GRACE = 10
_NEWS = 8
"""Changes of a job that reach history. Later ones are read from the heartbeat."""
_SETBACK_CODES = {
    Outcome.THROTTLED: ErrorCode.THROTTLED,
    Outcome.ACCOUNT_REJECTED: ErrorCode.ACCOUNT_REJECTED,
    Outcome.UNKNOWN: ErrorCode.SUBMIT_UNKNOWN,
}


def nothing(m: Machine) -> None:
    pass


def publish(m: Machine) -> None:
    m.inbox.slow = False
    m.do(Do.PUBLISH)


def flush(m: Machine) -> None:
    m.do(Do.FLUSH)


# The check, which a worker that knows the handler makes, however the task was started.


def check(m: Machine) -> None:
    m.place.return_strays()
    waits = m.earlier or events.paused(m) or events.not_due(m) or events.stopped(m)
    m.place.entry = None if waits else _entry(m)
    m.do(_check_order(m))


def check_elsewhere(m: Machine) -> None:
    m.inbox.result = m.place.entry = None
    m.do(Do.PUBLISH, _check_order(m))


def accept(m: Machine) -> None:
    m.plan = m.inbox.take_result().plan
    m.summary.provider = m.place.provider = m.plan.provider
    if m.legacy:
        m.plan = m.plan.model_copy(update={"usage": {}, "pooled": False})
    m.details.metered = bool(m.plan.usage)
    m.any_account = (m.plan.pooled and m.carried.account) or m.plan.account
    m.place.ticket = m.place.ticket._replace(cost=m.plan.cost)
    m.place.entry = m.place.entry and m.plan.complete(m.place.entry)
    if events.needs_approval(m):
        m.place.entry = None  # the check has not put it in line after all
    if m.earlier and m.earlier.tracking:
        _show(m, m.earlier, m.earlier.tracking)
        m.summary.status = Status.PENDING_SUBMIT
    if not (m.earlier and m.earlier.ending):
        m.do(Do.PUBLISH)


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
    if m.earlier.call.estimate and not m.legacy:
        m.place.mail.append(Release(m.earlier.grant, job=False, tenant=False, used=m.earlier.used))
    m.summary.account = m.earlier.call.account
    m.ending, m.earlier = m.earlier.ending, None


def _check_order(m: Machine) -> CheckOrder:
    spec = None if m.problem else m.spec
    created = m.summary.created_at
    return CheckOrder(spec=spec, created=created, vouched=m.run.vouched, entry=m.place.entry)


# The way to a grant.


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
        "earlier": m.earlier,
    }
    carried = m.carried.model_copy(update=same_life)
    if not ((change := m.inbox.change) or m.details.metered):
        m.do(ContinueAsNew(m.run.inputs[0], carried))
        return
    if "handler" in change:
        m.details.first_handler, carried.setbacks = m.details.first_handler or m.spec.handler, 0
        carried.account = None
    spec = m.spec.model_copy(update=change)
    summary = TaskSummary.of(spec, m.summary.id, m.summary.created_at)
    memo = {SUMMARY_MEMO: hidden_from_0_1(summary.for_memo()), DETAILS_MEMO: m.details}
    m.do(ContinueAsNew(spec.request(), carried, memo))


def cancel_continuing(m: Machine) -> None:
    if m.legacy and not m.inbox.change:  # 0.1 joined the line here, only to leave it at once
        ask(m)
        m.place.leave()
    interrupt(m)


def ask_policy(m: Machine) -> None:
    fields = dict(m.summary) | m.details.for_record()
    task = Record(**fields, params=m.spec.params, metadata=m.spec.metadata)
    m.do(PolicyOrder(task=task, waits=m.policy_waits))


def note_ruling(m: Machine) -> None:
    _heed(m, m.inbox.take_result())
    m.do(Do.PUBLISH)


def end_rejected(m: Machine) -> None:
    m.ending = Ending(status=Status.FAILED, error=m.inbox.take_result().error)


def _heed(m: Machine, ruling: Ruling) -> None:
    m.summary.error, m.approved = ruling.error, ruling.error is None
    m.policy_waits = 0 if m.approved else m.policy_waits + 1
    m.ask_after = m.inbox.now + (ruling.wait or 0)


def ask(m: Machine) -> None:
    m.inbox.pause_unseen = False
    m.place.return_strays()
    m.place.entry = _entry(m)
    m.place.mail.append(Ask(m.place.entry, m.plan.max_waiting))


def leave_line(m: Machine) -> None:
    m.place.leave()
    m.do(Do.PUBLISH)


def ask_later(m: Machine) -> None:
    m.ask_after = m.inbox.now + m.random.uniform(30, 90)
    leave_line(m)


def give_up_line(m: Machine) -> None:
    refusal = m.place.answer
    assert isinstance(refusal, Refusal)
    m.place.leave()
    m.ending = Ending.because(Status.FAILED, refusal.code, refusal.reason)


def _entry(m: Machine) -> Entry:
    if m.earlier:
        need = Need.TRACK
    elif m.job:
        need = Need.RESEND
    else:
        # One failure before sending may be chance, and must not queue behind the hopeless.
        by_chance = m.unsendable == 1 and not m.legacy
        need = Need.RETRY if m.carried.setbacks >= _SUSPECT_AFTER + by_chance else Need.SUBMIT
    ticket = m.place.ticket
    if not m.legacy and m.unsendable >= _TO_THE_BACK_AFTER:
        # At the back, or tasks that can never be sent would always stand before the others.
        ticket = m.place.ticket = ticket._replace(due=round(max(m.due, m.ask_after) * 1000))
    # All that concerns a job goes to the account that it was sent to.
    job = m.earlier or m.job
    account = job.call.account if job else m.spec.account or m.any_account
    return Entry(Lane(m.spec.tenant or "", account or "", m.spec.handler, need), ticket)


def _take_grant(m: Machine) -> JobRecord:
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
        settled_by="find" if m.plan.can_find else "resend" if m.plan.idempotent else None,
    )


# The submit.


def submit(m: Machine) -> None:
    new = _take_grant(m)
    job = m.job = m.job or new
    job.attempt, m.summary.status = m.grant.id, Status.SUBMITTING
    if m.legacy:
        m.do(Do.PUBLISH)
    # A worker of 0.1 may take the submit. Were it unable to read it, the outcome would be unknown.
    lane, ticket = m.grant.entry
    order = SubmitOrder(
        custody=job,
        grant=replace(m.grant, entry=Entry(lane, ticket._replace(cost=""))),
        params=m.spec.params,
        submit_timeout=m.plan.submit_timeout,
        deadline=m.deadline,
        run=m.run.id,
        lean=not m.legacy,
    )
    m.do(order)


def withdraw(m: Machine) -> None:
    m.place.mail.append(Withdraw(m.grant.entry))
    m.do(Do.STOP_SUBMIT)


def await_report(m: Machine) -> None:
    """The worker has died, or it lives and could not reach Temporal, and then it will report."""
    m.report = _take_report(m)
    m.place.mail.append(m.report.settle)
    m.alarm = _job(m).answer_by = m.inbox.now + m.plan.submit_timeout + _LATE_REPORT_GRACE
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
    report, settle, job = m.report, m.report.settle, _job(m)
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
        _show(m, m.job, m.job.tracking)
    elif report.ending:
        m.summary.error = report.ending.error
    elif report.held:
        _heed(m, report.held)
    else:
        _note_setback(m, settle)
    if m.job is None:
        _drop_unused(m, job)
    else:
        m.resends += settle.sent or settle.outcome is not Outcome.UNUSED


def _note_setback(m: Machine, settle: Settle) -> None:
    if settle.reason or settle.outcome is not Outcome.UNUSED:
        code = _SETBACK_CODES.get(settle.outcome, ErrorCode.NOT_SENT)
        m.summary.error = TaskError(code=code, message=settle.reason)
    if settle.outcome is Outcome.UNUSED:
        return
    m.unsendable = m.unsendable + 1 if settle.outcome is Outcome.NOT_SENT else 0
    own_fault = m.unsendable or (settle.outcome is Outcome.UNKNOWN and not events.can_find(m))
    m.carried.setbacks = max(m.carried.setbacks + 1, _SUSPECT_AFTER if own_fault else 0)
    if (beyond := m.carried.setbacks - _SUSPECT_AFTER) >= 0:
        m.ask_after = m.inbox.now + backoff(beyond)


def _drop_unused(m: Machine, job: JobRecord) -> None:
    m.details.unbook(job)
    _drop(m, job, job.call.used({}))


def _drop(m: Machine, job: JobRecord, used: Used | None) -> None:
    """Give the job's slots back, and wait for a grant as a task that has none."""
    m.place.mail.append(Release(job.grant, used=used))
    m.summary.account = m.spec.account
    m.job, m.summary.status, m.carried.buy_after = None, Status.PENDING_SUBMIT, "nothing"


def find(m: Machine) -> None:
    m.summary.status = Status.SUBMITTING
    earlier = [job.id for job in m.details.jobs]
    m.do(Do.PUBLISH, FindOrder(job=_job(m), params=m.spec.params, earlier_jobs=earlier))


def note_lookups(m: Machine) -> None:
    result, job = m.inbox.take_result(), _job(m)
    # The submit's own word, if it has come meanwhile, outweighs a look-up's.
    late = m.inbox.late_reports.pop(job.attempt, None)
    report = late if late and late.certain else result
    if isinstance(report, NoReport):
        cause = (
            report.failure or Checkpoint.of(report.heartbeat or []).error or "no worker made them"
        )
        message = f"look-ups failed for an hour: {cause}"
        m.summary.error = TaskError(code=ErrorCode.SUBMIT_UNKNOWN, message=message)
    elif (found := job.after(report)) is None:
        _drop_unused(m, job)
    else:
        m.job = found
        if found.tracking:
            _show(m, found, found.tracking)


# The job.


def take_back(m: Machine) -> None:
    """Go on with the job of an earlier life, under a grant of this one."""
    job, earlier = _take_grant(m), m.earlier
    assert earlier is not None
    ours = {name: getattr(job, name) for name in ("call", "grant", "attempt", "job_timeout")}
    m.job = earlier.model_copy(update=ours | {"unknown_hold": job.unknown_hold}, deep=True)
    m.earlier, m.summary.status = None, Status.SUBMITTED
    m.do(Do.PUBLISH, TakeBack(earlier.grant))


def poll(m: Machine) -> None:
    job = _job(m)
    assert job.tracking is not None
    m.polls_end = m.polls_end or m.deadline or m.inbox.now + job.job_timeout
    m.details.deadline = utc(m.polls_end)
    m.polling_rounds, m.last_round = m.polling_rounds + 1, m.inbox.now >= m.polls_end
    _show(m, job, job.tracking)
    order = TrackOrder(
        call=job.call,
        grant=job.grant,
        settle=m.unconfirmed,
        tracking=job.tracking,
        deadline=m.polls_end,
        report_news=m.polling_rounds <= _NEWS,
        lean=not m.legacy,
    )
    m.do(Do.PUBLISH, order)


def note_polls(m: Machine) -> None:
    report, job = m.inbox.take_result(), _job(m)
    if isinstance(report, PollReport):
        job.tracking, job.ending, m.released = report.tracking, report.ending, report.released
    elif report.heartbeat:
        job.tracking = Tracking.model_validate(report.heartbeat[0])
    assert job.tracking is not None
    _show(m, job, job.tracking)


def buy_again(m: Machine) -> None:
    job = _job(m)
    if job.tracking:
        m.carried.idempotency_key = None  # or the provider would answer with the same job
        m.carried.account, m.any_account = None, m.plan.account
    m.details.book(job, m.inbox.now)
    _drop(m, job, job.used)
    m.summary = TaskSummary.of(m.spec, m.summary.id, m.summary.created_at)
    m.summary.provider, m.details.deadline = m.plan.provider, None
    m.polls_end, m.polling_rounds, m.released = None, 0, False
    m.do(Do.PUBLISH)


def _show(m: Machine, job: JobRecord, tracking: Tracking) -> None:
    tracking.show(m.summary)
    m.details.warning, m.summary.account = tracking.warning, job.call.account
    m.details.book(job, m.inbox.now)
    m.summary.submitted_at = m.summary.submitted_at or job.submitted_at
    m.details.note(tracking.job_id, m.summary.submitted_at, tracking.polls)


def _job(m: Machine) -> JobRecord:
    assert m.job is not None
    return m.job


# The end.


def end_as_job(m: Machine) -> None:
    ending = _job(m).ending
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
    m.do(Do.FLUSH)


def hand_over(m: Machine) -> None:
    _finish(m)
    _hand_over(m)


def release_tenant(m: Machine) -> None:
    m.place.mail.append(Release(_job(m).grant, job=False))
    m.do(Do.FLUSH)


def hand_over_again(m: Machine) -> None:
    m.job = _job(m).after_end(m.inbox.late_reports.popitem()[1])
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


def _hand_over(m: Machine) -> None:
    m.do(Do.FLUSH, HandOver(custody=_job(m), cancel=job_is_unwanted(m.ending.status)))


# A reset, which leaves a copy of an old past. The task starts a new life from the true one.


def inherit(m: Machine) -> None:
    m.inbox.reset, m.inbox.change = False, {}
    m.inbox.result = m.job = m.earlier = m.unconfirmed = None
    m.place.mail.clear()
    m.do(Do.INHERIT)


def restart(m: Machine) -> None:
    past: Inheritance = m.inbox.take_result()
    past.carried.paused = m.inbox.paused
    spec = m.spec.again(m.summary.created_at)
    summary = TaskSummary.of(spec, m.summary.id, m.summary.created_at)
    memo = first_memo(summary, past.details, metered=past.details.metered)
    m.do(ContinueAsNew(m.run.inputs[0] if m.problem else spec.request(), past.carried, memo))
