"""The calendar periods that budgets count in."""

from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import Annotated, Literal, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator

from sluicegate.model.errors import BadInput

Span = Literal["hour", "day", "week", "month"]

QUARTER = 900
"""Every period of every time zone begins on a quarter of an hour, so usage is dated by those."""


class Period(NamedTuple):
    name: str
    """By the calendar, so that a change of time zone does not begin the count again."""
    start: float
    end: float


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


Timezone = Annotated[str, AfterValidator(parse_timezone)]
