"""What refusals have shown about how large bundles may be, and how many may wait."""

import math
import time

from sluicegate.batch.feed import Owner
from sluicegate.model.backoff import backoff


class Room:
    def __init__(self) -> None:
        self._sizes: dict[Owner, float] = {}
        self._batches = math.inf
        self._refusals = 0
        """For a full line or queue, in a row."""
        self._opens = 0.0

    def size(self, owner: Owner) -> float:
        return self._sizes.get(owner, math.inf)

    def takes(self, open_batches: int) -> bool:
        return open_batches < self._batches and time.monotonic() >= self._opens

    def too_large(self, owner: Owner, calls: int) -> None:
        self._sizes[owner] = min(self.size(owner), max(1, calls // 2))

    def queue_full(self, owner: Owner, calls: int, other_batches: int) -> None:
        """Wait for one of ours to end. With none, this one was too large, or others fill it."""
        self._batches = max(1, other_batches)
        if not other_batches:
            self.too_large(owner, calls)
            self.back_off()

    def back_off(self) -> None:
        if (now := time.monotonic()) >= self._opens:
            self._opens = now + backoff(self._refusals)
            self._refusals += 1

    def went_through(self, owner: Owner) -> None:
        """Try a little more, since what was in the way may have gone."""
        self._batches, self._refusals = self._batches + 0.5, 0
        self._sizes[owner] = 2 * self.size(owner)
