"""`why` and `status`: what the task, admission and the ledger each know, put together."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime, timedelta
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
from sluicegate.model.usage import format_amount
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.roll_call import describe_queue
from sluicegate.store.shapes import Waiting
from sluicegate.store.singletons import Directory, files_in_force, read_directory

_BEFORE_QUOTA = ("not_in_line", "provider_paused", "stopped", "no_ledger")
"""Reasons that matter more than a full tenant."""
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
    shut_out = {tenant.name for tenant in tenants if tenant.quota == 0}
    for provider in providers:
        if shut_out & provider.waiting_by_tenant.keys():  # Only the ledger knows the quotas.
            provider.drained_at = None
    return DeploymentStatus(
        providers=providers,
        tenants=tenants,
        tenant_files_differ=bool(files and files.differ),
        waiting_for_worker=await _waiting_for_worker(deployment),
    )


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
        explanation.estimated_start = datetime.now(UTC) + timedelta(seconds=min(standing.wait, 1e9))
    # Admission only asks the ledger about the task whose turn it is.
    if entry.lane.borrows and standing.reason not in _BEFORE_QUOTA:
        try:
            with reaching_temporal():
                tenant = await ask_tenant(deployment, entry.lane.tenant)
        except Unavailable:
            explanation.reason, explanation.message = "no_ledger", NO_LEDGER
            explanation.estimated_start = None
            return
        needs, is_spent = standing.tenant_needs, standing.reason == "tenant_budget"
        fits = (each.used + needs.get(each.unit, 0) <= each.limit for each in tenant.limits)
        if not (is_spent or all(fits)):  # The budget will run out before its turn.
            explanation.estimated_start = None
        if is_spent:
            uses = (f"{format_amount(each.used)} of {each.name}" for each in tenant.limits)
            explanation.message += f": it has used or reserved {', '.join(uses)}"
        elif tenant.quota is not None and tenant.active >= tenant.quota:
            explanation.reason = "tenant_quota"
            explanation.message = f"tenant {tenant.name} uses {tenant.active} of {tenant.quota}"
            if tenant.quota == 0:
                explanation.estimated_start = None
