"""Routes that steer providers and change limits."""

from sluicegate.web.api import orders
from sluicegate.web.api.common import WholeClient, new_router
from sluicegate.web.auth import Operator

router = new_router("limits")


@router.post("/providers/{provider:segment}/pause", status_code=204)
async def pause(
    provider: str, client: WholeClient, caller: Operator, body: orders.Pause | None = None
) -> None:
    """Once this has answered, no submit starts until `resume` or the end of `duration`."""
    await client.pause(provider, by=caller.name, **(body or orders.Pause()).arguments())


@router.post("/providers/{provider:segment}/resume", status_code=204)
async def resume(
    provider: str, client: WholeClient, caller: Operator, body: orders.Resume | None = None
) -> None:
    """End a pause, and reopen what the circuit breaker has stopped."""
    await client.resume(provider, by=caller.name, **(body or orders.Resume()).arguments())


@router.post("/limits/rate", status_code=204)
async def limit_rate(body: orders.RateLimit, client: WholeClient, caller: Operator) -> None:
    """Set a provider's rate."""
    await client.limit_rate(by=caller.name, **body.arguments())


@router.post("/limits/account", status_code=204)
async def limit_account(body: orders.AccountLimit, client: WholeClient, caller: Operator) -> None:
    """Set an account's concurrency."""
    await client.limit_account(by=caller.name, **body.arguments())


@router.post("/limits/tenant", status_code=204)
async def limit_tenant(body: orders.TenantLimit, client: WholeClient, caller: Operator) -> None:
    """Set a tenant's quota, over its plan."""
    await client.limit_tenant(by=caller.name, **body.arguments())


@router.post("/limits/budget", status_code=204)
async def limit_budget(body: orders.BudgetLimit, client: WholeClient, caller: Operator) -> None:
    """Set the budgets of a tenant, a provider or an account."""
    await client.limit_budget(by=caller.name, **body.arguments())


@router.post("/tenants", status_code=204)
async def set_tenants(body: orders.Plans, client: WholeClient, caller: Operator) -> None:
    """Set tenants' plans in one step."""
    await client.set_tenants(by=caller.name, **body.arguments())
