"""Temporal's database goes back to a copy from before a task was sent."""

import shutil

import pytest

from tests.support import PrivateServer
from tests.tasks import acme, all_succeed, settles, submit_each


@pytest.mark.parametrize("trait", ["findable", "idempotent"])
@pytest.mark.slow
async def test_a_task_that_was_sent_since_the_copy_buys_no_second_job(
    tmp_path, make_provider, trait
):
    provider, live, copy = make_provider(**{trait: True}), tmp_path / "live", tmp_path / "copy"
    config = acme(provider)
    async with PrivateServer(live, "restored") as server:
        client = await server.deploy(config)
        await client.pause("acme")
        await submit_each(client, ["sent since", "never sent"])
        await settles(client, waiting=2)
    shutil.copytree(live, copy)
    async with PrivateServer(live, "restored") as server:
        client = await server.deploy(config)
        await client.cancel("never sent")
        await settles(client, waiting=1)
        await client.resume("acme")
        await all_succeed([client.task("sent since")])

    async with PrivateServer(copy, "restored") as server:
        client = await server.deploy(config | {"restored": True})
        await client.resume("acme")
        await all_succeed([client.task("sent since"), client.task("never sent")])

    assert [job.name for job in provider.log.jobs] == ["sent since", "never sent"]
