"""Times as people write them."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from sluicegate.model.errors import BadInput
from sluicegate.model.periods import zone_of
from sluicegate.model.units import DurationLike, parse_duration

Moment = datetime | DurationLike
"""A time, or how long ago it was."""

_DATE = re.compile(r"\s*(\d{4}-|\d{8}T)")
_DAYS_AGO = {"today": 0, "yesterday": 1}
_EXAMPLES = '"2030-01-31 09:00" or "2030-01-31T09:00Z"'


def parse_time(value: object, timezone: str | None) -> datetime:
    """Return an ISO 8601 time in UTC. Text that names no zone is in `timezone`, or else in UTC.

    A naive `datetime` is in this machine's zone, as everywhere in Python.
    """
    with suppress(ValueError, OverflowError):
        if isinstance(value, datetime):
            return value.astimezone(UTC)
        if isinstance(value, str):
            # Reports end their times with "UTC", and those can be pasted.
            time = datetime.fromisoformat(re.sub(r"(?i) ?(utc|z)$", "Z", value.strip()))
            return time.replace(tzinfo=time.tzinfo or zone_of(timezone)).astimezone(UTC)
    raise BadInput(f"{value!r:.60} is not a time; write {_EXAMPLES}")


def parse_moment(value: object, timezone: str | None, *, typed: bool = False) -> datetime:
    """Return a time, the time that lies a duration in the past, or the start of "today"."""
    if isinstance(value, datetime) or (isinstance(value, str) and _DATE.match(value)):
        return parse_time(value, timezone)
    if isinstance(value, str) and (back := _DAYS_AGO.get(value.strip().lower())) is not None:
        day = datetime.now(zone := zone_of(timezone)).date() - timedelta(days=back)
        return datetime(day.year, day.month, day.day, tzinfo=zone).astimezone(UTC)
    try:
        ago = value.removesuffix(" ago") if isinstance(value, str) else value
        return datetime.now(UTC) - timedelta(seconds=parse_duration(ago, typed=typed))
    except BadInput as error:
        raise BadInput(f"{error}. For a time, write {_EXAMPLES}") from None


def parse_month(text: str, timezone: str | None) -> tuple[datetime, datetime]:
    """Return when the month in "2030-01" begins, and when it ends."""
    with suppress(ValueError, OverflowError):
        first = datetime.strptime(text.strip(), "%Y-%m").replace(tzinfo=zone_of(timezone))
        following = (first + timedelta(days=31)).replace(day=1)
        return first.astimezone(UTC), following.astimezone(UTC)
    raise BadInput(f'{text!r:.60} is not a month; write one such as "2030-01"')
