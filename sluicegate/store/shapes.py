"""What a task's workflow, its activities and clients hand each other, and Temporal stores.

Histories outlive releases: a new field needs a default, and an old one keeps its meaning.
Times are seconds since 1970 on the Temporal server's clock.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from sluicegate.admission.cost import encode
from sluicegate.admission.messages import POOL, Entry, Grant, Settle
from sluicegate.model.records import (
    Bundle,
    ErrorCode,
    JobSummary,
    Record,
    StoredFile,
    TaskSpec,
    TaskSummary,
)
from sluicegate.model.reports import Reason
from sluicegate.model.usage import TASKS, Amount, total
from sluicegate.store.job_record import DAY, Call, Ending, JobRecord, PollReport, Tracking

SUMMARY_MEMO = "sluicegate.task"
JOB_MEMO = "sluicegate.custody"
DETAILS_MEMO = "sluicegate.details"
BY_TENANT = "by its tenant"
"""The argument of a task's signals `pause` and `resume` when a tenant's view sends them."""
NOT_WAITING = "NotWaiting"
"""The type of the error with which a task refuses a `Change`."""


_StoredJob = Annotated[JobRecord, Field(validation_alias=AliasChoices("job", "custody"))]
"""The orders of ended tasks are still read, and formats 1 and 2 have the second name."""


class Plan(BaseModel):
    """What a task needs from the configuration, fixed when it starts."""

    provider: str
    submit_timeout: float
    job_timeout: float
    idempotent: bool
    max_waiting: int | None
    idempotent_for: float = DAY
    pays_twice: bool = False
    """After an unknown outcome that nothing can settle, one more job may be bought."""
    reasks: int = 0
    refunded: tuple[str, ...] = ()
    can_find: bool = False
    policy: bool = False
    usage: dict[str, Amount] = {}
    """The estimate."""
    lacking: list[str] = []
    """The units that its job will use, and that have no estimate."""
    pooled: bool = False
    public_url: str | None = None

    @property
    def cost(self) -> str:
        plain = self.usage in ({}, {TASKS: 1}) and not self.lacking
        return "" if plain else encode(self.usage, self.lacking)

    @property
    def account(self) -> str:
        """Of the lane of a task that names none."""
        return POOL if self.pooled else ""

    def complete(self, entry: Entry) -> Entry:
        """Add what only the configuration knows to an entry that was made without it."""
        lane = entry.lane._replace(account=entry.lane.account or self.account)
        return Entry(lane, entry.ticket._replace(cost=self.cost))


class CheckOrder(BaseModel):
    spec: TaskSpec | None
    created: datetime
    prechecked: bool
    """A client that knows the handler has checked the task already."""
    entry: Entry | None = None
    """To put in line if the task passes, which saves it a step of its own."""
    opening: bool = False
    """It is the run's first check."""
    failed: JobRecord | None = None
    """The job of an earlier life, to poll once. `entry` holds only if that shows it failed."""
    plan: Plan | None = None
    """The one that the task's job was bought under. It stands, whatever the file says now."""
    has_job: bool = False
    """It is to take back a job that has not failed, and so buys none."""


class Verdict(BaseModel):
    """A worker's check of a task. With neither plan nor problem, the worker lacks its handler."""

    announce: list[str]
    """The receivers that the run is to tell of its end."""
    format: Literal[3] = 3
    """Every run begins with a verdict, which no other format can read. So a run is only ever
    advanced by workers of the format that began it."""
    plan: Plan | None = None
    problem: str | None = None
    code: ErrorCode = ErrorCode.INVALID_REQUEST
    """Of the problem."""
    grant: Grant | None = None
    repeats: bool = False
    """A plain Temporal client has started the task again, so it must take over its past."""
    polled: PollReport | None = None
    """Of the order's failed job, unless the provider was slow to answer."""


class PolicyOrder(BaseModel):
    task: Record
    waits: int = 0
    """How often in a row the policy has held the task back."""


