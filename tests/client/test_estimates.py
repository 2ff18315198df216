"""An estimated start allows for a tenant's limits, which its provider learns only at its turn."""

import pytest

from tests.tasks import acme, all_succeed, status_of, submit, submit_each, waits_for


async def test_a_quota_and_a_budget_count_before_they_are_full(deploy, make_provider):
    tenants = {"t": {"quota": 1, "budget": "9 tasks/month", "over_budget": "wait"}}
    client = await deploy(acme(make_provider(job_seconds=1), rate="50/s", tenants=tenants))
    await all_succeed([await submit(client, "first", tenant="t")])
    await client.pause("acme", duration="10m")
    *_, last = await submit_each(client, "abcde", tenant="t")
    await waits_for(client, last, "provider_paused")

    status = await status_of(client)
    expected = pytest.approx(status.pause.until.timestamp() + 4 * status.job_seconds, abs=1)
    assert status.drained_at.timestamp() == expected
    assert (await client.why(last.id)).estimated_start.timestamp() == expected

    *_, beyond = await submit_each(client, "fghi", tenant="t")
    await waits_for(client, beyond, "provider_paused")
    assert (
        (await status_of(client)).drained_at,
        (await client.why(beyond.id)).estimated_start,
    ) == (
        None,
        None,
    )
