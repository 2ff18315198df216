"""The job record, and the reports that change it.

Temporal stores these, and histories outlive releases: a new field needs a default, and an old one
keeps its meaning. Times are seconds since 1970 on the Temporal server's clock.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, Self

from pydantic import BaseModel

from sluicegate.admission.messages import Outcome, Settle, Used
from sluicegate.model.errors import BadInput
from sluicegate.model.links import Link
from sluicegate.model.records import (
    LONGEST_JOB_ID,
    ErrorCode,
    Overlay,
    Status,
    StoredFile,
    TaskError,
    TaskSummary,
)
from sluicegate.model.reports import SUCCEEDED
from sluicegate.model.units import utc
from sluicegate.model.usage import TASKS, Amount

DAY = 86400.0
MARK_BYTES = 6
PROMPT_CALLBACKS = 5
"""So many callbacks reach a workflow at once. Later ones are thinned out."""
HEARTBEAT_TIMEOUT = 30.0
"""That of a young job's polls."""

OUT_OF_REACH = (ErrorCode.JOB_LOST, ErrorCode.NO_RESULT, ErrorCode.RESULT_TOO_LARGE)
"""The job was paid for, and its result is not to be had."""
_CODES = frozenset(ErrorCode)
_IN_MEMO: Any = {
    **dict.fromkeys(("grant", "attempt", "unknown_hold", "job_timeout"), True),
    "call": {"task_id", "handler", "provider", "account", "tenant", "idempotency_key"},
    "tracking": {
        *("job_id", "state", "submitted", "next_poll", "running", "provider_status"),
        *("progress", "error", "errors", "cancel"),
    },
    "ending": {"status", "error", "job_id", "provider_status", "result_pages"},
}
"""It leaves out what may be large, since lists of workflows include their memos."""


class Answers(BaseModel):
    """Those of a bundle's calls, packed a few at a time."""

    pieces: list[str] = []
    pages: list[list[str]] = []
    """Each item is a stored list of earlier pieces."""


class Ending(BaseModel):
    """How a job or a task ended."""

    status: Status
    error: TaskError | None = None
    job_id: str | None = None
    provider_status: str | None = None
    result: Any = None
    result_pages: list[str] = []
    links: list[Link] = []
    """The result's files, if they have yet to be saved. A task never ends with any."""
    more_links: int = 0
    """How many more of its files there are than a task has room to list."""
    files: list[StoredFile] = []
    usage: dict[str, Amount] | None = None
    """Set if the provider reported any, and then complete."""
    warning: str | None = None
    answers: Answers | None = None
    outcomes: dict[str, int] | None = None
    """Of a bundle's calls, by their `outcome`."""

    @property
    def outcome(self) -> str:
        """What it is counted as. A handler's own codes could be any number."""
        if self.error is None:
            return SUCCEEDED
        return self.error.code if self.error.code in _CODES else ErrorCode.JOB_FAILED.value

    @property
    def was_billed(self) -> bool:
        """Of a submit that has ended at once: whether the provider did any work for it."""
        if self.error is None or self.job_id or self.usage:
            return True
        return self.error.code in (*OUT_OF_REACH, ErrorCode.JOB_FAILED)

    def take_usage(self, estimate: dict[str, Decimal]) -> dict[str, Decimal]:
        """What one of many calls counts for. Its answer keeps that, so the ending need not."""
        usage = (self.usage or estimate) if self.was_billed else {}
        self.usage = None
        return usage

    @property
    def failed_for_good(self) -> bool:
        """Whether another job is the only way to a result. One that is out of reach may return."""
        return self.error is not None and self.error.code not in OUT_OF_REACH

    @classmethod
    def because(cls, status: Status, code: str, message: str) -> Self:
        return cls(status=status, error=TaskError(code=code, message=message))


