"""A task as its user describes it, and as it is reported back."""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from sluicegate.model.errors import BadInput, InvalidInput, describe_invalid
from sluicegate.model.markdown import code
from sluicegate.model.units import Duration
from sluicegate.model.usage import Amount, GivenUsage

LONGEST_ID = 200
"""With its prefix, a workflow id must fit the 255 characters of Temporal's SQL schema."""
LONGEST_NAME = 100


def check_printable(text: str, limit: int) -> str:
    if not text or text != text.strip() or not text.isprintable():
        raise BadInput("must be printable text, not empty and with no space at either end")
    if len(text.encode()) > limit:
        raise BadInput(f"must be at most {limit} bytes long")
    return text


def check_text(name: str, value: object) -> str:
    """For an argument that a database may have given as a number, or an unset variable as ""."""
    if not (isinstance(value, str) and value):
        problem = "is empty" if value == "" else f"must be text, and is {value!r:.40}"
        raise BadInput(f"the {name} {problem}")
    return value


TaskId = Annotated[str, AfterValidator(lambda text: check_printable(text, LONGEST_ID))]
Name = Annotated[str, AfterValidator(lambda text: check_printable(text, LONGEST_NAME))]

LONGEST_JOB_ID = 8192
"""Enough for an id that is a whole signed URL."""


class Status(StrEnum):
    PENDING_SUBMIT = "PENDING_SUBMIT"
    SUBMITTING = "SUBMITTING"
    SUBMITTED = "SUBMITTED"
    RUNNING = "RUNNING"
    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"
    CANCELED = "CANCELED"
    TRACKING_TIMED_OUT = "TRACKING_TIMED_OUT"
    SUBMIT_UNKNOWN = "SUBMIT_UNKNOWN"

    @property
    def final(self) -> bool:
        return self not in (self.PENDING_SUBMIT, self.SUBMITTING, self.SUBMITTED, self.RUNNING)


class ErrorCode(StrEnum):
    # Why a task ended.
    INVALID_REQUEST = "invalid_request"
    WORKERS_DIFFER = "workers_differ"
    BACKLOG_FULL = "backlog_full"
    OVER_BUDGET = "over_budget"
    REJECTED = "rejected"
    JOB_FAILED = "job_failed"
    JOB_LOST = "job_lost"
    NO_RESULT = "no_result"
    REFUSED = "refused"
    TRUNCATED = "truncated"
    INVALID_OUTPUT = "invalid_output"
    RESULT_TOO_LARGE = "result_too_large"
    CANCELED = "canceled"
    TERMINATED = "terminated"
    DEADLINE = "deadline"
    SERVER_ERROR = "server_error"
    SUBMIT_UNKNOWN = "submit_unknown"
    NO_JOB = "no_job"
    POLICY_REJECTED = "policy_rejected"
    TOO_MANY_CALLS = "too_many_calls"
    # What a task that is still under way last ran into.
    THROTTLED = "throttled"
    ACCOUNT_REJECTED = "account_rejected"
    NOT_SENT = "not_sent"
    POLICY_WAIT = "policy_wait"
    POLL_ERROR = "poll_error"


WITH_PARTIAL_RESULT = (ErrorCode.TRUNCATED, ErrorCode.INVALID_OUTPUT, ErrorCode.NO_RESULT)
"""A task that fails with one of these keeps the answer that was paid for."""


class StoredFile(BaseModel):
    """A file of a result, which `storage` keeps. Read it with `Task.open`."""

    name: str
    size: int
    media_type: str
    sha256: str
    field: str = ""
    """Where the result links to it, such as "video.url"."""
    id: Annotated[str, Field(pattern="^[0-9a-f]+$")]


class TaskError(BaseModel):
    code: str
    """An `ErrorCode`, unless the task's handler gave a code of its own."""
    message: str


def plain(value: Any) -> Any:
    """Return a number or an array of NumPy or its like as Python's own, and all else as it is."""
    is_array = hasattr(type(value), "tolist") and not isinstance(value, memoryview)
    return value.tolist() if is_array else value


