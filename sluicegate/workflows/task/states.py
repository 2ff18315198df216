"""The states of a task, in the order of its life. Each holds only its own data.

`next` looks at what has come about. It returns the state to go on in, or None to wait. The steps
that a history records follow from this code, so within a released format it must keep its order.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from sluicegate.admission.messages import Ask, Grant, Outcome, Release, Settle, Withdraw
from sluicegate.model.backoff import MOST_RESENDS, MOST_SERVER_ERRORS
from sluicegate.model.records import ErrorCode, Record, Status, TaskError, TaskSummary
from sluicegate.model.reports import Reason
from sluicegate.model.units import utc
from sluicegate.store.job_record import (
    Checkpoint,
    Ending,
    JobRecord,
    NoReport,
    PollReport,
    Ruling,
    Search,
    SubmitReport,
    Tracking,
    failed_for_good,
    job_is_unwanted,
)
from sluicegate.store.shapes import (
    DETAILS_MEMO,
    SUMMARY_MEMO,
    CheckOrder,
    FindOrder,
    HandOver,
    Plan,
    PolicyOrder,
    SubmitOrder,
    TrackOrder,
    Verdict,
    first_memo,
)
from sluicegate.workflows.task.life import Earlier, Held, Job, Life
from sluicegate.workflows.task.steps import (
    Activity,
    AskPolicy,
    Check,
    ContinueAsNew,
    CountSubmit,
    CountUsage,
    Do,
    Find,
    Inherit,
    InheritOrder,
    Poll,
    Submit,
    TakeBack,
)

_MOST_DENIALS = 2
"""A `find` that asks the wrong way always says "none", and each resend would then be a bill."""
_MOST_UPDATES_IN_HISTORY = 8
"""Changes of a job that reach history. Later ones are read from the heartbeat."""
_LATE_REPORT_GRACE = 10
_SILENCE = 20
"""A lost worker that has said nothing for this long is taken for dead."""


@dataclass(frozen=True)
class State:
    job: Job
    why: ClassVar[tuple[Reason, str]] = "in_line", "the task is starting"

    def next(self, life: Life) -> State | None:
        raise NotImplementedError

    def until(self, life: Life) -> float | None:
        """When the state's own wait is over, if it has one."""
        return None

    def wake_at(self, life: Life) -> float | None:
        """When time alone may make `next` return a state."""
        return self.until(life)


class Waiting(State):
    """A state that a cancel, the deadline, a change or a late report ends at once."""

    def wake_at(self, life: Life) -> float | None:
        return min(filter(None, (self.until(life), life.deadline)), default=None)

    def leave_early(self, life: Life) -> State | None:
        if state := _after_late_report(life, self.job):
            return state
        if life.interrupted:
            return _interrupt(life, self.job)
        return _continue_as_new(life, self.job) if life.inbox.change else None


def _after_late_report(life: Life, job: Job) -> State | None:
    """Go on with the job that a submit has reported after the task had given up on it."""
    inbox = life.inbox
    if isinstance(job, Held) and (found := life.late_job(job)):
        others = {id: each for id, each in inbox.late_reports.items() if id in life.denied}
        job.record, inbox.late_reports = found, others
        life.show(found)
        return _with_job(life, job)
    if (found := life.turned_up) is None:
        return None
    if isinstance(job, Held):  # Nobody knows if the second submit has made a job, so it counts too.
        life.denied[job.record.attempt] = job.record
        life.do(HandOver(job=job.record, cancel=True))
        return _buy_again(life, job.record, keep_slot=True)
    # Its slots were given back, so it is taken up as an earlier job.
    life.take_up(found)
    if inbox.change.keys() & {"handler", "account"}:  # It is polled where it was sent.
        inbox.change = {}
    life.setbacks.ask_after, life.summary.error = 0, None
    if found.ending:
        return _end_as_earlier(life, found, found.ending, counted=False)
    life.details.book(found, inbox.now)
    life.do(Do.PUBLISH)
    return Ready(Earlier(found))


# The check, which a worker that knows the handler makes.