class Call(BaseModel):
    """Whom a call to the provider is made for."""

    task_id: str
    handler: str
    provider: str
    account: str | None
    tenant: str | None
    idempotency_key: str
    metadata: dict[str, Any] = {}
    purchase: str | None = None
    """The grant that the job is paid under, through all the lives of its task."""
    estimate: dict[str, Amount] = {}
    refunded: tuple[str, ...] = ()
    overlay: Overlay | None = None
    inputs: list[str] = []
    """Marks the URLs among the task's parameters, which are no files of its result."""

    @property
    def mark(self) -> str:
        """Ties a callback to this purchase, so that one about an earlier job settles nothing."""
        return hashlib.sha256(self.idempotency_key.encode()).digest()[:MARK_BYTES].hex()

    def usage(self, ending: Ending | None) -> dict[str, Decimal]:
        """What a job has used, as far as is known."""
        return (ending and ending.usage) or self.estimate or {TASKS: Decimal(1)}

    def used(
        self, usage: dict[str, Decimal], ending: Ending | None = None, *, doubtful: bool = False
    ) -> Used | None:
        """Tell admission of the usage. A job that an earlier format bought may name no purchase."""
        if not self.purchase:
            return None
        if ending is None or ending.outcome == ErrorCode.NO_JOB:
            return Used(self.purchase, usage, self.refunded, doubtful=doubtful and not usage)
        if ending.links:
            return Used(self.purchase, usage, self.refunded, saving=True)
        outcomes = {ending.outcome: 1} if ending.outcomes is None else ending.outcomes
        missing = self.task_id if ending.outcome in OUT_OF_REACH else ""
        return Used(self.purchase, usage, self.refunded, outcomes, missing)


class Misses(BaseModel):
    """Polls that have missed a job or its result."""

    since: float
    polls: int = 0


class Tracking(BaseModel):
    """A job whose id is known, and what its polls have shown."""

    job_id: str
    state: dict[str, Any] = {}
    submitted: float
    next_poll: float = 0
    """0 means at once, whatever the provider has asked."""
    asked_wait: float = 0
    """The provider's last Retry-After. Whoever polls next first waits all of it, since two readings
    of the server's clock can differ by more than the time between them."""
    running: bool = False
    """A poll has shown the job."""
    provider_status: str | None = None
    progress: float | None = None
    error: str | None = None
    errors: int = 0
    cancel: Literal["wanted", "asked"] | None = None
    polls: int = 0
    warning: str | None = None
    doubts: dict[str, Misses] = {}
    """By the error code that the task fails with if they last."""
    finished: bool = False
    """The provider has said that the job is done, though its result is still to be had."""
    unsaved: Ending | None = None
    """How it has ended, while its files are being saved. A direct call has no `job_id` then,
    unless its answer gave one."""
    freed: str | None = None
    """The grant whose slot was freed because of that."""
    told: str | None = None
    """What admission last heard from the job's polls, so that it hears only of changes."""
    earlier_ending: Ending | None = None
    """How the job had ended before its task was retried. It stands if polls only fail now."""
    callbacks: int = 0
    called_back: float | None = None
    """When the last of them came."""
    running_at: float = 0
    """The job's age at the last poll that showed it running."""
    prompt_saves: int = 0
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT
    """For the next activity that polls the job."""

    def after(self, callbacks: Sequence["Callback"], now: float) -> "Tracking":
        """The tracking for a poll that is to follow these callbacks at once."""
        seen = [each.tracking for each in callbacks if each.tracking]
        same = (each for each in seen if each.job_id == self.job_id)
        latest = max([self, *same], key=lambda each: each.polls)
        news = {"next_poll": 0, "called_back": now, "callbacks": self.callbacks + len(callbacks)}
        return latest.model_copy(update=news)

    @property
    def had_failed(self) -> bool:
        """The job had failed for good in an earlier life, and no poll has since shown otherwise."""
        return self.earlier_ending is not None and self.earlier_ending.failed_for_good

    def save_first(self, ending: Ending) -> None:
        """The job has ended, and its task is to end so once the result's files are saved."""
        self.running, self.finished, self.unsaved, self.next_poll = True, True, ending, 0

    def show(self, summary: TaskSummary) -> None:
        """Write what the polls have shown into a task's summary."""
        summary.status = Status.RUNNING if self.running else Status.SUBMITTED
        summary.job_id = self.job_id or None
        summary.provider_status = self.provider_status
        summary.progress = self.progress
        error = self.error
        summary.error = TaskError(code=ErrorCode.POLL_ERROR, message=error) if error else None


