"""With many jobs running, admission keeps their tickets on pages. The audit still finds them."""

from functools import partial

import pytest

from sluicegate import Status
from sluicegate.admission.backlog import Sizes
from sluicegate.admission.provider import Admission
from sluicegate.admission.state import HOLDERS
from sluicegate.store.holders import read_holders
from sluicegate.store.missing import describe
from sluicegate.testing import until
from tests.tasks import acme, all_succeed, delete, nothing_is_held, reaches, settles, submit_each


@pytest.mark.parametrize("loses_page", [False, True])
async def test_a_terminated_task_whose_ticket_is_on_a_page_frees_its_slots(
    deploy, make_provider, monkeypatch, loses_page
):
    small = partial(Admission, sizes=Sizes(running=100))
    monkeypatch.setattr("sluicegate.workflows.admission.Admission", small)
    provider = make_provider(job_seconds=None, cancellable=True)
    client = await deploy(acme(provider))
    deployment, tasks = client.deployment, await submit_each(client, range(6), tenant="t")
    for task in tasks:
        await reaches(task, Status.RUNNING)

    async def filed():
        holders = HOLDERS.unpack(await deployment.admission("acme").query("holders"))
        return [(grant, holder.page) for grant, holder in holders.items() if holder.page]

    grant, page = (await until(filed))[0]
    victim = (await read_holders(deployment, "acme"))[grant].entry.ticket.task
    if loses_page:
        await delete(client, deployment.page(page))
    await deployment.task(victim).terminate()

    await settles(client, running=5)
    provider.finish()
    await all_succeed([task for task in tasks if task.id != victim])
    await nothing_is_held(client)

    async def discarded():
        run = await describe(deployment.page(page))
        return run is None or run.close_time

    await until(discarded)
