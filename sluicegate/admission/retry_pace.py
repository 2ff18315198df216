"""Slowing the retries of tasks that fail before they send, as when a handler's hook is broken.

Such a failure says nothing about the provider, so it must not trip the circuit breaker. Tasks
that have not failed themselves are never slowed.
"""

from dataclasses import dataclass, field

from sluicegate.admission.breaker import TRIP_AFTER, clipped
from sluicegate.admission.fair_queue import Gate
from sluicegate.admission.messages import Lane, Need, Outcome, Settle
from sluicegate.model.backoff import backoff

_LONGEST_GAP = 2.0
"""Short, since it is also how long a fix goes unnoticed."""
_MEMORY = 120.0
"""A run of failures is over after this long without one. A task backs off for half as long."""


@dataclass(slots=True)
class Failures:
    """A handler's failures to send, since a retry last succeeded."""

    count: int = 0
    last: float = 0
    reason: str = ""
    next_retry: float = 0


@dataclass
class RetryPace:
    handlers: dict[str, Failures] = field(default_factory=dict)

    def slowed(self, now: float) -> dict[str, Failures]:
        return {
            handler: failures
            for handler, failures in self.handlers.items()
            if failures.count >= TRIP_AFTER and now < failures.last + _MEMORY
        }

    def slowing(self, gate: Gate | Lane, now: float) -> Failures | None:
        return self.slowed(now).get(gate.handler) if gate.need is Need.RETRY else None

    def blocks(self, gate: Gate | Lane, now: float) -> bool:
        failures = self.slowing(gate, now)
        return failures is not None and now < failures.next_retry

    def next_opening(self, after: float) -> float | None:
        times = (failures.next_retry for failures in self.handlers.values())
        return min((time for time in times if time > after), default=None)

    def granted(self, lane: Lane, now: float) -> None:
        if failures := self.slowing(lane, now):
            gap = backoff(failures.count - TRIP_AFTER, first=0.25, longest=_LONGEST_GAP)
            failures.next_retry = now + gap

    def settled(self, lane: Lane, settle: Settle, now: float) -> bool:
        """Take in an outcome. True if it ends a run of failures."""
        if settle.outcome is Outcome.NOT_SENT:
            failures = self.handlers.setdefault(lane.handler, Failures())
            failures.count = failures.count + 1 if now < failures.last + _MEMORY else 1
            failures.last, failures.reason = now, clipped(settle.reason)
        elif settle.outcome is Outcome.ANSWERED and lane.need is Need.RETRY:
            return self.handlers.pop(lane.handler, None) is not None
        return False
