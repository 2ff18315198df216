"""Routes that report on limits and usage."""

from functools import partial
from typing import Annotated

from fastapi import Query, Request, Response

from sluicegate.client import TenantClient
from sluicegate.model.errors import BadInput
from sluicegate.model.records import Name
from sluicegate.model.reports import Change, DeploymentStatus, LimitUse, UsageRow
from sluicegate.web.api import queries
from sluicegate.web.api.common import View, WholeClient, new_router
from sluicegate.web.auth import Anyone, OperatorOrReader
from sluicegate.web.caps import search_in_turn
from sluicegate.web.hiding import seen_by
from sluicegate.web.tenants import check_query

router = new_router("limits")


@router.get("/status")
async def status(
    request: Request, client: WholeClient, caller: OperatorOrReader
) -> DeploymentStatus:
    """Limits, use, backlog, pauses and stops."""
    return await seen_by(request, await client.status())


@router.get("/changes")
async def changes(request: Request, client: WholeClient, caller: OperatorOrReader) -> list[Change]:
    """The last 1,000 pauses, resumes, resolves and changes of limits, newest first."""
    return await seen_by(request, await client.changes())


_WHOLE_SINCE = "Sluicegate-Whole-Since"
_HEADERS = {
    _WHOLE_SINCE: {
        "description": "Sent if jobs from before this time may be missing from the sums",
        "schema": {"type": "string", "format": "date-time"},
    }
}


@router.get("/usage", responses={200: {"headers": _HEADERS}})
async def usage(
    query: Annotated[queries.UsageQuery, Query()],
    request: Request,
    response: Response,
    client: WholeClient,
    view: View,
    caller: Anyone,
) -> list[UsageRow]:
    """Add up the jobs submitted in a time, with a row for each group."""
    asked = {name: value for name, value in query if value is not None}
    await check_query(client, caller, asked)
    report = await search_in_turn(request, partial(view.usage, **asked))
    if report.whole_since:
        response.headers[_WHOLE_SINCE] = report.whole_since.isoformat()
    return await seen_by(request, list(report))


@router.get("/budgets")
async def budgets(request: Request, view: View, tenant: Name | None = None) -> list[LimitUse]:
    """A tenant's budgets, and how much of each it has used. A tenant need not name itself."""
    if isinstance(view, TenantClient):
        view._refuse_other(tenant)
    elif tenant:
        view = view.for_tenant(tenant)
    else:
        raise BadInput("tenant: say whose budgets, as in /budgets?tenant=ann")
    return await seen_by(request, await view.budgets())
