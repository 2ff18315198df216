"""A worker of the release leaves alone what it would run without its cost."""

import pytest

from sluicegate import Status
from tests.tasks import acme, all_succeed, submit
from tests.usage.support import counts, metered, read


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
