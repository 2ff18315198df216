"""The token buckets with which a simulated model limits one key."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from sluicegate.model.limits import Limit, Limits


@dataclass
class Bucket:
    """Holds one window's worth of a unit, and refills evenly."""

    unit: str
    size: float
    refill: float
    """A second."""
    shared: float
    """What another program takes a second, as far as there is any."""
    used: float

    @property
    def per_minute(self) -> int:
        return round(self.refill * 60)

    @property
    def remaining(self) -> int:
        """Of the minute's amount, which is what vendors state however they enforce it."""
        return max(0, int(self.per_minute - self.used))

    def wait_for(self, amount: float) -> float:
        """The seconds until there is room. More than it holds needs a full bucket."""
        return max(0, self.used + min(amount, self.size) - self.size) / self.refill


class Buckets:
    def __init__(self) -> None:
        self.stated: list[Bucket] = []
        self.hidden: list[Bucket] = []
        self._at = time.monotonic()

    def refill(self) -> None:
        elapsed, self._at = (now := time.monotonic()) - self._at, now
        for bucket in (*self.stated, *self.hidden):
            used = bucket.used + (bucket.shared - bucket.refill) * elapsed
            bucket.used = max(0, min(used, max(bucket.used, bucket.size)))

    def resize(self, stated: Limits, hidden: Limits, shared: Limits) -> None:
        """Take these limits from now on. What has been used stays used."""
        self.refill()
        taken = {limit.unit: _per_second(limit) for limit in shared}

        def resized(old: list[Bucket], limits: Limits) -> list[Bucket]:
            used = {bucket.unit: bucket.used for bucket in old}
            return [
                Bucket(
                    limit.unit,
                    size=float(limit.amount),
                    refill=_per_second(limit),
                    shared=taken.get(limit.unit, 0),
                    used=used.get(limit.unit, 0),
                )
                for limit in limits
            ]

        self.stated, self.hidden = resized(self.stated, stated), resized(self.hidden, hidden)

    def blocking(self, cost: Mapping[str, int]) -> Bucket | None:
        """The bucket that lacks room for longest, if any does."""
        full = [b for b in (*self.stated, *self.hidden) if b.wait_for(cost[b.unit])]
        return max(full, key=lambda bucket: bucket.wait_for(cost[bucket.unit]), default=None)

    def take(self, cost: Mapping[str, int]) -> None:
        for bucket in (*self.stated, *self.hidden):
            bucket.used += cost[bucket.unit]


def _per_second(limit: Limit) -> float:
    return float(limit.amount) / limit.seconds
