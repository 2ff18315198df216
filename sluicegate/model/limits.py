"""The one type for every limit, and the ways in which people write it."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple, get_args

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from sluicegate.model.errors import BadInput
from sluicegate.model.periods import Span
from sluicegate.model.units import UNIT_SECONDS, is_typed, parse_duration
from sluicegate.model.usage import TASKS, Amount, format_amount, read_quantity, split_list

Kind = Literal["concurrency", "rate", "budget"]
KINDS: tuple[Kind, ...] = get_args(Kind)
OverBudget = Literal["fail", "wait"]

_PER = re.compile(r"/|\sper\s", re.IGNORECASE)
_WINDOW_NAMES = {1.0: "s", 60.0: "min", 3600.0: "h", 86400.0: "day"}
_SPANS: dict[str, Span] = {
    name: span
    for span in get_args(Span)
    for name in (span, *UNIT_SECONDS)
    if UNIT_SECONDS.get(name) == UNIT_SECONDS.get(span)
}
"""Each way to write a calendar period."""
_MOST_BUDGETS = 8
_MOST_TASKS = 10**9


class Limit(NamedTuple):
    """At most `amount` of a unit: at once, in any window of so many seconds, or in each period."""

    amount: Amount
    span: float | Span | None = None
    unit: str = TASKS

    @property
    def kind(self) -> Kind:
        if self.span is None:
            return "concurrency"
        return "budget" if isinstance(self.span, str) else "rate"

    @property
    def seconds(self) -> float:
        """The length of a rate's window. It is 0 for the other kinds."""
        return 0 if self.span is None or isinstance(self.span, str) else self.span

    @property
    def name(self) -> str:
        """In words that need no heading beside them."""
        return f"{self} at once" if self.span is None else str(self)

    def __str__(self) -> str:
        amount = format_amount(self.amount)
        if isinstance(self.span, str):
            return f"{amount} {self.unit}/{self.span}"
        amount += "" if self.unit == TASKS else f" {self.unit}"
        if self.span is None:
            return amount
        return f"{amount}/{_WINDOW_NAMES.get(self.span, f'{self.span:.10g}s')}"

    def replaces(self, other: "Limit") -> bool:
        return (self.span, self.unit) == (other.span, other.unit)


Limits = tuple[Limit, ...]


def lay_over(new: Limits, old: Iterable[Limit] | None) -> Limits:
    """The new limits, and those of the old that have another unit or span."""
    return new + tuple(each for each in old or () if not any(n.replaces(each) for n in new))


def tightest(lists: Iterable[Limits]) -> Limits:
    """Every limit of every list, except where another with its unit and span is smaller."""
    limits = dict.fromkeys(limit for each in lists for limit in each)
    return tuple(
        a for a in limits if not any(b.replaces(a) and b.amount < a.amount for b in limits)
    )


def slots_in(limits: Iterable[Limit]) -> int | None:
    """How many jobs these limits allow at once."""
    counts = (int(each.amount) for each in limits if each.span is None and each.unit == TASKS)
    return min(counts, default=None)


def parse_concurrency(value: object) -> Limits:
    """Return the limits in 30, in "30, 2000000 tokens", or in a list of such."""
    return tuple(each if isinstance(each, Limit) else _at_once(each) for each in _items(value))


def parse_rate(value: object) -> Limits:
    """Return the limits in "3/10s", in "5/s, 900 tokens/min", or in a list of such."""
    return tuple(each if isinstance(each, Limit) else _window(each) for each in _items(value))


def parse_budget(value: object, *, typed: bool = False) -> Limits:
    """Return the limits in "50 pages/month, 20 usd/day", or in a list of such. "none" has none.

    "900/week" counts tasks, unless a person `typed` it in a command or a form: they may have meant
    the unit of the budget that it replaces.
    """
    items = _items(value)
    if len(items) > _MOST_BUDGETS:
        raise BadInput(f"at most {_MOST_BUDGETS} budgets can be listed")
    if len(items) == 1 and isinstance(items[0], str) and items[0].lower() == "none":
        return ()
    return tuple(each if isinstance(each, Limit) else _budget(each, typed) for each in items)


def _items(value: object) -> list[object]:
    """The items of a list, or of a text that has commas between them."""
    # A limit that has been parsed is a named tuple, and so no list.
    items = value if isinstance(value, list) or type(value) is tuple else [value]
    return [
        each for item in items for each in (split_list(item) if isinstance(item, str) else [item])
    ]


def _amount_per(value: object) -> tuple[Decimal, str | None, str] | None:
    """The amount, the unit if any, and the span in "1,000 pages/day" or "5 per second"."""
    if isinstance(value, str) and len(parts := _PER.split(value)) == 2:
        quantity = read_quantity(parts[0])
        return quantity and (*quantity, parts[1].strip())
    return None


def _is_whole(amount: Decimal, unit: str | None) -> bool:
    """Tasks come only in whole numbers."""
    return (unit or TASKS) != TASKS or (amount == int(amount) and amount < _MOST_TASKS)


def _at_once(value: object) -> Limit:
    quantity = read_quantity(str(value)) if type(value) in (int, str) else None
    if not (quantity and _is_whole(*quantity)):
        raise BadInput(
            f"{value!r:.60} is not a concurrency; write a whole number of jobs from 0 up, or an "
            'amount and a unit, such as "2000000 tokens"'
        )
    return Limit(quantity[0], None, quantity[1] or TASKS)


def _window(value: object) -> Limit:
    wrong = f'{value!r:.60} is not a rate; write "5/s", "200/min", "1/2s" or "30000 tokens/min"'
    if not ((parts := _amount_per(value)) and _is_whole(*parts[:2])):
        raise BadInput(wrong)
    amount, unit, span = parts
    try:
        seconds = parse_duration(f"1{span}" if span.isalpha() else span)
    except BadInput as error:
        raise BadInput(f"{wrong}. Its period: {error}" if span[:1].isdigit() else wrong) from None
    if not (amount and seconds):
        raise BadInput(f"the rate {value!r} admits nothing; to stop a provider, pause it")
    return Limit(amount, seconds, unit or TASKS)


def _budget(value: object, typed: bool) -> Limit:
    if not ((parts := _amount_per(value)) and (span := _SPANS.get(parts[2].lower()))):
        raise BadInput(
            f'{value!r:.60} is not a budget; write an amount, a unit and "/hour", "/day", "/week" '
            'or "/month", such as "50 pages/month"'
        )
    amount, unit, _ = parts
    budget = Limit(amount, span, unit or TASKS)
    if typed and not unit:
        raise BadInput(f'{value!r:.60} needs a unit; write "{budget}", or name another unit')
    return budget


def _of_requests(rate: Limits) -> Limits:
    if any(limit.unit != TASKS for limit in rate):
        raise BadInput('this rate counts requests and takes no unit; write "5/s"')
    return rate


def _budgets(value: object, info: ValidationInfo) -> Limits:
    return parse_budget(value, typed=is_typed(info))


Concurrency = Annotated[
    Limits, BeforeValidator(parse_concurrency, json_schema_input_type=int | str | list[int | str])
]
Rate = Annotated[Limits, BeforeValidator(parse_rate, json_schema_input_type=str | list[str])]
RequestRate = Annotated[Rate, AfterValidator(_of_requests)]
Budgets = Annotated[Limits, BeforeValidator(_budgets, json_schema_input_type=str | list[str])]
