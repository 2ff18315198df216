"""The forms that pause and resume a provider, and change a limit."""

from collections.abc import Callable
from dataclasses import asdict
from decimal import Decimal
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import APIRouter, Depends, Form, Response

from sluicegate.client.actions import controls
from sluicegate.client.actions.base import Control
from sluicegate.client.explaining import ask_tenant
from sluicegate.handlers.catalog import provider_of
from sluicegate.model.errors import BadInput
from sluicegate.model.usage import TASKS, format_amount, parse_amount
from sluicegate.web import errors
from sluicegate.web.dashboard import formats, gauges
from sluicegate.web.dashboard.gauges import Gauge, Kind, Owner
from sluicegate.web.dashboard.page import EXPECTED, OperatorPage, Page, PageRoute

Field = Annotated[str, Form()]
Flag = Annotated[bool, Form()]

_LIMITS: dict[Kind, type[Control]] = {
    "rate": controls.LimitRate,
    "concurrency": controls.LimitConcurrency,
    "quota": controls.LimitTenant,
    "budget": controls.LimitBudget,
}
"""Each has an argument that is named after its kind."""
_PERIODS = {"rate": ["s", "min", "h", "day"], "budget": ["day", "hour", "week", "month"]}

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
    is_same = change.before == change.after and change.action not in ("pause", "resume")
    return page.changed(then, f"Nothing has changed. {change}" if is_same else str(change))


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


class Row(NamedTuple):
    """A limit in a form, as it was typed. With no amount, there is no such limit."""

    amount: str = ""
    unit: str = TASKS
    period: str = ""

    @classmethod
    def of(cls, gauge: Gauge) -> "Row":
        return cls(format_amount(gauge.limit or 0), gauge.unit, gauge.period)

    def rule(self, kind: Kind) -> str:
        least = "above 0; to stop a provider, pause it" if kind == "rate" else "from 0 up"
        is_count = self.unit == TASKS and kind != "budget"
        number = "a whole number" if is_count else "a number"
        try:
            amount: Decimal | None = parse_amount(self.amount)
        except BadInput:
            amount = None
        if amount is None or (is_count and amount % 1) or (kind == "rate" and not amount):
            raise BadInput(f"“{self.amount[:40]}” will not do as an amount. Write {number} {least}")
        unit, per = f" {self.unit}" * (kind != "quota"), self.period and f"/{self.period}"
        return f"{format_amount(amount)}{unit}{per}"


@router.get("/limits/{kind}")
async def limit_form(
    page: OperatorPage, kind: Kind, owner: Annotated[Owner, Depends(_owner)]
) -> Response:
    present = await _present(page, owner, kind)
    rows = list(map(Row.of, present))
    was = [row.rule(kind) for row in rows]
    return _limit_form(page, kind, owner, present, rows, was, 200, typed={})


@router.post("/limits/{kind}")
async def limit(
    page: OperatorPage,
    kind: Kind,
    owner: Annotated[Owner, Depends(_owner)],
    reason: Field = "",
    reset: Flag = False,
) -> Response:
    sent = await page.request.form()
    amounts, units, periods, was = (
        [str(x).strip() for x in sent.getlist(n)] for n in (*Row._fields, "was")
    )
    rows = [Row(a, *units[n : n + 1], *periods[n : n + 1]) for n, a in enumerate(amounts) if a]
    form = partial(_limit_form, page, kind, owner, [], rows, was)
    typed: dict[str, Any] = {role: name for role, name in asdict(owner).items() if name}
    typed |= {"reason": reason.strip(), kind: None}
    if not reset:
        try:
            typed |= _change(kind, [row.rule(kind) for row in rows], was)
        except BadInput as error:
            return form(400, problem=str(error), typed=sent)
        if typed[kind] is None:
            return page.changed(page.url_of(owner), "Nothing has changed")
    return await _carry_out(page, _LIMITS[kind], typed, page.url_of(owner), form)


def _change(kind: Kind, rules: list[str], was: list[str]) -> dict[str, Any]:
    """Only what was edited is set, so that the other limits keep following their sources."""

    def measures(of: list[str]) -> set[str]:
        return {rule.partition(" ")[2] for rule in of}

    if len(measures(rules)) < len(rules):
        raise BadInput("two rows have the same unit and period. Keep one of them")
    if kind == "quota":
        if not rules:
            raise BadInput("write how many tasks may be active at once, or reset the quota")
        return {} if rules == was else {kind: rules[0]}
    if measures(was) - measures(rules):
        return {kind: rules, "replace": True}
    return {kind: [rule for rule in rules if rule not in was] or None}


def _limit_form(
    page: Page,
    kind: Kind,
    owner: Owner,
    present: list[Gauge],
    rows: list[Row],
    was: list[str],
    code: int,
    **values: Any,
) -> Response:
    """It offers only the units that the owner's handlers count."""
    handlers = (h for h in page.handlers.values() if owner.provider in (None, provider_of(h)))
    counted = (unit for handler in handlers for unit in handler.estimator.units)
    units = formats.by_interest([*counted, *(row.unit for row in rows)])
    periods = [*dict.fromkeys([*_PERIODS.get(kind, ()), *(r.period for r in rows if r.period)])]
    if not rows or (kind != "quota" and (periods or len(rows) < len(units))):
        rows = [*rows, Row("", units[0] if kind == "budget" or rows else TASKS)]
    values |= {"present": present, "rows": rows, "was": was, "units": units, "periods": periods}
    return page.render("limit.html", code, kind=kind, owner=owner, **values)


async def _present(page: Page, owner: Owner, kind: Kind) -> list[Gauge]:
    """Nothing if no worker answers. A provider's limit can be changed all the same."""
    found = []
    if name := owner.tenant:
        ask = partial(ask_tenant, page.client.deployment, name)
        if tenant := await page.read(("tenant", name), ask, 2, wait=True):
            found = gauges.of_tenant(tenant)
    elif status := await page.status(wait=True):
        for provider in status.providers:
            found += gauges.of_provider(provider)
            for account in provider.accounts:
                found += gauges.of_account(provider.name, account)
    own = (each for each in found if (each.owner, each.kind) == (owner, kind))
    return [each for each in own if each.can_change and each.limit is not None]
