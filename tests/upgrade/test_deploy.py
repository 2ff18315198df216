"""The documented deploy: new workers start, the old ones get SIGTERM, and the new take over."""

import asyncio
import itertools

import pytest

from sluicegate import Status
from sluicegate.store.missing import unless_missing
from sluicegate.testing import Fault, until
from sluicegate.upgrade.earlier import first_old_step
from tests.tasks import acme, all_succeed, nothing_is_held, reaches, settles, submit
from tests.upgrade.releases import since
from tests.usage.support import counts

KEY = "UPGRADE_TEST_KEY"
OLD, NEW = "key-of-the-released-worker", "key-of-todays-worker"
RATE, CONCURRENCY, PER_ACCOUNT, PER_TENANT = 5, 6, 2, 2
IN_FLIGHT = 8
PAGES = 3
PATIENCE = 120
OPTIONS = [
    {},
    {"tenant": "t"},
    {"account": "main"},
    {"tenant": "t", "account": "main", "priority": 1},
    {"tenant": "u", "timeout": "1h", "metadata": {"row": 1}},
    {"delay": "1s"},
    {"tenant": "t"},
]


class Stream:
    """Keeps more tasks under way than the limits admit, from each version's client in turn."""

    def __init__(self, old, new):
        self._old, self._new = old, new
        self._numbers = itertools.count()
        self.names, self.ended = [], set()
        self.flowing = True

    async def run(self):
        async with asyncio.TaskGroup() as group:
            for _ in range(IN_FLIGHT):
                group.create_task(self._one_after_another())

    async def serves(self, count):
        """Wait until the tasks under way, and so many more, have succeeded."""
        wanted = len(self.names) + count
        await until(
            lambda: len(self.names) >= wanted and self.ended.issuperset(self.names[:wanted]),
            timeout=PATIENCE,
        )

    async def _one_after_another(self):
        while self.flowing:
            n = next(self._numbers)
            self.names.append(name := f"task-{n}")
            client, options = (self._old, self._new)[n % 2], OPTIONS[n % len(OPTIONS)]
            # Some jobs are over at their first poll, and some outlast several.
            await submit(client, name, params={"seconds": (0, 0.5, 2)[n % 3]}, **options)
            await all_succeed([self._new.task(name)])
            self.ended.add(name)


@pytest.mark.timeout(420)
async def test_a_stream_goes_on_within_its_limits_through_a_deploy_and_a_late_old_worker(
    release, deploy, spawn_worker, make_provider
):
    provider = make_provider(reply_seconds=0.05)
    config = acme(
        provider,
        {"api_key_env": KEY, "poll_interval": "400ms"},
        tenants={"*": {"quota": PER_TENANT}},
        rate=f"{RATE}/s",
        concurrency=CONCURRENCY,
        accounts={"main": {"concurrency": PER_ACCOUNT}},
    )
    if metered := release.version in since("0.2.0"):
        config["handlers"]["ocr"]["usage"] = {"pages": PAGES}
        config["providers"]["acme"]["budget"] = "9999 pages/month"
        config["tenants"]["*"]["budget"] = "9999 pages/month"
    # A worker's key is its own, which tells its requests apart in the provider's log.
    old_worker = await release.worker(config, env={KEY: OLD})
    old, new = await release.client(config), await deploy(config, worker=False)
    stream, log = Stream(old, new), provider.log

    async with asyncio.TaskGroup() as group:
        group.create_task(stream.run())
        await until(lambda: len(stream.ended) >= 4)
        new_worker = await spawn_worker(config, env={KEY: NEW})
        provider.on_submit.inject(Fault.throttled(1))
        await stream.serves(4)
        assert {each.api_key for each in log.submits} == {OLD}

        taken_back = await cancel_with_jobs_running(old, new)
        # Each client takes back a job that the other one's task left running.
        await old.call("retry", "from-new")
        assert await old_worker.stop() == 0
        taken_over = len(log.submits)
        await new.retry("from-old")
        await finish_jobs(provider, new, taken_back)
        await stream.serves(4)

        late_worker = await release.worker(config, env={KEY: OLD})
        await begins_a_task(stream, new)
        assert await late_worker.stop() == 0
        await stream.serves(4)
        stream.flowing = False

    await nothing_is_held(new)
    await settles(new, waiting=0)
    assert log.jobs_per_name() == dict.fromkeys([*stream.names, *taken_back], 1)
    assert log.peak_rate() <= RATE
    assert log.peak_running() <= CONCURRENCY
    assert log.peak_running(account="main") <= PER_ACCOUNT
    assert max(log.peak_running(tenant=tenant) for tenant in "tu") <= PER_TENANT
    if metered:
        await counts(new, used=PAGES * len(log.jobs))
        for tenant in "tu":
            (budget,) = await new.for_tenant(tenant).budgets()
            assert budget.used == PAGES * sum(job.tenant == tenant for job in log.jobs)
    for job in log.jobs:
        record = await old.call("get", job.name)
        assert (record["status"], record["result"]) == ("SUCCEEDED", job.params)
    assert {each.api_key for each in log.submits[taken_over:]} == {NEW}
    assert await new_worker.stop() == 0


async def begins_a_task(stream, client):
    async def begun():
        for name in set(stream.names[-IN_FLIGHT:]) - earlier:
            with unless_missing():
                history = await client.deployment.task(name).fetch_history()
                if first_old_step(history.events):
                    return True
        return False

    earlier = set(stream.names)
    await until(begun, timeout=PATIENCE, interval=0.2)


async def cancel_with_jobs_running(old, new):
    await submit(old, "from-old", params={"seconds": None}, priority=9)
    await submit(new, "from-new", params={"seconds": None}, priority=9)
    names = "from-old", "from-new"
    for name in names:
        await reaches(new.task(name), Status.RUNNING, timeout=PATIENCE)
    await old.call("cancel", "from-old")
    await new.cancel("from-new")
    for name in names:
        await reaches(new.task(name), Status.CANCELED, timeout=PATIENCE)
    return names


async def finish_jobs(provider, new, names):
    for name in names:
        await reaches(new.task(name), Status.RUNNING, timeout=PATIENCE)
        provider.finish(name)
    await all_succeed([new.task(name) for name in names])