class New(State):
    def next(self, life: Life) -> State:
        """The check also puts the task in line, if nothing says that it should wait."""
        life.place.return_strays()
        inbox, job = life.inbox, self.job
        waits = isinstance(job, Held) or inbox.paused or inbox.now < life.due or life.must_not_send
        failed = job.record if job and not waits and _has_failed(life, job.record) else None
        joins_line = not waits and life.may_buy and (job is None or failed is not None)
        life.place.entry = life.entry(None) if joins_line else None
        order = _check_order(life).model_copy(update={"opening": True, "failed": failed})
        return Checking(job, life.start(Activity(order)))


@dataclass(frozen=True)
class Checking(State):
    check: Check

    def next(self, life: Life) -> State | None:
        if (verdict := self.check.result) is None:
            return None
        job, life.inbox.announces = self.job, verdict.announce
        if verdict.grant and verdict.plan:
            life.place.granted(verdict.grant, verdict.plan.provider)
        if job and (polled := verdict.polled):
            job.record.tracking, job.record.ending = polled.tracking, polled.ending
            if polled.failed:  # It has failed again, so it needs no slots to be taken back.
                tracking = polled.tracking
                life.details.note(tracking.job_id, job.record.submitted_at, tracking.polls)
                life.write_off(job.record)
                job = None
        if job and life.place.entry:
            # The ticket was for a new job. A workflow task that failed may have asked with it.
            life.place.next_ticket()
        if verdict.plan or verdict.problem or life.problem:
            return _checked(life, job, verdict)
        life.place.entry = None
        life.do(Do.PUBLISH)
        return NoWorker(job, life.start(Activity(_check_order(life))))


@dataclass(frozen=True)
class NoWorker(Waiting):
    check: Check
    why = "no_worker", "waiting for a worker that has its handler"

    def next(self, life: Life) -> State | None:
        verdict = self.check.result
        return self.leave_early(life) or (_checked(life, self.job, verdict) if verdict else None)


def _has_failed(life: Life, job: JobRecord) -> bool:
    """`retry` has passed on a job that had failed for good, and allows another if it still has."""
    had_failed = job.tracking is not None and job.running and job.tracking.had_failed
    return life.carried.buy_after != "nothing" and had_failed


def _check_order(life: Life) -> CheckOrder:
    earlier = life.carried.earlier
    return CheckOrder(
        spec=None if life.problem else life.spec,
        created=life.summary.created_at,
        prechecked=life.run.prechecked,
        entry=life.place.entry,
        plan=life.carried.resumed and life.carried.resumed.plan,
        has_job=earlier is not None and not _has_failed(life, earlier),
    )


def _checked(life: Life, job: Job, verdict: Verdict) -> State:
    if verdict.plan is None:
        life.place.entry, problem = None, life.problem or verdict.problem or ""
        return _end(life, job, Ending.because(Status.FAILED, verdict.code, problem))
    _adopt_plan(life, job, verdict.plan)
    if job:
        life.show(job.record)
    if isinstance(job, Earlier) and job.record.ending:
        return _end_as_earlier(life, job.record, job.record.ending)
    life.do(Do.PUBLISH)
    if not isinstance(job, Held):
        life.summary.status = Status.PENDING_SUBMIT
        return Ready(job)
    # An upgrade has ended the run before, so this one goes on as if the submit had just reported.
    life.carried.resumed, life.summary.account = None, job.record.call.account
    life.summary.submitted_at = job.record.submitted_at
    life.summary.status = life.summary.status if job.record.tracking else Status.SUBMITTING
    return _after_submit(life, job)


def _adopt_plan(life: Life, job: Job, plan: Plan) -> None:
    place, life.plan = life.place, plan
    life.summary.provider = place.provider = plan.provider
    place.ticket = place.ticket._replace(cost=plan.cost)
    # Under a policy, the check has not put the task in line after all.
    place.entry = None if life.needs_approval(job) else place.entry and plan.complete(place.entry)


def _end_as_earlier(life: Life, job: JobRecord, ending: Ending, *, counted: bool = True) -> State:
    """A job that has ended needs no slot. If it is `counted`, only an estimate can need news."""
    life.do(TakeBack(job.grant))
    life.details.book(job, life.inbox.now)
    if job.call.estimate or not counted:
        life.place.mail.append(Release(job.grant, job=False, tenant=False, used=job.used))
    life.summary.account = job.call.account
    return _end(life, None, ending)


# The way to a grant.


