"""What is particular to Gitee AI, whose replies vary with the model."""

import pytest

from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.contract import Failed, Throttled
from sluicegate.model.config import Config
from sluicegate.model.limits import slots_in
from tests.handlers.presets.peer import Peer
from tests.handlers.presets.protocols.common import TEXT
from tests.handlers.stub import Answer


@pytest.fixture(params=["gitee-ocr", "gitee-video"])
def peer(request, serve):
    return Peer(request.param, serve)


def refusal(error, **more):
    return {"status": "failure", "output": {"error": error}, **more}


@pytest.mark.parametrize("job", [{}, {"task_id": "j1"}])
@pytest.mark.parametrize(
    ("error", "available"), [({"message": "Too many running tasks"}, 1), ("other words", 0)]
)
async def test_one_job_too_many_keeps_its_place(peer, ctx, error, available, job):
    peer.on_submit(refusal(error, **job))
    peer.on("GET /tasks/available-quota", {"available": available, "max_concurrency": 5})
    with pytest.raises(Throttled):
        await peer.submit(ctx)


@pytest.mark.parametrize("quota", [{"available": 2}, Answer(status=404)])
async def test_another_failure_at_the_submit_fails_the_task(peer, ctx, quota):
    peer.on_submit(refusal("bad input", task_id="j1"))
    peer.on("GET /tasks/available-quota", quota)
    failed = await peer.submit(ctx)
    assert "bad input" in failed.message
    assert failed.job_id == "j1"


async def test_a_cancelled_job_and_an_error_that_is_only_text(peer, ctx):
    peer.on_poll({"status": "canceled", "output": {"error": "stopped"}})
    assert await peer.poll(ctx) == Failed("stopped", provider_status="canceled")


@pytest.mark.parametrize(
    "output",
    [
        {"pages": [{"text_result": part} for part in TEXT.split("\n\n")]},
        {"text_result": TEXT},
        {"text": TEXT},
        {"markdown": TEXT},
    ],
)
async def test_the_text_is_found_wherever_the_model_puts_it(serve, ctx, output):
    peer = Peer("gitee-ocr", serve)
    peer.on_poll({"status": "success", "output": output})
    assert (await peer.poll(ctx)).result.text == TEXT


@pytest.mark.parametrize(
    ("provider", "concurrency", "accounts"),
    [
        ({}, 5, {}),
        ({"concurrency": 20}, 20, {}),
        ({"accounts": {"a": {"concurrency": 8}}}, None, {"a": 8}),
    ],
)
def test_five_jobs_run_at_once_unless_the_file_says_otherwise(provider, concurrency, accounts):
    handlers = {name: {"preset": f"gitee-{name}", "provider": "g"} for name in ("ocr", "video")}
    limits = Catalog(Config.parse({"handlers": handlers, "providers": {"g": provider}})).limits("g")
    slots = {name: slots_in(own) for name, own in limits.limits["concurrency"].items()}
    assert (slots.pop("", None), slots) == (concurrency, accounts)
