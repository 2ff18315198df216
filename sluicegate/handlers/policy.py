"""What an application's `policy` function may answer, other than None to let a task go."""

from dataclasses import dataclass

from sluicegate.model.units import DurationLike


@dataclass(frozen=True)
class Wait:
    """Hold the task back, and ask again after `duration`."""

    duration: DurationLike
    reason: str = ""


@dataclass(frozen=True)
class Reject:
    """Fail the task with the code `policy_rejected`. Nothing is bought."""

    reason: str