class Ready(Waiting):
    def next(self, life: Life) -> State:
        inbox, job, place = life.inbox, self.job, life.place
        if place.entry:
            return InLine(job)
        if state := _after_late_report(life, job) or _confirm_named(life, job):
            return state
        if state := self.leave_early(life):
            return state
        if job is None and not life.may_buy:
            message = "a bundle is sent only once; the next run of its batch sends what is missing"
            return _end(life, None, Ending.because(Status.FAILED, ErrorCode.NO_JOB, message))
        if inbox.paused:
            return Paused(job)
        if inbox.now < life.due:
            return Delayed(job)
        if inbox.now < life.setbacks.ask_after:
            return BackingOff(job)
        if inbox.history_is_long and not isinstance(job, Held):
            return _continue_as_new(life, job)
        if life.needs_approval(job):
            fields = dict(life.summary) | life.details.for_record()
            task = Record(**fields, params=life.spec.params, metadata=life.spec.metadata)
            order = PolicyOrder(task=task, waits=life.setbacks.policy_waits)
            return AskingPolicy(job, life.start(Activity(order)))
        inbox.pause_unseen = False
        place.return_strays()
        place.entry = life.entry(job)
        place.mail.append(Ask(place.entry, life.plan.max_waiting))
        return InLine(job)


class Paused(Waiting):
    why = "task_paused", "held by the signal `pause`, until `resume`"

    def next(self, life: Life) -> State | None:
        return self.leave_early(life) or (None if life.inbox.paused else Ready(self.job))


class Sleeping(Waiting):
    def until(self, life: Life) -> float:
        raise NotImplementedError

    def next(self, life: Life) -> State | None:
        is_over = life.inbox.paused or life.inbox.now >= self.until(life)
        return self.leave_early(life) or (Ready(self.job) if is_over else None)


class Delayed(Sleeping):
    why = "delayed", "not yet due"

    def until(self, life: Life) -> float:
        return life.due


class BackingOff(Sleeping):
    why = "backing_off", "backing off before it asks again"

    def until(self, life: Life) -> float:
        return life.setbacks.ask_after


@dataclass(frozen=True)
class AskingPolicy(Waiting):
    asking: AskPolicy
    why = "policy", "the policy is being asked about it"

    def next(self, life: Life) -> State | None:
        ruling = self.asking.result
        if (state := self.leave_early(life)) or ruling is None:
            return state
        if isinstance(ruling, Ruling):
            if ruling.error and ruling.wait is None:
                return _end(life, self.job, Ending(status=Status.FAILED, error=ruling.error))
            life.note_ruling(ruling)
        life.do(Do.PUBLISH)
        return Ready(self.job)


def _continue_as_new(life: Life, job: Job) -> State:
    life.do(Do.FLUSH)
    return Continuing(job)


class Continuing(State):
    """The mail has left. The same life goes on in a new run, with any change."""

    def next(self, life: Life) -> State:
        inbox, spec = life.inbox, life.spec
        if inbox.cancelled:
            return _interrupt(life, self.job)
        same_life = {
            "created": life.summary.created_at.timestamp(),
            "attempt": life.place.ticket.attempt,
            "idempotency_key": life.idempotency_key,
            "paused": inbox.paused,
            "tenant_may_resume": inbox.tenant_may_resume,
            "earlier": self.job and self.job.record,
        }
        carried = life.carried.model_copy(update=same_life)
        if not inbox.change:
            life.do(ContinueAsNew(life.run.inputs[0], carried))
            return Closed(self.job, None)
        if "handler" in inbox.change:
            carried.account = None
            carried.setbacks = carried.denials = carried.server_errors = carried.reasks = 0
            if not life.details.first_handler:
                life.details.first_handler, life.details.first_account = spec.handler, spec.account
        spec = spec.model_copy(update=inbox.change)
        summary = TaskSummary.of(spec, life.summary.id, life.summary.created_at)
        memo = {SUMMARY_MEMO: summary.for_memo(), DETAILS_MEMO: life.details}
        life.do(ContinueAsNew(spec.request(), carried, memo))
        return Closed(self.job, None)


