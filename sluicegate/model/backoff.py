"""How long to wait before trying again."""


def backoff(failures: int, *, first: float = 1, longest: float = 60) -> float:
    """Seconds to wait after this many earlier failures in a row. The wait doubles with each."""
    return min(first * 2.0 ** min(failures, 30), longest)
