"""Asking by update: a grant that fits comes in the reply."""

import asyncio

from sluicegate.admission.messages import Ask, Entry, Lane, Ticket
from sluicegate.admission.state import Holder
from sluicegate.store.singletons import Exchanged
from tests.tasks import acme


def ask(task, tenant=""):
    return Ask(Entry(Lane(tenant, "", "ocr"), Ticket(0, 0, 0, task)))


async def exchange(client, *messages):
    admission = client.deployment.admission("acme")
    reply = await admission.execute_update("exchange", messages, result_type=Exchanged)
    return {grant.entry.ticket.task: grant.id for grant in reply.grants}


async def test_grants_that_fit_come_in_the_reply_and_again_when_asked_again(deploy, provider):
    client = await deploy(acme(provider, concurrency=2))

    first = await exchange(client, ask("a"), ask("b", tenant="t"), ask("c"))
    again = await exchange(client, ask("a"), ask("c"))

    assert len(first) == 2
    assert again == {task: first[task] for task in first.keys() & {"a", "c"}}
    admission = client.deployment.admission("acme")
    holders = await admission.query("grants", result_type=dict[str, Holder])
    assert holders.keys() == set(first.values())
    assert "sluicegate.notify" not in (await admission.fetch_history()).to_json()


async def test_a_reply_waits_for_its_loan(deploy, provider):
    client = await deploy(acme(provider, tenants={"t": {"quota": 1}}))

    assert list(await exchange(client, ask("a", "t"), ask("b", "t"))) == ["a"]


async def test_every_exchange_is_answered_while_admission_continues_as_new(deploy, provider):
    client = await deploy(acme(provider))
    admission = client.deployment.admission("acme")
    first = await admission.describe()

    for round in range(3):
        asks = (exchange(client, ask(f"{round}-{n}", "t")) for n in range(4))
        await asyncio.gather(*asks, admission.signal("roll_over"))
    await exchange(client)

    assert (await admission.describe()).run_id != first.run_id
