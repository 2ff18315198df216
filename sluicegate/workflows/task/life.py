"""What a task knows in every state, and the bookkeeping that several states share."""

from dataclasses import dataclass, field
from random import Random
from typing import Any, TypeVar

from pydantic import ValidationError

from sluicegate.admission.messages import (
    POOL,
    Entry,
    Grant,
    Lane,
    Need,
    Outcome,
    Release,
    Settle,
    Ticket,
)
from sluicegate.model.backoff import SUSPECT_AFTER, backoff
from sluicegate.model.errors import describe_invalid
from sluicegate.model.links import inputs_in
from sluicegate.model.records import ErrorCode, Status, TaskError, TaskSpec, TaskSummary
from sluicegate.model.units import utc
from sluicegate.store.job_record import Call, Callback, JobRecord, Ruling, SubmitReport
from sluicegate.store.shapes import Carried, Details, HandOver, Plan
from sluicegate.workflows.task.place import Place
from sluicegate.workflows.task.steps import Activity, CountGrant, Do, Step

A = TypeVar("A", bound=Activity[Any, Any])

_TO_THE_BACK_AFTER = 3
_REFUSALS = {
    Outcome.THROTTLED: ErrorCode.THROTTLED,
    Outcome.SERVER_ERROR: ErrorCode.SERVER_ERROR,
    Outcome.ACCOUNT_REJECTED: ErrorCode.ACCOUNT_REJECTED,
}
_SETBACK_CODES = _REFUSALS | {Outcome.UNKNOWN: ErrorCode.SUBMIT_UNKNOWN}
_NO_SPEC = TaskSpec.model_construct(handler="")


@dataclass
class Inbox:
    """All that reaches the machine from outside, but for the results of activities."""

    now: float
    cancelled: bool = False
    reset: bool = False
    history_is_long: bool = False
    announces: list[str] = field(default_factory=list)
    """The receivers that are to hear of the run's end from the run itself."""
    paused: bool = False
    tenant_may_resume: bool = False
    """Nobody but its tenant has paused the task."""
    pause_unseen: bool = False
    """A pause has come since the task last joined the line, even if a resume has followed it."""
    change: dict[str, Any] = field(default_factory=dict)
    """New values for fields of the task, which a new run will take up."""
    slow: bool = False
    """The submit has said that it is taking a while."""
    sending: dict[str, float] = field(default_factory=dict)
    """By grant, when its submit last said by signal that it is sending."""
    late_reports: dict[str, SubmitReport] = field(default_factory=dict)
    """From submits that outlived their activities, by grant."""
    callbacks: list[Callback] = field(default_factory=list)
    """Those that no poll has followed yet."""

    def pause(self, *, by_tenant: bool) -> None:
        self.tenant_may_resume = by_tenant and (self.tenant_may_resume or not self.paused)
        self.paused = self.pause_unseen = True

    def resume(self, *, by_tenant: bool) -> None:
        if self.tenant_may_resume or not by_tenant:
            self.paused = False

    def callbacks_for(self, job: JobRecord) -> list[Callback]:
        return [each for each in self.callbacks if each.mark == job.call.mark]


@dataclass(frozen=True)
class Run:
    """How the workflow was started."""

    task_id: str
    id: str
    """A reset keeps it, though Temporal gives the copy an id of its own."""
    started: float
    inputs: tuple[Any, ...]
    prechecked: bool
    """A client that knows the handler has checked the task already."""
    details: Details


@dataclass
class Held:
    """A job that there is or may be, and whose slots this run has."""

    record: JobRecord
    sends: int = 0
    """The submits that may have made it."""
    rejected: bool = False
    """The provider has rejected a resend, so another would settle nothing."""
    unconfirmed: Settle | None = None
    """Of the submit that made it. That has told admission itself, unless its worker died."""
    released: bool = False
    """It has ended, and admission has been told so."""
    call_seconds: float | None = None
    """How long it took, if it was a direct call that has succeeded."""
    polls_end: float | None = None
    polling_rounds: int = 0


@dataclass(frozen=True)
class Earlier:
    """The job of an earlier life. A job workflow has its slot until this run takes it back."""

    record: JobRecord


Job = Held | Earlier | None


@dataclass
class Setbacks:
    """What has kept the task from sending so far."""

    ask_after: float = 0
    unsendable: int = 0
    """How many times in a row it has failed by its own fault, before it could send."""
    refusal: Outcome | None = None
    """How the provider refused its last submit, if it did."""
    approved: bool = False
    """The policy has let it join the line."""
    policy_waits: int = 0


