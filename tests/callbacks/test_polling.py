"""A callback means "poll now", and nothing more."""

import asyncio
import time

import pytest

from sluicegate import Client, ConfigError, Status, Unavailable
from sluicegate.store.job_record import PROMPT_CALLBACKS
from sluicegate.testing import Fault, until
from tests.tasks import acme, all_succeed, events_of, nothing_is_held, polled_again, reaches, submit
from tests.web.support import served


async def polling(client, name, **options):
    """A task whose polls have begun."""
    task = await submit(client, name, **options)
    await until(lambda: rounds(client, name))
    return task


async def rounds(client, name):
    scheduled = await events_of(client.deployment.task(name), "activity_task_scheduled")
    return sum(each.activity_type.name == "sluicegate.track" for each in scheduled)


async def test_callbacks_on_time_early_repeated_and_oversized_each_end_their_task(serve, provider):
    client = (await serve(provider)).client
    log = provider.log

    task = await polling(client, "on time")
    provider.finish()
    assert (await task.wait()).result == {"name": "on time"}
    assert len(log.polls) == 1

    with provider.on_submit.hold():
        task = await submit(client, "early", params={"seconds": 0})
        await until(lambda: len(log.callbacks) == 2)
    await all_succeed([task])

    faults = {"repeated": Fault.repeated(4), "garbage": Fault.garbage()}
    faults |= {f"{n} MiB": Fault.answer(b"x" * n * 2**20) for n in (2, 5)}
    for name, fault in faults.items():
        provider.on_callback.inject(fault)
        task = await polling(client, name)
        provider.finish()
        await all_succeed([task])

    await until(lambda: len(log.callbacks) == 9)
    assert {callback.status for callback in log.callbacks} == {200}
    assert set(log.jobs_per_name().values()) == {1}
    assert len({job.callback_url for job in log.jobs}) == len(log.jobs)
    await nothing_is_held(client)


async def test_the_poll_decides_whatever_a_callback_says(serve, provider):
    site = await serve(provider)
    task = await polling(site.client, "a")
    url = provider.log.jobs[0].callback_url

    await site.stranger.post(url, json={"id": "j9", "state": "done", "output": "forged"})
    assert (await reaches(task, Status.RUNNING)).job_id == "j1"
    provider.finish(error="out of memory")

    assert (await task.wait()).error.message == "out of memory"
    before = (
        (await site.client.deployment.task("a").describe()).history_length,
        provider.log.polls[:],
    )
    assert (await site.stranger.post(url, json={"id": "j1"})).status_code == 200
    run = await site.client.deployment.task("a").describe()
    assert (run.history_length, provider.log.polls) == before


async def test_a_callback_that_is_ahead_of_the_polls_is_followed_up(serve, provider):
    client = (await serve(provider)).client
    task = await polling(client, "a")
    provider.on_poll.inject(Fault.status("running"))

    provider.finish()

    await all_succeed([task])
    assert len(provider.log.polls) == 2


async def test_a_wrong_address_is_refused_and_any_copy_takes_the_right_one(serve, provider, deploy):
    site = await serve(provider)
    provider.on_callback.always(Fault.dropped())
    task = await polling(site.client, "invoice/17 ü")
    token = provider.log.jobs[0].callback_url.rpartition("/")[2]
    provider.finish()

    altered = [token[:n] + "AB"[token[n] == "A"] + token[n + 1 :] for n in (0, 24, len(token) - 2)]
    for wrong in (*altered, token[:-4], token + "AAAA", "a", "%FF", "A" * 5000):
        assert (await site.stranger.post(f"/callbacks/{wrong}")).status_code == 404
    other = site.client.config.model_copy(update={"task_queue": "another-deployment"})
    async with served(Client(site.client.temporal, other)) as elsewhere:
        assert (await elsewhere.stranger.post(f"/callbacks/{token}")).status_code == 404
    assert not provider.log.polls

    # This copy has never heard of the handler.
    async with served(await deploy(worker=False), prefix="/gate") as copy:
        assert (await copy.stranger.post(f"/callbacks/{token}")).status_code == 200
    await all_succeed([task])


async def test_a_flood_at_several_copies_adds_few_polls_and_few_events(serve, provider, deploy):
    site = await serve(provider)
    task = await polling(site.client, "a")
    token = provider.log.jobs[0].callback_url.rpartition("/")[2]
    copies = [await deploy(site.client.config, worker=False) for _ in range(3)]

    began = time.monotonic()
    for wave in range(20):
        bodies = [b'{"id": "x%d-%d"}' % (wave, n) for n in range(3)]
        await asyncio.gather(*(copy.callback(token, body) for copy in copies for body in bodies))
    most = PROMPT_CALLBACKS + int(time.monotonic() - began).bit_length()

    signals = await events_of(site.client.deployment.task("a"), "workflow_execution_signaled")
    assert PROMPT_CALLBACKS <= sum(each.signal_name == "callback" for each in signals) <= most
    await until(lambda: provider.log.polls)
    assert len(provider.log.polls) <= 4 * most  # each is followed up three times
    assert (await task.get()).job_id == "j1"


