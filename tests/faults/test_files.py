"""Workers whose files differ."""

from contextlib import AsyncExitStack
from dataclasses import replace

from sluicegate.testing import until
from tests.tasks import acme, all_succeed, settles, status_of, submit


async def quota_of(client, tenant="*"):
    return {t.name: t.quota for t in (await client.status()).tenants}.get(tenant)


async def test_a_stale_file_lifts_no_limit_and_lapses_with_its_worker(
    deploy, make_provider, caplog
):
    provider = make_provider(job_seconds=0.5)
    client = await deploy(acme(provider, rate="3/s", concurrency=4, tenants={"*": {"quota": 1}}))

    async with AsyncExitStack() as stale:
        await replace(deploy, workers=stale)(acme(provider))
        tasks = [await submit(client, str(n), tenant="t" if n % 3 else None) for n in range(12)]
        await all_succeed(tasks)
        status = await client.status()
        assert status.providers[0].files_differ
        assert status.tenant_files_differ
        await until(lambda: "files differ on provider acme" in caplog.text)

    assert (await settles(client, files_differ=False)).concurrency == 4
    assert provider.log.peak_rate() <= 3
    assert provider.log.peak_running(tenant="t") == 1


async def test_a_restart_with_a_looser_file_takes_effect(deploy, provider):
    client = await deploy(acme(provider, concurrency=1, tenants={"*": {"quota": 1}}))
    assert await quota_of(client) == 1
    await deploy.workers.aclose()

    client = await deploy(acme(provider, concurrency=5, tenants={"*": {"quota": 7}}))

    async def raised():
        return await quota_of(client) == 7

    await settles(client, concurrency=5, files_differ=False)
    await until(raised)


async def test_live_files_that_differ_write_nothing(deploy, provider, monkeypatch):
    client = await deploy(acme(provider, concurrency=1))
    await deploy(acme(provider, concurrency=2))
    singletons = client.deployment.admission("acme"), client.deployment.ledger
    probes, query = [], type(singletons[0]).query

    async def counting(handle, name, *args, **options):
        answer = await query(handle, name, *args, **options)
        probes.append(name)
        return answer

    async def lengths():
        return [(await each.describe()).history_length for each in singletons]

    async def quiet_for_twelve_probes():
        before = await lengths()
        probes.clear()
        await until(lambda: probes.count("__temporal_workflow_metadata") >= 12)
        return await lengths() == before

    monkeypatch.setattr(type(singletons[0]), "query", counting)
    await settles(client, files_differ=True)

    await until(quiet_for_twelve_probes)  # The second worker's arrival may still be being written.
    assert (await status_of(client)).concurrency == 1