class Bundle(BaseModel):
    """The many calls of one task. Each is a row of a batch."""

    handler: str
    usage: dict[str, Amount]
    """The sum of their estimates, by that handler. `tasks` is their number."""
    calls: str = ""
    """Packed. It is empty for a vendor's batch, whose task's parameters name a file of them."""


class Overlay(BaseModel):
    """What shapes a handler's requests in a command's own file. It outweighs a worker's file."""

    handler: str
    table: dict[str, Any]
    kind: str = ""
    """Of where the requests go. That stays the worker's to say, so the two must agree."""


class TaskFields(BaseModel):
    """What a caller may say about a task."""

    model_config = ConfigDict(extra="forbid")

    handler: Name
    params: Any = Field(default_factory=dict)
    id: TaskId | None = None
    tenant: Name | None = None
    account: Name | None = None
    provider: Name | None = None
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] = 0
    delay: Duration | None = None
    at: AwareDatetime | None = None
    timeout: Duration | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    usage: GivenUsage = Field(default_factory=dict)
    """The caller's estimate, which outweighs the handler's in the units that it names."""


class TaskSpec(TaskFields):
    """A task to create. As JSON, and without `id`, it is the input of the task's workflow."""

    bundle: Bundle | None = None
    overlay: Overlay | None = None
    trace: Annotated[str, Field(max_length=200)] | None = None
    """The `traceparent` of the span that created it."""
    batch_rows: int | None = None
    """How many rows its batch had to get answers for, so that others can show the progress."""

    @classmethod
    def parse(cls, **fields: Any) -> Self:
        """As the constructor, but None means unset, and the error is an `InvalidTask`."""
        try:
            return cls(**{name: value for name, value in fields.items() if value is not None})
        except ValidationError as error:
            raise InvalidInput(describe_invalid(error)) from None

    def request(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"id"}, exclude_defaults=True, fallback=plain)

    def again(self, created: datetime) -> Self:
        """The task for a new life. It is due at once, unless its time has still to come."""
        at = self.at or (self.delay and created + timedelta(seconds=self.delay)) or None
        return self.model_copy(update={"delay": None, "at": at})

    def deadline(self, created: float) -> float | None:
        return None if self.timeout is None else created + self.timeout

    def headline(self) -> str:
        """The task's summary in Temporal's web UI."""
        tenant = f" for tenant {code(self.tenant)}" if self.tenant else ""
        priority = f", priority {self.priority}" if self.priority else ""
        return f"Task of handler {code(self.handler)}{tenant}{priority}"


class TaskSummary(BaseModel):
    """A record without its bulky parts, as lists return it."""

    id: str
    handler: str
    provider: str | None = None
    account: str | None = None
    tenant: str | None = None
    priority: int = 0
    status: Status = Status.PENDING_SUBMIT
    job_id: str | None = None
    provider_status: str | None = None
    progress: float | None = None
    error: TaskError | None = None
    created_at: datetime
    submitted_at: datetime | None = None
    ended_at: datetime | None = None

    @classmethod
    def of(cls, spec: TaskSpec, id: str, created_at: datetime) -> Self:
        given = spec.model_dump(include={"handler", "provider", "account", "tenant", "priority"})
        return cls(id=id, created_at=created_at, **given)

    def for_memo(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"id"}, exclude_none=True)


class TaskPage(BaseModel):
    tasks: list[TaskSummary]
    next_cursor: str | None
    """None on the last page. Any page may be short, or empty."""


class JobSummary(BaseModel):
    """One of the jobs that a task has had."""

    id: str
    submitted_at: datetime | None = None
    polls: int = 0
    usage: dict[str, Amount] = {}


# A new field also belongs in `TaskOutcome` and `Details` of store/shapes.py, which carry it.
class Record(TaskSummary):
    """All that is known of a task."""

    warning: str | None = None
    """What is odd about a running job, such as a status that its handler does not list."""
    deadline: datetime | None = None
    polls: int = 0
    jobs: list[JobSummary] = []
    """Oldest first, with those from before a `retry`."""
    usage: dict[str, Amount] = {}
    """Of all its jobs: what the provider reported, and otherwise the estimate."""
    params: Any = None
    metadata: dict[str, Any] = {}
    result: Any = None
    files: list[StoredFile] = []
    """Those that the result links to, in its order."""
