"""Every kind of limit and its use in one shape, so that one meter and one form can show them."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Literal

from sluicegate.model.reports import AccountStatus, LimitUse, ProviderStatus, Source, TenantStatus
from sluicegate.model.usage import TASKS
from sluicegate.web.dashboard.formats import sentence, unit_name

Kind = Literal["concurrency", "quota", "rate", "budget"]

_PERIODS = {"s": "second", "min": "minute", "h": "hour"}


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
    used: Decimal | int
    limit: Decimal | int | None
    source: Source | None
    unit: str = TASKS
    period: str = ""
    """As it is written after the slash."""
    resets_at: datetime | None = None

    @property
    def label(self) -> str:
        unit = "tasks" if self.kind == "quota" else unit_name(self.unit)
        when = f"per {period_name(self.period)}" if self.period else "at once"
        return sentence(f"{'budget, ' * (self.kind == 'budget')}{unit} {when}")

    @property
    def can_change(self) -> bool:
        """What the provider itself limits is nobody's to change."""
        return self.source is None or self.source.origin not in ("provider", "refusals", "start")

    @property
    def share(self) -> float:
        return 0 if self.limit is None else _share(self.used, self.limit)


def period_name(period: str) -> str:
    return _PERIODS.get(period, period)


def of_provider(provider: ProviderStatus) -> list[Gauge]:
    owner, source = Owner(provider.name), provider.concurrency_source
    return [
        Gauge(owner, "concurrency", provider.running, provider.concurrency, source),
        *(
            Gauge(owner, "rate", w.used, w.limit, w.source, TASKS, _per(w.rate))
            for w in provider.rate
        ),
        *of_limits(owner, provider.limits),
    ]


def of_account(provider: str, account: AccountStatus) -> list[Gauge]:
    owner, source = Owner(provider, account.name), account.concurrency_source
    slots = Gauge(owner, "concurrency", account.running, account.concurrency, source)
    return [slots, *of_limits(owner, account.limits)]


def of_tenant(tenant: TenantStatus) -> list[Gauge]:
    owner = Owner(tenant=tenant.name)
    quota = Gauge(owner, "quota", tenant.active, tenant.quota, tenant.quota_source)
    return [quota, *of_limits(owner, tenant.limits)]


def of_limits(owner: Owner, limits: Iterable[LimitUse]) -> list[Gauge]:
    return [
        Gauge(owner, it.kind, it.used, it.limit, it.source, it.unit, _per(it.name), it.resets_at)
        for it in limits
    ]


def fullest_budget(limits: Iterable[LimitUse]) -> float:
    return max((_share(it.used, it.limit) for it in limits if it.kind == "budget"), default=0)


def _share(used: Decimal | int, limit: Decimal | int) -> float:
    return float(used / limit) if limit else 1


def _per(rule: str) -> str:
    return rule.partition("/")[2]
