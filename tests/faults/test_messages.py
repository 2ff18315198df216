"""Messages to admission that are lost, cannot be delivered, or come from a failed workflow task."""

import asyncio

from temporalio import activity
from temporalio.service import RPCError, RPCStatusCode, WorkflowService

from sluicegate import Status
from sluicegate.activities.outbox import Outbox
from sluicegate.admission.messages import Ask, Entry, Lane, Release, Ticket
from sluicegate.model.timings import Timings
from sluicegate.store.deployment import Deployment
from sluicegate.store.holders import read_holders
from sluicegate.testing import until
from tests.interceptors import Signals, intercepted
from tests.tasks import acme, all_succeed, nothing_is_held, reaches, settles, submit, waits_for


async def test_rate_tokens_return_while_jobs_run_although_the_submits_word_is_lost(
    deploy, make_provider, monkeypatch
):
    monkeypatch.setattr(Outbox, "hint", lambda *_: None)
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider, rate="2/s"), timings=Timings(between_rounds=0.3))

    for name in "abcde":
        await submit(client, name)

    await until(lambda: len(provider.log.jobs) == 5)
    assert provider.log.peak_rate() <= 2


async def test_a_submit_whose_word_is_lost_still_counts_once_its_task_has_ended(
    deploy, provider, monkeypatch
):
    monkeypatch.setattr(Outbox, "hint", lambda *_: None)
    client = await deploy(acme(provider, rate="1/h"))

    await all_succeed([await submit(client, "a")])

    assert await read_holders(client.deployment, "acme") == {}
    await waits_for(client, await submit(client, "b"), "rate")


async def test_a_worker_stops_although_a_release_cannot_be_delivered(deploy, provider, monkeypatch):
    tell, stuck = Deployment.tell_once, asyncio.Event()

    async def tell_no_release(self, name, messages):
        if any(isinstance(message, Release) for message in messages):
            stuck.set()
            await asyncio.Future()
        return await tell(self, name, messages)

    async def update(service, request, send=WorkflowService.update_workflow_execution, **options):
        if request.request.input.name == "exchange":
            raise RPCError("only signals get through", RPCStatusCode.UNAVAILABLE, b"")
        return await send(service, request, **options)

    with monkeypatch.context() as patch:
        patch.setattr(WorkflowService, "update_workflow_execution", update)
        patch.setattr(Deployment, "tell_once", tell_no_release)
        client = await deploy(acme(provider))
        task = await submit(client, "a")
        await stuck.wait()
        await deploy.workers.aclose()

    await deploy(acme(provider))
    await all_succeed([task])
    await nothing_is_held(client)
    assert len(provider.log.polls) == 1


async def test_a_paused_task_returns_a_grant_that_it_does_not_remember_asking_for(deploy, provider):
    config = acme(provider, concurrency=1)
    client = await deploy(config, worker=False)
    held = await submit(client, "held")
    await held.pause()
    await deploy(config)
    await waits_for(client, held, "task_paused")
    created = round((await held.get()).created_at.timestamp() * 1000)
    entry = Entry(Lane("", "", "ocr"), Ticket(0, created, created, "held"))

    await client.deployment.tell("acme", [Ask(entry)])

    await all_succeed([await submit(client, "other")])
    await held.resume()
    await all_succeed([held])
    await settles(client, waiting=0, running=0)
    assert provider.log.names == ["other", "held"]


async def test_a_grant_whose_reply_was_lost_reaches_its_task(deploy, provider, monkeypatch):
    ask = Outbox.ask

    async def ask_and_forget(self, name, message):
        assert await ask(self, name, message)

    monkeypatch.setattr(Outbox, "ask", ask_and_forget)
    client = await deploy(acme(provider))

    await all_succeed([await submit(client, "a")])

    assert provider.log.names == ["a"]


async def test_a_grant_that_a_worker_never_passed_on_reaches_its_task(deploy, make_provider):
    lost = []

    async def lose(signal):
        if activity.in_activity() and activity.info().activity_type == "sluicegate.notify":
            return False  # Admission sends this one itself.
        lost.append(signal.args[0].entry.ticket.task)
        return True

    timings = Timings(prompt_update=60, between_rounds=0.3)
    provider = make_provider(job_seconds=None)
    config = acme(provider, concurrency=1)
    client = await intercepted(deploy, config, Signals("grant", lose), timings=timings)
    first = await submit(client, "a")
    await reaches(first, Status.RUNNING)
    second = await submit(client, "b", params={"seconds": 0})
    await waits_for(client, second, "provider_concurrency")

    provider.finish("a")

    await all_succeed([first, second])
    assert (lost, provider.log.names) == (["b"], ["a", "b"])


async def test_denied_updates_are_logged_with_their_cause(deploy, provider, monkeypatch, caplog):
    async def denied(*_, **__):
        raise RPCError("Request unauthorized.", RPCStatusCode.PERMISSION_DENIED, b"")

    client = await deploy(acme(provider))
    with monkeypatch.context() as patch:
        patch.setattr(WorkflowService, "update_workflow_execution", denied)
        task = await submit(client, "a")
        # A process repeats a warning after a minute, and an earlier test may have caused this one.
        await until(lambda: "Request unauthorized. (permission denied)" in caplog.text, timeout=120)

    await all_succeed([task])
