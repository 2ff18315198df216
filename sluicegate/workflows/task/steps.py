"""What the machine asks its driver to do. Orders for activities are steps as they stand."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from sluicegate.admission.messages import Outcome
from sluicegate.store.shapes import (
    Carried,
    CheckOrder,
    FindOrder,
    HandOver,
    PolicyOrder,
    SubmitOrder,
    TrackOrder,
)


class Do(Enum):
    PUBLISH = auto()
    """Write what has changed of the record to the memo and the search index."""
    FLUSH = auto()
    """Send the mail now, and wait until Temporal has it."""
    STOP_SUBMIT = auto()
    """Ask the submit not to send. One that has sent already goes on."""
    STOP_ACTIVITY = auto()
    """Cancel the look-ups or the polls, and take no answer from them."""
    INHERIT = auto()
    """Find out what the runs before a reset left behind."""
    ANNOUNCE = auto()
    """Leave the run's id where `on_final` will be called for it once it has closed."""
    CLOSE = auto()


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
    waited: float


@dataclass(frozen=True)
class CountSubmit:
    outcome: Outcome


Step = (
    Do
    | CheckOrder
    | PolicyOrder
    | SubmitOrder
    | FindOrder
    | TrackOrder
    | HandOver
    | TakeBack
    | ContinueAsNew
    | CountGrant
    | CountSubmit
)
