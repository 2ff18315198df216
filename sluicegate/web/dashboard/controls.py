"""The forms that pause and resume a provider, and change a limit."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Form, Response

from sluicegate.model.errors import BadInput
from sluicegate.web import errors
from sluicegate.web.dashboard import gauges
from sluicegate.web.dashboard.gauges import Gauge, Owner
from sluicegate.web.dashboard.limits import find_tenant
from sluicegate.web.dashboard.page import EXPECTED, OperatorPage, Page, PageRoute

Kind = Literal["rate", "concurrency", "quota", "budget"]
Field = Annotated[str, Form()]

router = APIRouter(route_class=PageRoute)


async def attempt(
    page: Page, change: Callable[[], Awaitable[object]], then: str, form: Callable[..., Response]
) -> Response:
    """Go on to `then`, or show the form again with what was typed and what is wrong."""
    try:
        await change()
    except EXPECTED as error:
        code, problem = errors.describe(error, page.request)
        return form(code, problem=problem.message, typed=await page.request.form())
    return page.changed(then)


def whole_number(name: str, text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise BadInput(f"the {name} must be a whole number, not {text[:40]!r}") from None


@router.get("/providers/{name:segment}/{action:str}")
async def pause_form(page: OperatorPage, name: str, action: Literal["pause", "resume"]) -> Response:
    return page.render(f"{action}.html", name=name)


@router.post("/providers/{name:segment}/pause")
async def pause(
    page: OperatorPage, name: str, reason: Field = "", duration: Field = ""
) -> Response:
    change = partial(
        page.client.pause,
        name,
        reason=reason.strip(),
        duration=duration.strip() or None,
        by=page.name,
    )
    then = page.url("providers", name, done="pause")
    return await attempt(page, change, then, partial(page.render, "pause.html", name=name))


@router.post("/providers/{name:segment}/resume")
async def resume(page: OperatorPage, name: str, reason: Field = "") -> Response:
    change = partial(page.client.resume, name, reason=reason.strip(), by=page.name)
    then = page.url("providers", name, done="resume")
    return await attempt(page, change, then, partial(page.render, "resume.html", name=name))


def _owner(kind: Kind, provider: str = "", account: str = "", tenant: str = "") -> Owner:
    kinds = {
        (True, False, False): ("rate", "budget"),
        (True, True, False): ("concurrency", "budget"),
        (False, False, True): ("quota", "budget"),
    }
    if kind not in kinds.get((bool(provider), bool(account), bool(tenant)), ()):
        raise BadInput(
            "a provider has a rate, an account a concurrency, a tenant a quota, and each a budget"
        )
    return Owner(provider or None, account or None, tenant or None)


@router.get("/limits/{kind}")
async def limit_form(
    page: OperatorPage, kind: Kind, owner: Annotated[Owner, Depends(_owner)]
) -> Response:
    present = [gauge for gauge in await _gauges(page, owner) if gauge.kind == kind]
    typed = {"value": ", ".join(gauge.rule for gauge in present)}
    return page.render("limit.html", 200, kind=kind, owner=owner, present=present, typed=typed)


@router.post("/limits/{kind}")
async def limit(
    page: OperatorPage,
    kind: Kind,
    owner: Annotated[Owner, Depends(_owner)],
    value: Field = "",
    reset: Annotated[bool, Form()] = False,
) -> Response:
    client, by = page.client, page.name
    provider, account, tenant = (name or "" for name in asdict(owner).values())

    async def change() -> None:
        if kind in ("concurrency", "quota"):
            count = None if reset else whole_number(kind, value)
            if kind == "quota":
                return await client.limit_tenant(tenant, count, by=by)
            return await client.limit_account(provider, account, count, by=by)
        rules = None if reset else [rule.strip() for rule in value.split(",")]
        if kind == "rate":
            return await client.limit_rate(provider, rules, by=by)
        return await client.limit_budget([] if rules == ["none"] else rules, **asdict(owner), by=by)

    form = partial(page.render, "limit.html", kind=kind, owner=owner, present=[])
    return await attempt(page, change, page.url_of(owner, done="limit"), form)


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
