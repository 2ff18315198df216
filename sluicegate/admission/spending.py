"""What has been spent of budgets, in the periods that are still running.

A count follows each change while its budget is in force. When a budget is new, or its counts are
lost, a recount takes it from the journals. The owner's tasks wait for that.
"""

from base64 import b64encode
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple, Self

from sluicegate.admission.cost import Cost, within
from sluicegate.admission.limits import DEFAULTS
from sluicegate.admission.messages import Dated
from sluicegate.admission.packing import Packer
from sluicegate.model.limits import Limit
from sluicegate.model.periods import QUARTER, Period, Span, period_of, quarter_of
from sluicegate.model.reports import LimitUse, Source
from sluicegate.model.units import utc
from sluicegate.model.usage import ZERO, Amount

_MOST_NAMED = 100


@lru_cache(maxsize=4096)
def key_of(name: str, unit: str) -> str:
    """Twelve characters however long the name, so that a bound on counts is a bound on bytes."""
    return b64encode(blake2b(f"{unit} {name}".encode(), digest_size=9).digest()).decode()


class Balance(NamedTuple):
    """One budget of one provider, account or tenant, in one period."""

    budget: Limit
    period: Period
    spent: Decimal
    reserved: Decimal
    """By tasks that are under way, and may yet return it."""

    @property
    def free(self) -> Decimal:
        return self.budget.amount - self.spent - self.reserved

    def shown(self, source: Source) -> LimitUse:
        use = LimitUse.of(self.budget, self.spent + self.reserved, source)
        use.reserved, use.resets_at = self.reserved, utc(self.period.end)
        return use


class Calendar(NamedTuple):
    """What an owner's budgets count, whatever their amounts."""

    counts: tuple[tuple[Span, str], ...] = ()
    """A period and a unit for each."""
    timezone: str | None = None

    @classmethod
    def of(cls, budgets: Iterable[Limit] | None, timezone: str | None) -> Self:
        counts = ((b.span, b.unit) for b in budgets or () if isinstance(b.span, str))
        return cls(tuple(dict.fromkeys(counts)), timezone)

    def is_within(self, other: "Calendar") -> bool:
        same_zone = self.timezone == other.timezone
        return not self.counts or (same_zone and set(self.counts) <= set(other.counts))

    def periods(self, quarter: int) -> list[tuple[Period, str]]:
        return [(period_of(span, self.timezone, quarter), unit) for span, unit in self.counts]


class LateSpend(NamedTuple):
    """Something that was spent during a recount, which the journals may or may not have shown."""

    name: str
    quarter: int
    amounts: dict[str, Amount]
    epoch: str
    number: int
    """It rises within the epoch of the admission that the change came from."""


@dataclass
class Recount:
    number: int
    quarter: int
    owners: list[str]
    """Some names, or `DEFAULTS` for everyone."""
    calendars: dict[str, Calendar]
    """By the short key of each owner whose calendar is not `usual`."""
    usual: Calendar

    def calendar(self, name: str) -> Calendar:
        if name not in self.owners and DEFAULTS not in self.owners:
            return Calendar()
        return self.calendars.get(key_of(name, ""), self.usual)

    @property
    def periods(self) -> set[Period]:
        calendars = {*self.calendars.values(), *map(self.calendar, self.owners)}
        return {period for each in calendars for period, _ in each.periods(self.quarter)}


@dataclass
class Counts:
    end: float
    amounts: dict[str, Amount] = field(default_factory=dict)


@dataclass
class Recounted:
    number: int
    periods: dict[str, Counts] = field(default_factory=dict)
    cuts: dict[str, int] = field(default_factory=dict)
    """For each epoch, the number of the last `LateSpend` that the counts include."""
    whole_since: float = 0
    """A journal lacks what was spent before this."""

    def add(self, order: Recount, name: str, period: Period, amounts: Cost) -> None:
        """Add what an owner has spent in a period, if it has a budget for that."""
        for its, unit in order.calendar(name).periods(order.quarter):
            if its == period and unit in amounts:
                counts = self.periods.setdefault(period.name, Counts(period.end)).amounts
                key = key_of(name, unit)
                counts[key] = counts.get(key, ZERO) + amounts[unit]


