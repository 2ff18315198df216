"""Telling a worker that has gone from one that is slow to answer."""

import pytest

from sluicegate import Worker
from sluicegate.client.connection import NoWorker
from sluicegate.store.roll_call import nobody_answers
from sluicegate.testing import until
from tests.tasks import acme


async def test_only_the_last_workers_end_means_no_worker(deploy, spawn_worker, provider):
    first = await spawn_worker(acme(provider))
    client = await deploy(acme(provider), worker=False)

    first.freeze()
    assert not await nobody_answers(client.deployment)
    first.thaw()

    async with Worker(client):
        first.kill()
        # The question waits some seconds for the dead worker before it reaches the idle one.
        assert [each.name for each in (await client.status()).providers] == ["acme"]

    # Temporal lists both as pollers for minutes yet.
    await until(lambda: nobody_answers(client.deployment))
    with pytest.raises(NoWorker):
        await client.limit_budget("30 tasks/month", tenant="t")  # which retries its update
