"""What Temporal's own web UI shows."""

from temporalio.api.sdk.v1 import WorkflowMetadata

from sluicegate.testing import until
from tests.tasks import acme, submit, waits_for


async def details(handle):
    shown = await handle.query("__temporal_workflow_metadata", result_type=WorkflowMetadata)
    return shown.current_details


async def test_admission_keeps_its_summary_and_a_waiting_task_links_to_its_page(deploy, provider):
    client = await deploy(acme(provider, concurrency=0) | {"public_url": "https://a.example/gate/"})
    admission = client.deployment.admission("acme")
    first = await admission.describe()
    await admission.signal("end_run")

    async def continued():
        return (run := await admission.describe()).run_id != first.run_id and run

    summary = await first.static_summary()
    assert await (await until(continued)).memo_value("sluicegate.summary") == summary
    assert summary in await details(admission)

    await waits_for(client, task := await submit(client, "a/b) [c]"), "provider_concurrency")
    link = "(https://a.example/gate/tasks/a%2Fb%29%20%5Bc%5D)"
    assert link in await details(client.deployment.task(task.id))