class Callback(BaseModel):
    """A provider has called back, so its job is to be polled now."""

    mark: str
    job_id: str | None = None
    """The job that it named, which only a poll can confirm."""
    tracking: Tracking | None = None
    """From the heartbeat of the polls that this interrupts."""


class Ruling(BaseModel):
    """The policy's answer. Without an error the task may go, and with no wait it is rejected."""

    error: TaskError | None = None
    wait: float | None = None


class SubmitReport(BaseModel):
    """How a submit went: it has a job, an ending, both, or only a reason in `settle`."""

    settle: Settle
    tracking: Tracking | None = None
    ending: Ending | None = None
    sent_at: float | None = None
    released: bool = False
    """The job has ended, and admission has been told so."""
    held: Ruling | None = None
    """The policy has told the task to wait, so nothing was sent."""

    @classmethod
    def no_job(cls, grant: str) -> Self:
        return cls(settle=Settle(grant))

    @property
    def certain(self) -> bool:
        """Whether we know if this submit created a job."""
        lost = self.settle.outcome is Outcome.UNUSED and self.settle.sent
        return not lost and self.settle.outcome is not Outcome.UNKNOWN


class PollReport(BaseModel):
    tracking: Tracking
    ending: Ending | None = None
    released: bool = False
    """The job has ended, and admission has been told so."""
    overdue: bool = False
    """This was the last poll before the deadline ends the task."""

    @property
    def failed(self) -> bool:
        return failed_for_good(self.ending, self.tracking)


@dataclass(frozen=True)
class NoReport:
    """What is known of an activity that ended without a report."""

    heartbeat: list[Any] | None
    """Its last one, which is empty if there was none. None if Temporal does not say."""
    started: bool = True
    failure: str | None = None


class Checkpoint(BaseModel):
    """How far a submit has got, as its heartbeat says. Without one, it has sent nothing."""

    sent_at: float | None = None
    tracking: Tracking | None = None
    ending: Ending | None = None
    """Of a bundle: the answers so far. Its other calls count by their estimates."""

    @classmethod
    def of(cls, heartbeat: Sequence[Any]) -> Self:
        # Format 1 has a plain string, which says "sending" and no more.
        saved = heartbeat and isinstance(heartbeat[0], dict)
        return cls.model_validate(heartbeat[0]) if saved else cls()

    @classmethod
    def report_for(cls, grant: str, heartbeat: list[Any] | None, *, sending: bool) -> SubmitReport:
        """Stand in for a submit that was cut off. `sending` if it said so by signal."""
        if heartbeat == [] and not sending:
            return SubmitReport.no_job(grant)
        point = cls.of(heartbeat or [])
        settle = Settle(grant, sent=True, reason="the worker was lost during the submit")
        if point.tracking:
            settle = Settle(grant, Outcome.ANSWERED, sent=True)
        return SubmitReport(
            settle=settle, tracking=point.tracking, ending=point.ending, sent_at=point.sent_at
        )


class Search(Checkpoint):
    """The same for a submit whose job is being looked up."""

    nones: int = 0
    error: str | None = None
    """Why the last one failed."""


