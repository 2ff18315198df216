"""One contract for every preset, against a local server that speaks the provider's protocol."""

from dataclasses import replace

import pytest
from pydantic import BaseModel

from sluicegate.handlers.contract import AccountRejected, Failed, NoResult, Running, Throttled
from sluicegate.handlers.http.replies import UnexpectedReply
from sluicegate.handlers.presets import PRESETS
from tests.handlers.presets.peer import Peer
from tests.handlers.stub import KEY, Answer

DIRECT = {"anthropic-messages", "openai-chat"}
HTML = Answer(b"<html>Sign in to the guest network</html>", headers={"Content-Type": "text/html"})


@pytest.fixture(params=sorted(PRESETS))
def peer(request, serve):
    return Peer(request.param, serve)


with_jobs = pytest.mark.parametrize("peer", sorted(PRESETS.keys() - DIRECT), indirect=True)


async def test_a_submit_is_one_request_in_the_providers_format(peer, ctx):
    submitted = await peer.submit(ctx)
    [request] = peer.api.requests
    assert submitted.job_id == peer.job.id
    assert f"{request.method} {request.target}" == peer.speaks.submit
    assert request.body == peer.speaks.sent
    assert {name: request.headers[name] for name in peer.speaks.headers} == peer.speaks.headers


async def test_success_needs_no_more_than_the_job_id(peer, ctx):
    result = (await peer.outcome(ctx)).result
    if isinstance(result, BaseModel):
        assert result.raw
        result = result.model_dump(exclude={"raw"})
    assert result == peer.speaks.result


@with_jobs
async def test_the_providers_own_statuses_keep_the_job_running(peer, ctx):
    for status in peer.speaks.running:
        peer.on_poll(peer.speaks.state(status))
        assert await peer.poll(ctx) == Running(provider_status=status)


@with_jobs
async def test_a_new_status_keeps_the_job_running_and_is_named(peer, ctx):
    peer.on_poll(peer.speaks.state("something-new"))
    running = await peer.poll(ctx)
    assert isinstance(running, Running)
    assert "something-new" in running.warning


@with_jobs
async def test_success_without_a_result_is_not_success(peer, ctx):
    if peer.speaks.empty:
        peer.on_poll(peer.speaks.empty)
    elif peer.speaks.more:
        for route in peer.speaks.more:
            peer.on(route, {})
    else:
        pytest.skip("the whole reply is the result")
    answer = await peer.poll(ctx)
    assert isinstance(answer, NoResult)
    assert answer.cause is None


@pytest.mark.parametrize("peer", sorted(DIRECT), indirect=True)
async def test_an_empty_answer_is_not_success(peer, ctx):
    peer.on_submit(peer.speaks.empty)
    assert (await peer.submit(ctx)).code == "no_result"


async def test_a_gateways_timeout_leaves_the_outcome_unknown(peer, ctx):
    peer.on_submit(Answer(b"Gateway timeout", 504))
    with pytest.raises(UnexpectedReply, match="504"):
        await peer.submit(ctx)


@with_jobs
async def test_a_failed_job(peer, ctx):
    peer.on_poll(peer.speaks.failed)
    failed = await peer.poll(ctx)
    assert (failed.message, failed.code) == ("it broke", None)


@with_jobs
async def test_a_forgotten_job(peer, ctx):
    peer.on_poll(peer.speaks.lost)
    assert (await peer.poll(ctx)).code == "job_lost"


async def test_a_rejected_submit(peer, ctx):
    peer.on_submit(peer.speaks.rejected)
    outcome = await peer.submit(ctx)
    assert isinstance(outcome, Failed)
    assert "bad input" in outcome.message


async def test_throttling_on_submit_and_on_poll(peer, ctx):
    peer.on_every_call(peer.speaks.throttled)
    for call in peer.calls:
        with pytest.raises(Throttled) as caught:
            await call(ctx)
        assert caught.value.retry_after == 7


async def test_an_expired_key_stops_the_account_and_ends_no_job(peer, ctx):
    stale = replace(ctx, api_key="stale")
    for call in peer.calls:
        with pytest.raises(AccountRejected, match="expired"):
            await call(stale)


async def test_a_reply_that_is_not_json_is_unknown_and_ends_no_job(peer, ctx):
    peer.on_every_call(HTML)
    for call in peer.calls:
        with pytest.raises(UnexpectedReply, match=r"HTTP 200.*guest network"):
            await call(ctx)


@with_jobs
async def test_a_queued_job_is_cancelled_where_that_is_safe(peer, ctx):
    peer.on_poll(peer.speaks.state(peer.speaks.running[0]))
    if peer.speaks.cancel:
        peer.on(peer.speaks.cancel, {})
    await peer.handler.cancel(peer.job, ctx)
    calls = [request.route for request in peer.api.requests if request.route != peer.speaks.poll]
    assert calls == ([peer.speaks.cancel] if peer.speaks.cancel else [])


async def test_every_preset_through_a_real_worker(serve, deploy, monkeypatch):
    monkeypatch.setenv("PLANTED_KEY", KEY)
    peers = {name: Peer(name, serve) for name in PRESETS}
    settings = {"api_key_env": "PLANTED_KEY", "poll_interval": "100ms"}
    tables = {name: peer.table | settings for name, peer in peers.items()}
    client = await deploy({"handlers": tables, "allow_private_urls": True})
    tasks = {name: await client.submit(name, peer.speaks.params) for name, peer in peers.items()}
    for name, peer in peers.items():
        record = await tasks[name].wait()
        assert (record.status, record.job_id) == ("SUCCEEDED", peer.job.id), record.error
        if isinstance(record.result, dict):
            record.result.pop("raw", None)
        assert record.result == peer.speaks.result
        linked = str(record.result).count(peer.store.url)
        assert len(record.files) == linked, name
        assert not any(KEY in str(request.headers) for request in peer.store.requests)


@pytest.mark.parametrize(
    ("peer", "report", "usage"),
    [
        ("runway", {"cost": {"credits": 60}}, {"credits": 60}),
        ("datalab", {"page_count": 4}, {"pages": 4}),
        ("assemblyai", {"audio_duration": 281}, {"audio_seconds": 281}),
    ],
    indirect=["peer"],
)
async def test_the_usage_that_a_job_reports_is_read(peer, ctx, report, usage):
    peer.on_poll(peer.speaks.succeeded | report)
    assert (await peer.poll(ctx)).usage == usage