async def test_polls_slow_down_while_callbacks_arrive_and_catch_one_that_is_lost(serve, provider):
    client = (await serve(provider, {"poll_interval": "1s"})).client

    async def gap_between_polls(name):
        task = await submit(client, name)
        polls = await until(
            lambda: (p := [e for e in provider.log.polls if e.name == name])[1:] and p
        )
        provider.finish(name)
        await all_succeed([task])
        return polls[1].at - polls[0].at

    for name in "abc":
        with provider.on_submit.hold():
            task = await submit(client, name, params={"seconds": 0})
            await until(lambda n=name: any(each.name == n for each in provider.log.callbacks))
            provider.on_poll.inject(Fault.status("running"))  # for the submit's own poll
        await all_succeed([task])
    provider.on_callback.always(Fault.dropped())

    assert await gap_between_polls("lost") > 4


async def test_replaced_polls_stop_and_pass_on_what_they_had_counted(serve, provider):
    site = await serve(provider, {"poll_interval": "1s"})
    task = await polling(site.client, "a")
    await reaches(task, Status.RUNNING)
    url = provider.log.jobs[0].callback_url
    for count in range(2, 5):
        await site.stranger.post(url)

        async def replaced(count=count):
            return await rounds(site.client, "a") >= count

        await until(replaced)

    # One activity leaves 0.9 s between polls, and each that it has replaced may make one more.
    seen = len(provider.log.polls)
    await polled_again(provider, 8)
    polls = provider.log.polls[seen:]
    assert polls[-1].at - polls[0].at > 3.5
    provider.finish()
    assert (await task.wait()).polls >= 6


async def test_a_job_that_outlives_its_task_frees_its_slot_at_its_callback(serve, provider):
    client = (await serve(provider, concurrency=1)).client
    first = await polling(client, "first")
    await first.cancel()
    assert (await first.wait()).status == Status.CANCELED
    await until(lambda: provider.log.polls)  # the job workflow's first, and its last for an hour
    second = await submit(client, "second", params={"seconds": 0})

    provider.finish("first")

    await all_succeed([second])
    assert provider.log.peak_running() == 1


async def test_a_task_without_callbacks_has_the_same_history_as_without_an_address(
    deploy, make_provider
):
    async def commands(name, **more):
        provider = make_provider(job_seconds=None)
        client = await deploy(acme(provider, {"poll_interval": "2s"}) | more)
        task = await polling(client, name)
        await reaches(task, Status.RUNNING)
        provider.finish()
        await all_succeed([task])
        await deploy.workers.aclose()
        history = await client.deployment.task(name).fetch_history()
        kinds = (event.WhichOneof("attributes") for event in history.events)
        return [kind for kind in kinds if kind.startswith(("activity", "timer", "upsert"))]

    assert await commands("a") == await commands("b", public_url="https://gate.example")


async def test_a_result_that_repeats_the_address_is_stored_without_it(serve, provider, monkeypatch):
    client = (await serve(provider, {"keep_files": False})).client
    article = "https://docs.example/callbacks/how-to-receive-them-in-your-own-application"
    monkeypatch.setattr(provider, "result_of", lambda job: [job.callback_url, article])
    task = await polling(client, "a")

    provider.finish()

    hidden = f"{client.config.public_url}/callbacks/[redacted]"
    assert (await task.wait()).result == [hidden, article]


@pytest.mark.parametrize(("kind", "status"), [(Unavailable, 503), (ConfigError, 500)])
async def test_callbacks_share_one_failure_and_are_not_told_its_cause(
    deploy, monkeypatch, kind, status
):
    client, arrived, reads = await deploy(worker=False), [], []
    address = client.callbacks.address

    async def arriving(token):
        arrived.append(token)
        return await address(token)

    async def failing(deployment):
        reads.append(deployment)
        await until(lambda: len(arrived) == 5)
        raise kind("the cause")

    monkeypatch.setattr(client.callbacks, "address", arriving)
    monkeypatch.setattr("sluicegate.client.callbacks.read_secret", failing)
    async with served(client) as site:
        replies = await asyncio.gather(*(site.stranger.post("/callbacks/a") for _ in range(5)))

    assert {(each.status_code, "the cause" in each.text) for each in replies} == {(status, False)}
    assert len(reads) == 1  # One after another, each would wait out all the timeouts before it.
