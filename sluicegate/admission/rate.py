"""Sliding rate windows, counted where it matters: at the provider.

A grant takes a token, and the token returns one window after its request must have arrived. Of
any N + 1 requests, the last to be granted therefore starts a whole window after another has
arrived, however late or bunched the sends are. The same holds for amounts of any unit.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import pairwise

from sluicegate.model.limits import Limit

_MEMORY = 86400
"""Sends are remembered this long at least, so that a new window counts them."""
_EXACT_SENDS = 2500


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

    def take_back(self, at: float, amount: Decimal) -> None:
        """Lessen what arrived at this time, unless that has been merged or forgotten."""
        first = bisect_left(self.times, at)
        least = self._total(first)
        if back := min(amount, self._total(bisect_right(self.times, at)) - least):
            self.totals[first:] = [max(least, total - back) for total in self.totals[first:]]

    def earliest(self, rate: Limit, out: int | Decimal, amount: int | Decimal = 1) -> float:
        """When `amount` is free, with `out` unreported. Infinity if a report must come first."""
        if out + amount > rate.amount:
            return math.inf
        excess = self._total(len(self.times)) + out + amount - rate.amount
        return self.times[bisect_left(self.totals, excess)] + rate.seconds if excess > 0 else 0

    def compact(self, longest_window: float, now: float) -> None:
        """Merge old sends into the latest of their neighbours, by at most 1/64 of their age."""

        def bucket(at: float) -> Hashable:
            width = 2.0 ** (math.frexp(max(now - at, 1.0))[1] - 7)
            return width, at // width

        if len(self.times) >= _EXACT_SENDS:
            self._merge(now - max(_MEMORY, longest_window), bucket)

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
