"""`erase` leaves nothing of a task, and nothing else is the worse for it."""

import hashlib
import zlib
from unittest.mock import patch

import pytest

from sluicegate import BadInput, Status, TaskNotFound
from sluicegate.client.erasing import footprints
from sluicegate.model.timings import Timings
from sluicegate.store import blobs
from sluicegate.store.deployment import Deployment
from sluicegate.testing import Fault, until
from tests.faults.test_rebuilding import damage  # noqa: F401
from tests.privacy.support import in_database
from tests.tasks import (
    acme,
    all_succeed,
    nothing_is_held,
    reaches,
    reset,
    status_of,
    submit,
    waits_for,
)
from tests.usage.support import counts, metered, read

ENDLESS = {"seconds": None}
delivered, broken = [], set()


def on_final(record):
    if record.id in broken:
        raise ConnectionError(f"cannot store {record.params}")
    delivered.append(record.id)


HOOK = {"on_final": f"{__name__}:on_final"}


async def test_nothing_of_a_task_is_left_in_the_database(private_server, make_provider, tmp_path):
    provider = make_provider(cancellable=True)
    client = await private_server.deploy(acme(provider) | HOOK)
    places = ["params", "metadata", "large", "throttle", "poll", "cancelled", "resolved"]
    marker = {place: f"marker-in-{place}" for place in [*places, "kept"]}
    await all_succeed([await submit(client, "kept", params={"text": marker["kept"]})])

    # Admission hears the provider's words, and this task has three lives.
    provider.on_submit.inject(Fault.answer({"message": marker["throttle"]}, 429))
    provider.on_poll.always(Fault.answer({"message": marker["poll"]}, 500))
    params, metadata = {"text": marker["params"], **ENDLESS}, {"text": marker["metadata"]}
    retried = await submit(client, "retried", params=params, metadata=metadata)
    await until(lambda: problems(client))
    provider.calm()
    provider.finish(error="it has failed")
    await retried.wait()
    await client.retry("retried")
    await until(lambda: len(provider.log.jobs) == 3)
    await reaches(retried, Status.RUNNING)
    await reset(client, "retried")
    await reaches(retried, Status.RUNNING)
    large = {"state": "done", "output": marker["large"] + "." * 1_200_000}
    provider.on_poll.rule = lambda _: Fault.answer(large)
    await all_succeed([retried])
    provider.finish()
    provider.calm()
    # A job workflow has this one's metadata.
    options = {"params": ENDLESS, "metadata": {"text": marker["cancelled"]}}
    cancelled = await submit(client, "cancelled", **options)
    await reaches(cancelled, Status.RUNNING)
    await cancelled.cancel()
    await cancelled.wait()
    # So has the workflow that `resolve` starts.
    provider.on_submit.inject(Fault.dropped())
    await (await submit(client, "resolved", metadata={"text": marker["resolved"]})).wait()
    await all_succeed([await client.resolve("resolved", job_id=provider.log.jobs[-1].id)])
    await nothing_is_held(client)
    assert in_database(tmp_path / "server", marker.values(), files=False) == set(marker.values())

    for id in ("retried", "cancelled", "resolved"):
        await client.erase(id)

    assert in_database(tmp_path / "server", marker.values(), files=False) == {marker["kept"]}
    assert [task.id async for task in client.list()] == ["kept"]
    kinds = [run.workflow_type async for run in client.temporal.list_workflows()]
    assert (kinds.count("SluicegateEvent"), kinds.count("SluicegateJob")) == (0, 0)
    with pytest.raises(TaskNotFound):
        await client.get("retried")
    assert (await client.usage())[0].usage == {"tasks": len(provider.log.jobs)}
    again = await submit(client, "cancelled")
    assert again.created
    await all_succeed([again])


async def problems(client):
    return (await status_of(client)).problems


