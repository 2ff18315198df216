"""LiteLLM's real proxy with mock responses, which is too large to install for every run.

It runs only if LITELLM names the program; see docs/providers.md.
"""

import json
import os
import subprocess
from contextlib import suppress

import httpx
import pytest

from sluicegate import ChatRequest
from sluicegate.embedded import claim_port
from sluicegate.testing import until
from tests.handlers.stub import KEY

TOOL_CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
MOCKS = {
    "writer": {"mock_response": "A summary.", "mock_delay": 1},
    "caller": {"mock_response": "Looking.", "mock_tool_calls": [TOOL_CALL]},
    "busy": {"mock_response": "litellm.RateLimitError"},
    "narrow": {"mock_response": "litellm.ContextWindowExceededError"},
    "broken": {"mock_response": "litellm.InternalServerError"},
}
_BUNDLED = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"
OFFLINE = {f"LITELLM_LOCAL_{name}": "True" for name in _BUNDLED.split()} | {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def url(tmp_path, serve):
    if not (program := os.environ.get("LITELLM")):
        pytest.skip("LITELLM does not name the program")
    upstream = serve()  # If a mock were ignored, the request would come here and go no further.
    target = {"model": "openai/mock", "api_base": upstream.url, "api_key": "none"}
    settings = {
        "model_list": [{"model_name": n, "litellm_params": target | m} for n, m in MOCKS.items()],
        "router_settings": {"num_retries": 0, "disable_cooldowns": True},
        "general_settings": {"master_key": KEY},
    }
    (tmp_path / "litellm.yaml").write_text(json.dumps(settings))
    port = claim_port(None, "a test")
    command = [program, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--telemetry", "False"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **OFFLINE}
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as process:
        yield f"http://127.0.0.1:{port}"
        process.kill()
    assert "POST" not in [request.method for request in upstream.requests]


async def test_answers_tokens_tool_calls_and_errors(url, deploy, monkeypatch):
    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health/liveliness", trust_env=False).is_success

    await until(is_up, timeout=150)
    monkeypatch.setenv("PLANTED_KEY", KEY)
    table = {"preset": "openai-chat", "base_url": f"{url}/v1", "api_key_env": "PLANTED_KEY"}
    handlers = {
        "chat": table | {"prices": {"usd": {"input_tokens": "0.001", "output_tokens": "0.002"}}},
        "messages": table | {"preset": "anthropic-messages"},
        "busy": table,
        "broken": table,
    }
    client = await deploy({"handlers": handlers})

    def start(model, handler="chat"):
        return client.submit(handler, ChatRequest(model=model, system="Be brief.", prompt="Why?"))

    async def ask(model, handler="chat"):
        return await (await start(model, handler)).wait()

    async def held_back(task):
        async def error():
            return (await task.get()).error

        return (await until(error)).code

    for task in [await start("writer") for _ in range(14)]:
        record = await task.wait()
        assert (record.error, record.result["text"]) == (None, "A summary.")
    reported = record.result["raw"]["usage"]
    sent, written = reported["prompt_tokens"], reported["completion_tokens"]
    assert record.usage["tokens"] == sent + written
    assert record.usage["usd"] * 1000 == sent + 2 * written

    calls = (await ask("caller")).result["tool_calls"]
    assert calls == [{"id": "c1", "name": "look", "arguments": {"at": 1}}]
    assert (await ask("writer", "messages")).result["text"] == "A summary."

    for model in ("narrow", "no-such-model"):
        record = await ask(model)
        assert (record.error.code, record.usage) == ("rejected", {})
    assert await held_back(await start("broken", "broken")) in ("not_sent", "server_error")
    assert await held_back(await start("busy", "busy")) == "throttled"
