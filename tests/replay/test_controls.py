"""The log of changes and the copy of the controls, put back into Temporal as they were recorded."""

import uuid

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import (
    SignalWorkflowExecutionRequest,
    StartWorkflowExecutionRequest,
)

from tests.replay.record import HISTORIES, load, started
from tests.replay.recordings import releases
from tests.tasks import answered, status_of
from tests.usage.support import metered

SINCE_0_2 = releases(HISTORIES, since="0.2.0")


async def put_back(client, folder, name):
    """Start a workflow with the input of its last recorded run, and send that run's signals."""
    *_, history = load(folder, f"controls.{name}.*")
    queue, service = client.config.task_queue, client.temporal.workflow_service
    id, start = f"{queue}/{history.workflow_id.partition('/')[2]}", started(history)
    await service.start_workflow_execution(
        StartWorkflowExecutionRequest(
            namespace=client.temporal.namespace,
            workflow_id=id,
            workflow_type=start.workflow_type,
            task_queue=TaskQueue(name=f"{queue}/{start.task_queue.name.partition('/')[2]}"),
            input=start.input,
            request_id=uuid.uuid4().hex,
        )
    )
    for event in history.events:
        if (signal := event.workflow_execution_signaled_event_attributes).signal_name:
            await service.signal_workflow_execution(
                SignalWorkflowExecutionRequest(
                    namespace=client.temporal.namespace,
                    workflow_execution=WorkflowExecution(workflow_id=id),
                    signal_name=signal.signal_name,
                    input=signal.input,
                )
            )


@SINCE_0_2
async def test_the_log_of_changes_has_every_entry(folder, deploy):
    client = await deploy(worker=False)
    await put_back(client, folder, "changes")

    changes = await client.changes()

    assert [(c.by, c.action, c.subject, c.before, c.after, c.reason) for c in changes[::-1]] == [
        ("ann", "resolve", "task x", "SUBMIT_UNKNOWN", "no job", ""),
        ("ann", "pause", "provider acme", "open", "paused for 1h", "a moment"),
        ("ann", "resume", "provider acme", "paused", "open", "mended"),
        ("ann", "rate", "provider acme", "no limit", "5/s, 600 pages/min", ""),
        ("ann", "concurrency", "account a at acme", "9", "2", ""),
        ("ann", "budget", "account a at acme", "no limit", "30 pages/day", ""),
        ("ann", "plan", "tenant t", "no plan", "quota 9; budget 50 pages/month", ""),
        ("ann", "quota", "tenant t", "9", "4", ""),
        ("ann", "budget", "tenant t", "50 pages/month", "60 pages/month", ""),
        ("ann", "pause", "provider acme", "open", "paused", "for good"),
        ("bob", "concurrency", "account a at acme", None, "1", ""),
    ]


@SINCE_0_2
async def test_admission_and_the_ledger_are_rebuilt_from_the_copies(folder, deploy, provider):
    config = metered(provider, accounts={"a": {"concurrency": 9}})
    client = await deploy(config, worker=False)
    for name in ("controls-admission-acme", "controls-ledger"):
        await put_back(client, folder, name)

    await deploy(config)

    async def terms():
        (tenant,) = (await answered(client.status, lambda status: status.tenants)).tenants
        return tenant.name, tenant.quota, [limit.name for limit in tenant.limits]

    assert await terms() == ("t", 4, ["60 pages/month"])
    status = await status_of(client)
    (account,) = status.accounts
    assert (status.pause.by, status.pause.reason, status.pause.until) == ("ann", "for good", None)
    assert [each.rate for each in status.rate] == ["5/s"]
    assert [each.name for each in status.limits + account.limits] == [
        "600 pages/min",
        "30 pages/day",
    ]
    assert account.concurrency == 1  # Only a note had this, since no worker ran to save it.
    await client.limit_tenant("t", None)
    await client.limit_budget(None, tenant="t")
    assert await terms() == ("t", 9, ["50 pages/month"])
