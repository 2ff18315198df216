"""What the machine asks its driver to do."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from sluicegate.admission.messages import Grant, Outcome
from sluicegate.store.job_record import JobRecord, NoReport, PollReport, Ruling, SubmitReport
from sluicegate.store.shapes import (
    Carried,
    CheckOrder,
    FindOrder,
    HandOver,
    Inheritance,
    PolicyOrder,
    SubmitOrder,
    TrackOrder,
    Verdict,
)

Order = TypeVar("Order")
Result = TypeVar("Result")


@dataclass
class Activity(Generic[Order, Result]):
    """An activity to start. The state that waits for it keeps this, and finds the result here."""

    order: Order
    result: Result | None = None


class InheritOrder:
    """Find out what the runs before a reset left behind."""


Check = Activity[CheckOrder, Verdict]
AskPolicy = Activity[PolicyOrder, Ruling | NoReport]
Submit = Activity[SubmitOrder, SubmitReport | NoReport]
Find = Activity[FindOrder, SubmitReport | NoReport]
Poll = Activity[TrackOrder, PollReport | NoReport]
Inherit = Activity[InheritOrder, Inheritance]


class Do(Enum):
    PUBLISH = auto()
    """Write what has changed of the record to the memo and the search index."""
    FLUSH = auto()
    """Send the mail now, and wait until Temporal has it."""
    STOP_SUBMIT = auto()
    """Ask the submit not to send. One that has sent already goes on."""
    STOP_ACTIVITY = auto()
    """Cancel the look-ups or the polls, and take no answer from them."""
    ANNOUNCE = auto()
    """Leave the run's id where its receivers will be told once it has closed."""


@dataclass(frozen=True)
class TakeBack:
    """Dismiss the job workflow of this grant."""

    grant: str


@dataclass(frozen=True)
class ContinueAsNew:
    request: Any
    carried: Carried
    memo: dict[str, Any] | None = None


@dataclass(frozen=True)
class CountGrant:
    grant: Grant
    waited: float


@dataclass(frozen=True)
class CountSubmit:
    outcome: Outcome


@dataclass(frozen=True)
class CountUsage:
    job: JobRecord


Count = CountGrant | CountSubmit | CountUsage
Step = Do | Activity[Any, Any] | HandOver | TakeBack | ContinueAsNew | Count
