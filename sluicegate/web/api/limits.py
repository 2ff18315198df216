"""Routes for providers, limits and usage."""

from typing import Annotated

from fastapi import Query

from sluicegate.client import TenantClient
from sluicegate.model.errors import BadInput
from sluicegate.model.records import Name
from sluicegate.model.reports import Change, DeploymentStatus, LimitUse, UsageRow
from sluicegate.web.api import shapes
from sluicegate.web.api.common import View, WholeClient, new_router
from sluicegate.web.auth import Operator, OperatorOrReader
from sluicegate.web.hiding import seen_by

router = new_router("limits")


@router.get("/status")
async def status(client: WholeClient, caller: OperatorOrReader) -> DeploymentStatus:
    """Limits, use, backlog, pauses and stops."""
    return seen_by(caller, await client.status())


@router.get("/changes")
async def changes(client: WholeClient, caller: OperatorOrReader) -> list[Change]:
    """The last 1,000 pauses, resumes, resolves and changes of limits, newest first."""
    return [seen_by(caller, change) for change in await client.changes()]


@router.get("/usage")
async def usage(query: Annotated[shapes.UsageQuery, Query()], view: View) -> list[UsageRow]:
    """Add up the jobs submitted in a time, with a row for each group."""
    return await view.usage(**{name: value for name, value in query if value is not None})


@router.get("/budgets")
async def budgets(view: View, tenant: Name | None = None) -> list[LimitUse]:
    """A tenant's budgets, and how much of each it has used. A tenant need not name itself."""
    if not isinstance(view, TenantClient):
        view = view.for_tenant(tenant or "")
    elif tenant not in (None, view.tenant):
        raise BadInput(f"this view is for tenant {view.tenant!r} alone")
    return await view.budgets()


@router.post("/providers/{provider:segment}/pause", status_code=204)
async def pause(
    provider: str, client: WholeClient, caller: Operator, body: shapes.Pause | None = None
) -> None:
    """Once this has answered, no submit starts until `resume` or the end of `duration`."""
    await client.pause(provider, by=caller.name, **(body or shapes.Pause()).arguments())


@router.post("/providers/{provider:segment}/resume", status_code=204)
async def resume(
    provider: str, client: WholeClient, caller: Operator, body: shapes.Resume | None = None
) -> None:
    """End a pause, and reopen what the circuit breaker has stopped."""
    await client.resume(provider, by=caller.name, **(body or shapes.Resume()).arguments())


@router.post("/limits/rate", status_code=204)
async def limit_rate(body: shapes.RateLimit, client: WholeClient, caller: Operator) -> None:
    """Set a provider's rate."""
    await client.limit_rate(by=caller.name, **body.arguments())


@router.post("/limits/account", status_code=204)
async def limit_account(body: shapes.AccountLimit, client: WholeClient, caller: Operator) -> None:
    """Set an account's concurrency."""
    await client.limit_account(by=caller.name, **body.arguments())


@router.post("/limits/tenant", status_code=204)
async def limit_tenant(body: shapes.TenantLimit, client: WholeClient, caller: Operator) -> None:
    """Set a tenant's quota, over its plan."""
    await client.limit_tenant(by=caller.name, **body.arguments())


@router.post("/limits/budget", status_code=204)
async def limit_budget(body: shapes.BudgetLimit, client: WholeClient, caller: Operator) -> None:
    """Set the budgets of a tenant, a provider or an account."""
    await client.limit_budget(by=caller.name, **body.arguments())


@router.post("/tenants", status_code=204)
async def set_tenants(body: shapes.Plans, client: WholeClient, caller: Operator) -> None:
    """Set tenants' plans in one step."""
    await client.set_tenants(by=caller.name, **body.arguments())
