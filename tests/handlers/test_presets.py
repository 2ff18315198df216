"""One contract for every preset, against a local server that speaks the provider's protocol."""

from dataclasses import replace

import pytest
from pydantic import BaseModel, ValidationError

from sluicegate.handlers import OcrRequest, VideoRequest
from sluicegate.handlers.contract import AccountRejected, Failed, Job, Running, Throttled
from sluicegate.handlers.http.replies import UnexpectedReply
from sluicegate.handlers.presets import PRESETS
from sluicegate.model.errors import ConfigError, InvalidTask
from sluicegate.model.units import parse_rate
from tests.handlers import protocols
from tests.handlers.stub import KEY, Answer, load, submit

HTML = Answer(b"<html>Sign in to the guest network</html>", headers={"Content-Type": "text/html"})
URL = "https://files.example/scan.pdf"
FIRST, LAST = "https://files.example/1.png", "https://files.example/2.png"


class Peer:
    """A provider that accepts and finishes a job for the right key, until told otherwise."""

    def __init__(self, preset, serve):
        self.api, self.store = serve(), serve(protocols.files())
        self.speaks = getattr(protocols, preset.replace("-", "_"))(self.api.url, self.store.url)
        self.table = {"preset": preset, "base_url": self.api.url}
        self.handler = load(self.table, allow_private_urls=True)
        self.job = Job(self.speaks.job_id)
        self.on_submit(self.speaks.accepted)
        self.on_poll(self.speaks.succeeded)
        for route, answer in self.speaks.more.items():
            self.on(route, answer)

    def on(self, route, answer):
        def guarded(request):
            header, value = self.speaks.auth
            if request.headers[header] != value:
                return self.speaks.expired
            return answer(request) if callable(answer) else answer

        self.api.routes[route.partition("?")[0]] = guarded

    def on_submit(self, answer):
        self.on(self.speaks.submit, answer)

    def on_poll(self, answer):
        self.on(self.speaks.poll, answer)

    def submit(self, ctx):
        return submit(self.handler, self.speaks.params, ctx)

    def poll(self, ctx):
        return self.handler.poll(self.job, ctx)


@pytest.fixture(params=sorted(PRESETS))
def peer(request, serve):
    return Peer(request.param, serve)


async def test_a_submit_is_one_request_in_the_providers_format(peer, ctx):
    submitted = await peer.submit(ctx)
    [request] = peer.api.requests
    assert submitted.job_id == peer.job.id
    assert f"{request.method} {request.target}" == peer.speaks.submit
    assert request.body == peer.speaks.sent
    assert {name: request.headers[name] for name in peer.speaks.headers} == peer.speaks.headers


async def test_success_from_the_job_id_alone(peer, ctx):
    result = (await peer.poll(ctx)).result
    if isinstance(result, BaseModel):
        assert result.raw
        result = result.model_dump(exclude={"raw"})
    assert result == peer.speaks.result


async def test_known_and_unknown_statuses_keep_the_job_running(peer, ctx):
    for status in [*peer.speaks.running, "something-new"]:
        peer.on_poll(peer.speaks.state(status))
        assert await peer.poll(ctx) == Running(provider_status=status)


async def test_a_failed_job(peer, ctx):
    peer.on_poll(peer.speaks.failed)
    failed = await peer.poll(ctx)
    assert (failed.message, failed.code) == ("it broke", None)


async def test_a_forgotten_job(peer, ctx):
    peer.on_poll(peer.speaks.lost)
    assert (await peer.poll(ctx)).code == "job_lost"


async def test_a_rejected_submit(peer, ctx):
    peer.on_submit(peer.speaks.rejected)
    outcome = await peer.submit(ctx)
    assert isinstance(outcome, Failed)
    assert "bad input" in outcome.message


async def test_throttling_on_submit_and_on_poll(peer, ctx):
    peer.on_submit(peer.speaks.throttled)
    peer.on_poll(peer.speaks.throttled)
    for call in (peer.submit, peer.poll):
        with pytest.raises(Throttled) as caught:
            await call(ctx)
        assert caught.value.retry_after == 7


async def test_an_expired_key_stops_the_account_and_ends_no_job(peer, ctx):
    stale = replace(ctx, api_key="stale")
    with pytest.raises(AccountRejected, match="expired"):
        await peer.submit(stale)
    with pytest.raises(UnexpectedReply, match="expired"):
        await peer.poll(stale)


async def test_a_reply_that_is_not_json_is_unknown_and_ends_no_job(peer, ctx):
    peer.on_submit(HTML)
    peer.on_poll(HTML)
    for call in (peer.submit, peer.poll):
        with pytest.raises(UnexpectedReply, match=r"HTTP 200.*guest network"):
            await call(ctx)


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
        assert not any(KEY in str(request.headers) for request in peer.store.requests)


async def test_ark_never_erases_a_finished_job(serve, ctx):
    peer = Peer("ark-video", serve)
    await peer.handler.cancel(peer.job, ctx)
    assert [request.method for request in peer.api.requests] == ["GET"]