class Change(BaseModel):
    """New values for some fields of a waiting task."""

    was: str
    had_account: str | None
    """The values were checked against this handler and account."""
    fields: dict[Literal["handler", "provider", "account", "priority", "delay", "at"], Any]

    @classmethod
    def between(cls, old: TaskSpec, new: TaskSpec) -> Self:
        names = ("handler", "provider", "account", "priority")
        fields = {
            name: value for name in names if (value := getattr(new, name)) != getattr(old, name)
        }
        return cls.model_validate(
            {"was": old.handler, "had_account": old.account, "fields": fields}
        )


class SubmitOrder(BaseModel):
    job: _StoredJob
    grant: Grant
    params: Any
    submit_timeout: float
    deadline: float | None
    run: str | None = None
    """The run that gave the order. A reset copies orders into another, which must not send."""
    send_by: float | None = None
    """For a resend, when the provider may forget its key."""
    earlier_jobs: list[str] = []
    any_account: str = ""
    """For a pool's task: `POOL`, or the one account that may know its idempotency key."""
    bundle: Bundle | None = None
    """Set for one of direct calls."""


class FindOrder(BaseModel):
    job: JobRecord
    params: Any
    earlier_jobs: list[str]
    believe_none: bool = True
    named: str | None = None
    """Poll this job, which a callback has named, in place of a look-up."""


class TrackOrder(BaseModel):
    call: Call
    grant: str
    """Whose job slot to free as soon as the job is seen to have ended."""
    settle: Settle | None = None
    """To repeat with that, since the submit's own message may have been lost."""
    tracking: Tracking
    deadline: float
    report_news: bool
    """Return as soon as the status that lists show would change, instead of only at the end."""
    renewable: bool = False
    """The workflow starts the polls again if they return only to be given a longer timeout."""


class HandOver(BaseModel):
    """Gives a job that outlives its task to a job workflow."""

    job: _StoredJob
    cancel: bool
    """Stop the job if possible. Not for a job whose result is still wanted."""
    replace: bool = False
    """The job has a job workflow already, or has had one, whose order this one overrules."""


class Resumed(BaseModel):
    """What a run needs to go on with a job under the grant that it has."""

    plan: Plan
    polls_end: float | None = None


class Carried(BaseModel):
    """What a run of a task takes over from an earlier one."""

    version: Literal[1] = 1
    created: float | None = None
    """Set when the same life goes on in a new run, and unset when a new life begins."""
    attempt: int = 0
    setbacks: int = 0
    paused: bool = False
    tenant_may_resume: bool = False
    idempotency_key: str | None = None
    account: str | None = None
    """Where that key was sent. Another account of the pool would not know it."""
    key_in_doubt: bool = False
    """The key may have a job already, so the task must stay where the key was sent."""
    denials: int = 0
    """How often look-ups have found no job, after which the task was sent again."""
    paid_twice: bool = False
    reasks: int = 0
    server_errors: int = 0
    """These three count what the handler allows only so often in one life."""
    last_answer: Ending | None = None
    """A model's answer that did not fit, while another is being asked for."""
    earlier: JobRecord | None = None
    """A job to take back from its job workflow, instead of buying another."""
    buy_after: Literal["nothing", "failure", "anything"] = "nothing"
    """Which ends of that job, short of success, allow another to be bought."""
    resumed: Resumed | None = None
    """Set if `earlier` is a job of this very life, which still holds its slots."""
    cancelled: bool = False
    """Temporal passes no request to cancel on to the next run."""

    @classmethod
    def of(cls, more: Sequence[Any]) -> Self:
        """From a run's inputs after the first, where a plain Temporal client may put anything."""
        with suppress(ValidationError, IndexError):
            return cls.model_validate(more[0])
        return cls()


class Purchase(BaseModel):
    """What one job, or one submit that may have made a job, has used."""

    grant: str
    at: float
    handler: str
    provider: str
    account: str | None = None
    job_id: str | None = None
    usage: dict[str, Amount]
    final: bool = False
    """The job has ended, so no report can correct this."""


