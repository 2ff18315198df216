"""The actions on providers and limits. In each, a limit of None undoes the change."""

from collections.abc import Iterable
from typing import Self

from pydantic import StrictBool, field_validator, model_validator

from sluicegate.admission import messages
from sluicegate.client import orders
from sluicegate.client.actions.arguments import Count, Reason
from sluicegate.client.actions.base import Actor, Control
from sluicegate.model.config import TenantLimits
from sluicegate.model.errors import BadInput, ConfigError
from sluicegate.model.limits import Budgets, Concurrency, Kind, Limit, Limits, Rate
from sluicegate.model.records import Name
from sluicegate.model.reports import Change
from sluicegate.model.units import Duration
from sluicegate.model.usage import TASKS

MOST_PLANS = 10_000


class Pause(Control):
    """Once this has answered, no submit starts until `resume` or the end of `duration`."""

    name, path = "pause", "providers/{provider}/pause"

    provider: Name
    reason: Reason = ""
    duration: Duration | None = None
    shorten: StrictBool = False
    """Replace a pause that would last longer. Without this, that one stays."""

    @field_validator("duration")
    @classmethod
    def _holds_something_back(cls, seconds: float | None) -> float | None:
        if seconds == 0:
            raise BadInput("a pause must be longer than 0")
        return seconds

    async def apply(self, actor: Actor) -> list[Change]:
        order = messages.Pause(actor.name, self.reason, self.duration, shorten=self.shorten)
        return [await orders.tell(actor.client.deployment, self.provider, order)]


class Resume(Control):
    """End a pause, and reopen what the circuit breaker has stopped."""

    name, path = "resume", "providers/{provider}/resume"

    provider: Name
    reason: Reason = ""

    async def apply(self, actor: Actor) -> list[Change]:
        order = messages.Resume(actor.name, reason=self.reason)
        return [await orders.tell(actor.client.deployment, self.provider, order)]


class _Limit(Control):
    reason: Reason = ""
    """For the log of changes."""


class LimitRate(_Limit):
    """Set the rates of a provider, or of one of its accounts."""

    name, path = "limit_rate", "limits/rate"

    provider: Name
    rate: Rate | None
    """Such as "5/s". Null returns to the file's value."""
    account: Name | None = None
    replace: StrictBool = False
    """Remove the rates of other units or spans too."""

    async def apply(self, actor: Actor) -> list[Change]:
        return await _set(actor, self, self.provider, "rate", self.rate)


class LimitConcurrency(_Limit):
    """Set how much a provider, or one of its accounts, runs at once."""

    name, path = "limit_concurrency", "limits/concurrency"

    provider: Name
    concurrency: Concurrency | None
    """Such as 30 jobs, or "2000000 tokens". Null returns to the file's value."""
    account: Name | None = None
    replace: StrictBool = False
    """Remove the limits in other units too."""

    async def apply(self, actor: Actor) -> list[Change]:
        return await _set(actor, self, self.provider, "concurrency", self.concurrency)


class LimitAccount(LimitConcurrency):
    """Set how much an account runs at once."""

    name, path = "limit_account", "limits/account"

    account: Name


class LimitTenant(_Limit):
    """Set a tenant's quota, over its plan."""

    name, path = "limit_tenant", "limits/tenant"

    tenant: Name
    quota: Count | None
    """Null returns to the tenant's plan."""

    async def apply(self, actor: Actor) -> list[Change]:
        terms = {self.tenant: TenantLimits(quota=self.quota)}
        return await orders.set_tenants(
            actor.client.deployment, terms, "operator", actor.name, reason=self.reason
        )


class LimitBudget(_Limit):
    """Set the budgets of a tenant, a provider, or a provider and one of its accounts."""

    name, path = "limit_budget", "limits/budget"

    budget: Budgets | None
    """Such as "50 pages/month". An empty list is no budget, and null undoes the change."""
    tenant: Name | None = None
    provider: Name | None = None
    account: Name | None = None
    replace: StrictBool = False
    """Remove the budgets of other units or spans too."""

    @model_validator(mode="after")
    def _one_owner(self) -> Self:
        if bool(self.tenant) == bool(self.provider) or (self.tenant and self.account):
            raise BadInput("give a tenant, a provider, or a provider and one of its accounts")
        return self

    async def apply(self, actor: Actor) -> list[Change]:
        deployment = actor.client.deployment
        if self.provider is None:
            _check_units(actor, f"tenant {self.tenant}", self.budget, None)
            terms = {self.tenant or "": TenantLimits(budget=self.budget)}
            return await orders.set_tenants(
                deployment,
                terms,
                "operator",
                actor.name,
                keep_budgets=not self.replace,
                reason=self.reason,
            )
        return await _set(actor, self, self.provider, "budget", self.budget)


class SetTenants(Control):
    """Set tenants' plans in one step. What an operator has set over a plan stays."""

    name, path = "set_tenants", "tenants"

    tenants: dict[Name, TenantLimits | None]
    """Null removes a plan. In a plan, what is left out stays, and null returns to the file's."""
    replace: StrictBool = False
    """Remove all other plans."""

    @field_validator("tenants", mode="before")
    @classmethod
    def _fit_one_call(cls, tenants: object) -> object:
        if isinstance(tenants, dict) and len(tenants) > MOST_PLANS:
            raise BadInput(f'at most {MOST_PLANS} tenants fit one call; let "*" cover the usual')
        return tenants

    async def apply(self, actor: Actor) -> list[Change]:
        removed = TenantLimits.model_validate(dict.fromkeys(TenantLimits.model_fields))
        plans = {name: plan or removed for name, plan in self.tenants.items()}
        budgets = {budget for plan in plans.values() for budget in plan.budget or ()}
        _check_units(actor, "a tenant's plan", sorted(budgets, key=str), None)
        deployment = actor.client.deployment
        return await orders.set_tenants(deployment, plans, "plan", actor.name, replace=self.replace)


CONTROLS = (
    Pause,
    Resume,
    LimitRate,
    LimitConcurrency,
    LimitAccount,
    LimitTenant,
    LimitBudget,
    SetTenants,
)


async def _set(
    actor: Actor,
    action: LimitRate | LimitConcurrency | LimitBudget,
    provider: str,
    kind: Kind,
    new: Limits | None,
) -> list[Change]:
    account = action.account
    if account not in (None, "*") and provider in actor.client.config.providers:
        actor.client.catalog.check_account(provider, account or "")
    _check_units(actor, f"provider {provider}", new, provider)
    order = messages.SetLimits(kind, account or "", new, actor.name, replace=action.replace)
    return [await orders.tell(actor.client.deployment, provider, order, action.reason)]


def _check_units(
    actor: Actor, whose: str, rules: Iterable[Limit] | None, provider: str | None
) -> None:
    """An operator's file may have no handlers, or ones that do not import here."""
    if not (rules := [rule for rule in rules or () if rule.unit != TASKS]):
        return
    try:
        catalog = actor.client.catalog
    except ConfigError:
        return
    try:
        catalog.check_units(whose, rules, provider)
    except ConfigError as error:  # Here the mistake is the caller's, and not the file's.
        raise BadInput(str(error)) from None
