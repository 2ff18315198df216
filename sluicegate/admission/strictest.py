"""What is in force while workers' files differ: the strictest value of each limit."""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

from sluicegate.admission.messages import Limits
from sluicegate.model.units import Window

N = TypeVar("N", int, float)


def strictest_limits(files: Collection[Limits]) -> Limits:
    windows = dict.fromkeys(window for file in files for window in file.rate)
    holds = (file.unknown_hold for file in files if file.unknown_hold is not None)
    return Limits(
        rate=tuple(w for w in windows if not any(_tighter(other, w) for other in windows)),
        concurrency=_least(file.concurrency for file in files),
        accounts=least_by_name([file.accounts for file in files]),
        unknown_hold=max(holds, default=None),
        max_waiting=_least(file.max_waiting for file in files),
    )


def least_by_name(tables: Collection[Mapping[str, N]]) -> dict[str, N]:
    """A table that lacks a name gives it the value of "*", or else no limit."""
    names = dict.fromkeys(name for table in tables for name in table)
    return {
        name: min(t[name] if name in t else t["*"] for t in tables if name in t or "*" in t)
        for name in names
    }


def differ(files: Mapping[str, object]) -> bool:
    first = next(iter(files.values()), None)
    return any(file != first for file in files.values())


def _least(limits: Iterable[int | None]) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _tighter(one: Window, other: Window) -> bool:
    return one.seconds == other.seconds and one.limit < other.limit
