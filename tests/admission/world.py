"""Tasks and a model provider around a `Rig`, for rules that show only over many requests."""

import heapq
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import count

from sluicegate.admission.cost import decode
from sluicegate.admission.messages import Ask, Need, Outcome, Release, Sent, Settle, Used
from sluicegate.model.backoff import SUSPECT_AFTER, backoff

_TRAVEL = 0.01
"""How long any message or request takes to arrive."""


@dataclass
class Answer:
    outcome: Outcome = Outcome.ANSWERED
    seconds: float = 0.05
    retry_after: float | None = None
    stated: tuple = ()
    rejected: bool = False
    used: dict = field(default_factory=dict)
    """Where that differs from the estimate."""


class Bucket:
    """A provider's own count of one limit."""

    def __init__(self, size, seconds, now):
        self.size, self.seconds, self.level, self.at = size, seconds, size, now

    def take(self, amount, now):
        self.level = min(self.size, self.level + (now - self.at) * self.size / self.seconds)
        self.at, fits = now, self.level >= amount
        self.level -= amount * fits
        return fits


class World:
    """`answer` is the provider: it is given each request's entry and time."""

    def __init__(self, rig, answer, refunded=()):
        self.rig, self.answer, self.refunded = rig, answer, refunded
        self.log, self.failed = [], {}
        self._events, self._order, self._last_outcome = [], count(), {}

    def run(self, seconds):
        rig, end = self.rig, self.rig.now + seconds
        while rig.now < end:
            for grant in rig.grants():
                self._at(max(grant.term.not_before, rig.now + _TRAVEL), self._send, grant)
            times = [end, rig.core.wake_at or end, *(time for time, *_ in self._events[:1])]
            rig.now = max(rig.now, min(times))
            while self._events and self._events[0][0] <= rig.now:
                _, _, action, args = heapq.heappop(self._events)
                action(*args)

    def times(self, outcome=Outcome.ANSWERED, *, since=0, prefix=""):
        return [
            at
            for at, entry, answer in self.log
            if answer.outcome is outcome and at >= since and entry.ticket.task.startswith(prefix)
        ]

    def _at(self, time, action, *args):
        heapq.heappush(self._events, (time, next(self._order), action, args))

    def _send(self, grant):
        now = self.rig.now
        self.log.append((now, grant.entry, answer := self.answer(grant.entry, now)))
        if answer.seconds > 0.1:
            self._at(now + 0.1, self.rig.tell, Sent(grant.id, now + _TRAVEL))
        self._at(now + answer.seconds, self._settle, grant, answer)

    def _settle(self, grant, answer):
        rig, (lane, ticket), outcome = self.rig, grant.entry, answer.outcome
        told = {"retry_after": answer.retry_after, "stated": answer.stated}
        told["rejected"] = answer.rejected
        rig.tell(Settle(grant.id, outcome, True, rig.now, answer.seconds, **told))
        used = {**decode(ticket.cost), **{u: Decimal(n) for u, n in answer.used.items()}}
        rig.tell(Release(grant.id, used=Used(grant.id, used, self.refunded)))
        if outcome is self._last_outcome.get(ticket.task) and outcome in grant.fails_on:
            self.failed[ticket.task] = rig.now
        elif outcome not in (Outcome.ANSWERED, Outcome.UNKNOWN):
            again = lane._replace(need=Need.SUSPECT), ticket._replace(attempt=ticket.attempt + 1)
            beyond = ticket.attempt + 1 - SUSPECT_AFTER  # as a task backs off by itself
            wait = _TRAVEL + (backoff(beyond) if beyond >= 0 else 0)
            self._at(rig.now + wait, rig.tell, Ask(grant.entry._make(again)))
        self._last_outcome[ticket.task] = outcome
