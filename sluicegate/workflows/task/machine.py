"""The data of a task's state machine."""

from dataclasses import dataclass, field
from enum import Enum, auto
from random import Random
from typing import Any

from pydantic import ValidationError

from sluicegate.admission.messages import Grant, Outcome, Settle, Ticket
from sluicegate.model.errors import describe_invalid
from sluicegate.model.records import TaskSpec, TaskSummary
from sluicegate.model.units import utc
from sluicegate.store.job_record import Callback, Ending, JobRecord, PollReport, SubmitReport
from sluicegate.store.shapes import Carried, Details, Plan
from sluicegate.workflows.task.place import Place
from sluicegate.workflows.task.steps import Step


class State(Enum):
    """The states marked "passing" wait for nothing: they only choose the next."""

    NEW = auto()  # passing
    CHECKING = auto()
    NO_WORKER = auto()
    READY = auto()  # passing
    PAUSED = auto()
    DELAYED = auto()
    BACKING_OFF = auto()
    ASKING_POLICY = auto()
    CONTINUING = auto()  # passing
    IN_LINE = auto()
    SUBMITTING = auto()
    WITHDRAWING = auto()
    CUT_OFF = auto()
    REPORTED = auto()  # passing
    FINDING = auto()
    LOOKED_UP = auto()  # passing
    CONFIRMING = auto()
    TAKING_BACK = auto()  # passing
    HAS_JOB = auto()  # passing
    POLLING = auto()
    ENDING = auto()  # passing
    HANDING_OVER = auto()  # passing
    CLOSING = auto()  # passing
    RESTARTING = auto()
    CLOSED = auto()


_LEAVING = (State.RESTARTING, State.ENDING, State.CLOSED)
_NO_SPEC = TaskSpec.model_construct(handler="")


@dataclass
class Inbox:
    """All that reaches the machine from outside. Only the driver puts anything here."""

    now: float
    """When the driver last woke. Waits that end by time go by this."""
    clock: float = 0
    """The time of whatever last happened to the workflow, even if that woke nobody."""
    cancelled: bool = False
    reset: bool = False
    history_is_long: bool = False
    paused: bool = False
    tenant_may_resume: bool = False
    """Nobody but its tenant has paused the task."""
    pause_unseen: bool = False
    """A pause has come since the task last joined the line, even if a resume has followed it."""
    change: dict[str, Any] = field(default_factory=dict)
    """New values for fields of the task, which a new run will take up."""
    result: Any = None
    """Of the activity that the last step started."""
    polled: PollReport | None = None
    """What the check has learnt about the failed job of an earlier life."""
    slow: bool = False
    """The submit has said that it is taking a while."""
    sending: set[str] = field(default_factory=set)
    """The grants whose submits have said by signal that they are sending."""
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

    def take_result(self) -> Any:
        result, self.result = self.result, None
        return result


@dataclass(frozen=True)
class Run:
    """How the workflow was started."""

    task_id: str
    id: str
    """A reset keeps it, though Temporal gives the copy an id of its own."""
    started: float
    inputs: tuple[Any, ...]
    vouched: bool
    details: Details


class Machine:
    plan: Plan
    grant: Grant
    """The one that the task took last."""
    report: SubmitReport
    """Of the last submit."""
    ending: Ending

    def __init__(self, run: Run, random: Random) -> None:
        self.run, self.random = run, random
        self.state = State.NEW
        self.steps: list[Step] = []
        self.spec, self.carried, self.problem = _parse(*run.inputs)
        self.inbox = Inbox(run.started, paused=self.carried.paused)
        self.inbox.tenant_may_resume = self.carried.tenant_may_resume
        self.announces = False
        """`on_final` is to hear of the run's end from the run itself."""

        spec, created = self.spec, self.carried.created or run.started
        self.due = max(created + (spec.delay or 0), spec.at.timestamp() if spec.at else 0)
        self.deadline = spec.deadline(created)
        self.alarm: float | None = None
        """When the present state's own wait is over."""
        self.ask_after = 0.0
        self.any_account = ""
        """The account to ask for, if the task names none."""
        self.approved = False
        """The policy has let the task join the line."""
        self.policy_waits = 0
        self.summary = TaskSummary.of(spec, run.task_id, utc(created))
        self.details = run.details
        self.details.deadline = None if self.deadline is None else utc(self.deadline)
        born = round(self.summary.created_at.timestamp() * 1000)
        self.place = Place(
            Ticket(-spec.priority, round(self.due * 1000), born, run.task_id, self.carried.attempt)
        )

        self.job: JobRecord | None = None
        """Set while there may be a job, whose slot is then this run's to account for."""
        self.earlier = self.carried.earlier
        """The job of an earlier life, until it is taken back."""
        self.denied: JobRecord | None = None
        """The job that look-ups have said does not exist. Its submit may yet say otherwise."""
        self.unconfirmed: Settle | None = None
        """Of the submit that made the job. It has told admission itself, unless its worker died."""
        self.released = False
        self.unsendable = 0
        """How many times in a row the task has failed by its own fault, before it could send."""
        self.refused: Outcome | None = None
        self.resends = self.polling_rounds = 0
        self.polls_end: float | None = None
        self.last_round = False
        if (resumed := self.carried.resumed) and (job := self.earlier):
            self.job, self.earlier, self.polls_end = job, None, resumed.polls_end
            self.place.has_taken(job.grant, job.attempt, provider=job.call.provider)

    @property
    def idempotency_key(self) -> str:
        return self.carried.idempotency_key or self.run.id

    def callbacks_for(self, job: JobRecord | None) -> list[Callback]:
        if job is None:
            return []
        return [each for each in self.inbox.callbacks if each.mark == job.call.mark]

    @property
    def named_job(self) -> str | None:
        """The job that a callback says was created by the submit whose outcome is unknown."""
        job = self.job or (None if self.earlier else self.denied)
        named = (each.job_id for each in self.callbacks_for(job) if each.job_id)
        return next(named, None) if job and job.unknown else None

    def may_change(self, handler: str, account: str | None) -> bool:
        """Whether the task has this handler and account, and certainly waits with no job."""
        has = self.spec.model_copy(update=self.inbox.change)
        leaving = self.state in _LEAVING or self.summary.status.final or self.inbox.reset
        may_have_job = self.job or self.earlier or self.carried.key_in_doubt
        same = (has.handler, has.account) == (handler, account)
        return same and not (self.problem or may_have_job or leaving)

    def do(self, *steps: Step) -> None:
        self.steps += steps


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
