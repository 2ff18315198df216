"""Durations as people write them."""

import math
import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, ValidationInfo

from sluicegate.model.errors import BadInput
from sluicegate.model.usage import (
    NUMBER,
    parse_amount,
)

DurationLike = str | float | timedelta

_SPELLINGS = {
    0.001: "ms msec millisecond milliseconds",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w week weeks",
}
UNIT_SECONDS = {name: seconds for seconds, names in _SPELLINGS.items() for name in names.split()}
_PART = re.compile(rf"({NUMBER})\s*([A-Za-z]+)(?:,?\s*(?:and\s+)?(?=\.?\d))?")
_LONGEST_TEXT = 100
LONGEST = 3650 * 86400


def parse_duration(value: object, *, typed: bool = False) -> float:
    """Return the seconds in "30s", "10 minutes", "1h30m", a number or a timedelta.

    `typed` says that a person typed it in a command or a form. A bare number is then refused,
    since they may have meant minutes.
    """
    seconds, bare = None, False
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds, bare = value, True
    elif isinstance(value, str) and len(text := value.strip()) <= _LONGEST_TEXT:
        bare = bool(re.fullmatch(NUMBER, text))
        seconds = _sum_of_parts(f"{text}s" if bare else text)
    if seconds is None:
        raise BadInput(
            f'{value!r:.60} is not a duration; write "500ms", "30s", "10 minutes", "1h30m" or "2d"'
        )
    if not 0 <= seconds <= LONGEST:
        raise BadInput(f"a duration must be between 0 and 3650 days, not {value!r:.60}")
    if typed and bare and seconds:
        number = str(value).strip()
        raise BadInput(f'{value!r} needs a unit; write "{number}s", "{number}m" or "{number}h"')
    return float(seconds)


def _sum_of_parts(text: str) -> float | None:
    """The seconds in "1h 30m". None unless each part has a smaller unit than the one before."""
    if not text or _PART.sub("", text):
        return None
    seconds, previous = 0.0, math.inf
    for number, name in _PART.findall(text):
        unit = UNIT_SECONDS.get(name.lower(), math.inf)
        if unit >= previous or name == "M":  # "1M" is often a month
            return None
        seconds, previous = seconds + float(parse_amount(number)) * unit, unit
    return seconds


def format_duration(seconds: float) -> str:
    """Round to what a person would say: "45s", "3m 20s", "2d 4h"."""
    whole = round(seconds)
    for large, small in (("d", "h"), ("h", "m"), ("m", "s")):
        count, rest = divmod(whole, int(UNIT_SECONDS[large]))
        if count:
            parts = int(rest // UNIT_SECONDS[small])
            return f"{count}{large} {parts}{small}" if parts else f"{count}{large}"
    return f"{whole}s" if seconds >= 10 else f"{seconds:.2g}s"


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def utc(seconds: float) -> datetime:
    """The moment that lies this many seconds after the start of 1970."""
    return datetime.fromtimestamp(seconds, UTC)


def is_typed(info: ValidationInfo) -> bool:
    """Whether a model is being validated with the context `{"typed": True}`."""
    return isinstance(info.context, dict) and bool(info.context.get("typed"))


def _duration(value: object, info: ValidationInfo) -> float:
    return parse_duration(value, typed=is_typed(info))


Duration = Annotated[float, BeforeValidator(_duration, json_schema_input_type=str | float)]