class InLine(Waiting):
    why = "in_line", "waiting for its turn"

    def next(self, life: Life) -> State | None:
        job, answer = self.job, life.place.answer
        if not (life.must_not_send or life.named_job(job) or life.late_job(job)):
            if answer is None:
                return None
            if isinstance(answer, Grant):
                return (
                    _take_back(life, job.record) if isinstance(job, Earlier) else _submit(life, job)
                )
            if not answer.ask_again:
                life.place.leave()
                return _end(life, job, Ending.because(Status.FAILED, answer.code, answer.reason))
            life.summary.error = TaskError(code=ErrorCode.NOT_SENT, message=answer.reason)
            life.setbacks.ask_after = life.inbox.now + life.random.uniform(30, 90)
        life.place.leave()
        life.do(Do.PUBLISH)
        return Ready(job)


# The submit, and finding out whether it has created a job.


def _submit(life: Life, held: Held | None) -> State:
    grant, new = life.take_grant()
    job = held or Held(new)
    job.record.attempt, life.summary.status = grant.id, Status.SUBMITTING
    order = SubmitOrder(
        job=job.record,
        grant=grant,
        params=life.spec.params,
        submit_timeout=life.plan.submit_timeout,
        deadline=life.deadline,
        send_by=job.record.key_expires if held else None,
        run=life.run.id,
        earlier_jobs=life.job_ids,
        any_account=life.any_account,
        bundle=bundle if (bundle := life.spec.bundle) and bundle.calls else None,
    )
    return Submitting(job, grant, life.start(Activity(order)))


@dataclass(frozen=True)
class Submitting(State):
    job: Held
    grant: Grant
    submit: Submit
    withdrawn: bool = False
    """It has been asked not to send."""
    why = "submitting", "its request is being sent to the provider"

    def wake_at(self, life: Life) -> float | None:
        return None if self.withdrawn else life.deadline

    def next(self, life: Life) -> State | None:
        inbox, result = life.inbox, self.submit.result
        slow, inbox.slow = inbox.slow, False
        if isinstance(result, SubmitReport):
            return _reported(life, self.job, self.grant, result)
        if result:
            return self._lost(life, result)
        if slow:
            life.do(Do.PUBLISH)
        is_second_job = not self.job.sends and life.named_job(None)
        if (life.must_not_send or is_second_job) and not self.withdrawn:
            life.place.mail.append(Withdraw(self.grant.entry))
            life.do(Do.STOP_SUBMIT)
            return replace(self, withdrawn=True)
        return self if slow else None

    def _lost(self, life: Life, lost: NoReport) -> State:
        grant, now = self.grant.id, life.inbox.now
        report = Checkpoint.report_for(grant, lost.heartbeat, sending=grant in life.inbox.sending)
        if not lost.started:
            reason = "no worker that has the handler took the submit"
            report = SubmitReport(settle=Settle(grant, Outcome.UNREACHABLE, reason=reason))
        if report.certain:
            return _reported(life, self.job, self.grant, report)
        self.job.record.answer_by = now + life.plan.submit_timeout + _LATE_REPORT_GRACE
        life.place.mail.append(report.settle)
        life.do(Do.PUBLISH)
        return CutOff(self.job, self.grant, report, since=now)


@dataclass(frozen=True)
class CutOff(State):
    """The worker was lost after it began to send. If it lives, it says so, and then reports."""

    job: Held
    grant: Grant
    stand_in: SubmitReport
    since: float
    why = "submitting", "its worker was lost during the submit, and may yet report"

    def wake_at(self, life: Life) -> float:
        last_sign = max(self.since, life.inbox.sending.get(self.grant.id, 0))
        return min(self.job.record.answer_by, last_sign + _SILENCE)

    def next(self, life: Life) -> State | None:
        late = life.inbox.late_reports.pop(self.grant.id, None)
        can_tell = life.named_job(self.job) or life.can_find(self.job.record)
        if late or can_tell or life.inbox.now >= self.wake_at(life):
            return _reported(life, self.job, self.grant, late or self.stand_in)
        return None


