"""How much of each of a provider's limits is in use, and when a cost fits one."""

import math
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

from sluicegate.admission.cost import Cost, add_dated
from sluicegate.admission.limits import DEFAULTS, InForce, Rule, Stated, stated_for
from sluicegate.admission.messages import Dated, Reading
from sluicegate.admission.rate import Sends
from sluicegate.admission.spending import Balance, Calendar, key_of
from sluicegate.admission.state import AdmissionState, Recent
from sluicegate.model.periods import QUARTER, quarter_of
from sluicegate.model.reports import LimitUse
from sluicegate.model.usage import TASKS, ZERO

MOST_COUNTS = 1000
"""Of budgets, and again of windows. An account that would need one more waits for another's end."""
_MOST_STATED = 100
"""Of the owners whose stated limits are kept. The one that has been silent longest gives way."""
_SENDS_KEPT = 2000
"""Over all windows, beyond four each. More are merged, which can only make a task wait longer."""
_LEFT_FOR_OTHERS = Decimal("0.03")
"""The share of a stated limit that covers what other programs take between two replies."""


@lru_cache(maxsize=4096)
def owners_of(account: str, handler: str = "") -> tuple[str, ...]:
    """Those whose limits count a task. Without a handler, only those that people give limits."""
    owners = ("", account) if account else ("",)
    return (*owners, stated_for(account, handler)) if handler else owners


