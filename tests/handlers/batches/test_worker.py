"""Batches as tasks of a real worker."""

import pytest

from sluicegate import Status
from sluicegate.client.starting import start
from sluicegate.handlers.batches import handler
from sluicegate.testing import Fault, until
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


@pytest.mark.parametrize("takes_effect", [True, False])
async def test_a_lost_reply_buys_one_batch(begin, provider, takes_effect):
    provider.batches.set(seconds=0.5)
    provider.batches.on_create.inject(Fault.dropped(takes_effect=takes_effect))
    assert (await (await begin()).wait()).status == Status.SUCCEEDED
    assert (begin.rig.fates(), len(provider.log.jobs)) == (replies(4), 4)


async def test_a_cancelled_task_still_gets_its_finished_lines(begin, provider):
    provider.batches.set(seconds=None)
    task = await begin()
    await until(lambda: provider.batches.running)
    provider.batches.advance(0.5)
    await task.cancel()
    await until(begin.rig.files().answers.exists)
    assert begin.rig.fates() == [*replies(2), "unused", "unused"]


async def test_a_batch_that_did_nothing_counts_for_nothing(begin, provider):
    provider.batches.set(expiries=1, done_at_expiry=0)
    record = await (await begin()).wait()
    assert {unit: n for unit, n in record.usage.items() if n} == {"vendor_batches": 1}


async def test_too_many_calls_fail_unbilled(begin, monkeypatch):
    monkeypatch.setattr(handler, "MOST_BYTES", 2000)
    record = await (await begin(30)).wait()
    assert (record.error.code, record.usage) == ("too_many_calls", {})
