"""The circuit breaker: holding tasks back because of what has happened to others.

A stop reaches only as far as its evidence. A failure first stops the tasks of one tenant and
handler. Once those of another fail too, with no success between, it stops all that share the key
or the handler. A task that has failed before is a suspect, and its failures stop only suspects.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple

from sluicegate.admission.messages import Lane, Need, Observed, Outcome, Settle, Symptom
from sluicegate.model.reports import Scope

TRIP_AFTER = 3
MOST_STOPS = 400
"""With more, the stop that matters least is forgotten."""
_MEMORY = 120.0
"""How long after its wait a stop is kept, unless only a success may end it."""
_LONGEST_WAIT_AFTER_UNKNOWN = 600.0
"""A probe with an unknown outcome costs a task, so those are rarer."""
_LONGEST_WAIT_IF_HARMLESS = 4.0
_LONGEST_RETRY_AFTER = 86400.0
_HEAD_START = 0.5
"""Fresh tasks probe first, so that tasks which can never be sent do not keep a stop in force."""
_IDLE = 60.0
"""After this long with no job and no accepted submit, our own load cannot explain a throttle."""
_SUSPECTS = (Need.SUSPECT, Need.RESEND)


class Cause(StrEnum):
    THROTTLED = "throttled"
    KEY_REFUSED = "key_refused"
    DOWN = "down"
    NOT_SENT = "not_sent"
    """Tasks fail before they send, as when a handler's hook is broken."""
    POLLS_REFUSED = "polls_refused"
    JOBS_MISSING = "jobs_missing"


class StopRule(NamedTuple):
    failures: int
    """How many in a row bring a stop into force."""
    first_wait: float
    longest_wait: float
    growth: float
    """What each further failure multiplies the wait by. For suspects it is always 2."""
    then: Literal["all", "probe", "trickle"]
    """Who may go after a wait: everyone, one task until it has an outcome, or one task per wait."""
    of_key: Scope | None = None
    """Set if it is about a key. This is its scope for tasks that have no account."""


RULES = {
    Cause.THROTTLED: StopRule(1, 1, 60, 1.1, "all", of_key="provider"),
    Cause.KEY_REFUSED: StopRule(1, 1, 60, 1.1, "probe", of_key="handler"),
    Cause.DOWN: StopRule(TRIP_AFTER, 1, 60, 2, "probe"),
    Cause.NOT_SENT: StopRule(TRIP_AFTER, 0.25, 2, 2, "trickle"),
    Cause.POLLS_REFUSED: StopRule(1, 5, 60, 2, "trickle", of_key="handler"),
    Cause.JOBS_MISSING: StopRule(TRIP_AFTER, 300, 3600, 2, "trickle"),
}
_BY_POLL = (Cause.POLLS_REFUSED, Cause.JOBS_MISSING)
"""Only a poll ends these, since a provider may go on accepting jobs that can never be read."""
_BY_SUBMIT = tuple(cause for cause in Cause if cause not in _BY_POLL)
_CAUSES = {
    Outcome.THROTTLED: Cause.THROTTLED,
    Outcome.ACCOUNT_REJECTED: Cause.KEY_REFUSED,
    Outcome.SERVER_ERROR: Cause.DOWN,
    Outcome.UNREACHABLE: Cause.DOWN,
    Outcome.UNKNOWN: Cause.DOWN,
    Outcome.NOT_SENT: Cause.NOT_SENT,
}


class Reach(NamedTuple):
    """The tasks that a stop holds back."""

    cause: Cause
    scope: Scope
    name: str
    only: tuple[str, str] | None
    """A tenant and a handler, unless it holds back the whole scope."""
    suspects: bool


