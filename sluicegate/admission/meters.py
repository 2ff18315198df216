"""How much of each of a provider's limits is in use, and when a cost fits one."""

import math
from collections import defaultdict
from decimal import Decimal

from sluicegate.admission.cost import Cost, add, add_dated
from sluicegate.admission.limits import InForce, Limit
from sluicegate.admission.messages import Dated
from sluicegate.admission.rate import Sends
from sluicegate.admission.spending import EVERYONE, Balance, Calendar, key_of
from sluicegate.admission.state import AdmissionState, Recent
from sluicegate.model.budgets import QUARTER, Budget, quarter_of
from sluicegate.model.reports import LimitUse
from sluicegate.model.units import Window
from sluicegate.model.usage import ZERO

MOST_COUNTS = 1000
"""Of budgets, and again of windows. An account that would need one more waits for another's end."""
_SENDS_KEPT = 2000
"""Over all windows, beyond four each. More are merged, which can only make a task wait longer."""


class Meters:
    def __init__(self, state: AdmissionState, limits: InForce) -> None:
        self._state = state
        self._limits = limits
        self._out: defaultdict[str, dict[str, Decimal]] = defaultdict(dict)
        """By account, the costs of grants whose requests have not been reported as sent."""
        self._reserved: dict[str, Dated] = {}

    def opens(self, limit: Limit, cost: Cost, at: float) -> float:
        """When a cost fits, which for a budget is asked of the period that `at` lies in.

        Infinity if a report must come first, or if the cost is more than the whole limit.
        """
        account, rule = limit
        if (amount := cost.get(rule.unit)) is None:
            return 0
        if amount > rule.limit:
            return math.inf
        if isinstance(rule, Budget):
            balance = self.balance(account, rule, at)
            spending = self._state.spending
            full = account and not spending.can_count(account, balance, MOST_COUNTS)
            if full or spending.is_unknown(account):
                return quarter_of(at) + QUARTER
            return 0 if amount <= balance.free else balance.period.end
        windows = self._state.windows
        if account and key_of(account, rule.unit) not in windows and len(windows) >= MOST_COUNTS:
            return min(recent.until for recent in windows.values()) + 2
        out = self._out.get(account, {}).get(rule.unit, ZERO)
        return self._sends(account, rule).earliest([rule], out, amount)

    def balance(self, account: str, budget: Budget, at: float) -> Balance:
        state, reserved = self._state, self._reserved.get(account, {})
        timezone = state.limits.timezone
        return state.spending.balance(account, budget, timezone, quarter_of(at), reserved)

    def use(self, limit: Limit, now: float) -> LimitUse:
        account, rule = limit
        if isinstance(rule, Budget):
            overridden = rule in self._state.budget_overrides.get(account, ())
            return self.balance(account, rule, now).shown(overridden=overridden)
        return LimitUse(
            name=str(rule),
            kind="rate",
            unit=rule.unit,
            limit=Decimal(rule.limit),
            used=Decimal(self._sends(account, rule).since(now - rule.seconds)),
            overridden=not account and rule in (self._state.rate_override or ()),
        )

    def take_token(self, account: str, cost: Cost, sign: int = 1) -> None:
        for name in _with_provider(account):
            add(self._out[name], cost, sign)
            if not self._out[name]:
                del self._out[name]

    def sent(self, account: str, cost: Cost, at: float) -> None:
        longest: dict[str, tuple[Decimal, float]] = {}
        for name, rule in self._limits.on(account):
            if isinstance(rule, Window) and cost.get(rule.unit):
                key = key_of(name, rule.unit)
                longest[key] = max(longest.get(key, (ZERO, 0)), (cost[rule.unit], rule.seconds))
        for key, (amount, seconds) in longest.items():
            recent = self._state.windows.setdefault(key, Recent(Sends(), seconds))
            recent.seconds = seconds
            recent.sends.add(at, amount)

    def reserve(self, account: str, quarter: int, cost: Cost, sign: int = 1) -> None:
        for name in _with_provider(account):
            add_dated(self._reserved, name, quarter, cost, sign)

    def spend(self, account: str, quarter: int, cost: Cost) -> None:
        spending = self._state.spending
        for name in self._limited(account):
            spending.add(name, self.calendar(name), quarter, cost)
            spending.note(name, quarter, cost, self._state.epoch, spending.noted + 1)

    def begin_counts(self, account: str, quarter: int, cost: Cost) -> None:
        for name in self._limited(account):
            self._state.spending.add(name, self.calendar(name), quarter, dict.fromkeys(cost, ZERO))

    def calendar(self, account: str) -> Calendar:
        return Calendar.of(self._limits.budgets(account), self._state.limits.timezone)

    def calendars(self) -> dict[str, Calendar]:
        """Of the provider, of the accounts that have budgets of their own, and of all others."""
        state = self._state
        names = ("", EVERYONE, *state.limits.account_budgets, *state.budget_overrides)
        return {name: self.calendar(name) for name in names}

    def tidy(self, now: float) -> None:
        self._state.spending.forget_before(quarter_of(now))
        windows = self._state.windows
        most = 4 + _SENDS_KEPT // (len(windows) or 1)
        for key, recent in list(windows.items()):
            if recent.until < now:
                del windows[key]
            elif len(recent.sends.times) > most:
                recent.sends.coarsen(now - recent.seconds, recent.seconds / (most // 2))

    def _limited(self, account: str) -> tuple[str, ...]:
        """The owners that may have a budget for a task of this account."""
        return _with_provider(account) if self._limits.on(account) else ()

    def _sends(self, account: str, window: Window) -> Sends:
        recent = self._state.windows.get(key_of(account, window.unit))
        return recent.sends if recent else Sends()


def _with_provider(account: str) -> tuple[str, ...]:
    return ("", account) if account else ("",)
