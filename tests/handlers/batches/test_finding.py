"""A lost reply to the request that creates a batch."""

from datetime import UTC, datetime, timedelta

import httpx
import pytest

from sluicegate.handlers.contract import Job
from sluicegate.handlers.http.replies import UnexpectedReply
from sluicegate.testing import Fault
from tests.handlers.batches.rig import replies


async def lose_reply(rig, provider, rows=4, *, takes_effect=True):
    provider.batches.on_create.inject(Fault.dropped(takes_effect=takes_effect))
    with pytest.raises(httpx.HTTPError):
        await rig.submit(rows)


def untouched(*batches):
    return all(batch.status != "cancelled" and not batch.deleted for batch in batches)


@pytest.mark.parametrize("seconds", [0, None])
async def test_the_batch_is_found_among_others_like_it(rig, provider, seconds):
    provider.batches.set(seconds=seconds)
    await rig.submit(4, "bundle")
    await lose_reply(rig, provider, [{}, *({"prompt": f"row {n}"} for n in range(4))])
    await rig.submit(4, "bundle-10")
    job = await rig.find()
    provider.batches.finish()
    await rig.follow(job)
    before, _, after = provider.batches.created
    assert (rig.fates()[1:], untouched(before, after)) == (replies(4), True)


async def test_a_batch_that_was_never_created_is_not_found(rig, provider):
    await rig.submit(4, "ended")
    provider.batches.set(seconds=None)
    await rig.submit(3, "smaller")
    await rig.submit(4, "older")
    provider.batches.created[-1].created -= 3600
    await lose_reply(rig, provider, takes_effect=False)
    assert await rig.find() is None


async def test_a_look_up_pages_back_as_far_as_it_must(rig, provider):
    await lose_reply(rig, provider)
    [ours] = provider.batches.created
    others = [type(ours)(f"b{n}", ours.protocol, [], None, {}) for n in range(450)]
    for old in others[:300]:
        old.created -= 3600
    provider.batches.created[:] = [*others[:300], ours, *others[300:]]
    provider.batches.requests.clear()
    assert (await rig.find()).id == ours.id
    assert sum("limit=" in r.params["request"] for r in provider.batches.requests) == 2


@pytest.mark.parametrize(
    "fault",
    [
        Fault.error(404),
        Fault.error(500),
        Fault.garbage(),
        Fault.answer({}),
        Fault.answer({"data": [], "has_more": True}),
    ],
)
async def test_only_a_clear_none_is_none(rig, provider, fault):
    rig.write()
    provider.batches.on_list.inject(fault)
    with pytest.raises(UnexpectedReply):
        await rig.find()


async def test_a_proven_candidate_is_deleted_and_no_other_is_cancelled(anthropic, provider):
    provider.batches.set(seconds=None)
    await lose_reply(anthropic, provider)
    await anthropic.submit(4, "other")
    job, (ours, other) = await anthropic.find(), provider.batches.created
    await anthropic.handler.cancel(job, anthropic.ctx)
    assert (job.id, untouched(ours, other)) == ("lost-bundle-1", True)
    provider.batches.finish(id=ours.id)
    await anthropic.follow(job)
    assert (anthropic.fates(), provider.batches.held) == (replies(4), [other])


@pytest.mark.parametrize(
    ("other", "fate"), [("ends", "unused"), ("is deleted", "unused"), ("is empty", "unknown")]
)
async def test_no_candidate_is_ours(anthropic, provider, other, fate):
    provider.batches.set(seconds=None, missing=other == "is empty")
    others_job = await anthropic.submit(4, "other")
    await lose_reply(anthropic, provider, takes_effect=False)
    job = await anthropic.find()
    provider.batches.finish()
    if other == "is deleted":
        await anthropic.follow(others_job)
    await anthropic.follow(job)
    assert anthropic.fates() == [fate] * 4
    assert len(provider.batches.held) == (other != "is deleted")


async def test_a_batch_that_arrives_after_the_look_up_is_found_too(anthropic, provider):
    provider.batches.set(seconds=None)
    await anthropic.submit(4, "other")
    anthropic.write()
    job = await anthropic.find(not_after=datetime.now(UTC) + timedelta(minutes=5))
    provider.batches.finish()
    job = Job(job.id, (await anthropic.poll(job)).state)
    provider.batches.set(seconds=0)
    await lose_reply(anthropic, provider)
    await anthropic.follow(job)
    assert anthropic.fates() == replies(4)


@pytest.mark.parametrize(
    ("step", "fault"), [("on_download", Fault.error(404)), ("on_list", Fault.answer({"data": []}))]
)
async def test_one_miss_does_not_rule_a_candidate_out(anthropic, provider, step, fault):
    provider.batches.set(seconds=None)
    await lose_reply(anthropic, provider)
    job = await anthropic.find()
    provider.batches.finish()
    getattr(provider.batches, step).inject(fault)
    await anthropic.follow(job)
    assert anthropic.fates() == replies(4)


async def test_a_list_of_the_oldest_first_is_read_to_its_end(openai, provider):
    await lose_reply(openai, provider)
    old = [{"id": provider.batches.created[0].id, "created_at": at} for at in (1, 2)]
    provider.batches.on_list.inject(Fault.answer({"data": old, "has_more": True}))
    provider.batches.on_list.inject(Fault.error(503))
    with pytest.raises(UnexpectedReply, match="503"):
        await openai.find()
