"""Durations and rates as people write them."""

import math
import re
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from sluicegate.model.errors import BadInput
from sluicegate.model.usage import (
    NUMBER,
    TASKS,
    format_amount,
    parse_amount,
    read_quantity,
    split_list,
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
_PER = re.compile(r"/|\sper\s", re.IGNORECASE)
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


class Window(NamedTuple):
    """At most `limit` of a unit in any `seconds`. For tasks, each request counts."""

    limit: int | Decimal
    seconds: float
    unit: str = TASKS

    def __str__(self) -> str:
        names = {1.0: "s", 60.0: "min", 3600.0: "h", 86400.0: "day"}
        amount = format_amount(self.limit) + ("" if self.unit == TASKS else f" {self.unit}")
        return f"{amount}/{names.get(self.seconds, f'{self.seconds:.10g}s')}"


def split_rules(value: object) -> list[object]:
    """The rules in a list, or in a text that has commas between them."""
    # A rule that has been parsed is a named tuple, and so no list.
    items = value if isinstance(value, list) or type(value) is tuple else [value]
    return [
        rule for item in items for rule in (split_list(item) if isinstance(item, str) else [item])
    ]


def read_rule(value: object) -> tuple[Decimal, str | None, str] | None:
    """The amount, the unit if any, and the period in "1,000 pages/day" or "5 per second"."""
    if isinstance(value, str) and len(parts := _PER.split(value)) == 2:
        quantity = read_quantity(parts[0])
        return quantity and (*quantity, parts[1].strip())
    return None


def parse_rate(value: object) -> tuple[Window, ...]:
    """Return the windows in "3/10s", in "5/s, 900 tokens/min", or in a list of such."""
    return tuple(
        rule if isinstance(rule, Window) else _parse_window(rule) for rule in split_rules(value)
    )


def _parse_window(value: object) -> Window:
    wrong = f'{value!r:.60} is not a rate; write "5/s", "200/min", "1/2s" or "30000 tokens/min"'
    if not (rule := read_rule(value)):
        raise BadInput(wrong)
    limit, unit, period = rule[0], rule[1] or TASKS, rule[2]
    if unit == TASKS and (limit != int(limit) or limit >= 10**9):
        raise BadInput(wrong)
    try:
        seconds = parse_duration(f"1{period}" if period.isalpha() else period)
    except BadInput as error:
        raise BadInput(f"{wrong}. Its period: {error}" if period[:1].isdigit() else wrong) from None
    window = Window(int(limit) if limit == int(limit) else limit, seconds, unit)
    if not (window.limit and window.seconds):
        raise BadInput(f"the rate {value!r} admits nothing; to stop a provider, pause it")
    return window


def _of_requests(rate: tuple[Window, ...]) -> tuple[Window, ...]:
    if any(window.unit != TASKS for window in rate):
        raise BadInput('this rate counts requests and takes no unit; write "5/s"')
    return rate


def is_typed(info: ValidationInfo) -> bool:
    """Whether a model is being validated with the context `{"typed": True}`."""
    return isinstance(info.context, dict) and bool(info.context.get("typed"))


def _duration(value: object, info: ValidationInfo) -> float:
    return parse_duration(value, typed=is_typed(info))


Duration = Annotated[float, BeforeValidator(_duration, json_schema_input_type=str | float)]
Rate = Annotated[
    tuple[Window, ...], BeforeValidator(parse_rate, json_schema_input_type=str | list[str])
]
RequestRate = Annotated[Rate, AfterValidator(_of_requests)]
