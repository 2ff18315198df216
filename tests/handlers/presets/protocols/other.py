"""Providers that take their own JSON, written from their material and not from our presets."""

from tests.handlers.presets.protocols.common import LATER, TEXT, Protocol
from tests.handlers.stub import KEY, Answer


def replicate(api, store):
    params = {"version": "owner/model", "input": {"prompt": "a fox"}}
    return Protocol(
        params=params,
        submit="POST /predictions",
        sent=params,
        accepted=Answer({"id": "j1", "status": "starting"}, 201),
        poll="GET /predictions/j1",
        state=lambda status: {"id": "j1", "status": status, "output": None, "error": None},
        running=["starting", "processing"],
        succeeded={"status": "succeeded", "output": [f"{store}/fox.mp4"]},
        result=[f"{store}/fox.mp4"],
        empty={"status": "succeeded", "output": None, "data_removed": True},
        failed={"status": "failed", "error": "it broke"},
        throttled=Answer({"detail": "Request was throttled."}, 429, LATER),
        expired=Answer({"title": "Unauthenticated", "detail": "token expired"}, 401),
        rejected=Answer({"title": "Input validation failed", "detail": "bad input"}, 422),
        cancel="POST /predictions/j1/cancel",
    )


def ogc_processes(api, store):
    return Protocol(
        params={"process": "echo", "inputs": {"echoInput": "hi"}},
        submit="POST /processes/echo/execution",
        headers={"Prefer": "respond-async"},
        sent={"inputs": {"echoInput": "hi"}, "response": "document"},
        accepted=Answer({"jobID": "j1", "status": "accepted"}, 201, {"Location": f"{api}/jobs/j1"}),
        poll="GET /jobs/j1",
        state=lambda status: {"jobID": "j1", "status": status},
        running=["accepted", "running"],
        succeeded={"status": "successful"},
        more={"GET /jobs/j1/results": {"echoOutput": "hi"}},
        result={"echoOutput": "hi"},
        failed={"status": "failed", "message": "it broke"},
        throttled=Answer({"title": "busy"}, 429, LATER),
        expired=Answer({"title": "token expired"}, 401),
        rejected=Answer({"description": "bad input"}, 400),
    )


def fal(api, store):
    job = "fal-ai/flux/requests/j1"
    inputs = {"prompt": "a {model} fox", "model": "small", "seed": None}
    return Protocol(
        params={"model": "fal-ai/flux/dev", "input": inputs},
        auth=("Authorization", f"Key {KEY}"),
        submit="POST /fal-ai/flux/dev",
        sent=inputs,
        accepted={
            "request_id": "j1",
            "status_url": f"{api}/{job}/status",
            "response_url": f"{api}/{job}",
            "cancel_url": f"{api}/{job}/cancel",
        },
        job_id=job,
        poll=f"GET /{job}/status",
        state=lambda status: Answer({"status": status, "logs": None}, 202),
        running=["IN_QUEUE", "IN_PROGRESS"],
        succeeded={"status": "COMPLETED", "error": None},
        more={f"GET /{job}": {"video": {"url": f"{store}/fox.mp4"}}},
        result={"video": {"url": f"{store}/fox.mp4"}},
        failed={"status": "COMPLETED", "error": "it broke", "error_type": "runner_error"},
        throttled=Answer({"detail": "slow down"}, 429, LATER),
        expired=Answer({"detail": "key expired"}, 401),
        rejected=Answer({"detail": [{"msg": "bad input"}]}, 422),
        cancel=f"PUT /{job}/cancel",
    )


def assemblyai(api, store):
    params = {"audio_url": f"{store}/call.mp3", "speech_models": ["universal-2"]}
    transcript = {"id": "j1", "status": "completed", "text": TEXT, "words": []}
    return Protocol(
        params=params,
        auth=("Authorization", KEY),
        submit="POST /transcript",
        sent=params,
        accepted={"id": "j1", "status": "queued"},
        poll="GET /transcript/j1",
        state=lambda status: {"id": "j1", "status": status, "text": None},
        running=["queued", "processing"],
        succeeded=transcript,
        result=transcript,
        failed={"status": "error", "error": "it broke"},
        throttled=Answer({"error": "too many requests"}, 403, LATER),
        expired=Answer({"error": "key expired"}, 401),
        rejected=Answer({"error": "bad input"}, 400),
        lost=Answer({"error": "Transcript lookup error, transcript id not found"}, 400),
    )
