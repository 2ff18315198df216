"""The forms that pause and resume a provider, and change a limit."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Form, Response

from sluicegate.client.actions import controls
from sluicegate.client.actions.base import Control
from sluicegate.model.errors import BadInput
from sluicegate.web import errors
from sluicegate.web.dashboard import gauges
from sluicegate.web.dashboard.gauges import Gauge, Owner
from sluicegate.web.dashboard.limits import find_tenant
from sluicegate.web.dashboard.page import EXPECTED, OperatorPage, Page, PageRoute

Kind = Literal["rate", "concurrency", "quota", "budget"]
Field = Annotated[str, Form()]
Flag = Annotated[bool, Form()]

_LIMITS: dict[Kind, type[Control]] = {
    "rate": controls.LimitRate,
    "concurrency": controls.LimitConcurrency,
    "quota": controls.LimitTenant,
    "budget": controls.LimitBudget,
}
"""Each has an argument that is named after its kind."""

router = APIRouter(route_class=PageRoute)


async def _carry_out(
    page: Page, kind: type[Control], typed: dict[str, Any], then: str, form: Callable[..., Response]
) -> Response:
    """Go on to `then`, or show the form again with what was typed and what is wrong."""
    try:
        [change] = await page.client.control(kind.parse(typed, typed=True), page.name)
    except EXPECTED as error:
        code, problem = errors.describe(error, page.request)
        return form(code, problem=problem.message, typed=await page.request.form())
    return page.changed(then, str(change))


@router.get("/providers/{name:segment}/{action:str}")
async def pause_form(page: OperatorPage, name: str, action: Literal["pause", "resume"]) -> Response:
    return page.render(f"{action}.html", name=name)


@router.post("/providers/{name:segment}/pause")
async def pause(
    page: OperatorPage, name: str, reason: Field = "", duration: Field = "", shorten: Flag = False
) -> Response:
    typed = {"reason": reason.strip(), "duration": duration.strip() or None, "shorten": shorten}
    then, form = page.url("providers", name), partial(page.render, "pause.html", name=name)
    return await _carry_out(page, controls.Pause, {"provider": name, **typed}, then, form)


@router.post("/providers/{name:segment}/resume")
async def resume(page: OperatorPage, name: str, reason: Field = "") -> Response:
    typed = {"provider": name, "reason": reason.strip()}
    then, form = page.url("providers", name), partial(page.render, "resume.html", name=name)
    return await _carry_out(page, controls.Resume, typed, then, form)


def _owner(kind: Kind, provider: str = "", account: str = "", tenant: str = "") -> Owner:
    if bool(tenant) == bool(provider) or (tenant and account) or (kind == "quota" and provider):
        raise BadInput("a limit is of a provider, one of its accounts, or a tenant")
    if tenant and kind not in ("quota", "budget"):
        raise BadInput("a tenant has a quota and budgets")
    return Owner(provider or None, account or None, tenant or None)


@router.get("/limits/{kind}")
async def limit_form(
    page: OperatorPage, kind: Kind, owner: Annotated[Owner, Depends(_owner)]
) -> Response:
    present = [
        gauge for gauge in await _gauges(page, owner) if gauge.kind == kind and gauge.can_change
    ]
    typed = {"value": ", ".join(gauge.rule for gauge in present if gauge.rule)}
    return page.render("limit.html", 200, kind=kind, owner=owner, present=present, typed=typed)


@router.post("/limits/{kind}")
async def limit(
    page: OperatorPage,
    kind: Kind,
    owner: Annotated[Owner, Depends(_owner)],
    value: Field = "",
    reset: Flag = False,
) -> Response:
    typed: dict[str, Any] = {role: name for role, name in asdict(owner).items() if name}
    typed[kind] = None if reset else value
    if kind != "quota":  # The form shows them all, so one that is left out is to go.
        typed["replace"] = True
    form = partial(page.render, "limit.html", kind=kind, owner=owner, present=[])
    return await _carry_out(page, _LIMITS[kind], typed, page.url_of(owner), form)


async def _gauges(page: Page, owner: Owner) -> list[Gauge]:
    """Nothing if no worker answers. A provider's limit can be changed all the same."""
    if (status := await page.status()) is None:
        return []
    if owner.tenant:
        tenant = await find_tenant(page, status, owner.tenant)
        return gauges.of_tenant(tenant) if tenant else []
    found = []
    for provider in status.providers:
        found += gauges.of_provider(provider)
        for account in provider.accounts:
            found += gauges.of_account(provider.name, account)
    return [gauge for gauge in found if gauge.owner == owner]
