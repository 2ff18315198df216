"""The job that a callback names settles an unknown submit, once a poll has shown it."""

import asyncio

import pytest

from sluicegate import BadInput, Status
from sluicegate.testing import Fault, until
from tests.tasks import all_succeed, nothing_is_held, reaches, submit


async def unknown(client, provider, name, **options):
    provider.on_submit.inject(Fault.dropped())
    task = await submit(client, name, **options)
    assert (await task.wait()).status == Status.SUBMIT_UNKNOWN
    return task


async def test_it_settles_a_task_that_has_ended_as_unknown(serve, provider):
    client = (await serve(provider, concurrency=1, unknown_hold="1h")).client
    task = await unknown(client, provider, "a", tenant="t")

    provider.finish()

    record = await reaches(task, Status.SUCCEEDED)
    assert (record.job_id, record.result["name"], record.usage) == ("j1", "a", {"tasks": 1})
    assert len(provider.log.submits) == 1
    await nothing_is_held(client)


@pytest.mark.parametrize("on_unknown", ["wait", "resend"])
async def test_one_that_comes_before_the_reply_is_lost_spares_the_task_being_unknown(
    serve, provider, on_unknown
):
    client = (await serve(provider, {"on_unknown": on_unknown})).client
    provider.on_submit.inject(Fault.dropped())
    with provider.on_submit.hold():
        task = await submit(client, "a", params={"seconds": 0})
        await until(lambda: provider.log.callbacks)

    await all_succeed([task])
    assert len(provider.log.submits) == 1
    await nothing_is_held(client)


async def test_it_is_heard_whenever_it_comes_as_the_task_ends(serve, provider):
    client = (await serve(provider, unknown_hold="1h")).client
    provider.on_submit.always(Fault.dropped())
    for n in range(5):
        task = await submit(client, f"t{n}", params={"seconds": n * 0.04}, tenant="t")
        await client.resume("acme")  # or the breaker would hold the next back
        assert (await reaches(task, Status.SUCCEEDED)).result["name"] == task.id

    assert len(provider.log.jobs) == 5
    await nothing_is_held(client)


async def test_it_outweighs_look_ups_that_miss_the_job(serve, make_provider):
    provider = make_provider(callbacks=True, findable=True, job_seconds=None)
    client = (await serve(provider, {"find_wait": "1h"})).client
    provider.on_submit.inject(Fault.dropped())
    provider.on_find.always(Fault.not_listed())
    task = await submit(client, "a")
    await until(lambda: provider.log.finds)

    provider.finish()

    await all_succeed([task])
    assert len(provider.log.submits) == 1


async def test_it_spares_a_second_job_after_look_ups_were_believed(serve, make_provider):
    provider = make_provider(callbacks=True, findable=True, job_seconds=None)
    client = (await serve(provider, {"find_wait": 0})).client
    provider.on_submit.inject(Fault.dropped())
    provider.on_find.always(Fault.not_listed())
    with provider.on_submit.hold():
        task = await submit(client, "a")
        await until(lambda: provider.log.submits)
        await client.pause("acme")
    await until(lambda: len(provider.log.finds) >= 2)
    await reaches(task, Status.PENDING_SUBMIT)

    provider.finish()

    await all_succeed([task])
    assert len(provider.log.submits) == 1
    await nothing_is_held(client)


async def test_another_tasks_job_and_a_made_up_one_are_refused(serve, provider):
    site = await serve(provider)
    client = site.client
    await all_succeed([await submit(client, "other", params={"seconds": 0})])
    await until(lambda: client.count(status="SUCCEEDED"))
    provider.on_callback.inject(Fault.answer({"id": "j1"}))
    provider.on_submit.inject(Fault.dropped())
    with provider.on_submit.hold():
        task = await submit(client, "a", params={"seconds": 0})
        await until(lambda: len(provider.log.callbacks) == 2)
    assert "named job 'j1', but it is another task's" in (await task.wait()).error.message

    url = provider.log.jobs[1].callback_url
    for wrong in ("j1", "made-up"):
        assert (await site.stranger.post(url, json={"id": wrong})).status_code == 200
        assert (await task.get()).status == Status.SUBMIT_UNKNOWN

    await site.stranger.post(url, json={"id": "j2"})
    assert (await task.wait()).result["name"] == "a"


async def test_the_address_of_an_earlier_job_settles_nothing(serve, provider):
    site = await serve(provider)
    provider.on_callback.always(Fault.dropped())
    task = await submit(site.client, "a", params={"seconds": 0, "fail": True})
    url = (await until(lambda: provider.log.jobs))[0].callback_url
    await site.stranger.post(url)
    assert (await task.wait()).status == Status.FAILED
    provider.on_submit.inject(Fault.dropped())
    await site.client.retry("a")
    await site.stranger.post(url)  # the retry asks about the old job first
    assert (await task.wait()).status == Status.SUBMIT_UNKNOWN

    await site.stranger.post(url, json={"id": "j2"})

    assert (await task.get()).status == Status.SUBMIT_UNKNOWN
    assert not [poll for poll in provider.log.polls if poll.job_id == "j2"]


async def test_a_flood_of_made_up_jobs_is_polled_only_a_few_times(serve, provider):
    site = await serve(provider)
    await unknown(site.client, provider, "a")
    url = provider.log.jobs[0].callback_url

    posts = (site.stranger.post(url, json={"id": f"x{n}"}) for n in range(30))
    replies = await asyncio.gather(*posts)

    assert {reply.status_code for reply in replies} <= {200, 503}
    assert 1 <= len({poll.job_id for poll in provider.log.polls}) <= 9


async def test_a_person_who_has_missed_it_cannot_discard_the_job_that_it_named(serve, provider):
    client = (await serve(provider)).client
    task = await unknown(client, provider, "a")
    provider.finish()
    await reaches(task, Status.SUCCEEDED)

    with pytest.raises(BadInput, match="is SUCCEEDED"):
        await client.resolve("a", job_id=None)

    assert (await task.get()).result["name"] == "a"


async def test_a_job_that_was_resolved_not_to_exist_is_logged_when_it_calls_back(
    serve, provider, caplog
):
    client = (await serve(provider)).client
    task = await unknown(client, provider, "a")
    await client.resolve("a", job_id=None)
    await reaches(task, Status.FAILED)

    provider.finish()

    await until(lambda: "given up" in caplog.text)
    assert "task a: a callback named job 'j1'" in caplog.text
