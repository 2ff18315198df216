"""Budgets as people write them, and the calendar periods that they count in."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, tzinfo
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple, TypeVar, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from sluicegate.model.errors import BadInput
from sluicegate.model.units import UNIT_SECONDS, Window, is_typed, read_rule, split_rules
from sluicegate.model.usage import TASKS, format_amount

Span = Literal["hour", "day", "week", "month"]

QUARTER = 900
"""Every period of every time zone begins on a quarter of an hour, so usage is dated by those."""

_SPANS: dict[str, Span] = {
    name: span
    for span in get_args(Span)
    for name in (span, *UNIT_SECONDS)
    if UNIT_SECONDS.get(name) == UNIT_SECONDS.get(span)
}
"""Each way to write a period."""
_MOST_BUDGETS = 8


class Budget(NamedTuple):
    """At most `limit` of a unit in each calendar period."""

    limit: Decimal
    span: Span
    unit: str = TASKS

    def __str__(self) -> str:
        return f"{format_amount(self.limit)} {self.unit}/{self.span}"


R = TypeVar("R", Window, Budget)


class Period(NamedTuple):
    name: str
    """By the calendar, so that a change of time zone does not begin the count again."""
    start: float
    end: float


def lay_over(new: tuple[R, ...], old: Iterable[R] | None) -> tuple[R, ...]:
    """New rates or budgets, and those of the old that have another unit or span."""
    kept = [rule for rule in old or () if all(rule[1:] != each[1:] for each in new)]
    return new + tuple(kept)


def parse_budget(value: object, *, typed: bool = False) -> tuple[Budget, ...]:
    """Return the budgets in "50 pages/month, 20 usd/day", or in a list of such. "none" has none.

    "900/week" counts tasks, unless a person `typed` it in a command or a form: they may have meant
    the unit of the budget that it replaces.
    """
    rules = split_rules(value)
    if len(rules) > _MOST_BUDGETS:
        raise BadInput(f"at most {_MOST_BUDGETS} budgets can be listed")
    if len(rules) == 1 and isinstance(rules[0], str) and rules[0].lower() == "none":
        return ()
    return tuple(rule if isinstance(rule, Budget) else _parse_one(rule, typed) for rule in rules)


def _parse_one(value: object, typed: bool) -> Budget:
    if not ((rule := read_rule(value)) and (span := _SPANS.get(rule[2].lower()))):
        raise BadInput(
            f'{value!r:.60} is not a budget; write an amount, a unit and "/hour", "/day", "/week" '
            'or "/month", such as "50 pages/month"'
        )
    limit, unit, _ = rule
    budget = Budget(limit, span, unit or TASKS)
    if typed and not unit:
        raise BadInput(f'{value!r:.60} needs a unit; write "{budget}", or name another unit')
    return budget


def parse_timezone(name: str) -> str:
    try:
        if name == "localtime":  # workers would each read their own
            raise ValueError
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise BadInput(
            f'{name!r:.60} is not a time zone; write one such as "America/Los_Angeles"'
        ) from None
    return name


def zone_of(timezone: str | None) -> tzinfo:
    return ZoneInfo(timezone) if timezone else UTC


def quarter_of(time: float) -> int:
    """The start of the quarter of an hour that a time lies in."""
    return int(time // QUARTER) * QUARTER


@lru_cache(maxsize=1024)
def period_of(span: Span, timezone: str | None, quarter: int) -> Period:
    """A week begins on Monday. A day has 23 or 25 hours when the clocks change."""
    local = datetime.fromtimestamp(quarter, zone_of(timezone))
    if span == "hour":
        start = quarter - local.minute * 60
        return Period(f"hour {start // 3600}", start, start + 3600)
    first = local.replace(hour=0, minute=0, fold=0)
    if span == "month":
        first = first.replace(day=1)
        following = (first + timedelta(days=31)).replace(day=1)
    else:
        first -= timedelta(days=first.weekday() if span == "week" else 0)
        following = first + timedelta(days=7 if span == "week" else 1)
    return Period(f"{span} {first:%Y-%m-%d}", first.timestamp(), following.timestamp())


def _budgets(value: object, info: ValidationInfo) -> tuple[Budget, ...]:
    return parse_budget(value, typed=is_typed(info))


Budgets = Annotated[
    tuple[Budget, ...], BeforeValidator(_budgets, json_schema_input_type=str | list[str])
]
Timezone = Annotated[str, AfterValidator(parse_timezone)]
OverBudget = Literal["fail", "wait"]