def _reported(life: Life, job: Held, grant: Grant, report: SubmitReport) -> State:
    settle, before, now = report.settle, job.record, life.inbox.now
    life.do(CountSubmit(settle.outcome))
    job.released, job.rejected = report.released, report.ending is not None
    if report.tracking:
        job.unconfirmed = settle
    else:
        job.call_seconds = settle.seconds if report.ending and not report.ending.error else None
        life.place.mail.append(settle)
    if settle.outcome is Outcome.ANSWERED or not report.certain:
        life.summary.submitted_at = utc(report.sent_at or settle.at or now)
        before.answer_by = max(before.answer_by, now)
        # A job that may exist holds its slot from the last time at which it could have begun.
        before.unknown_hold = grant.unknown_hold and grant.unknown_hold + before.answer_by - now

    own_fault = settle.outcome is life.setbacks.refusal and settle.outcome in grant.fails_on
    record = before.after(report)
    if record and life.turned_up and not record.usage:
        record = None  # This submit was rejected, so the job that has turned up is the task's.
    if report.ending and report.ending.error and life.late_job(job):
        record = before  # The first submit's own answer outweighs the failure of its resend.
    if record and record.tracking:
        life.show(record)
    elif report.ending:
        life.summary.error = report.ending.error
    elif report.held:
        life.note_ruling(report.held)
    else:
        life.note_setback(settle)
    if record:
        job.record = record
        life.note_sent(record)
        job.sends += settle.sent or settle.outcome is not Outcome.UNUSED
        return _after_submit(life, job)
    life.void(before)
    if own_fault:
        message = f"{settle.reason} (the provider accepts other tasks, and refuses this one)"
        return _end(life, None, Ending.because(Status.FAILED, ErrorCode.REJECTED, message))
    if life.carried.server_errors > MOST_SERVER_ERRORS:
        message = f"{settle.reason} (it was sent {life.carried.server_errors} times, at no cost)"
        return _end(life, None, Ending.because(Status.FAILED, ErrorCode.SERVER_ERROR, message))
    life.do(Do.PUBLISH)
    return Ready(None)


def _after_submit(life: Life, job: Held) -> State:
    if state := _settle_unknown(life, job):
        return state
    if 0 < job.sends <= MOST_RESENDS and not job.rejected and life.key_is_known(job.record):
        life.do(Do.PUBLISH)
        return Ready(job)
    return _buy_again_or_end(life, job)


def _settle_unknown(life: Life, job: Held) -> State | None:
    """Go on with a job that is known, or find out about it. None if no free question can tell."""
    if not job.record.unknown:
        return _with_job(life, job)
    state = _after_late_report(life, job) or _confirm_named(life, job)
    if state or not life.can_find(job.record):
        return state
    life.summary.status = Status.SUBMITTING
    order = FindOrder(
        job=job.record,
        params=life.spec.params,
        earlier_jobs=life.job_ids,
        believe_none=life.carried.denials < _MOST_DENIALS,
    )
    life.do(Do.PUBLISH)
    return Finding(job, life.start(Activity(order)))


@dataclass(frozen=True)
class Finding(State):
    job: Held
    find: Find
    why = "submitting", "the outcome of its submit is unknown, so its job is looked up"

    def next(self, life: Life) -> State | None:
        job = self.job
        if life.named_job(job):  # Whatever the look-ups have said, the callback may know better.
            life.do(Do.STOP_ACTIVITY)
            return _confirm_named(life, job)
        if life.turned_up:
            life.do(Do.STOP_ACTIVITY)
            return _after_late_report(life, job)
        if (answer := _late_answer(life, job) or self.find.result) is None:
            return None
        life.do(Do.STOP_ACTIVITY)
        if not _note_lookups(life, job, answer):
            return Ready(None)
        return _buy_again_or_end(life, job) if job.record.unknown else _with_job(life, job)


def _confirm_named(life: Life, job: Job) -> State | None:
    """Poll the job that a callback has named for an unknown submit, if one has."""
    if isinstance(job, Earlier) or (named := life.named_job(job)) is None:
        return None
    record, id = named
    life.inbox.callbacks = [each for each in life.inbox.callbacks if each.job_id != id]
    if job:
        life.summary.status = Status.SUBMITTING
    life.do(Do.PUBLISH)
    order = FindOrder(job=record, params=None, earlier_jobs=life.job_ids, named=id)
    return Confirming(job, life.start(Activity(order)))


@dataclass(frozen=True)
class Confirming(State):
    job: Held | None
    """None if look-ups have denied the job, and its slots were given back."""
    poll: Find
    why = "submitting", "the job that a callback has named is being polled"

    def next(self, life: Life) -> State | None:
        if (answer := self.poll.result) is None:
            return None
        if job := self.job:
            exists = _note_lookups(life, job, _late_answer(life, job) or answer)
            return _after_submit(life, job) if exists else Ready(None)
        if isinstance(answer, SubmitReport) and answer.tracking:
            life.inbox.late_reports[self.poll.order.job.attempt] = answer
        return Ready(None)


