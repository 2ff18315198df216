"""Rates in units other than tasks, and rates of accounts."""

from tests.tasks import all_succeed, settles, submit, waits_for
from tests.usage.support import metered, read


async def test_no_window_is_passed_and_no_large_task_starves(deploy, provider):
    # A large task and a small one never fit one window, so they cannot race to the provider.
    config = metered(provider, rate="120 pages/s")
    await deploy(config)
    client = await deploy(config)
    await client.pause("acme")
    small = [await read(client, f"small-{n}", 30, tenant="small") for n in range(10)]
    large = [await read(client, f"large-{n}", 100, tenant="large") for n in range(2)]
    await settles(client, waiting=12)
    await client.resume("acme")
    await all_succeed(small + large)

    submits = provider.log.submits
    for last in submits:
        assert sum(s.params["pages"] for s in submits if 0 <= last.at - s.at < 1) <= 120
    assert provider.log.names.index("large-1") < 6


async def test_an_account_has_a_rate_of_its_own(deploy, provider):
    accounts = {"slow": {"rate": "1/h"}, "*": {}}
    client = await deploy(
        {"handlers": {"ocr": provider.handler()}, "providers": {"acme": {"accounts": accounts}}}
    )
    await all_succeed([await submit(client, "first", account="slow")])
    why = await waits_for(client, await submit(client, "second", account="slow"), "rate")
    await all_succeed([await submit(client, "other", account="other")])

    assert "account slow admits 1/h" in why.message
    assert provider.log.names == ["first", "other"]