class Life:
    plan: Plan
    """Set by the check."""

    def __init__(self, run: Run, random: Random) -> None:
        self.run, self.random = run, random
        self.steps: list[Step] = []
        self.spec, self.carried, self.problem = _parse(*run.inputs)
        spec, created = self.spec, self.carried.created or run.started
        self.inbox = Inbox(run.started, paused=self.carried.paused)
        self.inbox.tenant_may_resume = self.carried.tenant_may_resume
        self.due = max(created + (spec.delay or 0), spec.at.timestamp() if spec.at else 0)
        self.deadline = spec.deadline(created)
        self.summary = TaskSummary.of(spec, run.task_id, utc(created))
        self.details = run.details
        self.details.deadline = None if self.deadline is None else utc(self.deadline)
        born = round(self.summary.created_at.timestamp() * 1000)
        self.place = Place(
            Ticket(-spec.priority, round(self.due * 1000), born, run.task_id, self.carried.attempt)
        )
        self.setbacks = Setbacks()
        self.denied: dict[str, JobRecord] = {}
        """By grant, the jobs that the task no longer counts on, though their submits may report."""

    def do(self, *steps: Step) -> None:
        self.steps += steps

    def start(self, activity: A) -> A:
        self.steps.append(activity)
        return activity

    # What has come about.

    @property
    def interrupted(self) -> bool:
        """The task was cancelled, or its deadline has passed."""
        return self.inbox.cancelled or (
            self.deadline is not None and self.inbox.now >= self.deadline
        )

    @property
    def must_not_send(self) -> bool:
        """The task was interrupted, paused or changed, or has a job after all."""
        inbox = self.inbox
        return self.interrupted or inbox.pause_unseen or bool(inbox.change or self.turned_up)

    @property
    def turned_up(self) -> JobRecord | None:
        """A denied job, if a late report shows that it exists."""
        found = filter(None, (self._bought(job, grant) for grant, job in self.denied.items()))
        return next((job for job in found if job.job_id not in self.job_ids), None)

    def late_job(self, job: Job) -> JobRecord | None:
        """The job of an unknown submit, if that has reported while the task waits to resend."""
        if not (isinstance(job, Held) and job.record.unknown):
            return None
        return self._bought(job.record, job.record.grant, job.record.attempt)

    def _bought(self, job: JobRecord, *grants: str) -> JobRecord | None:
        """The record after the first late report of these grants that shows a job."""
        late = filter(None, map(self.inbox.late_reports.get, grants))
        return next((found for found in map(job.after, late) if found and found.was_bought), None)

    def named_job(self, job: Job) -> tuple[JobRecord, str] | None:
        """A submit whose outcome is unknown, and the job that a callback says it has created."""
        denied = next(reversed(self.denied.values()), None)
        record = job.record if isinstance(job, Held) else None if job else denied
        if record is None or not record.unknown:
            return None
        named = (each.job_id for each in self.inbox.callbacks_for(record))
        return next(((record, id) for id in named if id), None)

    @property
    def may_buy(self) -> bool:
        """A bundle's rows may have gone into another since its first life, and so be paid twice."""
        return not (self.spec.bundle and self.details.created_at)

    def needs_approval(self, job: Job) -> bool:
        return self.plan.policy and not (self.setbacks.approved or job)

    def key_is_known(self, job: JobRecord) -> bool:
        """The provider would answer another submit with the job that the first has made, if any."""
        return self.plan.idempotent and self.inbox.now < job.key_expires

    def can_find(self, job: JobRecord) -> bool:
        """The submit carried a reference, and the handler can still look that up."""
        return job.settled_by == "find" and self.plan.can_find

    # The line.

    @property
    def idempotency_key(self) -> str:
        return self.carried.idempotency_key or self.run.id

    @property
    def any_account(self) -> str:
        """The account to ask for if the task names none. A key must stay where it was sent."""
        if not hasattr(self, "plan"):
            return ""
        return (self.plan.pooled and self.carried.account) or self.plan.account

    def entry(self, job: Job) -> Entry:
        setbacks, ticket = self.setbacks, self.place.ticket
        if job:
            need = Need.RESEND if isinstance(job, Held) else Need.TRACK
        else:
            # One failure before sending may be chance, and must not queue behind the hopeless.
            count = self.carried.setbacks - (setbacks.unsendable == 1)
            need = Need.SUSPECT if setbacks.refusal or count >= SUSPECT_AFTER else Need.SUBMIT
        if setbacks.unsendable >= _TO_THE_BACK_AFTER:
            # At the back, or tasks that can never be sent would always stand before the others.
            due = round(max(self.due, setbacks.ask_after) * 1000)
            ticket = self.place.ticket = ticket._replace(due=due)
        # All that concerns a job goes to the account that it was sent to.
        account = job.record.call.account if job else self.spec.account or self.any_account
        return Entry(Lane(self.spec.tenant or "", account or "", self.spec.handler, need), ticket)

    def take_grant(self, earlier: Call | None = None) -> tuple[Grant, JobRecord]:
        """Take the grant, with the record of a job that would hold its slot."""
        grant, plan = self.place.take_grant(), self.plan
        self.do(CountGrant(grant, self.inbox.now - self.due))
        lane = grant.entry.lane
        self.summary.account = (grant.account if lane.account == POOL else lane.account) or None
        call = Call(
            task_id=self.summary.id,
            handler=self.spec.handler,
            provider=plan.provider,
            account=self.summary.account,
            tenant=self.spec.tenant,
            idempotency_key=earlier.idempotency_key if earlier else self.idempotency_key,
            metadata=self.spec.metadata,
            purchase=earlier.purchase if earlier else grant.id,
            estimate=earlier.estimate if earlier else plan.usage,
            refunded=plan.refunded,
            overlay=self.spec.overlay,
            inputs=inputs_in(self.spec.params),
        )
        return grant, JobRecord(
            call=call,
            grant=grant.id,
            attempt=grant.id,
            # Should the task be terminated now, its request may still be under way.
            unknown_hold=grant.unknown_hold + plan.submit_timeout,
            job_timeout=plan.job_timeout,
            key_lasts=plan.idempotent_for,
            first_sent_at=self.inbox.now,
            settled_by="find" if plan.can_find else "resend" if plan.idempotent else None,
        )

    def note_setback(self, settle: Settle) -> None:
        setbacks, outcome = self.setbacks, settle.outcome
        if settle.reason or outcome is not Outcome.UNUSED:
            code = _SETBACK_CODES.get(outcome, ErrorCode.NOT_SENT)
            self.summary.error = TaskError(code=code, message=settle.reason)
        if outcome is Outcome.UNUSED:
            return
        setbacks.refusal = outcome if outcome in _REFUSALS else None
        setbacks.unsendable = setbacks.unsendable + 1 if outcome is Outcome.NOT_SENT else 0
        self.carried.server_errors += outcome is Outcome.SERVER_ERROR
        own_fault = setbacks.unsendable or outcome in (Outcome.UNKNOWN, Outcome.SERVER_ERROR)
        self.carried.setbacks = max(self.carried.setbacks + 1, SUSPECT_AFTER if own_fault else 0)
        if (beyond := self.carried.setbacks - SUSPECT_AFTER) >= 0:
            setbacks.ask_after = self.inbox.now + backoff(beyond)
        if outcome is Outcome.SERVER_ERROR and settle.retry_after:
            setbacks.ask_after = max(setbacks.ask_after, self.inbox.now + settle.retry_after)

    def note_ruling(self, ruling: Ruling) -> None:
        setbacks = self.setbacks
        self.summary.error, setbacks.approved = ruling.error, ruling.error is None
        setbacks.policy_waits = 0 if setbacks.approved else setbacks.policy_waits + 1
        setbacks.ask_after = self.inbox.now + (ruling.wait or 0)

    # The record.

    @property
    def job_ids(self) -> list[str]:
        """Of the jobs that the task has had, in any life."""
        return [job.id for job in self.details.jobs]

    def show(self, job: JobRecord) -> None:
        """Write what is known of a job into the task's record."""
        if tracking := job.tracking:
            tracking.show(self.summary)
            self.details.warning, self.summary.account = tracking.warning, job.call.account
            self.details.book(job, self.inbox.now)
            self.details.accepted_at = tracking.submitted
            self.summary.submitted_at = self.summary.submitted_at or job.submitted_at
            self.details.note(tracking.job_id, self.summary.submitted_at, tracking.polls)

    def give_back(self, release: Release) -> None:
        """Free a job's slots, to wait for a grant as a task that has none."""
        self.place.mail.append(release)
        self.summary.account, self.summary.status = self.spec.account, Status.PENDING_SUBMIT
        self.carried.buy_after = "nothing"

    def void(self, job: JobRecord, *, doubtful: bool = False) -> None:
        """It has turned out that there is no job, so nothing was bought."""
        self.details.unbook(job)
        self.give_back(Release(job.grant, used=job.call.used({}, doubtful=doubtful)))

    def note_sent(self, job: JobRecord) -> None:
        """A provider that knows the key answers with the denied job, so that is no other one."""
        for grant, first in list(self.denied.items()):
            if first.call.mark == job.call.mark and self.key_is_known(first):
                del self.denied[grant]

    def take_up(self, turned_up: JobRecord) -> None:
        del self.denied[turned_up.attempt], self.inbox.late_reports[turned_up.attempt]

    def drop_spare_job(self, job: Job) -> bool:
        """If a denied job has turned up beside the task's own, count it and have it cancelled."""
        if not ((spare := self.turned_up) and job and job.record.was_bought):
            return False
        self.take_up(spare)
        if not spare.job_id or spare.job_id != job.record.job_id:
            self.details.book(spare, self.inbox.now)
            self.do(Do.PUBLISH, HandOver(job=spare, cancel=True))
        return True

    def write_off(self, job: JobRecord) -> None:
        """A job will give no result, and another is to be bought."""
        if job.was_bought:  # The same key would get the same job again.
            self.carried.idempotency_key = self.carried.account = None
        self.carried.key_in_doubt, self.carried.buy_after = False, "nothing"
        self.details.book(job, self.inbox.now)


def _parse(request: Any = None, *more: Any) -> tuple[TaskSpec, Carried, str | None]:
    """Plain Temporal clients may send anything, and a mistake must fail the task, not hang it."""
    spec = _NO_SPEC
    try:
        spec = TaskSpec.model_validate(request)
        if more and isinstance(more[0], dict) and "version" in more[0]:
            return spec, Carried.model_validate(more[0]), None
    except ValidationError as error:
        return spec, Carried(), f"the task's input is not valid: {describe_invalid(error)}"
    return spec, Carried(), "a task takes one input" if more else None
