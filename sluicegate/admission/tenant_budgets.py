"""The ledger's side of tenants' budgets.

A provider reports its reservations as a level, which replaces the last, and what was spent as a
change, which counts once because the ledger answers each request once. Both come in one request,
so no amount is ever in neither.
"""

from dataclasses import dataclass, field
from decimal import Decimal

from sluicegate.admission.cost import add, add_dated, copy_of, covered, slots_for
from sluicegate.admission.messages import Allowance, Borrow, Dated, Want
from sluicegate.admission.spending import Balance, Spending
from sluicegate.admission.terms import TenantTerms
from sluicegate.model.alerts import NEARLY_SPENT
from sluicegate.model.periods import QUARTER
from sluicegate.model.usage import ZERO, total

MOST_COUNTS = 40_000
"""One for each budget of each tenant that has used it in its period. Further tenants wait."""
MOST_NEARLY_SPENT = 200
"""Further tenants are named as such only while they have tasks."""
_LONGEST_JOB = 7 * 86400


@dataclass
class TenantBudgets:
    spending: Spending = field(default_factory=Spending)
    reserved: dict[str, dict[str, Dated]] = field(default_factory=dict)
    """By provider, then by tenant. It includes what was lent and may not have been granted."""
    short: dict[str, dict[str, float]] = field(default_factory=dict)
    """By tenant, the providers that wait for its budget, and when they will ask again unbidden."""
    nearly_spent: dict[str, float] = field(default_factory=dict)
    """Tenants that need attention although they may be idle, and until when."""

    def balances(self, tenant: str, terms: TenantTerms, quarter: int) -> list[Balance]:
        reserved = [tenants[tenant] for tenants in self.reserved.values() if tenant in tenants]
        return [
            self.spending.balance(tenant, budget, terms.timezone, quarter, *reserved)
            for budget in terms.budget or ()
        ]

    def take_report(self, borrow: Borrow, tenant: str, terms: TenantTerms, want: Want) -> bool:
        """Whether a task that waits for the tenant's budget may now fit, or have lost all hope."""
        provider = borrow.provider
        before = self.reserved.setdefault(provider, {}).pop(tenant, {})
        if want.reserved:
            self.reserved[provider][tenant] = copy_of(want.reserved)
        for quarter, amounts in (want.spent or {}).items() if terms.budget else ():
            self.spending.add(tenant, terms.calendar, quarter, amounts)
            self.spending.note(tenant, quarter, amounts, borrow.epoch, borrow.version)
        for each in self.balances(tenant, terms, want.quarter) if want.spent else ():
            has_room = tenant in self.nearly_spent or len(self.nearly_spent) < MOST_NEARLY_SPENT
            if has_room and 0 < NEARLY_SPENT * each.budget.amount <= each.spent:
                self.nearly_spent[tenant] = max(each.period.end, self.nearly_spent.get(tenant, 0))
        return bool(want.spent) or before != (want.reserved or {})

    def allow(self, provider: str, tenant: str, terms: TenantTerms, want: Want) -> Allowance:
        """Count how many of the wanted tasks fit, in their order. Nothing is lent yet."""
        balances = self.balances(tenant, terms, want.quarter)
        until = min(balance.period.end for balance in balances)
        room: dict[str, Decimal] = {}
        unknown = self.spending.is_unknown(tenant)
        for balance in balances:
            free, unit = balance.free, balance.budget.unit
            if unknown or not self.spending.can_count(tenant, balance, MOST_COUNTS):
                free, until = Decimal(-1), want.quarter + QUARTER
            room[unit] = min(free, room.get(unit, free))
        if unknown:  # Its waiting tasks may be over budget, whether or not it is their turn.
            self.short.setdefault(tenant, {})[provider] = until
        left, fitting = dict(room), 0
        for cost in want.costs:
            if any(cost[unit] > left.get(unit, ZERO) for unit in room.keys() & cost.keys()):
                self.short.setdefault(tenant, {})[provider] = until
                break
            add(left, cost, -1)
            fitting += slots_for(cost)
        # A budget of 0 holds tasks that may wait, as a quota of 0 does.
        if unknown or terms.over_budget == "wait":
            most = [(b.budget, b.budget.amount) for b in balances if b.budget.amount]
        else:
            most = [(b.budget, b.budget.amount - b.spent) for b in balances]
        return Allowance(want.quarter, fitting, fitting < want.more, room, most, until)

    def lend(self, provider: str, tenant: str, terms: TenantTerms, want: Want, slots: int) -> None:
        if not slots:
            return
        lent = total(covered(want.costs, slots))
        add_dated(self.reserved.setdefault(provider, {}), tenant, want.quarter, lent)
        if terms.budget:  # Begin the counts now, while there is known to be room for them.
            self.spending.add(tenant, terms.calendar, want.quarter, dict.fromkeys(lent, ZERO))

    def tell_of_changes(self, provider: str, tenant: str, quarter: int) -> None:
        """Have the provider woken if the tenant's terms change, while any job may still run."""
        self.short.setdefault(tenant, {})[provider] = quarter + _LONGEST_JOB

    def forget_before(self, quarter: int) -> None:
        self.spending.forget_before(quarter)
        self.short = {t: each for t, each in self.short.items() if max(each.values()) >= quarter}
        self.nearly_spent = {t: until for t, until in self.nearly_spent.items() if until > quarter}
