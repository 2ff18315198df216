"""An action changes the tasks that were confirmed, as they were seen, and no others."""

from decimal import Decimal

import pytest
from temporalio.client import WorkflowHandle
from temporalio.service import RPCError, RPCStatusCode

from sluicegate import BadInput, MayPayTwice, Status, Unconfirmed
from sluicegate.testing import Fault, until
from tests.tasks import (
    acme,
    all_succeed,
    outcomes,
    reaches,
    settles,
    submit,
    submit_each,
    waits_for,
)


async def previewed(client, action, count, **filters):
    """The preview, once the index has caught up."""

    async def whole():
        preview = await client.preview(action, **filters)
        return preview if len(preview.tasks) == count else None

    return await until(whole)


async def changed(client, preview, **arguments):
    return [outcome.id async for outcome in client.apply(preview, **arguments) if outcome.changed]


async def test_erase_takes_no_task_that_ended_or_ran_again_after_the_preview(deploy, provider):
    client = await deploy(acme(provider))
    await outcomes(
        [await submit(client, "seen"), await submit(client, "again", params={"fail": 1})]
    )
    preview = await previewed(client, "erase", 2)
    assert preview.counts == {Status.SUCCEEDED: 1, Status.FAILED: 1}
    await outcomes([await submit(client, "later"), await client.retry("again")])
    await previewed(client, "erase", 3)

    assert await changed(client, preview) == ["seen"]

    assert {task.id async for task in client.list()} == {"again", "later"}


async def test_retry_buys_one_job_for_each_confirmed_task_however_often_it_is_applied(
    deploy, provider
):
    handler = {"usage": {"pages": "params.pages"}, "prices": {"usd": {"pages": 0.25}}}
    client = await deploy(acme(provider, handler))
    failing = {"fail": True, "pages": 3}
    await outcomes([await submit(client, name, params=failing) for name in "ab"])
    preview = await previewed(client, "retry", 2)
    assert preview.price == {"tasks": 2, "pages": 6, "usd": Decimal("1.5")}
    await outcomes([await submit(client, "later", params=failing)])

    assert sorted(await changed(client, preview)) == ["a", "b"]
    assert await outcomes(map(client.task, "ab")) == [Status.FAILED] * 2
    assert await changed(client, preview) == []

    assert provider.log.jobs_per_name() == {"a": 2, "b": 2, "later": 1}
    [entry] = await client.changes()
    assert (entry.action, entry.before, entry.after) == ("retry", "2 FAILED", "retried")


async def test_retry_by_filter_takes_failed_tasks_unless_others_are_named(deploy, provider):
    client = await deploy(acme(provider))
    provider.on_submit.inject(Fault.dropped(takes_effect=False))
    await outcomes([await submit(client, "unknown")])
    canceled = await submit(client, "canceled", delay="1h")
    await canceled.cancel()
    await outcomes([canceled, await submit(client, "failed", params={"fail": True})])
    await previewed(client, "erase", 3)

    assert (await client.preview("retry")).counts == {Status.FAILED: 1}
    both = await client.preview("retry", status=["CANCELED", "SUBMIT_UNKNOWN"])
    with pytest.raises(MayPayTwice):
        await changed(client, both)
    assert sorted(await changed(client, both, may_pay_twice=True)) == ["canceled", "unknown"]
    for action, cause in (("retyr", "nearest known action is 'retry'"), ("pause", "by id")):
        with pytest.raises(BadInput, match=cause):
            await client.preview(action)


async def test_cancel_spares_a_task_that_started_or_was_retried_after_the_preview(
    deploy, make_provider
):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider, concurrency=1))
    await client.pause("acme")
    started, waits, retried, moved = await submit_each(
        client, ["started", "waits", "retried", "moved"]
    )
    preview = await previewed(client, "cancel", 4)
    await client.resume("acme")
    await reaches(started, Status.RUNNING)
    await retried.cancel()
    await retried.wait()
    await client.retry("retried")
    await client.change("moved", priority=-1)
    await until(lambda: _has_priority(moved, -1))

    assert await changed(client, preview) == ["waits", "moved"]

    assert await outcomes([waits, moved]) == [Status.CANCELED] * 2
    provider.job_seconds = 0.1
    provider.finish()
    await all_succeed([started, retried])
    assert not provider.log.cancels