def _late_answer(life: Life, job: Held) -> SubmitReport | None:
    """Take the submit's own word, which outweighs a look-up's, if that has come and is certain."""
    report = life.inbox.late_reports.get(job.record.attempt)
    return life.inbox.late_reports.pop(job.record.attempt) if report and report.certain else None


def _note_lookups(life: Life, job: Held, answer: SubmitReport | NoReport) -> bool:
    """False if there is certainly no job."""
    if isinstance(answer, NoReport):
        cause = answer.failure or Search.of(answer.heartbeat or []).error or "no worker made them"
        message = f"look-ups failed for an hour: {cause}"
        life.summary.error = TaskError(code=ErrorCode.SUBMIT_UNKNOWN, message=message)
    elif not answer.certain:
        life.summary.error = TaskError(code=ErrorCode.SUBMIT_UNKNOWN, message=answer.settle.reason)
    elif found := job.record.after(answer):
        job.record = found
        life.show(found)
    else:
        life.denied[job.record.attempt] = job.record
        life.carried.denials += 1
        life.void(job.record, doubtful=True)
        life.do(Do.PUBLISH)
        return False
    return True


# The job, from this life or an earlier one.


def _take_back(life: Life, earlier: JobRecord) -> State:
    """Go on with the job of an earlier life, under a grant of this one."""
    _, new = life.take_grant(earlier.call)
    names = "call", "grant", "attempt", "job_timeout", "unknown_hold"
    record = earlier.model_copy(update={name: getattr(new, name) for name in names}, deep=True)
    life.summary.status = Status.SUBMITTED
    life.do(Do.PUBLISH, TakeBack(earlier.grant))
    return TakenBack(Held(record))


@dataclass(frozen=True)
class TakenBack(State):
    job: Held

    def next(self, life: Life) -> State:
        job = self.job
        if state := _settle_unknown(life, job):
            return state
        if job.record.settled_by != "resend" or not life.key_is_known(job.record):
            return _buy_again_or_end(life, job)
        # The submit carried a key, so sending it again is the same purchase.
        life.summary.status, job.sends = Status.SUBMITTING, 1
        life.do(Do.PUBLISH)
        return Ready(job)


def _buy_again_or_end(life: Life, job: Held) -> State:
    """Nobody can settle an unknown job. `retry` or the handler may allow a second, once."""
    carried = life.carried
    if carried.buy_after == "anything":
        return _buy_again(life, job.record)
    if life.plan.pays_twice and not (carried.paid_twice or life.interrupted):
        # The first job may exist. A job workflow holds its slot, and its report is still welcome.
        carried.paid_twice, life.denied[job.record.attempt] = True, job.record
        life.do(HandOver(job=job.record, cancel=False))
        return _buy_again(life, job.record, keep_slot=True)
    return _end_unknown(life, job)


def _buy_again(life: Life, job: JobRecord, *, keep_slot: bool = False) -> State:
    if job.ending and job.ending.job_id:
        life.details.note(job.ending.job_id, job.submitted_at)
    life.write_off(job)
    life.do(CountUsage(job))
    life.give_back(Release(job.grant, job=not keep_slot, used=job.used))
    life.summary = TaskSummary.of(life.spec, life.summary.id, life.summary.created_at)
    life.summary.provider = life.plan.provider
    life.do(Do.PUBLISH)
    return Ready(None)


def _may_ask_again(life: Life, ending: Ending) -> bool:
    """A model's answer did not have the form that was asked for, and the handler allows another."""
    is_invalid = ending.error is not None and ending.error.code == ErrorCode.INVALID_OUTPUT
    return is_invalid and life.carried.reasks < life.plan.reasks and not life.interrupted


