"""How long to wait before trying again, and how often to."""

MOST_RESENDS = 10
MOST_SERVER_ERRORS = 5
"""After which a call is sent again. The next one fails it."""
SUSPECT_AFTER = 6
"""Setbacks after which a call may itself be the cause."""


def backoff(failures: int, *, first: float = 1, longest: float = 60) -> float:
    """Seconds to wait after this many earlier failures in a row. The wait doubles with each."""
    return min(first * 2.0 ** min(failures, 30), longest)
