"""Batches as tasks of a real worker."""

import pytest

from sluicegate import Status
from sluicegate.client.starting import start
from tests.handlers.batches.rig import replies


@pytest.fixture
async def begin(make_rig, preset, deploy):
    rig = make_rig(preset, poll_interval="100ms")
    client = await deploy(rig.config)

    async def begin(rows=4, **options):
        return await start(client.deployment, rig.catalog.check(rig.write(rows, **options)))

    begin.rig = rig
    return begin


async def test_a_batch_is_a_job_whose_usage_is_the_bill(begin, provider):
    record = await (await begin(5)).wait()
    assert (record.status, record.result) == (Status.SUCCEEDED, {"succeeded": 5})
    assert begin.rig.fates() == replies(5)
    assert (record.usage["tasks"], record.usage["vendor_batches"]) == (5, 1)
    assert record.usage["usd"] == provider.log.used("usd")
