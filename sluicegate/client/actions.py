"""Which statuses each action applies to. Every interface asks here."""

from collections.abc import Sequence
from dataclasses import dataclass

from sluicegate.model.errors import BadInput, MayPayTwice
from sluicegate.model.records import Status


@dataclass(frozen=True)
class Action:
    done: str
    """It completes "a task cannot be"."""
    possible: tuple[Status, ...]
    usual: tuple[Status, ...]
    """What it takes by filter, unless the filter names statuses."""
    risky: tuple[Status, ...] = ()
    """What it takes by filter only from a caller who is willing to pay twice."""

    def statuses(self, wanted: Sequence[Status], *, may_pay_twice: bool = False) -> list[Status]:
        """Those to filter by. Raises if the action may not take one of the `wanted`."""
        for status in wanted:
            if status not in self.possible:
                raise BadInput(f"a {status} task cannot be {self.done}")
        if not may_pay_twice and (risky := set(wanted) & set(self.risky)):
            raise MayPayTwice(
                f"{min(risky)} tasks may have jobs; resolve them, or retry with --may-pay-twice"
            )
        return list(wanted or self.usual)


_WAITING = (Status.PENDING_SUBMIT,)
_UNKNOWN = (Status.SUBMIT_UNKNOWN,)
_UNSUCCESSFUL = (Status.FAILED, Status.CANCELED, Status.TRACKING_TIMED_OUT)
_ENDED = tuple(status for status in Status if status.final)
_UNFINISHED = tuple(status for status in Status if not status.final)

CANCEL = Action("canceled", _UNFINISHED, usual=_WAITING)
CHANGE = Action("changed", _WAITING, usual=_WAITING)
RETRY = Action("retried", _UNSUCCESSFUL + _UNKNOWN, usual=_UNSUCCESSFUL, risky=_UNKNOWN)
RESOLVE = Action("resolved", _UNKNOWN, usual=_UNKNOWN)
ERASE = Action("erased", _ENDED, usual=_ENDED)