class Meters:
    def __init__(self, state: AdmissionState, limits: InForce) -> None:
        self._state = state
        self._limits = limits
        self._running: defaultdict[tuple[str, str], Decimal] = defaultdict(Decimal)
        """By owner and unit, what jobs hold at once."""
        self._out: defaultdict[tuple[str, str], Decimal] = defaultdict(Decimal)
        """Likewise, the costs of grants whose requests have not been reported as sent."""
        self._reserved: dict[str, Dated] = {}

    def opens(self, rule: Rule, amount: Decimal, at: float) -> float:
        """When an amount fits. For a budget, that is asked of the period that `at` lies in.

        Infinity if a report must come first.
        """
        owner, limit = rule.owner, rule.limit
        if limit.span is None:
            return 0 if self._running[owner, limit.unit] + amount <= limit.amount else math.inf
        if isinstance(limit.span, str):
            balance, spending = self.balance(rule, at), self._state.spending
            full = owner and not spending.can_count(owner, balance, MOST_COUNTS)
            if full or spending.is_unknown(owner):
                return quarter_of(at) + QUARTER
            return 0 if amount <= balance.free else balance.period.end
        windows = self._state.windows
        if owner and len(windows) >= MOST_COUNTS and key_of(owner, limit.unit) not in windows:
            return min(recent.until for recent in windows.values()) + 2
        # The provider has the last word on a request that is larger than what it states.
        amount = min(amount, limit.amount) if rule.origin == "provider" else amount
        out = self._out[owner, limit.unit]
        opens = self.sends(owner, limit.unit).earliest(limit, out, amount)
        return self._refilled(rule, out + amount, opens) if rule.origin == "provider" else opens

    def _refilled(self, rule: Rule, needed: Decimal, window_opens: float) -> float:
        """A provider that says what remains has a token bucket, which refills steadily."""
        limit = rule.limit
        _, remaining, at = next(
            s for s in self._limits.state.stated[rule.owner] if s.limit == limit
        )
        if remaining is None:
            return window_opens
        needed += self.sends(rule.owner, limit.unit).since(at)
        if needed > limit.amount:  # The next reply tells more, or else this one grows too old.
            return max(window_opens, at + limit.seconds)
        lacking = min(needed + _LEFT_FOR_OTHERS * limit.amount, limit.amount) - remaining
        return at + float(lacking / limit.amount) * limit.seconds if lacking > 0 else 0

    def use(self, rule: Rule, now: float) -> LimitUse:
        owner, limit = rule.owner, rule.limit
        if limit.kind == "budget":
            return self.balance(rule, now).shown(rule.source)
        used = self._running[owner, limit.unit]
        if limit.kind == "rate":
            used = Decimal(self.sends(owner, limit.unit).since(now - limit.seconds))
        return LimitUse.of(limit, used, rule.source)

    def running(self, owner: str) -> int:
        """The slots that are in use."""
        return int(self._running.get((owner, TASKS), 0))

    def busy_accounts(self) -> list[str]:
        return [
            owner for (owner, unit), n in self._running.items() if owner and unit == TASKS and n
        ]

    def unreported(self, owner: str) -> int:
        """The calls that were granted, and have not been reported as sent."""
        return int(self._out[owner, TASKS])

    def sends(self, owner: str, unit: str) -> Sends:
        if not owner and unit == TASKS:
            return self._state.sends
        recent = self._state.windows.get(key_of(owner, unit))
        return recent.sends if recent else Sends()

    def balance(self, rule: Rule, at: float) -> Balance:
        timezone, reserved = self._limits.file.timezone, self._reserved.get(rule.owner, {})
        spending = self._state.spending
        return spending.balance(rule.owner, rule.limit, timezone, quarter_of(at), reserved)

    # What grants take. A sign of -1 gives it back.

    def occupy(self, account: str, cost: Cost, sign: int) -> None:
        _count(self._running, owners_of(account), cost, sign)

    def take_token(self, account: str, handler: str, cost: Cost, sign: int) -> None:
        _count(self._out, owners_of(account, handler), cost, sign)

    def reserve(self, account: str, quarter: int, cost: Cost, sign: int) -> None:
        for owner in owners_of(account):
            add_dated(self._reserved, owner, quarter, cost, sign)

    # What reports tell.

    def sent(self, account: str, handler: str, cost: Cost, at: float) -> None:
        """Count requests in the provider's own log of them all, and in the other windows."""
        if requests := int(cost.get(TASKS, 0)):
            self._state.sends.add(at, requests)
        self.fill_windows(account, handler, cost, at)

    def fill_windows(self, account: str, handler: str, cost: Cost, at: float) -> None:
        for key, (unit, seconds) in self._windows(account, handler).items():
            if cost.get(unit):
                recent = self._state.windows.setdefault(key, Recent(Sends(), seconds))
                recent.seconds = seconds
                recent.sends.add(at, cost[unit])

    def refund(self, account: str, handler: str, unused: Cost, at: float) -> None:
        """Take from the windows what a request that arrived at this time has not used."""
        for key, (unit, _) in self._windows(account, handler).items():
            if unused.get(unit, 0) > 0 and (recent := self._state.windows.get(key)):
                recent.sends.take_back(at, unused[unit])

    def read(self, account: str, handler: str, readings: Iterable[Reading], at: float) -> bool:
        """Take in what a reply has stated. True if a limit has changed."""
        stated, owner = self._limits.state.stated, stated_for(account, handler)
        old = stated.get(owner, [])
        if old and at < old[0].at:
            return False
        stated.pop(owner, None)
        new = stated[owner] = [Stated(limit, remaining, at) for limit, remaining in readings]
        if len(stated) > _MOST_STATED:
            del stated[next(iter(stated))]
        return [each.limit for each in old] != [each.limit for each in new]

    def spend(self, account: str, quarter: int, cost: Cost) -> None:
        spending = self._state.spending
        for owner in owners_of(account):
            if (calendar := self._calendar(owner)).counts:
                spending.add(owner, calendar, quarter, cost)
            spending.note(owner, quarter, cost, self._state.epoch, spending.noted + 1)

    def begin_counts(self, account: str, quarter: int, cost: Cost) -> None:
        for owner in owners_of(account):
            if (calendar := self._calendar(owner)).counts:
                self._state.spending.add(owner, calendar, quarter, dict.fromkeys(cost, ZERO))

    def calendars(self) -> dict[str, Calendar]:
        """Of the provider, of the accounts that have limits of their own, and of all others."""
        owners = ("", DEFAULTS, *sorted(self._limits.named_accounts()))
        return {owner: self._calendar(owner) for owner in owners}

    def tidy(self, now: float) -> None:
        state = self._state
        state.spending.forget_before(quarter_of(now))
        state.sends.compact(
            max((r.limit.seconds for r in self._limits.per_call("")), default=0), now
        )
        most = 4 + _SENDS_KEPT // (len(state.windows) or 1)
        for key, recent in list(state.windows.items()):
            if recent.until < now:
                del state.windows[key]
            elif len(recent.sends.times) > most:
                recent.sends.coarsen(now - recent.seconds, recent.seconds / (most // 2))

    def _calendar(self, owner: str) -> Calendar:
        if not self._limits.of(owner):
            return _NO_CALENDAR
        return Calendar.of(self._limits.limits(owner, "budget"), self._limits.file.timezone)

    def _windows(self, account: str, handler: str) -> dict[str, tuple[str, float]]:
        """By the key of each log that counts such a task, its unit and its longest window."""
        logs: dict[str, tuple[str, float]] = {}
        for rule in self._limits.by_cost(account, handler):
            if (limit := rule.limit).kind == "rate":
                key = key_of(rule.owner, limit.unit)
                logs[key] = max(logs.get(key, ("", 0)), (limit.unit, limit.seconds))
        return logs


_NO_CALENDAR = Calendar()


def _count(
    amounts: defaultdict[tuple[str, str], Decimal], owners: Iterable[str], cost: Cost, sign: int
) -> None:
    for unit, amount in cost.items():
        change = amount if sign > 0 else -amount
        for owner in owners:
            amounts[owner, unit] += change
