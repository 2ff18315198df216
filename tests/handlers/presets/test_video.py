"""What is particular to each video preset."""

import pytest

from sluicegate.handlers.contract import AccountRejected
from sluicegate.model.errors import InvalidTask
from tests.handlers.presets.peer import Peer
from tests.handlers.stub import Answer, submit

FIRST, LAST = "https://files.example/1.png", "https://files.example/2.png"


@pytest.mark.parametrize(
    ("preset", "status"),
    [("ark-video", "succeeded"), ("runway", "SUCCEEDED"), ("runway", "RUNNING")],
)
async def test_a_cancel_that_would_erase_or_hide_a_job_is_not_sent(preset, status, serve, ctx):
    peer = Peer(preset, serve)
    peer.on_poll(peer.speaks.state(status))
    await peer.handler.cancel(peer.job, ctx)
    assert [request.method for request in peer.api.requests] == ["GET"]


async def test_runway_is_told_its_version_on_every_call(serve, ctx):
    peer = Peer("runway", serve)
    peer.on_poll(peer.speaks.state("PENDING"))
    peer.on(peer.speaks.cancel, Answer(status=204))
    await peer.handler.cancel(peer.job, ctx)
    assert [r.headers["X-Runway-Version"] for r in peer.api.requests] == ["2024-11-06"] * 2


async def test_gitee_may_call_the_video_video_url(serve, ctx):
    peer = Peer("gitee-video", serve)
    video = f"{peer.store.url}/fox.mp4"
    peer.on_poll({"status": "success", "output": {"video_url": video}})
    assert (await peer.poll(ctx)).result.files == [video]


async def test_unpaid_bills_stop_the_account_though_they_come_as_400(serve, ctx):
    peer = Peer("dashscope-video", serve)
    peer.on_submit(Answer({"code": "Arrearage"}, 400))
    with pytest.raises(AccountRejected):
        await peer.submit(ctx)


@pytest.mark.parametrize(
    ("preset", "frames", "path", "body"),
    [
        (
            "runway",
            {"model": "veo3.1", "image_url": FIRST, "last_frame_url": LAST, "resolution": "1080p"},
            "/image_to_video",
            {
                "model": "veo3.1",
                "promptText": "p",
                "promptImage": [
                    {"uri": FIRST, "position": "first"},
                    {"uri": LAST, "position": "last"},
                ],
                "ratio": "1920:1080",
            },
        ),
        (
            "runway",
            {"model": "hailuo3", "resolution": "768p", "options": {"ratio": "4:3"}},
            "/text_to_video",
            {"model": "hailuo3", "promptText": "p", "ratio": "4:3", "resolution": "768p"},
        ),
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
    ("params", "sent"),
    [
        ({"model": "h3_max", "resolution": "768p"}, (None, "768p")),
        ({"model": "hailuo3", "aspect_ratio": "4:3"}, ("4:3", None)),
        ({"model": "happyhorse_1_0"}, ("1280:720", None)),
        ({"model": "happyhorse_1_0", "image_url": FIRST}, (None, None)),
        ({"model": "kling_4", "image_url": FIRST, "resolution": "1080p"}, ("auto_1080p", None)),
    ],
)
async def test_each_of_runways_models_gets_the_size_in_its_own_form(params, sent, serve, ctx):
    peer = Peer("runway", serve)
    peer.on("POST /image_to_video", peer.speaks.accepted)
    await submit(peer.handler, {"prompt": "p", **params}, ctx)
    assert tuple(map(peer.api.requests[0].body.get, ("ratio", "resolution"))) == sent


@pytest.mark.parametrize(
    ("params", "complaint"),
    [
        ({"model": "gen4.5"}, "needs a duration"),
        ({"model": "h3_max", "aspect_ratio": "1:1"}, "takes no aspect_ratio"),
    ],
)
async def test_a_request_that_runway_would_refuse_is_not_sent(params, complaint, serve, ctx):
    with pytest.raises(InvalidTask, match=complaint):
        await submit(Peer("runway", serve).handler, {"prompt": "p", **params}, ctx)