@dataclass
class Spending:
    periods: dict[str, Counts] = field(default_factory=dict)
    due: dict[str, None] = field(default_factory=dict)
    """The owners that the next recount is for."""
    recount: Recount | None = None
    """The one that is under way."""
    recounts: int = 0
    changes: list[LateSpend] = field(default_factory=list)
    """Since that recount began."""
    noted: int = 0

    @property
    def counts(self) -> int:
        return sum(len(counts.amounts) for counts in self.periods.values())

    def balance(
        self, name: str, budget: Limit, timezone: str | None, quarter: int, *reserved: Dated
    ) -> Balance:
        assert isinstance(budget.span, str)
        period = period_of(budget.span, timezone, quarter)
        counts = self.periods.get(period.name)
        spent = counts.amounts.get(key_of(name, budget.unit), ZERO) if counts else ZERO
        held = sum((within(dated, period, budget.unit) for dated in reserved), ZERO)
        return Balance(budget, period, spent, held)

    def add(self, name: str, calendar: Calendar, quarter: int, cost: Cost) -> None:
        """Count a cost, or a correction that may be negative, in each of the budgets' periods."""
        for period, unit in calendar.periods(quarter):
            if unit in cost:
                counts, key = self._counts(period), key_of(name, unit)
                # What is corrected may lie in a period that has been forgotten.
                counts[key] = max(ZERO, counts.get(key, ZERO) + cost[unit])

    def is_unknown(self, name: str) -> bool:
        """Whether the owner's counts wait for a recount."""
        under_way = self.recount.owners if self.recount else ()
        return any(each in self.due or each in under_way for each in (name, DEFAULTS))

    def budgets_changed(self, name: str, before: Calendar, after: Calendar) -> None:
        if not after.is_within(before):
            self.due[name] = None
        if len(self.due) > _MOST_NAMED:
            self.due = {DEFAULTS: None}

    def begin_recount(self, now: float, calendars: Callable[[], Mapping[str, Calendar]]) -> None:
        """`calendars` gives, by `key_of`, those of `DEFAULTS` and of all that may differ."""
        if self.recount or not self.due:
            return
        known, due, self.due = calendars(), self.due, {}
        usual = known[key_of(DEFAULTS, "")]
        keys = known if DEFAULTS in due else (key_of(name, "") for name in due)
        own = {key: known[key] for key in keys if known.get(key, usual) != usual}
        order = Recount(self.recounts + 1, quarter_of(now), list(due), own, usual)
        if order.periods:
            self.recount, self.recounts = order, order.number

    def put_off_recount(self) -> None:
        """Begin it again later. Its order may name every tenant, which is too much to carry."""
        if order := self.recount:
            self.due |= dict.fromkeys(order.owners)
            self.recount, self.changes = None, []

    def note(self, name: str, quarter: int, cost: Cost, epoch: str, number: int) -> None:
        """Remember a change until the recount says whether it has seen it."""
        if self.recount and self.recount.calendar(name).counts:
            self.changes.append(LateSpend(name, quarter, dict(cost), epoch, number))
            self.noted += 1

    def recounted(self, result: Recounted) -> bool:
        """False if this is the answer to an earlier recount."""
        if (order := self.recount) is None or order.number != result.number:
            return False
        for name, quarter, amounts, epoch, number in self.changes:
            if number > result.cuts.get(epoch, 0):
                for period in {each for each, _ in order.calendar(name).periods(order.quarter)}:
                    if period.start <= quarter < period.end:
                        result.add(order, name, period, amounts)
        # In a period that began before the journals are whole, a recount can only raise a count.
        whole = {period for period in order.periods if period.start >= result.whole_since}
        if DEFAULTS in order.owners:
            for period in whole:
                self._counts(period).clear()
        for name in order.owners:
            for period, unit in order.calendar(name).periods(order.quarter):
                if period in whole:
                    self._counts(period).pop(key_of(name, unit), None)
        for period in order.periods:
            if found := result.periods.get(period.name):
                counts = self._counts(period)
                for key, amount in found.amounts.items():
                    counts[key] = max(amount, counts.get(key, ZERO))
        self.recount, self.changes = None, []
        return True

    def _counts(self, period: Period) -> dict[str, Decimal]:
        counts = self.periods.setdefault(period.name, Counts(period.end))
        counts.end = max(counts.end, period.end)
        return counts.amounts

    def can_count(self, name: str, balance: Balance, most: int) -> bool:
        """Whether this budget has its count already, or there is room for one more."""
        counts = self.periods.get(balance.period.name)
        if counts and key_of(name, balance.budget.unit) in counts.amounts:
            return True
        return self.counts < most

    def forget_before(self, quarter: int) -> None:
        """A period lingers, since one provider may ask about the next before another has done."""
        for name in [n for n, counts in self.periods.items() if counts.end <= quarter - QUARTER]:
            del self.periods[name]


RECOUNT, RECOUNTED = Packer(Recount), Packer(Recounted)