@pytest.mark.parametrize(
    ("preset", "body"),
    [("baidu-ocr", {"error_code": 282000}), ("mineru", {"code": -10001})],
)
async def test_an_internal_error_inside_http_200_is_unknown(preset, body, serve, ctx):
    peer = Peer(preset, serve)
    peer.on_submit(body)
    with pytest.raises(UnexpectedReply):
        await peer.submit(ctx)


async def test_unpaid_bills_stop_the_account_though_they_come_as_400(serve, ctx):
    peer = Peer("dashscope-video", serve)
    peer.on_submit(Answer({"code": "Arrearage"}, 400))
    with pytest.raises(AccountRejected):
        await peer.submit(ctx)


@pytest.mark.parametrize(
    ("preset", "frames", "path", "body"),
    [
        (
            "gitee-video",
            {"image_url": FIRST},
            "/async/videos/image-to-video",
            {"model": "Wan2_2-I2V-A14B", "prompt": "p", "image_url": FIRST},
        ),
        (
            "dashscope-video",
            {"image_url": FIRST, "resolution": "720p"},
            "/services/aigc/video-generation/video-synthesis",
            {
                "model": "wan2.6-i2v-flash",
                "input": {"prompt": "p", "img_url": FIRST},
                "parameters": {"resolution": "720P"},
            },
        ),
        (
            "dashscope-video",
            {"image_url": FIRST, "last_frame_url": LAST},
            "/services/aigc/image2video/video-synthesis",
            {
                "model": "wan2.2-kf2v-flash",
                "input": {"prompt": "p", "first_frame_url": FIRST, "last_frame_url": LAST},
                "parameters": {},
            },
        ),
    ],
)
async def test_frames_choose_the_path_and_model(preset, frames, path, body, serve, ctx):
    peer = Peer(preset, serve)
    peer.on(f"POST {path}", peer.speaks.accepted)
    assert (await submit(peer.handler, {"prompt": "p", **frames}, ctx)).job_id == "j1"
    assert peer.api.requests[0].body == body


@pytest.mark.parametrize(
    ("preset", "params", "complaint"),
    [
        ("gitee-ocr", OcrRequest(url=URL, pages="1"), "cannot honour pages"),
        ("baidu-ocr", OcrRequest(url=URL, model="m"), "cannot honour model"),
        ("baidu-ocr", OcrRequest(url="https://files.example/17"), "file_name"),
        ("baidu-ocr", OcrRequest(url=f"{URL}?{'s' * 1024}"), "1,024 bytes"),
        ("mineru", OcrRequest(url=URL, options={"tables": True}), "honour tables.*enable_table"),
        ("mineru", OcrRequest(key="in/scan.pdf"), "`prepare` hook"),
        ("ark-video", VideoRequest(prompt="p", negative_prompt="n"), "honour negative_prompt"),
        (
            "gitee-video",
            VideoRequest(prompt="p", image_url=FIRST, last_frame_url=LAST),
            "last_frame",
        ),
        ("dashscope-video", VideoRequest(prompt="p", aspect_ratio="7:5"), "no size"),
        (
            "dashscope-video",
            VideoRequest(prompt="p", image_url=FIRST, aspect_ratio="1:1"),
            "aspect",
        ),
        ("dashscope-video", VideoRequest(prompt="p", image_url=FIRST, model="wan2.6-t2v"), "i2v"),
    ],
)
def test_what_a_provider_cannot_honour_is_refused(preset, params, complaint):
    handler = load({"preset": preset})
    assert handler.params_model is type(params)
    with pytest.raises(InvalidTask, match=complaint):
        handler.check(params)


@pytest.mark.parametrize("url", ["scan.pdf", "/data/scan.pdf", "file:///scan.pdf", b"%PDF"])
def test_a_local_file_is_refused_with_advice(url):
    with pytest.raises(ValidationError, match="upload it"):
        OcrRequest(url=url)


async def test_each_field_of_a_preset_can_be_overridden(serve, ctx):
    api = serve({"POST /v2/tasks": {"id": "j1"}})
    handler = load(
        {
            "preset": "ark-video",
            "base_url": api.url,
            "defaults": {"model": "mine"},
            "submit": {"path": "/v2/tasks", "body": {"watermark": "{watermark}"}},
            "cancel": False,
        }
    )
    await submit(handler, {"prompt": "p", "options": {"watermark": False}}, ctx)
    await handler.cancel(Job("j1"), ctx)
    [request] = api.requests
    assert (request.body["model"], request.body["watermark"]) == ("mine", False)
    assert request.body["content"] == [{"type": "text", "text": "p"}]


def test_a_preset_brings_its_rate_and_key_variable():
    handler = load({"preset": "baidu-ocr"})
    assert parse_rate(handler.default_rate) == parse_rate("2/s")
    assert handler.api_key_env == "BAIDU_API_KEY"


@pytest.mark.parametrize(
    ("preset", "complaint"),
    [("minero", "handlers.x.preset: .*'mineru'"), ("azure-ocr", "handlers.x.base_url")],
)
def test_a_mistaken_preset_is_explained(preset, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load({"preset": preset})
