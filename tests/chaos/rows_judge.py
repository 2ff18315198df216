"""Judge a run of many rows by the provider's log, the output, and the usage that was reported."""

from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from benchmarks import reviews
from benchmarks.fast_model import Call, busiest, most_open
from sluicegate import Status

KEPT_AFTER = 2.0
"""Seconds. An answer that is older at a kill must have been kept."""
SLACK = 1.0
"""Seconds more, for a busy machine."""


def price(input_tokens, output_tokens):
    prices = {unit: Decimal(str(amount)) for unit, amount in reviews.PRICES.items()}
    usd = input_tokens * prices["input_tokens"] + output_tokens * prices["output_tokens"]
    return usd / prices["per"]


DEAREST_ESTIMATE = price(300, reviews.MAX_TOKENS)
"""No review's request is estimated at more."""


class Bill(NamedTuple):
    row: str
    at: float
    usd: Decimal
    answered_at: float | None
    """None if the provider has lost the answer."""
    is_stored: bool = False
    """The answer is a batch's, which can be fetched again."""


class Outage(NamedTuple):
    """From a kill of what sends calls or stores answers, until that could work again."""

    start: float
    end: float


class Stop(NamedTuple):
    """The end of a command that nothing has disturbed."""

    at: float
    labels: list[reviews.Labelled]
    reported: Decimal
    maximum: Decimal | None = None
    consented: bool = False
    """It was run with `--may-pay-twice`."""

    @property
    def unknown(self):
        return {each.row for each in self.labels if each.status == Status.SUBMIT_UNKNOWN}


@dataclass
class Evidence:
    rows: int
    limit: int
    """Both the calls a second and the calls at once."""
    calls: list[Call] = field(default_factory=list)
    bills: list[Bill] = field(default_factory=list)
    """In order of time."""
    outages: list[Outage] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    faults: Counter = field(default_factory=Counter)
    left_at_vendor: list[str] = field(default_factory=list)
    breakdown: str = ""
    """Why the run could not be taken to its end."""


def judge(evidence):
    """Return each violation, as the name of its check and a message."""
    return [*_limits(evidence), *_stops(evidence), *_end(evidence)]


def _limits(evidence):
    for check, used in (
        ("rate", busiest(evidence.calls, 1)),
        ("at once", most_open(evidence.calls)),
    ):
        if used > evidence.limit:
            yield check, f"{used} calls under a limit of {evidence.limit}"


def _stops(evidence):
    consents, unknown = Counter(), set()
    for number, stop in enumerate(evidence.stops, 1):
        consents.update(unknown if stop.consented else ())
        unknown = stop.unknown
        # A bill that came after the last command counts too.
        bills = [b for b in evidence.bills if b.at <= stop.at or number == len(evidence.stops)]
        for check, message in (
            *_second_bills(bills, consents),
            *_lost_answers(bills, unknown, evidence.outages),
            *_usage(bills, stop, consents.total() + len(unknown)),
            *_answers(stop, evidence.rows),
        ):
            yield check, f"at stop {number}, {message}"


def _second_bills(bills, consents):
    for row, count in Counter(bill.row for bill in bills).items():
        if count > 1 + consents[row]:
            yield "billed twice", f"{row} has {count} bills and {consents[row]} consents"


def _lost_answers(bills, unknown, outages):
    for bill in {bill.row: bill for bill in bills if bill.row in unknown}.values():
        if bill.answered_at is not None and (bill.is_stored or not _is_cut_off(bill, outages)):
            ages = [round(each.start - bill.answered_at, 1) for each in outages]
            yield "answer lost", f"{bill.row} is unknown; its answer's age at each kill: {ages}"


def _is_cut_off(bill, outages):
    return any(
        bill.at <= end + SLACK and bill.answered_at >= start - KEPT_AFTER - SLACK
        for start, end in outages
    )


def _usage(bills, stop, unknown_calls):
    billed = sum(bill.usd for bill in bills)
    if stop.maximum is not None and billed > stop.maximum:
        yield "maximum", f"{billed} usd are billed under a maximum of {stop.maximum}"
    if not billed <= stop.reported <= billed + unknown_calls * DEAREST_ESTIMATE:
        yield "usage", f"{stop.reported} usd for a bill of {billed}, with {unknown_calls} unknown"


def _answers(stop, rows):
    if [each.row for each in stop.labels] != list(map(reviews.marker, range(rows))):
        yield "rows", f"the output's {len(stop.labels)} rows are not the input's, in its order"
    allowed = [Status.SUCCEEDED, Status.SUBMIT_UNKNOWN] + ["NOT_STARTED"] * bool(stop.maximum)
    for each in stop.labels:
        if each.status not in allowed:
            yield "status", f"{each.row} is {each.status}"
        if not each.is_right and (each.answered or each.status == Status.SUCCEEDED):
            yield "wrong answer", f"{each.row} has the answer to {each.answered}"


def _end(evidence):
    if evidence.breakdown:
        yield "ends", evidence.breakdown
    elif left := sum(not each.is_right for each in evidence.stops[-1].labels):
        yield "ends", f"{left} rows lack their answers"
    for name in evidence.left_at_vendor:
        yield "left at the vendor", name
