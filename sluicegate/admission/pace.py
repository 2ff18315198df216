"""The gaps between an owner's requests, and what the provider's refusals reveal about them.

A rate for each second is always spread over its second. Once a burst has been refused, any short
rate is kept in even gaps. Refusals that go on show a limit that nobody has stated. The pace then
drops to what was accepted, and rises again: slowly near that, and faster the longer all is well.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sluicegate.model.limits import Limit

_SPREAD = 0.9
"""Spacing a little closer than the limit lets a late send delay no other token."""
LONGEST_EVEN_WINDOW = 60
_SLACK_IN_WINDOW = 0.3
"""The longest that evenly spread bundles leave a window full, and so keep others waiting."""
_EVEN_FOR = 3600.0
_CUT = 0.9
_DEEP_CUT = 0.7
_DOUBLES_IN = 30.0
_FOUND_FOR = 300.0
_FIRST_PER_SECOND = 2.0
_LONGEST_ROUND = 60.0
"""Refusals that are further apart than this show no pace."""
LATELY = 60.0
"""A handler that had an answer within this time is in use."""
_SHORTEST_ROUND = 0.1


@dataclass
class Round:
    """The requests since the provider last began to refuse."""

    began: float
    after_grant: int
    first_start: float = 0
    requests: float = 0


@dataclass
class Pace:
    last_start: float = 0
    """Of the latest grant that was used."""
    last_calls: float = 1
    even_until: float = 0
    found: float = 0
    """Requests a second, as refusals have shown it."""
    found_at: float = 0
    is_start: bool = False
    """`found` is only a gentle start, until a reply states the limit. It doubles in a second."""
    round: Round | None = None
    retry_accepted_at: float = 0
    """When a refused task last got through, which shows that a limit was at fault."""
    refused_at: float = 0
    """When its handler was last refused, whichever owner's pace that has slowed."""

    @classmethod
    def gentle_start(cls, now: float) -> "Pace":
        return cls(found=_FIRST_PER_SECOND, found_at=now, is_start=True)

    def per_second(self, now: float) -> float:
        """The pace that was found, as it has risen since. It is 0 if there is none."""
        age = now - self.found_at
        return (
            self.found * (1 + (age / (1 if self.is_start else _DOUBLES_IN)) ** 2)
            if age < _FOUND_FOR
            else 0
        )

    def is_idle(self, now: float) -> bool:
        return now > max(self.even_until, max(self.last_start, self.found_at) + _FOUND_FOR)

    def has_met_limit(self, now: float) -> bool:
        return now < self.retry_accepted_at + _EVEN_FOR

    def sent(self, grant: int, start: float, calls: float) -> None:
        if start >= self.last_start:
            self.last_start, self.last_calls = start, calls
        if (round := self.round) and grant > round.after_grant:
            round.first_start = min(round.first_start or start, start)
            round.requests += calls

    def burst_refused(self, now: float) -> None:
        self.even_until = now + _EVEN_FOR

    def refused(self, grant: int, start: float, last_grant: int, now: float) -> None:
        round = self.round
        if round and grant <= round.after_grant:
            return
        if (
            round
            and self.retry_accepted_at >= round.began
            and now < round.first_start + _LONGEST_ROUND
        ):
            accepted = max(round.requests - 1, 1) / max(start - round.first_start, _SHORTEST_ROUND)
            # If only the first request got through, the pace may be many times too fast.
            cut = _CUT if round.requests > 2 else _DEEP_CUT
            self.found, self.found_at = min(accepted, cut * self.per_second(now) or accepted), now
            self.is_start = False
        self.round = Round(now, last_grant)

    def forget_found(self) -> None:
        """Nothing waits, so what is sent from now on shows the demand and not the limit."""
        self.found, self.round = self.found if self.is_start else 0, None


def spread_gap(rate: Sequence[Limit]) -> float:
    """The gap that spreads a rate for each second over its second."""
    short = (limit for limit in rate if limit.seconds <= 1)
    return max((_SPREAD * each.seconds / max(int(each.amount), 1) for each in short), default=0)


def bundle_gap(rate: Sequence[Limit]) -> float:
    """The gap that spreads a bundle's calls over any short window, so that it never fills early."""
    short = (each for each in rate if each.seconds <= LONGEST_EVEN_WINDOW and each.amount)
    spans = ((max(_SPREAD * w.seconds, w.seconds - _SLACK_IN_WINDOW), w.amount) for w in short)
    return max((seconds / float(amount) for seconds, amount in spans), default=0)


def even_gap(rate: Sequence[Limit]) -> float:
    """The gap at which a provider enforces its rate, if it allows no burst. 0 for a long window."""
    shortest = min(rate, key=lambda limit: limit.seconds, default=None)
    if shortest is None or shortest.seconds > LONGEST_EVEN_WINDOW or not shortest.amount:
        return 0
    return shortest.seconds / float(shortest.amount)