async def _has_priority(task, priority):
    return (await task.get()).priority == priority


@pytest.mark.parametrize("way", ["alone", "by filter"])
async def test_cancel_spares_a_task_that_starts_between_its_check_and_its_request(
    deploy, make_provider, monkeypatch, way
):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider))
    await client.pause("acme")
    [task] = await submit_each(client, "a")
    preview = await previewed(client, "cancel", 1)

    def delayed(send):
        async def once_it_runs(handle, *args, **options):
            monkeypatch.undo()
            await client.resume("acme")
            await reaches(task, Status.RUNNING)
            return await send(handle, *args, **options)

        async def maybe(handle, *args, **options):
            ours = handle.id == client.deployment.names.task("a") and args[:1] in ((), ("pause",))
            return await (once_it_runs if ours else send)(handle, *args, **options)

        return maybe

    with monkeypatch.context() as monkeypatch:
        for name in ("signal", "cancel"):
            monkeypatch.setattr(WorkflowHandle, name, delayed(getattr(WorkflowHandle, name)))
        if way == "alone":
            assert not await task.cancel(only=[Status.PENDING_SUBMIT])
        else:
            assert await changed(client, preview) == []

    assert provider.log.names == ["a"]
    provider.finish()
    await all_succeed([task])
    await settles(client, running=0)


async def test_a_task_that_no_longer_fits_the_filter_is_left_alone(deploy, provider):
    config = acme(provider)
    config["handlers"]["other"] = provider.handler()
    client = await deploy(config)
    moved, _ = await submit_each(client, ["moved", "stays"], delay="1h")
    preview = await previewed(client, "change", 2, handler="ocr")
    await client.change("moved", handler="other")

    async def has_moved():
        return (await moved.get()).handler == "other"

    await until(has_moved)

    assert await changed(client, preview, priority=3) == ["stays"]


async def test_a_change_that_is_applied_again_does_not_undo_a_later_one(deploy, provider):
    client = await deploy(acme(provider))
    [task] = await submit_each(client, "a", delay="1h")
    preview = await previewed(client, "change", 1)
    assert await changed(client, preview, priority=5) == ["a"]
    await until(lambda: _has_priority(task, 5))
    assert not (await client.change("a", priority=5)).changed
    await client.change("a", priority=9)
    await until(lambda: _has_priority(task, 9))

    assert await changed(client, preview, priority=5) == []


async def lost(*_, **__):
    raise RPCError("the connection broke", RPCStatusCode.UNAVAILABLE, b"")


async def test_a_cancel_that_fails_midway_says_so_and_lifts_nobodys_pause(
    deploy, provider, monkeypatch
):
    client = await deploy(acme(provider))
    await client.pause("acme")
    [task] = await submit_each(client, "a")
    await task.pause()
    await client.resume("acme")
    preview = await previewed(client, "cancel", 1)
    monkeypatch.setattr(WorkflowHandle, "cancel", lost)

    with pytest.raises(Unconfirmed, match="cancel it again, or resume it"):
        await changed(client, preview)

    await waits_for(client, task, "task_paused")
    assert (await client.changes())[0].after == "canceled (not confirmed)"


async def test_an_erase_that_fails_midway_says_so_and_is_logged(deploy, provider, monkeypatch):
    client = await deploy(acme(provider))
    await all_succeed([await submit(client, name) for name in "ab"])
    preview = await previewed(client, "erase", 2)
    with pytest.raises(BadInput, match="id_prefix: it is empty"):
        await anext(client.erase_many(id_prefix=""))
    with pytest.raises(BadInput, match="status: it is empty"):
        await anext(client.erase_many(status=[]))
    monkeypatch.setattr(client.deployment, "delete", lost)

    with pytest.raises(Unconfirmed, match="2 more tasks may be erased"):
        await changed(client, preview)

    [entry] = await client.changes()
    assert (entry.before, entry.after) == ("2 tasks", "erased (not confirmed)")