def _with_job(life: Life, job: Held) -> State:
    if life.turned_up and job.record.ending and job.record.ending.error:
        return _buy_again(life, job.record)  # The job that has turned up takes its place.
    life.drop_spare_job(job)
    record, inbox, allowed = job.record, life.inbox, life.carried.buy_after
    if (ending := record.ending) and _may_ask_again(life, ending):
        life.carried.reasks, life.carried.last_answer = life.carried.reasks + 1, ending
        state = _buy_again(life, record)
        # The provider would answer the same key with the same answer.
        life.carried.idempotency_key = f"{life.run.id}-{life.carried.reasks}"
        return state
    if ending:
        failed = failed_for_good(ending, record.tracking)
        may_buy = allowed == "anything" or (allowed == "failure" and failed)
        return _buy_again(life, record) if may_buy and ending.error else _end(life, job, ending)
    if inbox.cancelled:
        return _interrupt(life, job)
    assert record.tracking is not None
    if callbacks := inbox.callbacks_for(record):
        record.tracking = record.tracking.after(callbacks, inbox.now)
    inbox.callbacks = []
    job.polls_end = job.polls_end or life.deadline or inbox.now + record.job_timeout
    job.polling_rounds += 1
    life.show(record)
    order = TrackOrder(
        call=record.call,
        grant=record.grant,
        settle=job.unconfirmed,
        tracking=record.tracking,
        deadline=job.polls_end,
        report_news=job.polling_rounds <= _MOST_UPDATES_IN_HISTORY,
        renewable=True,
    )
    life.do(Do.PUBLISH)
    return Polling(job, life.start(Activity(order)), is_last=inbox.now >= job.polls_end)


@dataclass(frozen=True)
class Polling(State):
    job: Held
    polls: Poll
    is_last: bool
    """The deadline has passed, so this is the one last poll."""
    why = "running", "its job is being polled"

    def next(self, life: Life) -> State | None:
        job, report = self.job, self.polls.result
        if report:
            self._note(life, report)
            if isinstance(report, NoReport) and self.is_last:
                message = f"no worker has the handler {life.spec.handler!r}"
                life.summary.error = TaskError(code=ErrorCode.POLL_ERROR, message=message)
            is_over = self.is_last if isinstance(report, NoReport) else report.overdue
            return _interrupt(life, job) if is_over else _with_job(life, job)
        if life.inbox.cancelled:
            return _interrupt(life, job)
        if self.is_last or not life.inbox.callbacks_for(job.record):
            return None
        job.polling_rounds -= 1  # A sleeping activity cannot be woken, so another takes its place.
        life.do(Do.STOP_ACTIVITY)
        return _with_job(life, job)

    def _note(self, life: Life, report: PollReport | NoReport) -> None:
        job, record = self.job, self.job.record
        if isinstance(report, PollReport):
            if report.tracking.heartbeat_timeout > self.polls.order.tracking.heartbeat_timeout:
                job.polling_rounds -= 1  # The polls returned only to be given that timeout.
            record.tracking, record.ending = report.tracking, report.ending
            job.released = report.released
        elif report.heartbeat:
            record.tracking = Tracking.model_validate(report.heartbeat[0])
        life.show(record)


# The end of a run, and what becomes of its job and its slots.


def _interrupt(life: Life, job: Job) -> State:
    if isinstance(job, Held) and job.record.unknown:
        return _end_unknown(life, job)
    if life.inbox.cancelled:
        cancelled = Ending.because(Status.CANCELED, ErrorCode.CANCELED, "the task was cancelled")
        return _end(life, job, cancelled)
    stage = "its job ended" if life.summary.job_id else "it could be submitted"
    if job and job.record.tracking and job.record.tracking.unsaved:
        stage = "its result's files were saved"
    last = f" (last error: {life.summary.error.message})" if life.summary.error else ""
    message = f"the deadline passed before {stage}{last}"
    return _end(life, job, Ending.because(Status.TRACKING_TIMED_OUT, ErrorCode.DEADLINE, message))


def _end_unknown(life: Life, job: Held) -> State:
    cause = life.summary.error.message if life.summary.error else "no answer"
    message = f"the submit may have created a job ({cause}); ask the provider, then resolve"
    return _end(life, job, Ending.because(Status.SUBMIT_UNKNOWN, ErrorCode.SUBMIT_UNKNOWN, message))


