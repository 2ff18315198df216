"""Holding back because of the provider's answers: throttling, and the circuit breaker."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from sluicegate.admission.fair_queue import Gate
from sluicegate.admission.messages import Lane, Need, Outcome, Settle

Scope = Literal["provider", "account", "handler"]

TRIP_AFTER = 3
MOST_STOPS = 250
"""With more stops than this, the account whose stop ends first is tried again early."""
_FIRST_WAIT = 1.0
_LONGEST_WAIT = 60.0
_LONGEST_WAIT_AFTER_UNKNOWN = 600.0
"""A probe with an unknown outcome costs a task, so those are rarer."""
_LONGEST_WAIT_IF_HARMLESS = 4.0
_LONGEST_RETRY_AFTER = 86400.0
_HEAD_START = 0.5
"""Fresh tasks probe first, so that tasks which can never be sent do not keep a breaker open."""
_SUSPECT = (Need.RETRY, Need.RESEND)


@dataclass(slots=True)
class Stop:
    scope: Scope
    name: str
    breaker: bool
    """A breaker reopens only after a probe succeeds. A throttle just runs out."""
    reason: str = ""
    wait: float = 0
    until: float = 0
    suspects_until: float = 0
    last_grant: int = -1
    """The last grant made before the latest failure. Answers up to it do not test a recovery."""
    probe: int | None = None

    def opens(self, need: Need) -> float:
        if self.breaker and need in _SUSPECT:
            return max(self.until + _HEAD_START, self.suspects_until)
        return self.until


@dataclass
class CircuitBreaker:
    active: dict[str, Stop] = field(default_factory=dict)
    failures: dict[str, int] = field(default_factory=dict)
    """Submits in a row that found no provider or got no clear answer, by handler."""

    def blocking(self, gate: Gate | Lane, now: float) -> Stop | None:
        for stop in self._covering(gate):
            if stop.probe is not None or now < stop.opens(gate.need):
                return stop
        return None

    def forbid(self, lane: Lane, grant: int) -> bool:
        """Whether a stop has come since this grant was made."""
        return any(grant <= stop.last_grant for stop in self._covering(lane))

    def next_opening(self, after: float) -> float | None:
        times = (stop.opens(need) for stop in self.active.values() for need in Need)
        return min((time for time in times if time > after), default=None)

    def granted(self, lane: Lane, grant: int) -> None:
        for stop in self._covering(lane):
            if stop.breaker:
                stop.probe = grant

    def is_probe(self, lane: Lane, grant: int) -> bool:
        return any(stop.probe == grant for stop in self._covering(lane))

    def settled(
        self, lane: Lane, grant: int, settle: Settle, last_grant: int, now: float
    ) -> list[Stop]:
        """Take in an outcome, and return the stops that may no longer block what they did."""
        eased = list(self._covering(lane))
        for stop in eased:
            if stop.probe == grant:
                stop.probe = None
            if settle.outcome is Outcome.ANSWERED and grant > stop.last_grant:
                del self.active[_key(stop.scope, stop.name, stop.breaker)]
        if settle.outcome is Outcome.ANSWERED:
            self.failures.pop(lane.handler, None)
        elif settle.outcome is not Outcome.UNUSED and (
            stop_ := self._stop_for(lane, settle.outcome)
        ):
            _extend(stop_, lane, grant, settle, now)
            stop_.last_grant = last_grant
        if len(self.active) > MOST_STOPS:
            eased.append(self.active.pop(min(self.active, key=self._eviction_order)))
        return eased

    def clear(self) -> None:
        self.active.clear()
        self.failures.clear()

    def _stop_for(self, lane: Lane, outcome: Outcome) -> Stop | None:
        """Find or make the stop that a failure calls for."""
        scope: Scope
        if outcome is Outcome.THROTTLED:
            scope, name = ("account", lane.account) if lane.account else ("provider", "")
        elif outcome is Outcome.ACCOUNT_REJECTED and lane.account:
            scope, name = "account", lane.account
        else:
            scope, name = "handler", lane.handler
        breaker = outcome is not Outcome.THROTTLED
        key = _key(scope, name, breaker)
        if key not in self.active:
            if breaker and lane.need in _SUSPECT:
                return None
            if outcome not in (Outcome.THROTTLED, Outcome.ACCOUNT_REJECTED):
                self.failures[name] = self.failures.get(name, 0) + 1
                if self.failures[name] < TRIP_AFTER:
                    return None
            self.active[key] = Stop(scope, name, breaker)
        return self.active[key]

    def _eviction_order(self, key: str) -> tuple[bool, float]:
        stop = self.active[key]
        return stop.scope != "account", stop.until

    def _covering(self, gate: Gate | Lane) -> Iterator[Stop]:
        if self.active and gate.need is not Need.TRACK:
            for key in (
                _key("handler", gate.handler, True),
                _key("account", gate.account, True),
                _key("account", gate.account, False),
                _key("provider", "", False),
            ):
                if key in self.active:
                    yield self.active[key]


def clipped(reason: str) -> str:
    return reason.encode()[:200].decode(errors="ignore")


def _extend(stop: Stop, lane: Lane, grant: int, settle: Settle, now: float) -> None:
    stop.reason = clipped(settle.reason)
    wait = min(settle.retry_after or 0, _LONGEST_RETRY_AFTER)
    if grant > stop.last_grant:
        unknown = settle.outcome is Outcome.UNKNOWN
        longest = _LONGEST_WAIT_AFTER_UNKNOWN if unknown else _LONGEST_WAIT
        longest = _LONGEST_WAIT_IF_HARMLESS if settle.harmless else longest
        stop.wait = min(max(2 * stop.wait, _FIRST_WAIT), longest)
        wait = wait or stop.wait
    if stop.breaker and lane.need in _SUSPECT:
        stop.suspects_until = max(stop.suspects_until, now + wait)
    else:
        stop.until = max(stop.until, now + wait)


def _key(scope: Scope, name: str, breaker: bool) -> str:
    return f"{'breaker' if breaker else 'throttle'} {scope} {name}"
