"""How values are written on a page. These are the templates' filters."""

import json
import time
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from markupsafe import Markup

from sluicegate.model.records import Status
from sluicegate.model.units import counted, format_duration

_STATUSES = {
    Status.PENDING_SUBMIT: "Waiting",
    Status.TRACKING_TIMED_OUT: "Timed out",
    Status.SUBMIT_UNKNOWN: "Unknown outcome",
}


def amount(value: Decimal | float) -> str:
    return f"{Decimal(str(value)).normalize():,f}"


def duration(seconds: float) -> str:
    return format_duration(round(seconds))


def age(moment: datetime) -> str:
    return duration(max(0, time.time() - moment.timestamp()))


def stamp(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def relative(moment: datetime, past: str | None = None) -> Markup:
    """Such as "in 3m 20s". `past` is said instead of a time that has gone by."""
    seconds = round(moment.timestamp() - time.time())
    if seconds > 0:
        words = f"in {duration(seconds)}"
    else:
        words = past or (f"{duration(-seconds)} ago" if seconds else "just now")
    element = Markup('<time datetime="{}" title="{}">{}</time>')
    return element.format(moment.isoformat(), stamp(moment), words)


def sentence(text: object) -> str:
    """Only the first letter changes, since the rest may hold names."""
    return str(text)[:1].upper() + str(text)[1:]


def status_name(status: Status) -> str:
    return _STATUSES.get(status, status.capitalize())


def as_json(value: object, longest: int) -> str:
    """It stops soon after `longest` characters, since a large result would hold up the server."""
    text = ""
    for piece in json.JSONEncoder(ensure_ascii=False, indent=2).iterencode(value):
        if len(text := text + piece) > longest:
            break
    return text


FILTERS: dict[str, Callable[..., Any]] = {
    each.__name__: each
    for each in (amount, counted, duration, age, stamp, relative, sentence, status_name, as_json)
}