class JobRecord(BaseModel):
    """A job that a task has or may have, and the grant whose slot it holds.

    The task's workflow owns it, and a job workflow once the task has ended.
    """

    call: Call
    grant: str
    attempt: str
    """The grant that was last used to send. It differs from `grant` after a resend."""
    unknown_hold: float
    job_timeout: float
    tracking: Tracking | None = None
    ending: Ending | None = None
    sent_at: float | None = None
    answer_by: float = 0
    """Until this time the last submit may still be under way."""
    settled_by: Literal["find", "resend"] | None = None
    """How the submit was sent so that an unknown outcome can be settled without a person."""
    key_lasts: float = DAY
    """How long the provider remembers the key."""
    first_sent_at: float | None = None
    resolved: bool = False
    """A person named the job, or said that there is none, and may be wrong."""

    @property
    def unknown(self) -> bool:
        """Whether nobody can say yet if the job exists."""
        return self.tracking is None and self.ending is None

    @property
    def job_id(self) -> str | None:
        known = self.tracking or self.ending
        return known.job_id if known else None

    @property
    def key_expires(self) -> float:
        """After this time a resend may buy a second job."""
        sent = self.first_sent_at or self.sent_at or self.answer_by
        return sent + self.key_lasts if sent else math.inf

    @property
    def running(self) -> bool:
        return self.tracking is not None and self.ending is None

    @property
    def usage(self) -> dict[str, Decimal]:
        """Empty if it has turned out that there is no job. An unknown one counts in full."""
        ending = self.ending
        return self.call.usage(ending) if self.tracking or not ending or ending.was_billed else {}

    @property
    def was_bought(self) -> bool:
        """Whether it is known to exist, and so to be paid for."""
        return not self.unknown and bool(self.usage)

    @property
    def used(self) -> Used | None:
        """The last word for admission, once there is one."""
        if self.ending is None:
            return None
        return self.call.used(
            self.usage, counting(self.ending, self.tracking), doubtful=self.resolved
        )

    @property
    def submitted_at(self) -> datetime | None:
        seconds = self.sent_at or (self.tracking and self.tracking.submitted)
        return utc(seconds) if seconds else None

    def after(self, report: SubmitReport) -> Self | None:
        """The record once a submit has reported, or None if there is certainly no job."""
        tracking, ending = report.tracking, report.ending
        if report.settle.grant == self.grant == self.attempt:
            if report.certain and not (tracking or ending):
                return None
        elif not tracking and ending and not ending.was_billed:
            return self  # a rejected resend says nothing about the request before it
        sent_at = report.sent_at or self.sent_at
        return self.model_copy(update={"tracking": tracking, "ending": ending, "sent_at": sent_at})

    def after_end(self, report: SubmitReport) -> Self:
        """As `after`, for a job workflow, which has to be told that there is no job."""
        none = Ending.because(Status.FAILED, ErrorCode.NO_JOB, "the submit created no job")
        return self.after(report) or self.model_copy(update={"ending": none})

    def same_as(self, other: Self) -> bool:
        if self.tracking and other.tracking:
            return self.tracking.job_id == other.tracking.job_id
        return self.grant == other.grant

    def is_tracked_by(self, other: Tracking) -> bool:
        """A direct call may have no id, so its time counts too."""
        own = self.tracking
        return own is not None and (own.job_id, own.submitted) == (other.job_id, other.submitted)

    def for_memo(self) -> dict[str, Any]:
        return self.model_dump(include=_IN_MEMO)


def failed_for_good(ending: Ending | None, tracking: Tracking | None) -> bool:
    """As `Ending.failed_for_good`. A provider may also have forgotten a job that had failed."""
    if ending is None or ending.error is None:
        return False
    return ending.failed_for_good or (tracking is not None and tracking.had_failed)


def counting(ending: Ending, tracking: Tracking | None) -> Ending | None:
    """The ending to count among the provider's outcomes. A cancelled job says nothing of it."""
    return None if tracking and tracking.cancel else ending


def job_is_unwanted(task: Status) -> bool:
    """Whether the job of a task with this status is to be cancelled."""
    return task.final and task is not Status.SUBMIT_UNKNOWN


def checked_job_id(given: object) -> str:
    """The id as text. Raises `BadInput` for one that could not be stored."""
    id = "" if given is None else str(given)
    if not id.strip():
        raise BadInput("the job id is empty")
    if len(id) > LONGEST_JOB_ID:
        raise BadInput(
            f"the job id has {len(id):,} characters, and at most {LONGEST_JOB_ID:,} can be stored"
        )
    if id.encode(errors="replace").decode() != id:
        raise BadInput(f"the job id {id[:100]!a} is not valid Unicode")
    return id
