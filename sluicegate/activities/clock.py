"""The Temporal server's clock, as far as a worker can know it."""

import math
import time

_DRIFT = 100e-6
"""How fast two clocks are assumed to part, at most."""
_TOLERANCE = 0.05
"""How far the hosts of one cluster are assumed to disagree, at most."""
_TRUSTED_FOR = 60.0
_LAG = 1.0
"""How far `earliest` is assumed to be behind, at most, while there is no `latest` to tell."""


class ServerClock:
    """Brackets the server's time with the local monotonic clock. Wall clocks play no part.

    A time that the server has stamped is past, which gives `earliest`. One that it stamped after
    we asked was then still to come, which gives `latest`.
    """

    def __init__(self) -> None:
        self._low, self._low_at = -math.inf, 0.0
        self._high, self._high_at = math.inf, 0.0
        self.asked_at = -math.inf

    def earliest(self) -> float:
        now = time.monotonic()
        return now + self._low - _DRIFT * (now - self._low_at)

    def latest(self) -> float:
        """Infinity until the server has been asked, and again once that is long ago."""
        now = time.monotonic()
        if now - self.asked_at > _TRUSTED_FOR:
            return math.inf
        return now + self._high + _DRIFT * (now - self._high_at)

    def start_of_wait(self) -> float:
        """A time to count a wait from. `earliest` would cut it short by catching up meanwhile."""
        latest = self.latest()
        return latest if latest < math.inf else self.earliest() + _LAG

    def stamped(self, server_time: float, asked_at: float | None = None) -> None:
        now = time.monotonic()
        if server_time > self.latest() + _TOLERANCE:  # the server's clock leapt, or we slept
            self.asked_at = -math.inf
        if asked_at is not None:
            latest = server_time + now - asked_at
            if latest < self.latest():
                self._high, self._high_at = server_time - asked_at, now
            self.asked_at = asked_at
            if latest < self.earliest() - _TOLERANCE:  # the server's clock was set back
                self._low = -math.inf
        if server_time > self.earliest():
            self._low, self._low_at = server_time - now, now