@dataclass(slots=True)
class Stop:
    reach: Reach
    since: float
    failures: list[str] = field(default_factory=list)
    """The grants of the first few."""
    failed: list[tuple[str, str]] = field(default_factory=list)
    """The first two tenants and handlers that have had one."""
    reason: str = ""
    wait: float = 0
    until: float = 0
    last_grant: int = -1
    """The last grant made before the latest failure. Answers up to it do not test a recovery."""
    probe: int | None = None
    passed: int = 0
    """How many other tasks of its scope have succeeded since, so that the scope is not at fault."""
    passed_at: float = 0
    blamed: int = 0
    """How many suspects have been told that a further refusal is their own fault."""
    failed_at: float = 0
    asked_until: float = 0
    """The end of the provider's Retry-After, which nothing shortens."""

    @property
    def rule(self) -> StopRule:
        return RULES[self.reach.cause]

    @property
    def in_force(self) -> bool:
        cause, _, _, only, suspects = self.reach
        if suspects and self.passed > self.blamed and self.rule.then == "probe":
            return False  # Others succeed, so these may show whether they are at fault.
        return len(self.failures) >= RULES[cause].failures and bool(only or self.failed[1:])

    @property
    def needs_success(self) -> bool:
        """Whether time alone will not end it."""
        return self.rule.then != "all"

    @property
    def is_lasting(self) -> bool:
        """Whether it is kept until a success, however long that takes."""
        return self.needs_success and not (self.reach.suspects or self.passed)

    def is_old(self, now: float) -> bool:
        idle = self.probe is None and now > max(self.since, self.until) + _MEMORY
        return idle and not self.is_lasting

    def opens(self, need: Need) -> float:
        behind = need in _SUSPECTS and not self.reach.suspects and self.rule.then == "probe"
        return self.until + (_HEAD_START if behind else 0)

    def blocks(self, need: Need, now: float) -> bool:
        return self.in_force and (self.probe is not None or now < self.opens(need))

    def shorten(self, until: float) -> None:
        self.until = max(min(self.until, until), self.asked_until)

    def lengthen(self, longest: float) -> float:
        growth = 2 if self.reach.suspects else self.rule.growth
        self.wait = min(max(growth * self.wait, self.rule.first_wait), longest)
        return self.wait


