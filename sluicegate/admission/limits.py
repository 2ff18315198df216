"""A provider's limits in force: its workers' files, under what operators have set."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from sluicegate.admission.messages import POOL, Lane
from sluicegate.admission.state import AdmissionState
from sluicegate.model.budgets import Budget, lay_over
from sluicegate.model.units import Window
from sluicegate.model.usage import TASKS

T = TypeVar("T")
Rule = Window | Budget


class Limit(NamedTuple):
    """An amount of a unit, over a sliding window or a calendar period."""

    account: str
    """Empty for a limit of the whole provider."""
    rule: Rule


class InForce:
    def __init__(self, state: AdmissionState) -> None:
        self._state = state
        self._on: dict[str, list[Limit]] = {}

    def changed(self) -> None:
        """Call this whenever a rate or a budget of the state has changed."""
        self._on.clear()

    @property
    def pace(self) -> tuple[Window, ...]:
        """The provider's windows in tasks. Every submit waits for them alike."""
        return tuple(window for window in self.windows("") if window.unit == TASKS)

    def windows(self, account: str) -> tuple[Window, ...]:
        state = self._state
        if account:
            return _own_or_default(account, state.limits.account_rates, {}) or ()
        return lay_over(state.rate_override or (), () if state.rate_replaces else state.limits.rate)

    def budgets(self, account: str) -> tuple[Budget, ...]:
        state = self._state
        file = state.limits.account_budgets
        if not account:
            below = state.limits.budget
        elif account == "*" or account in file:
            below = file.get(account, ())
        else:
            below = self.budgets("*")
        if account not in state.budget_overrides:
            return below
        replaces = state.budget_replaces.get(account)
        return lay_over(state.budget_overrides[account], () if replaces else below)

    def concurrency(self, account: str) -> int | None:
        state = self._state
        if account:
            return _own_or_default(account, state.limits.accounts, state.account_overrides)
        return None

    def own(self, account: str) -> list[Limit]:
        """The limits of an account, or those of the provider apart from its pace."""
        windows = (w for w in self.windows(account) if account or w.unit != TASKS)
        rules: list[Rule] = [*windows, *self.budgets(account)]
        return [Limit(account, rule) for rule in rules]

    def on(self, account: str) -> list[Limit]:
        """The limits that a task of this account, or of none, has to fit."""
        if account not in self._on:
            self._on[account] = self.own("") + (self.own(account) if account else [])
        return self._on[account]

    def choices(self, account: str) -> tuple[str, ...]:
        """The accounts that a lane's tasks may be given."""
        if account != POOL:
            return (account,)
        # Once every file has dropped the pool, the handler's own key is meant.
        pool = self._state.limits.pool
        return ("",) if pool is None else pool

    def counts_costs(self, lane: Lane) -> bool:
        """Whether a window or a budget may hold a lane's tasks back. Its tenant may have one."""
        return bool(lane.tenant or lane.account == POOL or self.on(lane.account))


def exceeds(count: int, limit: int | None) -> bool:
    return limit is not None and count > limit


def _own_or_default(name: str, file: Mapping[str, T], overrides: Mapping[str, T]) -> T | None:
    return overrides.get(name, file.get(name, overrides.get("*", file.get("*"))))
