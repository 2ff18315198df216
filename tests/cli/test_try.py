import json
import re
from pathlib import Path

import pytest

from sluicegate.testing import Fault
from sluicegate.testing.chat import PRICES
from tests.handlers.presets.protocols.chat import completion
from tests.handlers.stub import KEY, Answer, Stub
from tests.support import write_config


@pytest.fixture
def configure(cli, monkeypatch):
    monkeypatch.setenv("ACME_KEY", KEY)
    return lambda table: write_config(
        Path("sluicegate.toml"), {"handlers": {"ocr": table | {"api_key_env": "ACME_KEY"}}}, "q"
    )


async def test_it_shows_each_request_reply_and_expression(cli, configure, make_provider):
    provider = make_provider(api_keys=[KEY], findable=True)
    provider.on_poll.inject(Fault.answer({"state": "odd\x1b[2J", "echo": "x" * 1965 + KEY}))
    provider.on_poll.inject(Fault.answer(b"\x1b]0;title\x07", 503))
    provider.on_poll.inject(Fault.not_found())
    configure(provider.handler())
    outcome = await cli("try", "ocr", '{"name": "a"}')
    assert outcome.status == 0
    for line in (
        f"> POST {provider.url}/jobs",
        ">   authorization: Bearer [redacted]",
        '<   {"id": "j1"}',
        '  body.id = "j1"',
        "find: finds this task's job, and none for another task",
        'succeeded: {"name": "a"}',
    ):
        assert line in outcome.out.splitlines()
    assert KEY[:5] not in outcome.out
    assert "\x1b" not in outcome.out
    assert len(provider.log.jobs) == 1


async def test_a_corrected_table_is_tried_on_the_same_job(cli, configure, provider):
    table = provider.handler()
    configure(table | {"poll": table["poll"] | {"status": "body.phase"}})
    outcome = await cli("try", "ocr", '{"n": 1}')
    assert outcome.status == 1
    assert "there is no 'phase', only state, output" in outcome.out
    assert "--job-id j1" in outcome.err
    configure(table)
    lines = (await cli("try", "ocr", "--job-id", "j1", "--json")).lines
    assert lines[-1] == {"event": "succeeded", "result": {"n": 1}}
    assert len(provider.log.jobs) == 1


@pytest.mark.parametrize(
    ("route", "fault", "code"),
    [
        ("on_submit", Fault.dropped(), "submit_unknown"),
        ("on_submit", Fault.throttled(), "throttled"),
        ("on_submit", Fault.error(400), "rejected"),
        ("on_poll", Fault.not_found(), "job_lost"),
        ("on_poll", Fault.empty_result(), "no_result"),
        ("on_poll", Fault.ended(), "job_failed"),
    ],
)
async def test_a_failure_is_named_and_never_sent_again(
    route, fault, code, cli, configure, provider
):
    getattr(provider, route).always(fault)
    configure(provider.handler(lost_after=0, result_wait=0))
    outcome = await cli("try", "ocr", "--json")
    assert (outcome.status, json.loads(outcome.out.splitlines()[-1])["code"]) == (1, code)
    assert len(provider.log.submits) == 1


async def test_it_stops_polling_at_its_timeout(cli, configure, make_provider):
    configure(make_provider(job_seconds=None).handler())
    assert "failed: deadline" in (await cli("try", "ocr", "--timeout", "0")).out


async def test_a_look_up_that_gives_any_job_is_pointed_out(cli, configure, make_provider):
    provider = make_provider(findable=True)
    provider.on_find.always(Fault.answer({"jobs": [{"id": "j1"}]}))
    configure(provider.handler())
    assert "gives a job for another task too" in (await cli("try", "ocr")).out


@pytest.mark.parametrize(
    "arguments",
    [
        ["orc"],
        ["orc", "--job-id", "j"],
        ["ocr", "{"],
        ["ocr", "[]"],
        ["ocr", "--timeout", "x"],
        ["ocr", "--job-id", ""],
    ],
)
async def test_bad_input_buys_nothing(arguments, cli, configure, provider):
    configure(provider.handler())
    assert (await cli("try", *arguments)).status == 2
    assert not provider.log.submits


async def test_a_direct_call(cli, configure, make_provider):
    provider = make_provider(direct=True, usage={"tokens": lambda params: 30})
    configure(provider.handler(usage={"tokens": 100}, prices={"usd": {"tokens": 0.01}}))
    outcome = await cli("try", "ocr", '{"name": "a"}')
    assert outcome.status == 0
    assert '  body.output = {"name": "a"}' in outcome.out.splitlines()
    assert "estimated: 100 tokens, 1 usd\nused: 30 tokens, 0.3 usd" in outcome.out

    again = await cli("try", "ocr", "--job-id", "j1")
    assert (again.status, "makes direct calls" in again.err) == (2, True)
    assert len(provider.log.submits) == 1


async def test_it_shows_rate_limit_headers_and_a_doubtful_report(cli, configure):
    reply = completion(content="a") | {"usage": {"prompt_tokens": 0, "completion_tokens": 0}}
    headers = {"x-ratelimit-limit-tokens": "30000", "x-session-token": "hidden"}
    with Stub({"POST /chat/completions": Answer(reply, headers=headers)}) as server:
        configure({"preset": "openai-chat", "base_url": server.url})
        outcome = await cli("try", "ocr", '{"model": "m", "prompt": "p"}')
    assert "x-ratelimit-limit-tokens: 30000" in outcome.out
    assert "stated limit: 30000 tokens/min" in outcome.out
    assert "x-session-token: [redacted]" in outcome.out
    assert "warning: the provider's report of tokens cannot be true" in outcome.out


async def test_a_server_error_is_told_from_an_unknown_outcome(cli, configure, provider):
    configure(provider.handler(errors={"server_error": [503]}))
    for status, code in ((503, "server_error"), (504, "submit_unknown")):
        provider.on_submit.inject(Fault.error(status))
        assert f"failed: {code}" in (await cli("try", "ocr")).out


async def test_practice_has_a_language_model_and_gives_its_bill(cli, configure, spawn, free_port):
    url = f"http://127.0.0.1:{(port := free_port())}"
    practice = spawn("practice", "--port", port, "--stated", "60/min", "--cached", "0.5")
    await practice.prints(url)
    table = {"preset": "anthropic-messages", "base_url": f"{url}/v1", "prices": {"usd": PRICES}}
    configure(table | {"output": {"mood": ["good"]}})
    outcome = await cli("try", "ocr", '{"model": "m", "prompt": "p"}')
    assert "stated limit: 60/min, 59 left" in outcome.out
    assert '"data": {"mood": "good"}' in outcome.out
    [cost] = re.findall(r"used: .* (\S+ usd).*cached_input_tokens", outcome.out)
    await practice.stop()
    assert f"bill: {cost}." in practice.out
