"""What readers and tenants see of each record and report.

Each role has a list of the fields that it is allowed. Any other field is reset to its default, so
a new field is hidden until it is added here, and a reply still fits the OpenAPI document.

A reader sees no payload, and nothing that can quote one or lead to one: a provider's words often
repeat the request, and a job's id can be a signed URL of its result. A tenant sees its own
payloads, and nothing of providers, accounts, jobs or prices.
"""

from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import cache
from typing import Any, TypeVar, cast, get_args

from fastapi import Request
from pydantic import BaseModel

from sluicegate.client import Client
from sluicegate.model import records, reports
from sluicegate.model.alerts import Alert
from sluicegate.model.records import Record, StoredFile, TaskError, TaskSummary
from sluicegate.model.reports import Change, Explanation, UsageRow
from sluicegate.model.usage import TASKS
from sluicegate.web.auth import Caller, identify
from sluicegate.web.tenant_messages import error_for_tenant, wait_for_tenant
from sluicegate.web.tenants import GROUPINGS

T = TypeVar("T")
Rule = Callable[[Any, "Viewer"], Any]
"""Takes the report, and gives what is shown in one of its fields."""
Allowed = Mapping[type[BaseModel], Mapping[str, Rule | None]]
"""The fields that a role sees. One without a rule is shown as it is."""

HIDDEN = "(hidden from readers)"
_STOPPED = "submits are held back because of the provider's answers"
CURRENCIES = frozenset({"usd", "eur", "gbp", "cny", "jpy"})
"""These count as priced even where a provider reports them, and no `prices` derives them."""


async def seen_by(request: Request, report: T) -> T:
    """A record, a report or a list of them, as the request's caller may see it."""
    return await Viewer(request, await identify(request)).show(report)


class Viewer:
    """A caller, with what has been looked up to decide what it sees."""

    def __init__(self, request: Request, caller: Caller) -> None:
        self.caller = caller
        self.client: Client = request.app.state.client
        self.task_error: TaskError | None = None
        """For a tenant, the error of the task that is being explained."""
        self._request = request
        self._budget_units: frozenset[str] = frozenset()

    async def show(self, report: T, task: Record | None = None) -> T:
        """For an explanation, passing its `task` saves reading the record again."""
        if self.caller.role == "tenant":
            if isinstance(report, Explanation) and (report.problem or report.reason == "ended"):
                task = task or await self.client.for_tenant(self.caller.name).get(report.id)
                self.task_error = task.error and error_for_tenant(task.error)
            parts = report if isinstance(report, list) else [report]
            usages = (part.usage for part in parts if isinstance(part, Record | UsageRow))
            if any(self._is_priced(unit) for usage in usages for unit in usage):
                self._budget_units = await self._read_budget_units()
        return self.hide(report)

    def hide(self, report: T) -> T:
        """As `show`, but it looks nothing up, and hides what it would need a look-up for."""
        if self.caller.role == "operator":
            return report
        return cast(T, self._allowed(report, ALLOWED[self.caller.role]))

    def files(self, handler: str, files: list[StoredFile]) -> list[StoredFile]:
        """A tenant has those that the parts of the result which it sees link to."""
        if self.caller.role != "tenant":
            return files if self.caller.role == "operator" else []
        accesses = self.client.catalog.tenant_access(handler)
        return [file for file in files if accesses and all(a.shows(file.field) for a in accesses)]

    def usage(self, usage: Mapping[str, Decimal]) -> dict[str, Decimal]:
        return {
            unit: amount
            for unit, amount in usage.items()
            if unit in self._budget_units or not self._is_priced(unit)
        }

    async def _read_budget_units(self) -> frozenset[str]:
        """With no worker to ask there may be none, since a record is read without one."""
        tenant, readings = self.caller.name, self._request.app.state.readings
        ask = self.client.for_tenant(tenant).budgets
        budgets = await readings.read((tenant, ("budgets", tenant)), ask, 5, wait=True)
        return frozenset(budget.unit for budget in budgets.value or ())

    def _is_priced(self, unit: str) -> bool:
        return unit != TASKS and (unit in CURRENCIES or unit in self.client.catalog.priced_units)

    def _allowed(self, value: object, allowed: Allowed) -> object:
        if isinstance(value, list):
            return [self._allowed(item, allowed) for item in value]
        if isinstance(value, dict):
            return {key: self._allowed(item, allowed) for key, item in value.items()}
        if not isinstance(value, BaseModel) or _wholly_allowed(self.caller.role, type(value)):
            return value
        kind = next((kind for kind in type(value).__mro__ if kind in allowed), None)
        if kind is None:
            raise TypeError(
                f"no field of {type(value).__name__} is allowed to a {self.caller.role}"
            )
        fields: dict[str, Any] = {
            name: rule(value, self) if rule else self._allowed(getattr(value, name), allowed)
            for name, rule in allowed[kind].items()
        }
        return cast(type[BaseModel], kind).model_construct(**fields)


@cache
def _wholly_allowed(role: str, kind: object) -> bool:
    """Whether a type has nothing to hide. It saves copying a status's thousands of tenants."""
    if not (isinstance(kind, type) and issubclass(kind, BaseModel)):
        return all(_wholly_allowed(role, part) for part in get_args(kind))
    return ALLOWED[role].get(kind) == dict.fromkeys(kind.model_fields) and all(
        _wholly_allowed(role, cast(Any, field.annotation)) for field in kind.model_fields.values()
    )


def _fields(as_they_are: str, **rules: Rule) -> dict[str, Rule | None]:
    return {**dict.fromkeys(as_they_are.split()), **rules}


