"""`why` and `status`: what the task, admission and the ledger each know, put together."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial

from temporalio.client import WorkflowExecutionDescription
from temporalio.service import RPCError

from sluicegate.admission.explain import NO_LEDGER, Standing
from sluicegate.admission.messages import Entry
from sluicegate.client.connection import NoWorker, ask, reaching_temporal
from sluicegate.model.errors import Unavailable
from sluicegate.model.records import Record
from sluicegate.model.reports import DeploymentStatus, Explanation, ProviderStatus, TenantStatus
from sluicegate.model.units import utc
from sluicegate.model.usage import TASKS, format_amount
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.roll_call import describe_queue
from sluicegate.store.shapes import Waiting
from sluicegate.store.singletons import Directory, files_in_force, read_directory

_BEFORE_QUOTA = ("provider_paused", "stopped")
"""Reasons that matter more than a full tenant."""
_LONGEST_ESTIMATE = 1e9
_TENANTS_AT_ONCE = 1000
_BEHIND = timedelta(seconds=1)
"""Workers that keep up leave no task in their queue for so long."""


async def directory(deployment: Deployment) -> Directory:
    """The names that workers have served."""
    return await read_directory(await _served_ledger(deployment))


async def _served_ledger(deployment: Deployment) -> WorkflowExecutionDescription:
    """The first worker may only just have started."""
    if (ledger := await describe(deployment.ledger)) is None:
        raise NoWorker
    if (await read_directory(ledger)).providers:
        return ledger
    await ask(deployment, deployment.ledger, "tenant", "*", kind=TenantStatus)
    return await deployment.ledger.describe()


async def ask_provider_status(deployment: Deployment, provider: str) -> ProviderStatus:
    return await ask(
        deployment, deployment.admission(provider), "status", time.time(), kind=ProviderStatus
    )


async def ask_tenant(deployment: Deployment, name: str) -> TenantStatus:
    return await ask(deployment, deployment.ledger, "tenant", name, time.time(), kind=TenantStatus)


async def ask_tenants(deployment: Deployment, waiting: list[str]) -> list[TenantStatus]:
    """A page at a time, since thousands of tenants' budgets do not fit one payload."""
    ask_page = partial(
        ask, deployment, deployment.ledger, "tenants", waiting, kind=list[TenantStatus]
    )
    tenants = page = await ask_page(time.time(), "", _TENANTS_AT_ONCE)
    while len(page) == _TENANTS_AT_ONCE:
        page = await ask_page(time.time(), page[-1].name, _TENANTS_AT_ONCE)
        tenants = tenants + page
    return tenants


async def _status_if_started(deployment: Deployment, provider: str) -> ProviderStatus | None:
    with unless_missing():
        return await ask_provider_status(deployment, provider)
    return None


async def _waiting_for_worker(deployment: Deployment) -> int:
    with suppress(RPCError):  # The rest of the status holds on a server that will not tell this.
        stats = (await describe_queue(deployment, deployment.names.task_queue)).stats
        if stats.approximate_backlog_age.ToTimedelta() >= _BEHIND:
            return stats.approximate_backlog_count
    return 0


async def limits_and_use(deployment: Deployment, configured: set[str]) -> DeploymentStatus:
    """`status` but for what needs attention, which `attention.py` adds."""
    with reaching_temporal():
        ledger = await _served_ledger(deployment)
        names = sorted({*(await read_directory(ledger)).providers, *configured})
        answers = await asyncio.gather(*(_status_if_started(deployment, name) for name in names))
        providers = [answer for answer in answers if answer]
        waiting = sum((Counter(provider.waiting_by_tenant) for provider in providers), Counter())
        files = await files_in_force(ledger)
        tenants = await ask_tenants(deployment, list(waiting))
    for tenant in tenants:
        tenant.waiting = waiting[tenant.name]
    by_name = {tenant.name: tenant for tenant in tenants}
    for provider in providers:
        now = datetime.now(UTC)
        opens = max(now, provider.pause.until or now) if provider.pause else now
        waits = (
            _wait_for_tenant(by_name[name], {TASKS: tasks}, tasks, provider.job_seconds)
            for name, tasks in provider.waiting_by_tenant.items()
        )
        provider.drained_at = _no_sooner(provider.drained_at, opens, max(waits, default=0))
    return DeploymentStatus(
        providers=providers,
        tenants=tenants,
        tenant_files_differ=bool(files and files.differ),
        waiting_for_worker=await _waiting_for_worker(deployment),
    )


