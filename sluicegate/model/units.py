"""Durations and rates as people write them."""

import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator

from sluicegate.model.arrays import extended
from sluicegate.model.errors import BadInput
from sluicegate.model.usage import TASKS, format_amount, parse_amount, parse_unit

DurationLike = str | float | timedelta

_UNITS = {
    "ms": 0.001,
    "s": 1,
    "m": 60,
    "min": 60,
    "h": 3600,
    "hour": 3600,
    "d": 86400,
    "day": 86400,
}
_DURATION = re.compile(rf"(\d+(?:\.\d+)?)\s*({'|'.join(_UNITS)})?")
_WINDOW = re.compile(r"\s*([\d.]+)\s*([^\s/\d.][^\s/]*)?\s*/\s*(\S+)\s*")
LONGEST = 3650 * 86400


def parse_duration(value: object) -> float:
    """Return the seconds in "500ms", "30s", "5m", "2h", "1d", a number or a timedelta."""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and (match := _DURATION.fullmatch(value.strip())):
        seconds = float(match[1]) * _UNITS[match[2] or "s"]
    else:
        raise BadInput(f'{value!r} is not a duration; write "500ms", "30s", "5m", "2h" or "1d"')
    if not 0 <= seconds <= LONGEST:
        raise BadInput(f"a duration must be between 0 and 3650 days, not {value!r}")
    return float(seconds)


def format_duration(seconds: float) -> str:
    """Round to what a person would say: "45s", "3m 20s", "2d 4h"."""
    whole = round(seconds)
    for large, small in (("d", "h"), ("h", "m"), ("m", "s")):
        count, rest = divmod(whole, int(_UNITS[large]))
        if count:
            parts = int(rest // _UNITS[small])
            return f"{count}{large} {parts}{small}" if parts else f"{count}{large}"
    return f"{whole}s" if seconds >= 10 else f"{seconds:.2g}s"


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def utc(seconds: float) -> datetime:
    """The moment that lies this many seconds after the start of 1970."""
    return datetime.fromtimestamp(seconds, UTC)


@extended(after=2)
class Window(NamedTuple):
    """At most `limit` of a unit in any `seconds`. For tasks, each request counts."""

    limit: int | Decimal
    seconds: float
    unit: str = TASKS

    def __str__(self) -> str:
        names = {1.0: "s", 60.0: "min", 3600.0: "h", 86400.0: "day"}
        amount = format_amount(self.limit) + ("" if self.unit == TASKS else f" {self.unit}")
        return f"{amount}/{names.get(self.seconds, f'{self.seconds:.10g}s')}"


def parse_rate(value: object) -> tuple[Window, ...]:
    """Return the windows in "3/10s", or in a list such as ["5/s", "900 tokens/min"]."""
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(item if isinstance(item, Window) else _parse_window(item) for item in items)


def _parse_window(value: object) -> Window:
    match = _WINDOW.fullmatch(value) if isinstance(value, str) else None
    period = match and ("1" + match[3] if match[3] in _UNITS else match[3])
    unit = parse_unit(match[2]) if match and match[2] else TASKS
    countable = match and (unit != TASKS or re.fullmatch(r"\d{1,9}", match[1]))
    if not (match and countable and period and _DURATION.fullmatch(period)):
        raise BadInput(
            f'{value!r} is not a rate; write "5/s", "200/min", "1/2s" or "30000 tokens/min"'
        )
    limit = parse_amount(match[1])
    window = Window(int(limit) if limit == int(limit) else limit, parse_duration(period), unit)
    if not (window.limit and window.seconds):
        raise BadInput(f"the rate {value!r} admits nothing; to stop a provider, pause it")
    return window


def _of_requests(rate: tuple[Window, ...]) -> tuple[Window, ...]:
    if any(window.unit != TASKS for window in rate):
        raise BadInput('this rate counts requests and takes no unit; write "5/s"')
    return rate


Duration = Annotated[float, BeforeValidator(parse_duration, json_schema_input_type=str | float)]
Rate = Annotated[tuple[Window, ...], BeforeValidator(parse_rate)]
RequestRate = Annotated[Rate, AfterValidator(_of_requests)]