class Details(BaseModel):
    """The parts of a record that lists leave out, or that span the task's lives.

    Only a change of `purchases` has it written alone, so new fields here break no replay.
    """

    created_at: datetime | None = None
    """Of the first life, if this is a later one."""
    first_handler: str | None = None
    first_account: str | None = None
    """Both are set once the task has moved to another handler."""
    deadline: datetime | None = None
    warning: str | None = None
    accepted_at: float | None = None
    """When the provider answered the last submit with a job."""
    jobs: list[JobSummary] = []
    purchases: list[Purchase] = []

    def book(self, job: JobRecord, now: float) -> None:
        """List what a job has used, or bring that up to date."""
        call, grant = job.call, job.call.purchase or job.grant
        sent = job.submitted_at.timestamp() if job.submitted_at else now
        purchase = Purchase(
            grant=grant,
            at=next((each.at for each in self.purchases if each.grant == grant), sent),
            handler=call.handler,
            provider=call.provider,
            account=call.account,
            job_id=job.job_id,
            usage=job.usage,
            final=job.ending is not None,
        )
        self.unbook(job)
        if purchase.usage:
            self.purchases.append(purchase)

    def unbook(self, job: JobRecord) -> None:
        # A job that was bought without a `purchase` is known by its id alone.
        grant, id = job.call.purchase or job.grant, job.tracking and job.tracking.job_id
        same = id, job.call.provider, job.call.account
        self.purchases = [
            each
            for each in self.purchases
            if each.grant != grant
            and not (id and (each.job_id, each.provider, each.account) == same)
        ]

    def note(self, job_id: str, submitted_at: datetime | None, polls: int = 0) -> None:
        """List a job, or bring its entry up to date."""
        if not job_id:
            return
        job = next((job for job in self.jobs if job.id == job_id), None)
        if job is None:
            self.jobs.append(job := JobSummary(id=job_id, submitted_at=submitted_at))
        job.polls = max(job.polls, polls)

    def for_record(self) -> dict[str, Any]:
        jobs = [job.model_copy() for job in self.jobs]
        for job in jobs:
            job.usage = total(each.usage for each in self.purchases if each.job_id == job.id)
        own = ("first_handler", "first_account", "purchases", "accepted_at")
        return {name: value for name, value in self if value and name not in own} | {
            "jobs": jobs,
            "polls": sum(job.polls for job in jobs),
            "usage": total(each.usage for each in self.purchases),
        }


class Inheritance(BaseModel):
    """What a new life of a task starts with."""

    carried: Carried
    details: Details
    spec: TaskSpec | None
    """As the task last was, since it may have been changed. None if its input is not valid."""
    shown: TaskSummary | None = None
    """What lists go on showing, if it is the same life that goes on."""
    asked_by: str | None = None
    """The reset run that this is true for. A reset of that run has a stale copy of it."""


class TaskOutcome(TaskSummary):
    """The result of a task's workflow, or the details of its failure or cancellation."""

    warning: str | None = None
    deadline: datetime | None = None
    polls: int = 0
    jobs: list[JobSummary] = Field(default_factory=list)
    usage: dict[str, Amount] = Field(default_factory=dict)
    result: Any = None
    result_pages: list[str] = Field(default_factory=list)
    files: list[StoredFile] = Field(default_factory=list)


class Waiting(BaseModel):
    """A task's own account of what it waits for."""

    reason: Reason
    message: str
    until: float | None = None
    entry: Entry | None = None


def first_memo(summary: TaskSummary, details: Details | None = None) -> dict[str, Any]:
    """The memo that a life starts with, so that lists know the task before any worker does."""
    shown = summary.for_memo()
    del shown["created_at"]  # the server's time counts, not the starter's
    memo: dict[str, Any] = {SUMMARY_MEMO: shown}
    return memo | ({DETAILS_MEMO: details} if details else {})
