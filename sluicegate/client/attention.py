"""The one list of what needs attention: each provider's, and what no admission can see."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import compress, groupby

from temporalio.api.enums.v1 import TaskQueueType

from sluicegate.admission.attention import MISSING_FOR, missing_result
from sluicegate.admission.health import MOST_KEPT
from sluicegate.client.connection import NoWorker, reaching_temporal
from sluicegate.client.counting import count_tasks
from sluicegate.client.explaining import limits_and_use
from sluicegate.client.listing import list_tasks
from sluicegate.model.alerts import ALERT_KINDS, Alert, budget_alerts
from sluicegate.model.errors import Unavailable
from sluicegate.model.filters import Filters
from sluicegate.model.records import Status
from sluicegate.model.reports import DeploymentStatus
from sluicegate.model.units import counted, format_duration, utc
from sluicegate.store.deployment import Deployment
from sluicegate.store.events import overdue_events
from sluicegate.store.job_record import OUT_OF_REACH
from sluicegate.store.missing import describe, unless_unsupported
from sluicegate.store.names import HANDLER
from sluicegate.store.queries import OPEN, all_tasks, with_name
from sluicegate.store.roll_call import describe_queue
from sluicegate.store.tasks import read_life

_MOST_OF_A_KIND = 5
_UNTAKEN = timedelta(seconds=20)
"""Work that has lain in a task queue for so long has no worker, or too few."""
_OVERDUE = 15.0
"""A delivery that still fails after this long is more than a hiccup."""


def unanswered(error: Unavailable) -> Alert:
    """The whole list, when `status` has raised this error."""
    cause = "No worker is running" if isinstance(error, NoWorker) else "Temporal does not answer"
    return Alert.of("no_worker", f"{cause}, so no task can start or end", detail=str(error))


async def read_status(deployment: Deployment, configured: set[str]) -> DeploymentStatus:
    """With every alert. A person is shown them `shortened`."""
    status = await limits_and_use(deployment, configured)
    with reaching_temporal():
        handlers = (await deployment.directory()).handlers
        status.attention = await _needs_attention(deployment, status, handlers)
    return status


async def _needs_attention(
    deployment: Deployment, status: DeploymentStatus, handlers: Iterable[str]
) -> list[Alert]:
    """The gravest first. Each provider's own list is rid of what has been mended meanwhile."""
    for provider in status.providers:
        missing = [each for each in provider.attention if each.kind == "missing_result"]
        others = [each for each in provider.attention if each not in missing]
        provider.attention = others + await _still_missing(deployment, provider.name, missing)
    alerts = [*(a for p in status.providers for a in p.attention), *_of_tenants(status)]
    with unless_unsupported():
        for more in await asyncio.gather(
            _unknown_outcomes(deployment),
            _failing_deliveries(deployment),
            *(_untaken(deployment, each) for each in (None, *handlers)),
        ):
            alerts += more
    distinct = {alert.key: alert for alert in reversed(alerts)}.values()
    # What is about one tenant comes last, so that many tenants cannot hide a provider's trouble.
    return sorted(distinct, key=lambda a: (ALERT_KINDS.index(a.kind), bool(a.tenant), a.key))


def shortened(alerts: list[Alert]) -> Iterator[Alert]:
    """The first few of each kind, and one that counts the rest."""
    for kind, group in groupby(alerts, lambda alert: alert.kind):
        alike = list(group)
        yield from alike[:_MOST_OF_A_KIND]
        if len(rest := alike[_MOST_OF_A_KIND:]) == 1:
            yield from rest
        elif rest:
            text = f"{rest[0].text}; and {len(rest) - 1:,} more like it"
            yield Alert.of(kind, text, about=["*"]).model_copy(update={"count": len(rest)})


async def _still_missing(deployment: Deployment, provider: str, alerts: list[Alert]) -> list[Alert]:
    """Admission knows only the latest tasks without a result, and not that one was retried."""

    async def holds(alert: Alert) -> bool:
        run = await describe(deployment.task(alert.task or ""))
        error = (await read_life(deployment, run)).error if run else None
        return error is not None and error.code in OUT_OF_REACH

    still = list(compress(alerts, await asyncio.gather(*map(holds, alerts))))
    if still or len(alerts) < MOST_KEPT:
        return still
    since = utc(time.time() - MISSING_FOR)
    filters: Filters = {"status": [Status.FAILED], "provider": provider, "ended_since": since}
    async for task in list_tasks(deployment, filters, None):
        if task.error and task.error.code in OUT_OF_REACH:
            return [missing_result(provider, task.id)]
    return []


def _of_tenants(status: DeploymentStatus) -> Iterator[Alert]:
    for tenant in status.tenants:
        name = tenant.name
        if tenant.quota == 0 and tenant.waiting:
            tasks = counted(tenant.waiting, "task")
            text = f"{tasks} of tenant {name} cannot start, because its quota is 0"
            yield Alert.of("stuck", text, tenant=name)
        if tenant.limits:
            yield from budget_alerts(f"Tenant {name}", tenant.limits, tenant=name)
    if status.tenant_files_differ:
        text = "Workers' files differ on tenants; the strictest of each limit holds"
        yield Alert.of("files_differ", text)


async def _unknown_outcomes(deployment: Deployment) -> list[Alert]:
    count = await count_tasks(deployment, {"status": [Status.SUBMIT_UNKNOWN]})
    text = (
        f"The outcome of {counted(count, 'submit')} is unknown, so the provider may have a paid "
        "job; nothing is sent again until it is resolved"
    )
    return [Alert.of("unknown_outcome", text)] if count else []


async def _failing_deliveries(deployment: Deployment) -> list[Alert]:
    overdue = await overdue_events(deployment, time.time() - _OVERDUE)
    return [
        Alert.of(
            "delivery",
            f"Delivery to {receiver} fails or hangs, for at least {counted(count, 'event')}",
            about=[receiver],
        )
        for receiver, count in overdue.items()
    ]


async def _untaken(deployment: Deployment, handler: str | None) -> list[Alert]:
    """For a handler's calls, or with None for the tasks' own steps."""
    names = deployment.names
    if handler is None:
        queue = await describe_queue(deployment, names.task_queue)
    else:
        kind = TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY
        queue = await describe_queue(deployment, names.handler_queue(handler), kind)
    if (age := queue.stats.approximate_backlog_age.ToTimedelta()) < _UNTAKEN:
        return []
    since = format_duration(round(age.total_seconds()))
    if handler is None:
        return [Alert.of("no_worker", f"The workers are {since} behind", about=["behind"])]
    # A queue that nobody polls also keeps the calls of tasks that have ended.
    query = f"{all_tasks(names)} AND {with_name(HANDLER, handler)} AND {OPEN}"
    if not (await deployment.temporal.count_workflows(query)).count:
        return []
    text = f"No worker has taken a call of handler {handler} for {since}"
    return [Alert.of("no_worker", text, handler=handler)]