# What a reader sees.


def _masked(name: str) -> Rule:
    """Shows that the field has a value, but not the value."""
    return lambda report, _: getattr(report, name) and HIDDEN


def _why_for_reader(why: Explanation, _: Viewer) -> str:
    if why.reason == "ended":
        return "the task has ended"
    if why.reason == "stopped":
        return _STOPPED
    return why.message.replace(why.problem, HIDDEN) if why.problem else why.message


def _without_job_id(name: str) -> Rule:
    def rule(change: Change, _: Viewer) -> str | None:
        words: str | None = getattr(change, name)
        names_a_job = change.action == "resolve" and words and words.startswith("job ")
        return f"job {HIDDEN}" if names_a_job else words

    return rule


_SUMMARY_FOR_READER = _fields(
    "id handler provider account tenant priority status provider_status progress error "
    "created_at submitted_at ended_at",
    job_id=_masked("job_id"),
)
_LIMIT_USE = _fields("name kind unit limit used reserved resets_at overridden")

_READER: Allowed = {
    TaskSummary: _SUMMARY_FOR_READER,
    Record: _SUMMARY_FOR_READER | _fields("deadline polls jobs usage", warning=_masked("warning")),
    TaskError: _fields("code", message=lambda *_: HIDDEN),
    records.JobSummary: _fields("submitted_at polls usage", id=lambda *_: HIDDEN),
    records.TaskPage: _fields("tasks next_cursor"),
    Explanation: _fields(
        "id status reason place estimated_start",
        message=_why_for_reader,
        problem=_masked("problem"),
    ),
    Change: _fields(
        "at by action provider account tenant task reason until pending",
        before=_without_job_id("before"),
        after=_without_job_id("after"),
    ),
    UsageRow: _fields("group usage estimated"),
    reports.LimitUse: _LIMIT_USE | _fields("source"),
    reports.DeploymentStatus: _fields(
        "providers tenants tenant_files_differ waiting_for_worker attention"
    ),
    Alert: _fields(
        "kind key level text provider account handler tenant task count", detail=_masked("detail")
    ),
    reports.ProviderStatus: _fields(
        "name rate rate_overridden concurrency running waiting oldest_wait pause stops accounts "
        "waiting_by_tenant limits files_differ bottlenecks drained_at submits_per_minute "
        "job_seconds concurrency_source attention",
        problems=lambda provider, _: dict.fromkeys(provider.problems, HIDDEN),
    ),
    reports.WindowUse: _fields("rate limit used source"),
    reports.Source: _fields("origin by beneath"),
    reports.PauseStatus: _fields("by reason since until"),
    reports.StopStatus: _fields("scope name next_try partial tenant", reason=lambda *_: HIDDEN),
    reports.AccountStatus: _fields(
        "name concurrency overridden running waiting limits pooled concurrency_source"
    ),
    reports.Bottleneck: _fields(
        "reason waiting stuck",
        message=lambda limit, _: _STOPPED if limit.reason == "stopped" else limit.message,
    ),
    reports.TenantStatus: _fields(
        "name quota weight overridden active waiting limits quota_source"
    ),
}


# What a tenant sees.


def _params(task: Record, viewer: Viewer) -> Any:
    accesses = viewer.client.catalog.tenant_access(task.handler)
    params = task.params if accesses else None
    for access in accesses:
        params = access.visible_params(params)
    return params


def _result(task: Record, viewer: Viewer) -> Any:
    accesses = viewer.client.catalog.tenant_access(task.handler)
    result = task.result if accesses else None
    for access in accesses:
        result = access.visible_result(result)
    return result


def _metadata(task: Record, viewer: Viewer) -> dict[str, Any]:
    return task.metadata if viewer.client.catalog.tenant_access(task.handler) else {}


def _usage(report: Record | UsageRow, viewer: Viewer) -> dict[str, Decimal]:
    return viewer.usage(report.usage)


def _problem(why: Explanation, viewer: Viewer) -> str | None:
    return viewer.task_error.message if why.problem and viewer.task_error else None


def _why_for_tenant(why: Explanation, viewer: Viewer) -> str:
    if why.reason == "ended" and why.status is not records.Status.SUCCEEDED:
        return viewer.task_error.message if viewer.task_error else "the task has ended"
    message, problem = wait_for_tenant(why.reason)[1], _problem(why, viewer)
    return f"last error: {problem}; {message}" if problem and problem != message else message


_SUMMARY_FOR_TENANT = _fields(
    "id handler tenant priority status progress created_at submitted_at ended_at",
    error=lambda task, _: task.error and error_for_tenant(task.error),
)

_TENANT: Allowed = {
    TaskSummary: _SUMMARY_FOR_TENANT,
    Record: _SUMMARY_FOR_TENANT
    | _fields(
        "deadline",
        usage=_usage,
        params=_params,
        metadata=_metadata,
        result=_result,
        files=lambda task, viewer: viewer.files(task.handler, task.files),
    ),
    records.TaskPage: _fields("tasks next_cursor"),
    Explanation: _fields(
        "id status place estimated_start",
        reason=lambda why, _: wait_for_tenant(why.reason)[0],
        message=_why_for_tenant,
        problem=_problem,
    ),
    UsageRow: _fields(
        "",
        group=lambda row, _: {key: name for key, name in row.group.items() if key in GROUPINGS},
        usage=_usage,
        estimated=lambda row, viewer: viewer.usage(row.estimated),
    ),
    reports.LimitUse: _LIMIT_USE,
}

ALLOWED: Mapping[str, Allowed] = {"reader": _READER, "tenant": _TENANT}