def _end(life: Life, job: Job, ending: Ending) -> State:
    """Publish first, so that a task whose job goes on is final before its tenant's slot is free."""
    task, mail, last = life.summary, life.place.mail, life.carried.last_answer
    unanswered = job is None or not job.record.usage
    if last and last.error and ending.error and unanswered and not life.inbox.cancelled:
        message = f"{last.error.message}; it could not be asked for again: {ending.error.message}"
        ending = last.model_copy(update={"error": TaskError(code=last.error.code, message=message)})
    task.status, task.error, task.ended_at = ending.status, ending.error, utc(life.inbox.now)
    task.job_id, life.details.warning = task.job_id or ending.job_id, ending.warning
    task.provider_status = ending.provider_status or task.provider_status
    if task.job_id:
        life.details.note(task.job_id, task.submitted_at)
    life.do(Do.PUBLISH)
    if isinstance(job, Held):
        life.details.book(job.record, life.inbox.now)
        if job.unconfirmed and not job.released:
            mail.append(job.unconfirmed)
        if job.record.ending is None:
            _hand_over(life, job, ending)
            return HandedOver(job, ending)
        if job.record.call.tenant or not job.released:
            mail.append(
                Release(job.record.grant, job_seconds=job.call_seconds, used=job.record.used)
            )
    _send_last_messages(life)
    interrupted = ending.status in (Status.CANCELED, Status.TRACKING_TIMED_OUT)
    if isinstance(job, Earlier) and job.record.running and interrupted:
        life.do(HandOver(job=job.record, cancel=True, replace=True))
    return Closing(job, ending)


def _hand_over(life: Life, job: Held, ending: Ending) -> None:
    life.do(Do.FLUSH, HandOver(job=job.record, cancel=job_is_unwanted(ending.status)))


def _send_last_messages(life: Life) -> None:
    life.do(Do.FLUSH, *([Do.ANNOUNCE] if life.inbox.announces else []))


@dataclass(frozen=True)
class HandedOver(State):
    """A job workflow has the job's slot now, so the tenant's can go."""

    job: Held
    ending: Ending

    def next(self, life: Life) -> State:
        timed_out = self.ending.status is Status.TRACKING_TIMED_OUT
        life.place.mail.append(Release(self.job.record.grant, job=False, timed_out=timed_out))
        _send_last_messages(life)
        return Closing(self.job, self.ending)


@dataclass(frozen=True)
class Closing(State):
    """A last look for news of a job that the task knew nothing of."""

    ending: Ending

    def next(self, life: Life) -> State:
        job, inbox = self.job, life.inbox
        if not (isinstance(job, Held) and job.record.unknown):
            return Closed(job, self.ending)
        if inbox.late_reports:
            job.record = job.record.after_end(inbox.late_reports.popitem()[1])
            _hand_over(life, job, self.ending)
            return self
        if life.interrupted or not life.named_job(job):
            return Closed(job, self.ending)
        # A callback has named the job, so the task takes it back from its job workflow.
        life.summary.status, life.summary.ended_at = Status.PENDING_SUBMIT, None
        life.denied, life.setbacks.ask_after = {}, 0
        life.do(Do.PUBLISH)
        return Ready(Earlier(job.record))


@dataclass(frozen=True)
class Restarting(State):
    """A reset leaves a copy of an old past, so the task starts again from the true one."""

    inherit: Inherit
    why = "in_line", "it was reset, and is looking for the job that it had"

    @classmethod
    def begin(cls, life: Life) -> State:
        life.inbox.reset, life.inbox.change = False, {}
        life.place.abandon()
        return cls(None, life.start(Activity(InheritOrder())))

    def next(self, life: Life) -> State | None:
        inbox = life.inbox
        if inbox.cancelled:
            return _interrupt(life, None)
        if (past := self.inherit.result) is None:
            return None
        past.carried.paused, past.carried.tenant_may_resume = inbox.paused, inbox.tenant_may_resume
        summary = TaskSummary.of(past.spec or life.spec, life.summary.id, life.summary.created_at)
        memo = first_memo(summary, past.details)
        if past.shown:
            memo[SUMMARY_MEMO] = past.shown.for_memo()
        request = past.spec.request() if past.spec else life.run.inputs[0]
        life.do(ContinueAsNew(request, past.carried, memo))
        return Closed(None, None)


@dataclass(frozen=True)
class Closed(State):
    ending: Ending | None
    """None if the task goes on in a new run."""

    def next(self, life: Life) -> None:
        return None
