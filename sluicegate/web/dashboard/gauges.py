"""Every kind of use and limit in one shape, so that one chart and one meter can show them all."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Literal

from sluicegate.model.reports import AccountStatus, LimitUse, ProviderStatus, Source, TenantStatus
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
    source: Source | None = None
    resets_at: datetime | None = None

    @property
    def origin(self) -> str:
        """Where the limit comes from, unless that is the file."""
        return "" if self.source is None or self.source.origin == "file" else str(self.source)

    @property
    def can_change(self) -> bool:
        """What the provider itself limits is nobody's to change."""
        own = self.source is None or self.source.origin not in ("provider", "refusals")
        return own and self.kind != "waiting"

    @property
    def share(self) -> float:
        return 0 if self.limit is None else _share(self.used, self.limit)


def of_provider(provider: ProviderStatus) -> list[Gauge]:
    owner = Owner(provider.name)
    rates = (
        Gauge(owner, "rate", _per(TASKS, w.rate), w.used, w.limit, w.rate, w.source)
        for w in provider.rate
    )
    return [
        Gauge(owner, "waiting", "Waiting", provider.waiting),
        _slots(
            owner,
            "concurrency",
            provider.running,
            provider.concurrency,
            provider.concurrency_source,
        ),
        *rates,
        *of_limits(owner, provider.limits),
    ]


def of_account(provider: str, account: AccountStatus) -> list[Gauge]:
    owner = Owner(provider, account.name)
    slots = _slots(
        owner, "concurrency", account.running, account.concurrency, account.concurrency_source
    )
    return [slots, *of_limits(owner, account.limits)]


def of_tenant(tenant: TenantStatus) -> list[Gauge]:
    owner = Owner(tenant=tenant.name)
    return [
        Gauge(owner, "waiting", "Waiting", tenant.waiting),
        _slots(owner, "quota", tenant.active, tenant.quota, tenant.quota_source),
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


def _slots(owner: Owner, kind: Kind, used: int, limit: int | None, source: Source | None) -> Gauge:
    label = "Active tasks" if kind == "quota" else "Jobs running"
    return Gauge(owner, kind, label, used, limit, "" if limit is None else str(limit), source)


def of_limits(owner: Owner, limits: Iterable[LimitUse]) -> list[Gauge]:
    return [
        Gauge(
            owner,
            each.kind,
            _label(each),
            each.used,
            each.limit,
            each.name.removesuffix(" at once"),
            each.source,
            each.resets_at,
        )
        for each in limits
    ]


def _per(unit: str, rate: str) -> str:
    period = rate.rpartition("/")[2]
    period = {"s": "second", "min": "minute", "h": "hour"}.get(period, period)
    return f"{'Submits' if unit == TASKS else unit.capitalize()} per {period}"


def _label(limit: LimitUse) -> str:
    if limit.kind == "concurrency":
        return f"{limit.unit.capitalize()} at once"
    if limit.kind == "budget":
        return f"Budget, {limit.unit} per {limit.name.rpartition('/')[2]}"
    stated = f", for {limit.source.by}" if limit.source.origin == "provider" else ""
    return _per(limit.unit, limit.name) + stated