async def test_a_stop_that_quotes_the_task_holds_without_the_quote(
    private_server, provider, tmp_path
):
    client = await private_server.deploy(acme(provider))
    provider.on_submit.inject(Fault.answer({"message": "marker-quoted"}, 429, Retry_After="3600"))
    task = await submit(client, "x")
    await waits_for(client, task, "stopped")
    await task.cancel()
    await task.wait()
    admission = client.deployment.admission("acme")
    for _ in range(2):
        run = (await admission.describe()).run_id
        await admission.signal("end_run")
        await until(lambda run=run: is_another_run(admission, run))
    assert "marker-quoted" in (await status_of(client)).stops[0].reason

    await client.erase("x")

    assert in_database(tmp_path / "server", ["marker-quoted"], files=False) == set()
    await waits_for(client, await submit(client, "y"), "stopped")


async def is_another_run(handle, run_id):
    return (await handle.describe()).run_id != run_id


@pytest.mark.parametrize("damage", ["deleted"], indirect=True)
async def test_budgets_and_rates_count_an_erased_task_after_a_rebuild(deploy, provider, damage):  # noqa: F811
    budget = {"budget": "20 pages/month"}
    client = await deploy(metered(provider, tenants={"t": budget}, rate="2/h", **budget))
    await all_succeed([await read(client, "a", 9, used=4, tenant="t")])
    await all_succeed([await read(client, "b", 3, used=3, tenant="t")])
    await nothing_is_held(client)

    async def both_are_indexed():
        return await client.count(status="SUCCEEDED") == 2

    await until(both_are_indexed)
    before = await client.usage(by=["tenant", "handler", "day"])

    await client.erase("a")

    assert await client.usage(by=["tenant", "handler", "day"]) == before
    assert await client.usage(tenant="other") == []
    await counts(client, used=7)
    deployment = client.deployment
    await damage(client, deployment.admission("acme"))
    await damage(client, deployment.ledger)
    await client.resume("acme")
    await waits_for(client, await read(client, "c", 0), "rate")
    await counts(client, used=7)


async def test_a_task_that_is_not_over_is_refused(deploy, make_provider, monkeypatch):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider) | HOOK, timings=Timings(winding_up=0))
    await submit(client, "waiting", delay="1h")
    provider.on_submit.inject(Fault.dropped())
    await (await submit(client, "unknown")).wait()
    for id in ("running", "cancelled", "terminated"):
        await reaches(await submit(client, id), Status.RUNNING)
    await client.cancel("cancelled")
    await client.task("cancelled").wait()
    await client.deployment.task("terminated").terminate()
    monkeypatch.setitem(globals(), "broken", {"unheard"})
    await all_succeed([await submit(client, "unheard", params={"seconds": 0})])
    await until(lambda: {"unknown", "cancelled", "terminated"} <= set(delivered))
    refusals = {
        "waiting": "is PENDING_SUBMIT",
        "running": "is RUNNING",
        "unheard": "on_final has not yet taken",
        **dict.fromkeys(["unknown", "cancelled", "terminated"], "may have a job"),
    }

    for id, message in refusals.items():
        with pytest.raises(BadInput, match=message):
            await client.erase(id)
    assert [id async for id in client.erase_many()] == []
    assert await client.count() == len(refusals)

    await (await client.resolve("unknown", job_id=None)).wait()
    provider.finish()
    broken.clear()
    erased = set()

    async def all_erased():
        erased.update([id async for id in client.erase_many()])
        return erased == refusals.keys() - {"waiting"}

    await until(all_erased, interval=1)


async def test_an_erase_that_was_cut_short_can_be_repeated(deploy, provider):
    client = await deploy(acme(provider))
    view = client.for_tenant("t")
    await all_succeed([await submit(view, "x", params={"result_bytes": 1_500_000})])
    delete_run = Deployment.delete

    async def all_but_the_task(deployment, id, run_id):
        if id == deployment.names.task("t/x"):
            raise ConnectionError
        await delete_run(deployment, id, run_id)

    with patch.object(Deployment, "delete", all_but_the_task), pytest.raises(ConnectionError):
        await view.erase("x")
    assert (await client.usage())[0].usage == {"tasks": 1}

    await view.erase("x")

    assert (await client.usage())[0].usage == {"tasks": 1}
    assert await pages(client) == 0


