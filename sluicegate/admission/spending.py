"""What has been spent of budgets, in the periods that are still running."""

from base64 import b64encode
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple

from sluicegate.admission.cost import Cost, within
from sluicegate.admission.messages import Dated
from sluicegate.model.budgets import QUARTER, Budget, Period, period_of
from sluicegate.model.reports import LimitUse
from sluicegate.model.units import utc
from sluicegate.model.usage import ZERO, Amount


@lru_cache(maxsize=4096)
def key_of(name: str, unit: str) -> str:
    """Twelve characters however long the name, so that a bound on counts is a bound on bytes."""
    return b64encode(blake2b(f"{unit} {name}".encode(), digest_size=9).digest()).decode()


class Balance(NamedTuple):
    """One budget of one provider, account or tenant, in one period."""

    budget: Budget
    period: Period
    spent: Decimal
    reserved: Decimal
    """By tasks that are under way, and may yet return it."""

    @property
    def free(self) -> Decimal:
        return self.budget.limit - self.spent - self.reserved

    def shown(self, *, overridden: bool) -> LimitUse:
        return LimitUse(
            name=str(self.budget),
            kind="budget",
            unit=self.budget.unit,
            limit=self.budget.limit,
            used=self.spent + self.reserved,
            reserved=self.reserved,
            resets_at=utc(self.period.end),
            overridden=overridden,
        )


@dataclass
class Counts:
    end: float
    amounts: dict[str, Amount] = field(default_factory=dict)


@dataclass
class Spending:
    periods: dict[str, Counts] = field(default_factory=dict)

    @property
    def counts(self) -> int:
        return sum(len(counts.amounts) for counts in self.periods.values())

    def balance(
        self, name: str, budget: Budget, timezone: str | None, quarter: int, *reserved: Dated
    ) -> Balance:
        period = period_of(budget.span, timezone, quarter)
        counts = self.periods.get(period.name)
        spent = counts.amounts.get(key_of(name, budget.unit), ZERO) if counts else ZERO
        held = sum((within(dated, period, budget.unit) for dated in reserved), ZERO)
        return Balance(budget, period, spent, held)

    def add(
        self, name: str, budgets: Iterable[Budget], timezone: str | None, quarter: int, cost: Cost
    ) -> None:
        """Count a cost, or a correction that may be negative, in each of the budgets' periods."""
        for span, unit in dict.fromkeys((b.span, b.unit) for b in budgets if b.unit in cost):
            period, key = period_of(span, timezone, quarter), key_of(name, unit)
            counts = self.periods.setdefault(period.name, Counts(period.end))
            counts.end = max(counts.end, period.end)
            # What is corrected may have been spent before the budget was set.
            counts.amounts[key] = max(ZERO, counts.amounts.get(key, ZERO) + cost[unit])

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
