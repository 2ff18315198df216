"""Every kind of use and limit in one shape, so that one chart and one meter can show them all."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Literal

from sluicegate.model.reports import AccountStatus, LimitUse, ProviderStatus, TenantStatus
from sluicegate.model.usage import TASKS

Kind = Literal["waiting", "concurrency", "quota", "rate", "budget"]

NEARLY = 0.9


@dataclass(frozen=True)
class Owner:
    provider: str | None = None
    account: str | None = None
    tenant: str | None = None

    def __str__(self) -> str:
        if self.account:
            return f"account {self.account} at {self.provider}"
        return f"tenant {self.tenant}" if self.tenant else f"provider {self.provider}"


@dataclass(frozen=True)
class Gauge:
    owner: Owner
    kind: Kind
    label: str
    """It stays the same when the limit is changed, so the chart goes on."""
    used: Decimal | int
    limit: Decimal | int | None = None
    rule: str = ""
    """The limit as it is written."""
    overridden: bool = False
    resets_at: datetime | None = None

    @property
    def share(self) -> float:
        return 0 if self.limit is None else _share(self.used, self.limit)


def of_provider(provider: ProviderStatus) -> list[Gauge]:
    owner = Owner(provider.name)
    rates = (
        Gauge(owner, "rate", _per(TASKS, w.rate), w.used, w.limit, w.rate, provider.rate_overridden)
        for w in provider.rate
    )
    return [
        Gauge(owner, "waiting", "Waiting", provider.waiting),
        _slots(owner, "concurrency", provider.running, provider.concurrency, False),
        *rates,
        *of_limits(owner, provider.limits),
    ]


def of_account(provider: str, account: AccountStatus) -> list[Gauge]:
    owner = Owner(provider, account.name)
    slots = _slots(owner, "concurrency", account.running, account.concurrency, account.overridden)
    return [slots, *of_limits(owner, account.limits)]


def of_tenant(tenant: TenantStatus) -> list[Gauge]:
    owner = Owner(tenant=tenant.name)
    return [
        Gauge(owner, "waiting", "Waiting", tenant.waiting),
        _slots(owner, "quota", tenant.active, tenant.quota, tenant.overridden),
        *of_limits(owner, tenant.limits),
    ]


def busiest_accounts(provider: ProviderStatus) -> list[AccountStatus]:
    """Without "*", which holds other accounts' defaults and runs nothing."""
    accounts = (account for account in provider.accounts if account.name != "*")
    return sorted(accounts, key=lambda account: (-account.waiting, -account.running))


def fullest_budget(limits: Iterable[LimitUse]) -> float:
    return max((_share(it.used, it.limit) for it in limits if it.kind == "budget"), default=0)


def _share(used: Decimal | int, limit: Decimal | int) -> float:
    return float(used / limit) if limit else 1


def _slots(owner: Owner, kind: Kind, used: int, limit: int | None, overridden: bool) -> Gauge:
    label = "Active tasks" if kind == "quota" else "Jobs running"
    return Gauge(owner, kind, label, used, limit, "" if limit is None else str(limit), overridden)


def of_limits(owner: Owner, limits: Iterable[LimitUse]) -> list[Gauge]:
    return [
        Gauge(
            owner,
            each.kind,
            _per(each.unit, each.name) if each.kind == "rate" else _budget(each),
            each.used,
            each.limit,
            each.name,
            each.overridden,
            each.resets_at,
        )
        for each in limits
    ]


def _per(unit: str, rate: str) -> str:
    period = rate.rpartition("/")[2]
    period = {"s": "second", "min": "minute", "h": "hour"}.get(period, period)
    return f"{'Submits' if unit == TASKS else unit.capitalize()} per {period}"


def _budget(budget: LimitUse) -> str:
    return f"Budget, {budget.unit} per {budget.name.rpartition('/')[2]}"
