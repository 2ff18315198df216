"""What is in force while workers' files differ: the strictest value of each limit."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from sluicegate.admission.messages import Limits
from sluicegate.model.budgets import R

T = TypeVar("T")


def strictest_limits(files: Collection[Limits]) -> Limits:
    holds = (file.unknown_hold for file in files if file.unknown_hold is not None)
    pools = [file.pool for file in files if file.pool is not None]
    return Limits(
        rate=tightest([file.rate for file in files]),
        concurrency=_least(file.concurrency for file in files),
        accounts=by_name([file.accounts for file in files], min),
        unknown_hold=max(holds, default=None),
        max_waiting=_least(file.max_waiting for file in files),
        budget=tightest([file.budget for file in files]),
        account_rates=by_name([file.account_rates for file in files], tightest),
        account_budgets=by_name([file.account_budgets for file in files], tightest),
        # Any worker may be handed the submit, so it must have the account's key.
        pool=tuple(a for a in pools[0] if all(a in pool for pool in pools)) if pools else None,
        timezone=min((file.timezone for file in files if file.timezone), default=None),
    )


def tightest(lists: Iterable[tuple[R, ...]]) -> tuple[R, ...]:
    """Every rule of every list, but for those that another with its span and unit makes idle."""
    rules = dict.fromkeys(rule for each in lists for rule in each)
    return tuple(r for r in rules if not any(o[1:] == r[1:] and o.limit < r.limit for o in rules))


def by_name(tables: Collection[Mapping[str, T]], choose: Callable[[list[T]], T]) -> dict[str, T]:
    """A table that lacks a name gives it the value of "*", or else no limit."""
    names = dict.fromkeys(name for table in tables for name in table)
    return {
        name: choose([t[name] if name in t else t["*"] for t in tables if name in t or "*" in t])
        for name in names
    }


def differ(files: Mapping[str, object]) -> bool:
    first = next(iter(files.values()), None)
    return any(file != first for file in files.values())


def _least(limits: Iterable[int | None]) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)
