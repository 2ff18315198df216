"""What presets refuse, what they set, and how a table overrides them."""

import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from sluicegate.handlers import OcrRequest, VideoRequest
from sluicegate.handlers.contract import Job
from sluicegate.handlers.presets import PRESETS
from sluicegate.model.errors import ConfigError, InvalidTask
from sluicegate.model.limits import parse_rate
from sluicegate.model.units import parse_duration
from tests.handlers.stub import load, submit

ROOT = Path(__file__).parents[3]
URL = "https://files.example/scan.pdf"
FIRST, LAST = "https://files.example/1.png", "https://files.example/2.png"


@pytest.mark.parametrize(
    ("preset", "params", "complaint"),
    [
        ("gitee-ocr", OcrRequest(url=URL, pages="1"), "cannot honour pages"),
        ("baidu-ocr", OcrRequest(url=URL, model="m"), "cannot honour model"),
        ("baidu-ocr", OcrRequest(url="https://files.example/17"), "file_name"),
        ("baidu-ocr", OcrRequest(url=f"{URL}?{'s' * 1024}"), "1,024 bytes"),
        ("mineru", OcrRequest(url=URL, options={"tables": True}), "honour tables.*enable_table"),
        ("mineru", OcrRequest(key="in/scan.pdf"), "`prepare` hook"),
        (
            "ark-video",
            VideoRequest(prompt="p", model="m", negative_prompt="n"),
            "honour negative_prompt",
        ),
        ("ark-video", VideoRequest(prompt="p"), "needs a model.*defaults.model"),
        ("runway", VideoRequest(prompt="p"), "needs a model"),
        ("runway", VideoRequest(prompt="p", model="m", aspect_ratio="7:5"), "option ratio"),
        ("llamaparse", OcrRequest(url=URL), "needs a model"),
        ("datalab", OcrRequest(url=URL, pages="0-2"), "counted from 1"),
        ("docling", OcrRequest(url=URL, pages="1,3"), "one range"),
        ("mineru-server", OcrRequest(url=URL, language="de"), "honour language"),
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
    handler = load({"preset": preset, "base_url": "http://127.0.0.1"})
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


def test_compose_lets_every_presets_submit_finish():
    compose = (ROOT / "docker-compose.yml").read_text()
    grace = parse_duration(re.search(r"stop_grace_period: (\S+)", compose)[1])
    for preset in PRESETS:
        handler = load({"preset": preset, "base_url": "http://127.0.0.1"})
        upload = 200
        assert handler.submit_seconds({"output_tokens": 40_000}) + upload < grace, preset


async def test_a_table_may_end_jobs_on_a_status_that_its_preset_calls_running(serve, ctx):
    api = serve({"GET /tasks/j1": {"output": {"task_status": "SUSPENDED", "message": "held"}}})
    table = {"preset": "dashscope-video", "base_url": api.url, "poll": {"failed": ["SUSPENDED"]}}
    assert (await load(table).poll(Job("j1"), ctx)).message == "held"
