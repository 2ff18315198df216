"""Sliding rate windows, counted where it matters: at the provider.

A grant takes a token, and the token returns one window after its request must have arrived. Of
any N + 1 requests, the last to be granted therefore starts a whole window after another has
arrived, however late or bunched the sends are. The same holds for amounts of any unit.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import pairwise

from sluicegate.model.units import Window

_MEMORY = 86400
"""Sends are remembered this long at least, so that a new window counts them."""
_EXACT_SENDS = 2500
_LONGEST_EVEN = 60
_PACE = 0.9
"""Spacing a little closer than the limit lets a late send delay no other token."""


@dataclass
class Sends:
    """When requests had arrived by, oldest first."""

    times: list[float] = field(default_factory=list)
    totals: list[int | Decimal] = field(default_factory=list)
    """How much had arrived by the time at the same index."""

    def add(self, at: float, amount: int | Decimal = 1) -> None:
        index = bisect_right(self.times, at)
        self.times.insert(index, at)
        self.totals.insert(index, self._total(index))
        for later in range(index, len(self.totals)):
            self.totals[later] += amount

    def since(self, start: float) -> int | Decimal:
        return self._total(len(self.times)) - self._total(bisect_right(self.times, start))

    def histogram(self, now: float, width: float, bins: int) -> list[int]:
        """How many arrived in each `width` up to now, oldest first."""

        def total(at: float) -> int:
            index = bisect_right(self.times, at)
            before = int(self._total(index))
            if index == len(self.times):
                return before
            # The next entry may stand for merged sends, which are spread over its bucket again.
            end = self.times[index]
            start = max(end - (now - end) / 32, self.times[index - 1] if index else 0)
            share = (at - start) / (end - start) if at > start else 0
            return before + int(share * int(self.totals[index] - before))

        totals = [total(now - width * back) for back in range(bins, -1, -1)]
        return [later - earlier for earlier, later in pairwise(totals)]

    def earliest(
        self, rate: Sequence[Window], out: int | Decimal, amount: int | Decimal = 1
    ) -> float:
        """When `amount` is free, with `out` unreported. Infinity if a report must come first."""
        start = 0.0
        for limit, seconds, _ in rate:
            if out + amount > limit:
                return math.inf
            if (excess := self._total(len(self.times)) + out + amount - limit) > 0:
                start = max(start, self.times[bisect_left(self.totals, excess)] + seconds)
        return start

    def compact(self, rate: Sequence[Window], now: float) -> None:
        """Merge old sends into the latest of their neighbours, by at most 1/64 of their age."""

        def bucket(at: float) -> Hashable:
            width = 2.0 ** (math.frexp(max(now - at, 1.0))[1] - 7)
            return width, at // width

        if len(self.times) >= _EXACT_SENDS:
            self._merge(now - max([_MEMORY, *(w.seconds for w in rate)]), bucket)

    def coarsen(self, since: float, width: float) -> None:
        """Forget what came before `since`, and keep one send for each `width` of the rest."""
        self._merge(since, lambda at: at // width)

    def _merge(self, since: float, bucket: Callable[[float], Hashable]) -> None:
        first = bisect_left(self.times, since)
        forgotten = self._total(first)
        sends = zip(self.times[first:], self.totals[first:], strict=True)
        buckets = {bucket(at): (at, total - forgotten) for at, total in sends}
        self.times = [at for at, _ in buckets.values()]
        self.totals = [total for _, total in buckets.values()]

    def _total(self, entries: int) -> int | Decimal:
        return self.totals[entries - 1] if entries else 0


def spacing(rate: Sequence[Window]) -> float:
    """The least time between two sends, which spreads a per-second rate over its second."""
    return max(
        (_PACE * w.seconds / max(int(w.limit), 1) for w in rate if w.seconds <= 1), default=0
    )


def even_gap(rate: Sequence[Window]) -> float:
    """The gap at which a provider enforces its rate, if it allows no burst. 0 for a long window."""
    shortest = min(rate, key=lambda window: window.seconds, default=None)
    if shortest is None or shortest.seconds > _LONGEST_EVEN or not shortest.limit:
        return 0
    return shortest.seconds / int(shortest.limit)
