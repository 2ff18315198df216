"""Video providers, written from their material and not from our presets."""

from tests.handlers.presets.protocols.common import LATER, Protocol, gitee
from tests.handlers.stub import Answer


def gitee_video(api, store):
    return gitee(
        {"file_url": f"{store}/fox.mp4"},
        params={"prompt": "a fox"},
        submit="POST /async/videos/generations",
        sent={"model": "Wan2.1-T2V-14B", "prompt": "a fox"},
        result={"files": [f"{store}/fox.mp4"]},
    )


def dashscope_video(api, store):
    def state(status, **rest):
        return {"request_id": "r", "output": {"task_id": "j1", "task_status": status, **rest}}

    return Protocol(
        params={"prompt": "a fox", "resolution": "720p", "aspect_ratio": "9:16", "duration": 5},
        submit="POST /services/aigc/video-generation/video-synthesis",
        headers={"X-DashScope-Async": "enable"},
        sent={
            "model": "wan2.6-t2v",
            "input": {"prompt": "a fox"},
            "parameters": {"size": "720*1280", "duration": 5},
        },
        accepted=state("PENDING"),
        poll="GET /tasks/j1",
        state=state,
        running=["PENDING", "RUNNING", "SUSPENDED"],
        succeeded=state("SUCCEEDED", video_url=f"{store}/fox.mp4"),
        result={"files": [f"{store}/fox.mp4"]},
        empty=state("SUCCEEDED"),
        failed=state("FAILED", code="InternalError", message="it broke"),
        throttled=Answer({"code": "Throttling.RateQuota"}, 429, LATER),
        expired=Answer({"code": "InvalidApiKey", "message": "key expired"}, 401),
        rejected=Answer({"code": "InvalidParameter", "message": "bad input"}, 400),
        lost=state("UNKNOWN"),
        cancel="POST /tasks/j1/cancel",
    )


def ark_video(api, store):
    image = f"{store}/first.png"
    return Protocol(
        params={
            "model": "seedance",
            "prompt": "a fox",
            "image_url": image,
            "aspect_ratio": "16:9",
            "seed": 0,
        },
        submit="POST /contents/generations/tasks",
        sent={
            "model": "seedance",
            "content": [
                {"type": "text", "text": "a fox"},
                {"type": "image_url", "image_url": {"url": image}, "role": "first_frame"},
            ],
            "ratio": "16:9",
            "seed": 0,
        },
        accepted={"id": "j1"},
        poll="GET /contents/generations/tasks/j1",
        state=lambda status: {"id": "j1", "status": status},
        running=["queued", "running"],
        succeeded={"status": "succeeded", "content": {"video_url": f"{store}/fox.mp4"}},
        result={"files": [f"{store}/fox.mp4"]},
        empty={"status": "succeeded", "content": {"last_frame_url": image}},
        failed={"status": "expired", "error": {"code": "SetLimitExceeded", "message": "it broke"}},
        throttled=Answer({"error": {"code": "InflightBatchsizeExceeded"}}, 429, LATER),
        expired=Answer({"error": {"code": "AuthenticationError", "message": "key expired"}}, 401),
        rejected=Answer({"error": {"code": "InvalidParameter", "message": "bad input"}}, 400),
        cancel="DELETE /contents/generations/tasks/j1",
    )


def runway(api, store):
    return Protocol(
        params={"model": "gen4.5", "prompt": "a fox", "aspect_ratio": "9:16", "duration": 5},
        submit="POST /text_to_video",
        headers={"X-Runway-Version": "2024-11-06"},
        sent={"model": "gen4.5", "promptText": "a fox", "ratio": "720:1280", "duration": 5},
        accepted={"id": "j1", "estimatedCost": {"credits": 60}},
        poll="GET /tasks/j1",
        state=lambda status: {"id": "j1", "status": status},
        running=["PENDING", "THROTTLED", "RUNNING"],
        succeeded={"status": "SUCCEEDED", "output": [f"{store}/fox.mp4"]},
        result={"files": [f"{store}/fox.mp4"]},
        empty={"status": "SUCCEEDED", "output": []},
        failed={"status": "FAILED", "failure": "it broke", "failureCode": "INTERNAL"},
        throttled=Answer({"error": "daily limit reached"}, 429, LATER),
        expired=Answer({"error": "key expired"}, 401),
        rejected=Answer({"error": "bad input"}, 400),
        cancel="DELETE /tasks/j1",
    )
