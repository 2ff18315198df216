"""What one ticket is expected to use, and amounts that are dated by the quarter of an hour."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import lru_cache

from sluicegate.admission.messages import NEW_JOB, Dated, Entry
from sluicegate.model.limits import Kind
from sluicegate.model.periods import QUARTER, Period, quarter_of
from sluicegate.model.usage import BATCHES, TASKS, ZERO, at_most, format_amount

Cost = Mapping[str, Decimal]

NOTHING = f"{TASKS}=0"
"""The cost of no job at all. An empty cost stands for one task."""

_LAST_START = 0.75
_LAST_USE = 0.25
"""Seconds before a period can end. A request must arrive in the period that it is counted in."""


def encode(usage: Cost, lacking: Iterable[str] = ()) -> str:
    """A ticket carries its cost as text, which is small, and sorts and hashes with the rest."""
    amounts = [f"{unit}={format_amount(usage[unit])}" for unit in sorted(usage)]
    return ",".join([*amounts, *sorted(lacking)])


@lru_cache(maxsize=4096)
def decode(text: str) -> Cost:
    pairs = (part.partition("=") for part in text.split(",") if "=" in part)
    return {TASKS: Decimal(1)} | {unit: Decimal(amount) for unit, _, amount in pairs}


@lru_cache(maxsize=4096)
def counted(text: str, kind: Kind) -> Cost:
    """What one kind of limit counts of a cost. A vendor's batch is one request and one job."""
    cost = decode(text)
    if kind == "budget":
        return at_most(cost)
    if BATCHES not in cost:
        return cost
    return {**({BATCHES: cost[BATCHES]} if kind == "rate" else cost), TASKS: Decimal(1)}


def requests_in(text: str) -> int:
    """How many requests a ticket sends, and so how many slots it takes."""
    return slots_for(decode(text)) if text else 1


def slots_for(cost: Cost) -> int:
    """As `requests_in`. A job that is not bought now has no cost, and takes one slot."""
    return 1 if BATCHES in cost else int(cost.get(TASKS, 1))


def covered(costs: Iterable[Cost], slots: int) -> list[Cost]:
    """The first of the costs, as far as there are slots for them."""
    return [cost for cost in costs if (slots := slots - slots_for(cost)) >= 0]


def lacks(text: str, unit: str) -> bool:
    """Whether the task will use this unit and has no estimate, so that no limit could hold it."""
    return unit in text.split(",")


def purchase(entry: Entry) -> Cost:
    """What a grant takes from budgets. A job that exists or may exist is not paid for again."""
    return counted(entry.ticket.cost, "budget") if entry.lane.need in NEW_JOB else {}


def add(amounts: dict[str, Decimal], cost: Cost, sign: int = 1) -> None:
    for unit, amount in cost.items():
        before = amounts.pop(unit, ZERO)
        if total := before + amount if sign > 0 else before - amount:
            amounts[unit] = total


def add_dated(books: dict[str, Dated], name: str, quarter: int, cost: Cost, sign: int = 1) -> None:
    """Add to one name's amounts, and keep nothing that comes to zero."""
    if (dated := books.get(name)) is None:
        dated = books[name] = {}
    if (amounts := dated.get(quarter)) is None:
        amounts = dated[quarter] = {}
    add(amounts, cost, sign)
    if not amounts:
        del dated[quarter]
        if not dated:
            del books[name]


def copy_of(dated: Dated) -> Dated:
    return {quarter: dict(amounts) for quarter, amounts in dated.items()}


def within(dated: Dated, period: Period, unit: str) -> Decimal:
    inside = (amounts for quarter, amounts in dated.items() if period.start <= quarter < period.end)
    return sum((amounts.get(unit, ZERO) for amounts in inside), ZERO)


def clear_of_edge(start: float) -> float:
    """Put off a start that is too close to the end of its quarter."""
    end = quarter_of(start) + QUARTER
    return end if start > end - _LAST_START else start


def last_use(quarter: int) -> float:
    return quarter + QUARTER - _LAST_USE