def _wait_for_tenant(
    tenant: TenantStatus, needs: Mapping[str, Decimal | int], slots: int, job_seconds: float | None
) -> float:
    """How long its own limits hold back the last of these tasks. Only the ledger knows them."""
    if any(
        each.used + needs[each.unit] > each.limit for each in tenant.limits if each.unit in needs
    ):
        return math.inf
    if tenant.quota is None or (beyond := slots + tenant.active - tenant.quota) <= 0:
        return 0
    if not tenant.quota or job_seconds is None:
        return math.inf
    return math.ceil(beyond / tenant.quota) * job_seconds


def _no_sooner(estimate: datetime | None, start: datetime, seconds: float) -> datetime | None:
    if estimate is None or seconds > _LONGEST_ESTIMATE:
        return None
    return max(estimate, start + timedelta(seconds=seconds))


async def why(deployment: Deployment, record: Record, id: str) -> Explanation:
    explanation = Explanation(id=record.id, status=record.status, reason="ended", message="")
    if record.status.final:
        explanation.message = record.error.message if record.error else "the task has succeeded"
        return explanation
    with reaching_temporal():
        try:
            waiting = await ask(deployment, deployment.task(id), "waiting", kind=Waiting)
            explanation.reason, explanation.message = waiting.reason, waiting.message
            if waiting.until:
                explanation.estimated_start = utc(waiting.until)
            if waiting.entry and record.provider:
                await _add_standing(deployment, explanation, record.provider, waiting.entry)
        except NoWorker as error:
            explanation.reason, explanation.message = "no_worker", str(error)
    if record.error:
        explanation.problem = record.error.message
        explanation.message = f"last error: {record.error.message}; {explanation.message}"
    elif record.warning:
        explanation.problem = record.warning
        explanation.message += f" ({record.warning})"
    return explanation


async def _add_standing(
    deployment: Deployment, explanation: Explanation, provider: str, entry: Entry
) -> None:
    admission = deployment.admission(provider)
    if (run := await describe(admission)) is None or run.close_time:
        explanation.reason = "not_in_line"
        explanation.message = f"the line of provider {provider} is being rebuilt"
        return
    standing = await ask(deployment, admission, "standing", entry, time.time(), kind=Standing)
    explanation.reason, explanation.message = standing.reason, standing.message
    explanation.place = standing.place or None
    if standing.wait is not None:
        explanation.estimated_start = datetime.now(UTC) + timedelta(
            seconds=min(standing.wait, _LONGEST_ESTIMATE)
        )
    # Admission only asks the ledger about the task whose turn it is.
    if entry.lane.borrows and standing.reason not in ("not_in_line", "no_ledger"):
        try:
            with reaching_temporal():
                tenant = await ask_tenant(deployment, entry.lane.tenant)
        except Unavailable:
            explanation.reason, explanation.message = "no_ledger", NO_LEDGER
            explanation.estimated_start = None
            return
        if standing.reason == "tenant_budget":
            uses = (f"{format_amount(each.used)} of {each.name}" for each in tenant.limits)
            explanation.message += f": it has used or reserved {', '.join(uses)}"
            return
        opens = datetime.now(UTC) + timedelta(seconds=min(standing.held_for, _LONGEST_ESTIMATE))
        wait = _wait_for_tenant(
            tenant, standing.tenant_needs, standing.tenant_slots, standing.job_seconds
        )
        explanation.estimated_start = _no_sooner(explanation.estimated_start, opens, wait)
        is_full = tenant.quota is not None and tenant.active >= tenant.quota
        if is_full and standing.reason not in _BEFORE_QUOTA:
            explanation.reason = "tenant_quota"
            explanation.message = f"tenant {tenant.name} uses {tenant.active} of {tenant.quota}"
