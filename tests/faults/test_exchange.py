"""Asking by update: a grant that fits comes in the reply."""

import asyncio
import threading
import time
from datetime import UTC, datetime

from temporalio import workflow
from temporalio.api.enums.v1 import EventType
from temporalio.worker import Replayer

from sluicegate.admission.ledger import Ledger
from sluicegate.admission.messages import Ask, Entry, Lane, Outcome, Release, Settle, Ticket
from sluicegate.store.holders import read_holders
from sluicegate.store.singletons import Exchanged
from sluicegate.store.updates import send_update
from sluicegate.testing import until
from sluicegate.worker import ADMISSION_WORKFLOWS, RUNNER
from tests.tasks import acme, events_of, status_of


def ask(task, tenant=""):
    return Ask(Entry(Lane(tenant, "", "ocr"), Ticket(0, 0, 0, task)))


async def exchange(client, *messages):
    admission = client.deployment.admission("acme")
    reply = await send_update(admission, "exchange", messages, result_type=Exchanged)
    return {grant.entry.ticket.task: grant.id for grant in reply.grants}


async def test_grants_that_fit_come_in_the_reply_and_again_when_asked_again(deploy, provider):
    client = await deploy(acme(provider, concurrency=2))

    first = await exchange(client, ask("a"), ask("b", tenant="t"), ask("c"))
    again = await exchange(client, ask("a"), ask("c"))

    assert len(first) == 2
    assert again == {task: first[task] for task in first.keys() & {"a", "c"}}
    admission = client.deployment.admission("acme")
    holders = await read_holders(client.deployment, "acme")
    assert holders.keys() == set(first.values())
    assert "sluicegate.notify" not in (await admission.fetch_history()).to_json()


async def test_a_reply_brings_the_grants_of_waiting_tasks_only_while_it_is_awaited(
    deploy, provider
):
    client = await deploy(acme(provider, concurrency=1))
    admission = client.deployment.admission("acme")
    [first] = (await exchange(client, ask("a"), ask("b"), ask("c"))).values()

    async def end(grant, awaited_until):
        messages = [Settle(grant), Release(grant)]
        reply = await send_update(
            admission, "exchange", messages, awaited_until, result_type=Exchanged
        )
        return reply.to_pass_on

    [second] = await end(first, time.time() + 600)
    assert second.entry.ticket.task == "b"
    assert "sluicegate.notify" not in (await admission.fetch_history()).to_json()

    assert await end(second.id, time.time() - 1) == []
    assert "sluicegate.notify" in (await admission.fetch_history()).to_json()


async def test_a_reply_waits_for_its_loan(deploy, provider):
    client = await deploy(acme(provider, tenants={"t": {"quota": 1}}))

    assert list(await exchange(client, ask("a", "t"), ask("b", "t"))) == ["a"]


async def test_every_exchange_is_answered_while_admission_continues_as_new(deploy, provider):
    client = await deploy(acme(provider))
    admission = client.deployment.admission("acme")
    first = await admission.describe()

    for round in range(3):
        asks = (exchange(client, ask(f"{round}-{n}", "t")) for n in range(4))
        await asyncio.gather(*asks, admission.signal("end_run"))
    await exchange(client)

    assert (await admission.describe()).run_id != first.run_id


async def test_an_update_is_sent_again_if_a_signal_spoils_the_end_of_its_run(
    deploy, provider, monkeypatch
):
    client = await deploy(acme(provider))
    ending, signalled, set_layers = threading.Event(), threading.Event(), Ledger.set_layers

    def end_the_run_slowly(ledger, layers, **how):
        changed = set_layers(ledger, layers, **how)
        if not ending.is_set():
            workflow.instance().end_run()
            ending.set()
            signalled.wait(1.5)  # The SDK takes 2 s for a deadlock.
        return changed

    async def spoil():
        await until(ending.is_set, interval=0.02)
        await client.deployment.ledger.signal("end_run")
        signalled.set()

    monkeypatch.setattr(Ledger, "set_layers", end_the_run_slowly)
    await asyncio.gather(client.set_tenants({"t": {"quota": 3}}), spoil())

    assert (await client.deployment.ledger.query("tenant", "t"))["quota"] == 3


def as_if_updates_were_lost(history):
    """Schedule each workflow task before its signal, as an update that never arrived would have."""
    events = history.events
    for n in range(1, len(events) - 3):
        if [event.event_type for event in events[n - 1 : n + 3]] == [
            EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED,
            EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED,
            EventType.EVENT_TYPE_WORKFLOW_TASK_SCHEDULED,
            EventType.EVENT_TYPE_WORKFLOW_TASK_STARTED,
        ]:
            events[n], events[n + 1] = events[n + 1], events[n]
            events[n].event_id, events[n + 1].event_id = n + 1, n + 2
            events[n + 2].workflow_task_started_event_attributes.scheduled_event_id = n + 1
            events[n + 3].workflow_task_completed_event_attributes.scheduled_event_id = n + 1
    return history


async def test_admission_replays_though_the_server_has_lost_updates(deploy, provider):
    client = await deploy(acme(provider))
    admission = client.deployment.admission("acme")

    async def tell(*messages):
        async def handled():
            return not (await admission.describe()).raw_description.HasField(
                "pending_workflow_task"
            )

        await client.deployment.tell("acme", messages)
        await until(handled)

    async def throttle_is_over():
        return all(stop.next_try < datetime.now(UTC) for stop in (await status_of(client)).stops)

    grant = (await exchange(client, ask("a")))["a"]
    await tell()
    await tell(Settle(grant, Outcome.THROTTLED, retry_after=0.3))
    await until(throttle_is_over)
    await tell(ask("b"))  # A replay that heard of the throttle only now would hold this one back.

    scheduled = await events_of(admission, "activity_task_scheduled")
    assert scheduled[-1].activity_type.name == "sluicegate.notify"
    await Replayer(
        workflows=ADMISSION_WORKFLOWS,
        workflow_runner=RUNNER,
        data_converter=client.deployment.temporal.data_converter,
        build_id="sluicegate",
    ).replay_workflow(as_if_updates_were_lost(await admission.fetch_history()))
