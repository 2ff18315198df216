"""Throttling, outages, rejected keys and broken handlers must not burn a backlog."""

from collections import Counter
from types import SimpleNamespace

from pydantic import BaseModel

from sluicegate import Handler, Status, Succeeded
from sluicegate.testing import Fault, until
from tests.tasks import (
    acme,
    all_succeed,
    outcomes,
    settles,
    status_of,
    submit,
    submit_each,
    waits_for,
)


async def stopped(client):
    async def stops():
        return (await status_of(client)).stops

    return (await until(stops))[0]


async def test_a_429_holds_back_the_tasks_behind_it(deploy, provider):
    client = await deploy(acme(provider))
    provider.on_submit.inject(Fault.throttled(4))
    first = await submit(client, "first")
    stop = await stopped(client)

    await all_succeed([first, await submit(client, "second")])

    refused, *later = provider.log.submits
    assert (stop.scope, stop.name) == ("provider", "acme")
    assert min(entry.at for entry in later) >= refused.at + 4


async def test_a_429_holds_back_only_the_tasks_account(deploy, provider):
    client = await deploy(acme(provider))
    provider.on_submit.inject(Fault.throttled(3600))
    held = await submit(client, "held", account="a")
    await waits_for(client, held, "stopped")

    await all_succeed([await submit(client, "free", account="b")])

    assert (await held.get()).error.code == "throttled"
    assert provider.log.names == ["free"]


async def test_rows_that_alone_get_a_403_fail_and_the_others_are_sent(deploy, provider):
    client = await deploy(acme(provider, rate="5/s"))
    provider.on_submit.rule = lambda request: Fault.error(403) if "bad" in request.name else None
    await client.pause("acme")
    bad = await submit_each(client, [f"bad{n}" for n in range(4)])
    good = await submit_each(client, [f"good{n}" for n in range(12)])
    await client.resume("acme")

    await all_succeed(good)

    errors = [(await task.wait()).error for task in bad]
    assert {error.code for error in errors} == {"rejected"}
    assert "accepts other tasks" in errors[0].message
    await settles(client, stops=[])


async def test_a_tenant_that_alone_gets_a_429_holds_back_no_other(deploy, provider):
    client = await deploy(acme(provider))
    provider.on_submit.rule = lambda request: (
        Fault.throttled(3600) if request.tenant == "a" else None
    )
    held = await submit(client, "held", tenant="a")
    await waits_for(client, held, "stopped")

    await all_succeed(await submit_each(client, range(3), tenant="b"))

    assert [(stop.partial, stop.tenant) for stop in (await status_of(client)).stops] == [
        (True, "a")
    ]


async def test_an_outage_fails_nothing_and_the_breaker_reopens_by_itself(deploy, provider):
    client = await deploy(acme(provider))
    provider.down()
    tasks = await submit_each(client, range(10))
    stop = await stopped(client)

    provider.up()
    await all_succeed(tasks)

    assert (stop.scope, stop.name) == ("handler", "ocr")
    assert "ConnectError" in stop.reason
    assert set(provider.log.jobs_per_name().values()) == {1}
    await settles(client, stops=[])


async def test_unknown_outcomes_stop_the_handler_but_for_single_probes(deploy, provider):
    client = await deploy(acme(provider, concurrency=1, unknown_hold=0))
    provider.on_submit.inject(Fault.error(500), times=5)
    tasks = await submit_each(client, range(8))
    await until(lambda: len(provider.log.submits) == 5)
    await waits_for(client, tasks[-1], "stopped")

    await client.resume("acme")

    assert Counter(await outcomes(tasks)) == {Status.SUBMIT_UNKNOWN: 5, Status.SUCCEEDED: 3}
    times = [entry.at for entry in provider.log.submits]
    assert times[3] - times[2] >= 1
    assert times[4] - times[3] >= 2


async def test_a_rejected_key_stops_only_its_account(deploy, provider):
    client = await deploy(acme(provider))
    provider.on_submit.rule = lambda entry: Fault.error(402) if entry.account == "broke" else None
    waiting = await submit_each(client, "ab", account="broke")
    stop = await stopped(client)

    await all_succeed([await submit(client, "paid", account="rich")])
    provider.on_submit.rule = None
    await client.resume("acme")
    await all_succeed(waiting)

    assert (stop.scope, stop.name) == ("account", "broke")


class Params(BaseModel):
    name: str


class Picky(Handler[Params]):
    key = "ocr"
    provider = "acme"

    async def prepare(self, params, ctx):
        if params.name.startswith("poison"):
            raise LookupError("no such object")
        return params

    async def submit(self, params, ctx):
        return Succeeded()

    async def poll(self, job, ctx):
        raise AssertionError


async def test_tasks_that_can_never_be_sent_do_not_stop_the_others(deploy):
    client = await deploy({"providers": {"acme": {"concurrency": 1}}}, [Picky()])
    poison = await submit_each(client, [f"poison {n}" for n in range(4)], priority=9)
    await stopped(client)

    await all_succeed(await submit_each(client, range(5)))

    record = await poison[0].get()
    assert not record.status.final
    assert (record.error.code, record.error.message) == ("not_sent", "LookupError: no such object")


async def test_probes_are_trusted_for_ten_minutes_of_each_outage(deploy, monkeypatch):
    minutes, probes, sent_after = [0, 60, 70], [], []

    class Down(Picky):
        async def probe(self, ctx):
            probes.append(minutes[min(len(probes), 2)])
            raise ConnectionError

        async def submit(self, params, ctx):
            sent_after.append(len(probes))
            raise ConnectionError

    clock = SimpleNamespace(monotonic=lambda: 60 * probes[-1])
    monkeypatch.setattr("sluicegate.activities.attempt.time", clock)
    client = await deploy({"providers": {"acme": {"concurrency": 1, "unknown_hold": 0}}}, [Down()])

    await outcomes(await submit_each(client, range(4)))

    # After an hour without a probe, the second is the first of another outage.
    assert sent_after == [0, 0, 0, 3]
