"""What workflows, activities and clients hand each other, and Temporal therefore stores.

Histories outlive releases: a new field needs a default, and an old one keeps its meaning.
Times are seconds since 1970 on the Temporal server's clock.
"""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from sluicegate.admission.messages import Entry, Grant, Outcome, Settle
from sluicegate.model.records import Status, TaskError, TaskSpec, TaskSummary
from sluicegate.model.reports import Reason

SUMMARY_MEMO = "sluicegate.task"
JOB_MEMO = "sluicegate.custody"


class Plan(BaseModel):
    """What a task needs from the configuration, fixed when it starts."""

    provider: str
    submit_timeout: float
    job_timeout: float
    idempotent: bool
    max_waiting: int | None


class CheckOrder(BaseModel):
    spec: TaskSpec | None
    created: datetime
    vouched: bool
    """A client that knows the handler has checked the task already."""
    entry: Entry | None = None
    """To put in line if the task passes, which saves it a step of its own."""


class Verdict(BaseModel):
    """A worker's check of a task. With neither plan nor problem, the worker lacks its handler."""

    on_final: bool
    plan: Plan | None = None
    problem: str | None = None


class Call(BaseModel):
    """Whom a call to the provider is made for."""

    task_id: str
    handler: str
    provider: str
    account: str | None
    tenant: str | None
    idempotency_key: str
    metadata: dict[str, Any] = {}


class Tracking(BaseModel):
    """A job, and what its polls have shown."""

    job_id: str
    state: dict[str, Any] = {}
    submitted: float
    next_poll: float = 0
    running: bool = False
    provider_status: str | None = None
    progress: float | None = None
    error: str | None = None
    errors: int = 0
    cancel: Literal["wanted", "asked"] | None = None


class Ending(BaseModel):
    status: Status
    error: TaskError | None = None
    job_id: str | None = None
    provider_status: str | None = None
    result: Any = None
    result_pages: list[str] = []

    @classmethod
    def because(cls, status: Status, code: str, message: str) -> "Ending":
        return cls(status=status, error=TaskError(code=code, message=message))


class JobRecord(BaseModel):
    """A job, known or possible, and the grant whose slot it holds."""

    call: Call
    grant: str
    attempt: str
    """The grant that was last used to send. It differs from `grant` after a resend."""
    unknown_hold: float
    job_timeout: float
    tracking: Tracking | None = None
    ending: Ending | None = None

    def for_memo(self) -> dict[str, Any]:
        """Without the parts that may be large, since lists of workflows include memos."""
        return self.model_dump(exclude={"call": {"metadata"}, "ending": {"result"}})


class SubmitOrder(BaseModel):
    custody: JobRecord
    grant: Grant
    params: Any
    submit_timeout: float
    deadline: float | None


class Report(BaseModel):
    """How a submit went: it has a job, an ending, or only a reason in `settle`."""

    settle: Settle
    tracking: Tracking | None = None
    ending: Ending | None = None

    @property
    def certain(self) -> bool:
        """Whether we know if this submit created a job."""
        lost = self.settle.outcome is Outcome.UNUSED and self.settle.sent
        return not lost and self.settle.outcome is not Outcome.UNKNOWN


class TrackOrder(BaseModel):
    call: Call
    grant: str
    """Whose job slot to free as soon as the job is seen to have ended."""
    settle: Settle | None = None
    """To repeat with that, since the submit's own message may have been lost."""
    tracking: Tracking
    deadline: float
    report_news: bool
    """Return as soon as the record would change, instead of only at the end."""


class Tracked(BaseModel):
    tracking: Tracking
    ending: Ending | None = None
    released: bool = False
    """Admission has been told that the job's slot is free."""
    overdue: bool = False


class HandOver(BaseModel):
    """Gives a job that outlives its task to a job workflow."""

    custody: JobRecord
    cancel: bool
    """Stop the job if possible. Not for a `SUBMIT_UNKNOWN`, whose result is still wanted."""


class Carried(BaseModel):
    """What a run of a task takes over from an earlier one."""

    version: Literal[1] = 1
    created: float | None = None
    """Set when the same life goes on in a new run, and unset for `retry` and `resolve`."""
    attempt: int = 0
    setbacks: int = 0
    paused: bool = False
    idempotency_key: str | None = None
    earlier: JobRecord | None = None
    """A job to take back from its job workflow, instead of buying another."""


class TaskOutcome(TaskSummary):
    """The result of a task's workflow, or the details of its failure or cancellation."""

    result: Any = None
    result_pages: list[str] = Field(default_factory=list)


class Waiting(BaseModel):
    """A task's own account of what it waits for."""

    reason: Reason
    message: str
    until: float | None = None
    entry: Entry | None = None
