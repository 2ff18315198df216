"""Units, and exact amounts of them."""

import re
from collections.abc import Iterable, Mapping
from decimal import ROUND_UP, Context, Decimal, InvalidOperation
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

from sluicegate.model.errors import BadInput

TASKS = "tasks"
"""The unit that every task has one of."""
BATCHES = "vendor_batches"
"""The unit that a job at a vendor's batch API has one of. Its `tasks` are its calls."""
MOST_UNITS = 8
ZERO = Decimal(0)

_UNIT = re.compile(r"[a-z][a-z0-9_]{0,23}")
NUMBER = r"\.?\d(?:[\d.,]*[\d.])?"
"""A pattern for what may be an amount. `parse_amount` says whether it is one."""
_GROUPED = re.compile(r"\s*[1-9]\d{0,2}(,\d{3})+(\.\d+)?\s*")
_QUANTITY = re.compile(rf"({NUMBER})\s*([^\s/\d.,][^\s/]*)?")
_BETWEEN_ITEMS = re.compile(r"(?<!\d),|,(?!\d)")
_LONGEST_LIST = 500
_LARGEST = Decimal(10**12)
_SMALLEST = Decimal("1e-12")
"""Between these two, sums stay within the 28 digits that `Decimal` computes exactly."""

Usage = dict[str, Decimal]
UsageLike = Mapping[str, Decimal | float | str]
Prices = Mapping[str, Mapping[str, Decimal]]
"""For each derived unit, how much of it one more of each other unit adds."""


def parse_unit(value: object) -> str:
    if not (isinstance(value, str) and _UNIT.fullmatch(value)):
        raise BadInput(
            f"{value!r:.40} is not a unit; write up to 24 lower-case letters, digits and "
            'underscores, such as "pages"'
        )
    return value


def parse_amount(value: object) -> Decimal:
    """A float counts as the decimal that it prints as. Digits past the twelfth round up."""
    if isinstance(value, str) and "," in value:
        value = _without_commas(value)
    try:
        if isinstance(value, bool) or not isinstance(value, int | float | str | Decimal):
            raise InvalidOperation
        amount = Decimal(repr(value) if isinstance(value, float) else value)
        if not ZERO <= amount <= _LARGEST:
            raise BadInput(f"an amount must be between 0 and {_LARGEST:,}, not {amount:.6g}")
    except InvalidOperation:
        raise BadInput(f"{value!r:.40} is not an amount; write a number such as 7 or 0.5") from None
    return Decimal(format_amount(abs(amount).quantize(_SMALLEST, ROUND_UP)))


def _without_commas(text: str) -> str:
    """A comma may only mark thousands, since elsewhere it may be a decimal mark or a typo."""
    if not _GROUPED.fullmatch(text):
        raise BadInput(
            f"{text!r:.40} is ambiguous; write decimals with a point, as in 1.5, and thousands "
            "as 1,500 or 1500"
        )
    return text.replace(",", "")


def split_list(text: str) -> list[str]:
    """The items of "1,000 pages, 20 usd". A comma between two digits belongs to a number."""
    if len(text) > _LONGEST_LIST:
        raise BadInput(f"{text!r:.40} is over {_LONGEST_LIST} characters long")
    return [item.strip() for item in _BETWEEN_ITEMS.split(text)]


def read_quantity(text: str) -> tuple[Decimal, str | None] | None:
    """The amount and the unit, if any, in "1,000 pages" or "20 USD". None for other text."""
    if not (match := _QUANTITY.fullmatch(text.strip())):
        return None
    return parse_amount(match[1]), parse_unit(match[2].lower()) if match[2] else None


def parse_quantities(text: str) -> Usage:
    """Return the amounts in "7 pages, 0.5 usd". Of two in one unit, the smaller counts."""
    usage: Usage = {}
    for item in split_list(text):
        amount, unit = read_quantity(item) or (ZERO, None)
        if unit is None:
            raise BadInput(f'{item!r:.40} is not an amount and a unit, such as "5 usd"')
        usage[unit] = min(amount, usage.get(unit, amount))
    return usage


def format_amount(amount: Decimal | int) -> str:
    return f"{Decimal(amount).normalize():f}"


def parse_usage(value: object) -> Usage:
    if not isinstance(value, Mapping):
        raise BadInput('usage must give an amount for each unit, such as {"pages": 7}')
    if len(value.keys() - {TASKS}) > MOST_UNITS:
        raise BadInput(f"a task can have at most {MOST_UNITS} units")
    usage = {}
    for unit, amount in value.items():
        try:
            usage[parse_unit(unit)] = parse_amount(amount)
        except BadInput as error:
            raise BadInput(f"{unit!s:.40}: {error}") from None
    if usage.get(TASKS, 1) != 1:
        raise BadInput(f"{TASKS} is always 1; count anything else in a unit of its own")
    return usage


def format_usage(usage: Mapping[str, Decimal]) -> str:
    return ", ".join(f"{format_amount(amount)} {unit}" for unit, amount in usage.items())


def total(usages: Iterable[Mapping[str, Decimal]]) -> Usage:
    sums: Usage = {}
    for usage in usages:
        for unit, amount in usage.items():
            sums[unit] = sums.get(unit, ZERO) + amount
    return sums


def at_most(estimate: Mapping[str, Decimal]) -> Mapping[str, Decimal]:
    """What a budget must leave room for. `tokens` may be estimated lower, as a rate counts them."""
    both = estimate.get("input_tokens", ZERO) + estimate.get("output_tokens", ZERO)
    return {**estimate, "tokens": both} if both > estimate.get("tokens", both) else estimate


def unit_prices(price: UsageLike, parts: Mapping[str, str]) -> Usage:
    """What one more of each unit adds, for a price such as `{"per": 1000, "pages": 1.5}`.

    A part is counted in its whole too, so it adds only the difference, which may be negative.
    """
    amounts = {unit: parse_amount(amount) for unit, amount in price.items()}
    if not (per := amounts.pop("per", Decimal(1))):
        raise BadInput("a price's `per` must be above 0")
    return {
        unit: (amount - amounts.get(parts.get(unit, ""), ZERO)) / per
        for unit, amount in amounts.items()
    }


_TRUE_DIGITS = Context(prec=24)
"""A price per 60 or 3,600 is off in its last digits, which must not be rounded up into a cost."""


def priced(known: Usage, prices: Prices, estimate: Usage | None = None) -> Usage:
    """Add `tasks` and the derived units. What is `known` outweighs a price and the `estimate`."""
    usage = (estimate or {}) | known | {TASKS: Decimal(1)}
    for unit, price in prices.items():
        # An estimate in a derived unit may be the caller's own, and stands until there is news.
        news = known if unit in usage else usage
        if unit not in known and price.keys() & news.keys():
            cost = sum((usage.get(u, ZERO) * each for u, each in price.items()), ZERO)
            usage[unit] = parse_amount(_TRUE_DIGITS.plus(cost))
    return usage


_AS_TEXT = PlainSerializer(format_amount, return_type=str, when_used="json")

Unit = Annotated[str, BeforeValidator(parse_unit)]
Amount = Annotated[Decimal, _AS_TEXT]
"""In JSON it is text, which no reader rounds."""
GivenAmount = Annotated[Decimal, BeforeValidator(parse_amount), _AS_TEXT]
GivenUsage = Annotated[dict[str, Amount], BeforeValidator(parse_usage)]
