"""What 0.2.0 added holds, or does no harm, while a worker of 0.1.0 still runs."""

import pytest

from sluicegate import Status
from tests.tasks import acme, all_succeed, reaches, submit, waits_for
from tests.upgrade.releases import only_from
from tests.usage.support import counts, metered, read

pytestmark = only_from("0.1.0")


@pytest.mark.timeout(300)
async def test_a_budget_holds_while_a_released_worker_still_runs(release, deploy, provider):
    await release.worker(acme(provider))
    config = metered(provider, tenants={"t": {"budget": "30 pages/month"}})
    client = await deploy(config, worker=False)
    await all_succeed([await submit(await deploy(acme(provider), worker=False), "plain")])

    tasks = [await read(client, f"task-{n}", 7, tenant="t") for n in range(6)]
    assert (await tasks[0].get()).status == Status.PENDING_SUBMIT
    await deploy(config)
    records = [await task.wait() for task in tasks]

    assert (
        sorted(str(r.error and r.error.code) for r in records) == ["None"] * 4 + ["over_budget"] * 2
    )
    assert len(provider.log.jobs) == 1 + 4
    await counts(client, used=28)


async def test_a_tenants_resume_that_the_release_obeyed_replays(release, deploy, provider):
    provider.job_seconds = None
    old = await release.worker(acme(provider))
    client = await deploy(acme(provider), worker=False)
    await client.pause("acme")
    own = await submit(client.for_tenant("t"), "x")
    await client.task("t/x").pause()
    await waits_for(client, client.task("t/x"), "task_paused")
    await own.resume()
    await client.resume("acme")
    await reaches(own, Status.RUNNING)
    await old.stop()

    await deploy(acme(provider))
    provider.finish()

    await all_succeed([own])
    assert provider.log.names == ["x"]
