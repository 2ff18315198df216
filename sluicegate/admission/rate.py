"""Sliding rate windows, counted where it matters: at the provider.

A grant takes a token, and the token returns one window after its request must have arrived. Of
any N + 1 requests, the last to be granted therefore starts a whole window after another has
arrived, however late or bunched the sends are.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from sluicegate.model.units import Window

_MEMORY = 86400
"""Sends are remembered this long at least, so that a new window counts them."""
_EXACT_SENDS = 2500
_PACE = 0.9
"""Spacing a little closer than the limit lets a late send delay no other token."""


@dataclass
class Sends:
    """When requests had arrived by, oldest first."""

    times: list[float] = field(default_factory=list)
    totals: list[int] = field(default_factory=list)
    """How many had arrived by the time at the same index."""

    def add(self, at: float) -> None:
        index = bisect_right(self.times, at)
        self.times.insert(index, at)
        self.totals.insert(index, self._total(index))
        for later in range(index, len(self.totals)):
            self.totals[later] += 1

    def since(self, start: float) -> int:
        return self._total(len(self.times)) - self._total(bisect_right(self.times, start))

    def earliest(self, rate: Sequence[Window], out: int) -> float:
        """When a token is free, with `out` taken and unreported. Infinity if a report must come."""
        start = 0.0
        for limit, seconds, _ in rate:
            if out >= limit:
                return math.inf
            oldest = self._total(len(self.times)) - (limit - out) + 1
            if oldest > 0:
                start = max(start, self.times[bisect_left(self.totals, oldest)] + seconds)
        return start

    def compact(self, rate: Sequence[Window], now: float) -> None:
        """Merge old sends into the latest of their neighbours, by at most 1/64 of their age."""
        if len(self.times) < _EXACT_SENDS:
            return
        first = bisect_left(self.times, now - max([_MEMORY, *(w.seconds for w in rate)]))
        forgotten = self._total(first)
        buckets = {}
        for at, total in zip(self.times[first:], self.totals[first:], strict=True):
            width = 2.0 ** (math.frexp(max(now - at, 1.0))[1] - 7)
            buckets[width, at // width] = at, total - forgotten
        self.times = [at for at, _ in buckets.values()]
        self.totals = [total for _, total in buckets.values()]

    def _total(self, entries: int) -> int:
        return self.totals[entries - 1] if entries else 0


def spacing(rate: Sequence[Window]) -> float:
    """The least time between two sends, which spreads a per-second rate over its second."""
    return max(
        (_PACE * w.seconds / max(int(w.limit), 1) for w in rate if w.seconds <= 1), default=0
    )
