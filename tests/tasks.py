"""Shorthand for running tasks against a simulated provider."""

import asyncio
import time
import uuid
from collections import Counter
from contextlib import suppress
from unittest.mock import AsyncMock, patch

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    ResetWorkflowExecutionRequest,
)

from sluicegate import Status, Unavailable
from sluicegate.client.usage import health
from sluicegate.recovery.restart import Restarter
from sluicegate.store.missing import describe
from sluicegate.testing import until


def acme(provider, handler=None, tenants=None, **limits):
    """A configuration with the handler `ocr` at the provider `acme`."""
    return {
        "handlers": {"ocr": provider.handler(**(handler or {}))},
        "providers": {"acme": limits},
        "tenants": tenants or {},
    }


def one_at_a_time(provider, **options):
    """`acme`, where the account `main` runs one job at a time."""
    return acme(provider, accounts={"main": {"concurrency": 1}}, **options)


async def submit(client, name, handler="ocr", *, params=None, **options):
    """Create a task with the id `name`, whose job the provider's log knows by the same labels."""
    labels = {key: options[key] for key in ("tenant", "account") if key in options}
    return await client.submit(
        handler, {"name": name, **labels, **(params or {})}, id=name, **options
    )


async def submit_each(client, names, handler="ocr", **options):
    """One by one, each having reached admission, since tasks that start together may swap."""
    tasks = []
    for name in names:
        tasks.append(await submit(client, str(name), handler, **options))
        await taken_up(client, tasks[-1])
    return tasks


async def taken_up(client, task):
    async def ran():
        run = await client.deployment.task(task.id).describe()
        return run.history_length > 3

    await until(ran, interval=0.02)


def let_jobs_end(*providers):
    for provider in providers:
        provider.job_seconds = 0.3
        provider.finish()


async def outcomes(tasks):
    return [record.status for record in await asyncio.gather(*(task.wait() for task in tasks))]


async def all_succeed(tasks):
    assert await outcomes(tasks) == [Status.SUCCEEDED] * len(tasks)


async def reaches(task, *statuses, timeout=60):
    async def record():
        current = await task.get()
        return current if current.status in statuses else None

    return await until(record, timeout=timeout)


async def answered(ask, wanted=lambda _: True):
    """Ask until the answer is the wanted one. A slow worker, or a killed one, only delays it."""

    async def answer():
        with suppress(Unavailable):
            reply = await ask()
            return wanted(reply) and [reply]

    return (await until(answer))[0]


async def waits_for(client, task, reason):
    return await answered(lambda: client.why(task.id), lambda why: why.reason == reason)


async def status_of(client, provider="acme"):
    return next(p for p in (await answered(client.status)).providers if p.name == provider)


async def settles(client, provider="acme", **expected):
    """Wait until admission's status has these values."""

    async def matches():
        status = await status_of(client, provider)
        return status if all(getattr(status, k) == v for k, v in expected.items()) else None

    return await until(matches)


async def polled_again(provider, times=5):
    """Let time pass, measured in polls, for anything that should not happen to show itself."""
    seen = len(provider.log.polls)
    await until(lambda: len(provider.log.polls) >= seen + times)


async def nothing_is_held(client):
    async def free():
        status = await answered(client.status)
        return not any(p.running for p in status.providers) and not any(
            tenant.active for tenant in status.tenants
        )

    await until(free)


async def reset(client, id, event=None, run_id=None):
    """Reset a task as the web UI does, to a completed workflow task: by default its first."""
    history = await client.deployment.task(id, run_id).fetch_history()
    points = [
        each.event_id
        for each in history.events
        if each.HasField("workflow_task_completed_event_attributes")
    ]
    request = ResetWorkflowExecutionRequest(
        namespace=client.temporal.namespace,
        workflow_execution=WorkflowExecution(workflow_id=history.workflow_id, run_id=run_id),
        workflow_task_finish_event_id=points[event or 0],
        request_id=uuid.uuid4().hex,
    )
    await client.temporal.workflow_service.reset_workflow_execution(request)


async def delete(client, *handles):
    """Delete the runs, by default the workflows' current ones, and wait until they are gone."""

    async def gone():
        return not any([await describe(handle) for handle in handles])

    # Temporal terminates a run first, and a worker that saw it then would simply restart it.
    with patch.multiple(Restarter, start_admission=AsyncMock(), start_ledger=AsyncMock()):
        for handle in handles:
            request = DeleteWorkflowExecutionRequest(
                namespace=client.temporal.namespace,
                workflow_execution=WorkflowExecution(workflow_id=handle.id, run_id=handle.run_id),
            )
            await client.temporal.workflow_service.delete_workflow_execution(request)
        await until(gone, timeout=120)


async def events_of(handle, kind):
    """The attributes of a history's events of one kind, such as "activity_task_scheduled"."""
    field = f"{kind}_event_attributes"
    history = await handle.fetch_history()
    return [getattr(event, field) for event in history.events if event.HasField(field)]


async def charted(client, **expected):
    """Wait until the overview's chart has exactly so many of each outcome."""

    async def counts():
        rows, _ = await health(client.deployment, time.time() - 3600, "quarter", None)
        return sum((Counter(row.failed, succeeded=row.succeeded) for row in rows), Counter())

    await answered(counts, lambda found: found == Counter(expected))


async def alerts(client, *kinds):
    """Wait until what needs attention is of exactly these kinds, and return it."""
    status = await answered(client.status, lambda s: {a.kind for a in s.attention} == {*kinds})
    return status.attention