async def test_a_task_that_is_retried_meanwhile_keeps_its_new_job(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider))
    await reaches(task := await submit(client, "x"), Status.RUNNING)
    provider.finish(error="it has failed")
    await task.wait()
    list_runs = footprints.list_runs

    async def listed():
        return await client.count(status="RUNNING")

    async def after_a_retry(*arguments):
        if len(provider.log.jobs) == 1:
            await reaches(await client.retry("x"), Status.RUNNING)
            await until(lambda: len(provider.log.jobs) == 2)
            await until(listed)
        return await list_runs(*arguments)

    refused = pytest.raises(BadInput, match="started again while it was being erased")
    with patch.object(footprints, "list_runs", after_a_retry), refused:
        await client.erase("x")

    provider.finish()
    await all_succeed([task])


async def pages(client):
    query = f"WorkflowId STARTS_WITH '{client.deployment.names.page('')}'"
    return (await client.temporal.count_workflows(query)).count


async def named_after_content(deployment, _, result):
    """As release 0.1 stored a large result."""
    packed = zlib.compress(result)
    await blobs.write_page(
        deployment, name := hashlib.sha256(packed).hexdigest(), packed, keep=False
    )
    return [name]


@pytest.mark.parametrize("write", [blobs.write_result, named_after_content])
async def test_a_task_with_the_same_large_result_keeps_it(deploy, provider, monkeypatch, write):
    monkeypatch.setattr("sluicegate.activities.calls.write_result", write)
    client = await deploy(acme(provider))
    result = "." * 1_200_000
    provider.on_poll.always(Fault.answer({"state": "done", "output": result}))
    for id in "ab":
        await all_succeed([await submit(client, id)])
    await until(lambda: client.count(status="SUCCEEDED"), interval=0.2)

    await client.erase("a")
    assert (await client.get("b")).result == result

    await client.erase("b")
    assert await pages(client) == 0


async def test_a_tenant_erases_only_its_own(deploy, provider):
    client = await deploy(acme(provider))
    one, two = client.for_tenant("one"), client.for_tenant("two")
    await all_succeed([await view.submit("ocr", id=id) for view in (one, two) for id in "ab"])
    await all_succeed([await submit(client, "one/c", tenant="two")])

    with pytest.raises(TaskNotFound):
        await one.erase("c")
    await one.erase("a")
    assert [id async for id in one.erase_many()] == ["b"]

    assert {task.id async for task in client.list()} == {"two/a", "two/b", "one/c"}


async def test_the_command_counts_and_asks(cli, serve, provider):
    client = await serve(acme(provider))
    await all_succeed([await submit(client, id, tenant="t") for id in ("a", "b", 'it\'s "c"')])
    await submit(client, "waiting", tenant="t", delay="1h")

    async def listed():
        return await client.count(status="SUCCEEDED") == 3

    await until(listed)

    declined = await cli("erase", "--tenant", "t", input="n\n")
    assert (declined.status, "Erase 3 tasks" in declined.err) == (1, True)
    assert "buys a new job" in declined.err
    assert (await cli("erase")).status == (await cli("erase", "--status", "RUNNING")).status == 2

    by_id = await cli("erase", "a", "waiting", "nobody")
    assert (by_id.status, by_id.out) == (2, "Erased a.\n")
    for words in ("'waiting' is PENDING_SUBMIT", "no task has the id 'nobody'", "buys a new job"):
        assert words in by_id.err

    by_filter = await cli("erase", "--tenant", "t", "--yes", "--json")
    assert {line["id"] for line in by_filter.lines} == {"b", 'it\'s "c"'}
    assert [task.id async for task in client.list()] == ["waiting"]