class Breaker:
    def __init__(self, carried: list[Stop]) -> None:
        self.stops = {stop.reach: stop for stop in carried}
        self.eased = False
        """Something that was held back may go now. The caller clears this."""

    def blocking(self, lane: Lane, now: float, *, wide_only: bool = False) -> Stop | None:
        stops = (s for s in self._covering(lane) if not (wide_only and s.reach.only))
        return max((s for s in stops if s.blocks(lane.need, now)), key=_until, default=None)

    def closes(self, lane: Lane, now: float) -> bool:
        """Whether some tenant's tasks like these are stopped, and no other's are known to pass."""
        tenants = {"", *(only[0] for _, _, _, only, _ in self.stops if only)}
        stops = (
            stop for tenant in tenants for stop in self._covering(lane._replace(tenant=tenant))
        )
        return any(not stop.passed and stop.blocks(lane.need, now) for stop in stops)

    def awaits_success(self, lane: Lane) -> bool:
        """Whether such tasks go only as probes."""
        return any(stop.in_force and stop.needs_success for stop in self._covering(lane))

    def forbids(self, lane: Lane, grant: int) -> bool:
        """Whether a stop has come since this grant was made."""
        return any(stop.in_force and grant <= stop.last_grant for stop in self._covering(lane))

    def next_opening(self, after: float) -> float | None:
        times = (s.opens(need) for s in self.stops.values() for need in (Need.SUBMIT, Need.SUSPECT))
        return min((time for time in times if time > after), default=None)

    def is_probe(self, lane: Lane, grant: int) -> bool:
        return any(stop.probe == grant for stop in self._covering(lane))

    def blame(self, lane: Lane, *, loaded: bool) -> list[Outcome]:
        """For a grant, the refusals that would be its task's own fault, since others are accepted.

        Each accepted task is evidence against one suspect, so a key that lets a last call through
        cannot fail a backlog. `loaded` says that jobs are running, or that a limit has been met.
        """
        outcomes = []
        for stop in self._covering(lane):
            cause, _, _, only, suspects = stop.reach
            idle = not loaded and stop.failed_at >= stop.passed_at + _IDLE
            if not (only and suspects and stop.passed > stop.blamed):
                continue
            if cause is Cause.KEY_REFUSED:
                outcomes.append(Outcome.ACCOUNT_REJECTED)
                stop.blamed += 1
            elif cause is Cause.THROTTLED and stop.passed >= TRIP_AFTER and idle:
                outcomes.append(Outcome.THROTTLED)
                stop.blamed += 1
        return outcomes

    def granted(self, lane: Lane, grant: int, now: float) -> None:
        for stop in self._covering(lane):
            if stop.in_force and stop.rule.then == "probe":
                stop.probe = grant
            elif stop.in_force and stop.rule.then == "trickle":
                stop.until = now + stop.lengthen(stop.rule.longest_wait)

    def settled(self, lane: Lane, grant: int, settle: Settle, last_grant: int, now: float) -> None:
        for stop in self._covering(lane):
            if stop.probe == grant:
                stop.probe, self.eased = None, True
        if settle.outcome is Outcome.ANSWERED:
            sent = 0 if settle.at is None else settle.at - settle.seconds
            disproved = (Cause.DOWN, Cause.NOT_SENT) if settle.rejected else _BY_SUBMIT
            self._succeeded(disproved, lane, grant, sent, now)
        elif cause := _CAUSES.get(settle.outcome):
            self._failed(cause, lane, grant, settle, last_grant, now)

    def observed(self, seen: Observed, now: float) -> None:
        lane, reason = Lane(seen.tenant, seen.account, seen.handler), seen.reason
        if seen.symptom is Symptom.SHOWN:
            self._succeeded(_BY_POLL, lane, 0, now, now)
        elif seen.symptom is Symptom.KEY_REFUSED:
            self._failed(Cause.POLLS_REFUSED, lane, 0, Settle(seen.grant, reason=reason), -1, now)
        elif seen.symptom is Symptom.NEVER_SHOWN:
            reason = f"its configuration is probably wrong: {reason}"
            self._failed(Cause.JOBS_MISSING, lane, 0, Settle(seen.grant, reason=reason), -1, now)

    @property
    def awaits_polls(self) -> bool:
        return any(reach.cause in _BY_POLL for reach in self.stops)

    @property
    def remembers_throttle(self) -> bool:
        return any(reach.cause is Cause.THROTTLED for reach in self.stops)

    def probe_now(self, now: float) -> None:
        """A worker has started, perhaps with the key or the configuration fixed."""
        for stop in self.stops.values():
            if stop.reach.cause in _BY_POLL:
                stop.shorten(now)

    def forget_old(self, now: float) -> None:
        for reach, stop in list(self.stops.items()):
            if stop.is_old(now):
                del self.stops[reach]
                self.eased = True

    def _succeeded(
        self, causes: Iterable[Cause], lane: Lane, grant: int, sent: float, now: float
    ) -> None:
        """Take in a request that has met none of these causes."""
        own = {stop.reach for stop in self._covering(lane)}
        scopes = {_wide(cause, lane)[:3] for cause in causes} if self.stops else set()
        for reach, stop in list(self.stops.items()):
            if reach[:3] not in scopes:
                continue
            if reach in own and (grant > stop.last_grant or not stop.in_force):
                del self.stops[reach]
            elif sent >= stop.since:
                if reach not in own and not stop.passed and stop.rule.then == "probe":
                    stop.shorten(now)  # The whole scope may just have recovered.
                stop.passed, stop.passed_at = stop.passed + 1, now
            self.eased = True

    def _failed(
        self, cause: Cause, lane: Lane, grant: int, settle: Settle, last_grant: int, now: float
    ) -> None:
        suspect = lane.need in _SUSPECTS or cause is Cause.NOT_SENT
        stopped = (s for s in self._covering(lane) if s.in_force and s.reach.cause is cause)
        if cause is Cause.DOWN and lane.need is Need.RESEND and not any(stopped):
            return  # Its first failure has counted, and the rest may be its own.
        wide, own = _wide(cause, lane)._replace(suspects=suspect), (lane.tenant, lane.handler)
        narrow = self._stop(wide._replace(only=own), settle, now)
        for stop in (narrow,) if narrow.passed else (narrow, self._stop(wide, settle, now)):
            if own not in stop.failed and len(stop.failed) < 2:
                stop.failed.append(own)
            _extend(stop, grant, settle, now)
            if stop.rule.then != "trickle":
                stop.last_grant = last_grant
        if not suspect and cause in (Cause.THROTTLED, Cause.KEY_REFUSED):
            # The task is a suspect from now on. Suspects keep their places, and so wait no longer.
            suspects = self._stop(narrow.reach._replace(suspects=True), settle, now)
            if cause is Cause.THROTTLED and suspects.until > narrow.until:
                suspects.shorten(narrow.until)
                suspects.wait, self.eased = 0, True
            if len(narrow.failures) >= TRIP_AFTER:
                suspects.passed, suspects.blamed, suspects.since = 0, 0, now
        while len(self.stops) > MOST_STOPS:
            del self.stops[min(self.stops.values(), key=_importance).reach]
            self.eased = True

    def _stop(self, reach: Reach, settle: Settle, now: float) -> Stop:
        return self.stops.setdefault(reach, Stop(reach, since=min(settle.at or now, now)))

    def _covering(self, lane: Lane) -> Iterator[Stop]:
        if not self.stops or lane.need is Need.TRACK:
            return
        for cause in Cause:
            scope = _wide(cause, lane)[:3]
            for only in (None, (lane.tenant, lane.handler)):
                for suspects in (False, True) if lane.need in _SUSPECTS else (False,):
                    if stop := self.stops.get(Reach(*scope, only, suspects)):
                        yield stop


