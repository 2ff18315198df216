"""How values and messages are written on a page. These are the templates' filters."""

import json
import re
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

from markupsafe import Markup

from sluicegate.model.records import ErrorCode, Status
from sluicegate.model.reports import Source
from sluicegate.model.units import counted, format_duration
from sluicegate.model.usage import TASKS
from sluicegate.web.hiding import CURRENCIES

_MOST_PLACES = 6
_STATUSES = {
    Status.PENDING_SUBMIT: "Waiting",
    Status.TRACKING_TIMED_OUT: "Timed out",
    Status.SUBMIT_UNKNOWN: "Unknown outcome",
}
CAUSES: dict[str, str] = {
    ErrorCode.JOB_FAILED: "The provider's job failed",
    ErrorCode.REJECTED: "The provider rejected the request",
    ErrorCode.INVALID_REQUEST: "The task could not be sent as it is",
    ErrorCode.WORKERS_DIFFER: "The workers' configuration differs",
    ErrorCode.OVER_BUDGET: "Refused: over budget",
    ErrorCode.BACKLOG_FULL: "Refused: the line was full",
    ErrorCode.POLICY_REJECTED: "Refused by the policy",
    ErrorCode.SERVER_ERROR: "The provider had an error",
    ErrorCode.JOB_LOST: "The provider lost the job",
    ErrorCode.NO_RESULT: "No result came",
    ErrorCode.REFUSED: "The model refused",
    ErrorCode.TRUNCATED: "The answer was cut off",
    ErrorCode.INVALID_OUTPUT: "The answer had the wrong form",
    ErrorCode.DEADLINE: "Out of time",
    ErrorCode.SUBMIT_UNKNOWN: "No answer to the request",
    ErrorCode.NO_JOB: "No job was created",
    ErrorCode.POLL_ERROR: "The job's status cannot be read",
}
"""Any other code reads well enough with spaces for its underscores."""
_QUOTING = (
    *(ErrorCode.JOB_FAILED, ErrorCode.REJECTED, ErrorCode.POLICY_REJECTED, ErrorCode.SERVER_ERROR),
    *(ErrorCode.REFUSED, ErrorCode.INVALID_OUTPUT, ErrorCode.POLL_ERROR),
)

_REWORDED = {
    r" \(--[\w-]+\)": "",
    r"--may-pay-twice|`?may_pay_twice`?(=True)?": "“May pay twice”",
    r"held by the signal `pause`, until `resume`": "paused until somebody resumes it",
    r"`([\w .-]{1,40})`": r"\1",
    r"\b(from|as in) the file(?! ?[\w`'\"])": r"\1 the configuration",
    r"\b([Ww]orker(?:'s|s')) file": r"\1 configuration",
    r"\bbegins again\b": "resets",
    r"(\d{4}-\d\d-\d\d)T(\d\d:\d\d:\d\d)Z": r"\1 \2 UTC",
    r"(?<![\d.,])(?<!\S)1 ((?:page|task|job|token|credit|second))s\b": r"1 \1",
}
"""Messages are written for the command line and for Python. These parts mean nothing here."""
_STATUS_CODE = re.compile(rf"(?<![\w'\"/-])({'|'.join(Status)})(?![\w'\"/-])")


def plain(message: str) -> str:
    for pattern, words in _REWORDED.items():
        message = re.sub(pattern, words, message)
    return _STATUS_CODE.sub(lambda code: f"“{status_name(Status(code[0]))}”", message)


def error_text(message: str, code: str) -> str:
    """A task's error. One that may quote a provider or the application stays as it is."""
    return plain(message) if code in CAUSES and code not in _QUOTING else message


def sentence(text: object) -> str:
    """Only the first letter changes, since the rest may hold names."""
    return str(text)[:1].upper() + str(text)[1:]


def status_name(status: Status) -> str:
    return _STATUSES.get(status, status.capitalize())


def cause(code: str) -> str:
    return CAUSES.get(code) or sentence(code.replace("_", " "))


def origin(source: Source | None) -> str:
    """Where a limit comes from."""
    if source and source.origin == "operator":
        instead = f", in place of {source.beneath}" if source.beneath else ""
        return f"Set by {source.by or 'an operator'}{instead}"
    if source and source.origin == "*":
        return "The default for all"
    return sentence(plain(str(source or "")))


def amount(value: Decimal | float) -> str:
    return f"{Decimal(str(value)).normalize():,f}"


def unit_name(unit: str) -> str:
    return unit.upper() if unit in CURRENCIES else "jobs" if unit == TASKS else unit


def quantity(value: Decimal | int, unit: str) -> str:
    """Such as "1 page" or "1,204.50 USD". Only money below 1 keeps more than its cents."""
    if unit in CURRENCIES:
        step = Decimal(10) ** -(places([value], unit) if value < 1 else 2)
        return f"{Decimal(value).quantize(step, ROUND_HALF_UP):,f} {unit_name(unit)}"
    return plain(f"{amount(round(Decimal(value), _MOST_PLACES))} {unit_name(unit)}")


def quantities(usage: Mapping[str, Decimal]) -> str:
    return ", ".join(quantity(usage[unit], unit) for unit in by_interest(usage) if unit in usage)


def spent(usage: Mapping[str, Decimal], unit: str) -> str:
    """The amount in each currency, or if there is none, that of `unit`."""
    money = {each: amount for each, amount in usage.items() if each in CURRENCIES}
    return quantities(money) or quantity(usage.get(unit, 0), unit)


def main_unit(usage: Mapping[str, Decimal]) -> str:
    """What a chart or an order goes by: the currency with the largest sum, if there is one."""
    return max(by_interest(usage), key=lambda unit: usage[unit] if unit in CURRENCIES else 0)


def places(values: Iterable[Decimal | int], unit: str) -> int:
    """How many decimals a column needs, so that its amounts line up."""
    needed = (len(amount(value).partition(".")[2]) for value in set(values))
    return min(max(2 * (unit in CURRENCIES), 0, *needed), _MOST_PLACES)


def by_interest(units: Iterable[str]) -> list[str]:
    """Money first, and the number of jobs last."""
    return sorted({*units, TASKS}, key=lambda unit: (unit not in CURRENCIES, unit == TASKS, unit))


def duration(seconds: float) -> str:
    return format_duration(round(seconds, 1))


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


def as_json(value: object, longest: int) -> str:
    """It stops soon after `longest` characters, since a large result would hold up the server."""
    text = ""
    for piece in json.JSONEncoder(ensure_ascii=False, indent=2).iterencode(value):
        if len(text := text + piece) > longest:
            break
    return text


FILTERS: dict[str, Callable[..., Any]] = {
    each.__name__: each
    for each in (
        *(plain, error_text, sentence, status_name, cause, origin, as_json),
        *(duration, stamp, relative, amount, counted, unit_name, quantity, quantities, spent),
    )
}
