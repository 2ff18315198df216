"""What polls have shown to be wrong: the stops that they cause, and the jobs in trouble.

These stops differ from the circuit breaker's in what ends them. A provider may go on accepting
submits whose jobs can never be read, so only a job that a poll has shown is a sign of recovery.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sluicegate.admission.breaker import MOST_STOPS, TRIP_AFTER, Scope, Stop, clipped
from sluicegate.admission.fair_queue import Gate
from sluicegate.admission.messages import Lane, Need, Observed, Symptom
from sluicegate.model.backoff import backoff

_MOST_PROBLEMS = 20
_KEY_WAITS = {"first": 5.0, "longest": 60.0}
_MISSING_WAITS = {"first": 300.0, "longest": 3600.0}
"""Each probe may buy a job that is lost as well, so these are rare."""


@dataclass(slots=True)
class _Held:
    stop: Stop
    missing: bool
    probes: int = 0

    def wait(self, now: float) -> None:
        waits = _MISSING_WAITS if self.missing else _KEY_WAITS
        self.stop.until = now + backoff(self.probes, **waits)


@dataclass
class Symptoms:
    held: dict[str, _Held] = field(default_factory=dict)
    missing: dict[str, list[str]] = field(default_factory=dict)
    """By handler, the grants whose jobs were never shown, since one last was."""
    problems: dict[str, str] = field(default_factory=dict)
    """By grant, what the polls of its job keep running into."""

    @property
    def stops(self) -> list[Stop]:
        return [held.stop for held in self.held.values()]

    def blocking(self, gate: Gate | Lane, now: float) -> Stop | None:
        return next((held.stop for held in self._covering(gate) if now < held.stop.until), None)

    def next_opening(self, after: float) -> float | None:
        return min((stop.until for stop in self.stops if stop.until > after), default=None)

    def granted(self, lane: Lane, now: float) -> None:
        """One task may try, and then the wait begins again."""
        for held in self._covering(lane):
            held.probes += 1
            held.wait(now)

    def observe(self, seen: Observed, now: float, *, holds_slot: bool) -> bool:
        """Take in what a poll has seen. True if that has ended a stop."""
        self.problems.pop(seen.grant, None)
        if seen.reason and holds_slot and len(self.problems) < _MOST_PROBLEMS:
            self.problems[seen.grant] = clipped(seen.reason)
        match seen.symptom:
            case Symptom.SHOWN:
                self.missing.pop(seen.handler, None)
                keys = f"handler {seen.handler}", f"account {seen.account}"
                return any([self.held.pop(key, None) for key in keys])  # noqa: C419 (pop both)
            case Symptom.KEY_REFUSED:
                scope: Scope = "account" if seen.account else "handler"
                self._hold(scope, seen.account or seen.handler, seen.reason, now, missing=False)
            case Symptom.NEVER_SHOWN:
                grants = self.missing.setdefault(seen.handler, [])
                if seen.grant not in grants and len(grants) < TRIP_AFTER:
                    grants.append(seen.grant)
                if len(grants) == TRIP_AFTER:
                    reason = f"its configuration is probably wrong: {seen.reason}"
                    self._hold("handler", seen.handler, reason, now, missing=True)
        return False

    def probe_now(self, now: float) -> None:
        """A worker has started, perhaps with the key or the configuration fixed."""
        for stop in self.stops:
            stop.until = min(stop.until, now)

    def clear(self) -> None:
        self.held.clear()
        self.missing.clear()

    def _hold(self, scope: Scope, name: str, reason: str, now: float, *, missing: bool) -> None:
        key = f"{scope} {name}"
        if key not in self.held and len(self.held) < MOST_STOPS:
            self.held[key] = _Held(Stop(scope, name, True, clipped(reason)), missing)
            self.held[key].wait(now)

    def _covering(self, gate: Gate | Lane) -> Iterator[_Held]:
        if self.held and gate.need is not Need.TRACK:
            for key in (f"handler {gate.handler}", f"account {gate.account}"):
                if key in self.held:
                    yield self.held[key]