def clipped(reason: str) -> str:
    return reason.encode()[:200].decode(errors="ignore")


def _wide(cause: Cause, lane: Lane) -> Reach:
    of_key = RULES[cause].of_key
    if of_key and lane.account:
        return Reach(cause, "account", lane.account, None, False)
    if of_key == "provider":
        return Reach(cause, "provider", "", None, False)
    return Reach(cause, "handler", lane.handler, None, False)


def _extend(stop: Stop, grant: int, settle: Settle, now: float) -> None:
    """Count a failure. Those of one burst lengthen the wait only once."""
    stop.reason, stop.failed_at = clipped(settle.reason), now
    if settle.grant not in stop.failures and len(stop.failures) < TRIP_AFTER:
        stop.failures.append(settle.grant)
    wait, longest = min(settle.retry_after or 0, _LONGEST_RETRY_AFTER), stop.rule.longest_wait
    stop.asked_until = max(stop.asked_until, now + wait)
    if stop.rule.then == "trickle":
        is_new = not stop.wait
    else:
        is_new = grant > stop.last_grant or not stop.wait
        longest = _LONGEST_WAIT_AFTER_UNKNOWN if settle.outcome is Outcome.UNKNOWN else longest
        longest = _LONGEST_WAIT_IF_HARMLESS if settle.harmless else longest
    if is_new and stop.in_force:
        usual = stop.lengthen(longest)
        wait = wait or usual
    stop.until = max(stop.until, now + wait)


def _until(stop: Stop) -> float:
    return stop.until


def _importance(stop: Stop) -> tuple[bool, bool, bool, float]:
    return stop.in_force, stop.reach.only is None, stop.reach.scope != "account", stop.until
