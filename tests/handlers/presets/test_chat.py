"""What the presets for language models do beyond the contract that all presets share."""

import pytest

from sluicegate import AccountRejected, ChatRequest, InvalidTask, ServerError, Throttled
from sluicegate.handlers.http.replies import UnexpectedReply
from sluicegate.handlers.presets import apply_preset
from tests.handlers.presets.peer import ANTHROPIC, OPENAI, Peer, estimate
from tests.handlers.presets.protocols.chat import (
    USED,
    anthropic_error,
    completion,
    message,
    openai_error,
)
from tests.handlers.stub import KEY, Answer, load

both = pytest.mark.parametrize("preset", [OPENAI, ANTHROPIC])


@both
async def test_the_tokens_are_reported(preset, serve, ctx):
    assert (await Peer(preset, serve).submit(ctx)).usage == USED


@pytest.mark.parametrize(
    ("preset", "reply"), [(OPENAI, completion(content="a")), (ANTHROPIC, message("a"))]
)
@pytest.mark.parametrize("usage", [None, {}])
async def test_a_server_that_reports_no_tokens_leaves_the_estimate(ask, preset, reply, usage):
    assert (await ask(preset, reply | {"usage": usage})).usage == {}


@both
def test_the_estimate_is_the_text_and_the_longest_answer(preset):
    prices = {"prices": {"usd": {"input_tokens": 0, "output_tokens": "0.00001"}}}
    prices["base_url"] = "http://127.0.0.1"
    usage = estimate(preset, prices, prompt="word " * 600, max_tokens=200)
    assert 600 < usage["input_tokens"] < 1100
    assert usage["tokens"] == usage["input_tokens"] + 200
    assert str(usage["usd"]) == "0.002"
    assert estimate(preset, prompt="字" * 600)["input_tokens"] > 600


def test_a_picture_is_not_estimated_by_its_bytes():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 90_000}}
    usage = estimate(OPENAI, messages=[{"role": "user", "content": [picture]}], n=2)
    assert 2000 < usage["input_tokens"] < 2100
    assert usage["output_tokens"] == 2 * 4096


@both
@pytest.mark.parametrize(
    ("params", "complaint"),
    [
        ({"prompt": "p"}, "needs a model"),
        ({"model": "m"}, "give a prompt, or messages"),
        ({"model": "m", "prompt": "p", "stream": True}, "cannot be streamed"),
        ({"model": "m", "prompt": "p", "max_tokens": 0}, "max_tokens"),
        ({"model": "m", "prompt": "p", "n": 0}, "n must be a whole number"),
    ],
)
def test_a_bad_request_is_refused_before_a_task_exists(preset, params, complaint):
    with pytest.raises(InvalidTask, match=complaint):
        estimate(preset, {"defaults": {}}, **params)


@pytest.mark.parametrize(
    ("table", "params", "limit"),
    [
        ({}, {"max_tokens": 9}, {"max_completion_tokens": 9}),
        ({"base_url": "http://127.0.0.1"}, {"max_tokens": 9}, {"max_tokens": 9}),
        (
            {"base_url": "http://127.0.0.1", "defaults": {"max_completion_tokens": 5}},
            {"max_tokens": 9},
            {"max_completion_tokens": 9},
        ),
        (
            {"defaults": {"max_tokens": 5}},
            {"max_completion_tokens": 9},
            {"max_completion_tokens": 9},
        ),
    ],
)
def test_the_limit_on_the_answer_has_the_name_that_the_server_knows(table, params, limit):
    kind, merged = apply_preset({"preset": OPENAI, **table}, "x")
    handler = kind("x", kind.table_model.model_validate(merged), allow_private=False)
    body = handler.stored(ChatRequest(model="m", prompt="p", seed=1, **params))
    handler.adapt(body)
    assert body == {"model": "m", "messages": [{"role": "user", "content": "p"}], "seed": 1} | limit


@both
def test_the_vendors_key_is_not_sent_to_another_server(preset):
    assert load({"preset": preset}).api_key_env
    assert load({"preset": preset, "base_url": "http://127.0.0.1"}).api_key_env is None


@pytest.mark.parametrize(
    ("preset", "reply"),
    [
        (
            OPENAI,
            completion(
                "tool_calls",
                tool_calls=[
                    {
                        "id": "c1",
                        "type": "function",
                        "function": {"name": "look", "arguments": '{"at": 1}'},
                    }
                ],
            ),
        ),
        (
            ANTHROPIC,
            message(
                {"type": "tool_use", "id": "c1", "name": "look", "input": {"at": 1}},
                stop_reason="tool_use",
            ),
        ),
    ],
)
async def test_a_tool_call_without_text_is_an_answer(ask, preset, reply):
    [call] = (await ask(preset, reply)).result.tool_calls
    assert (call.id, call.name, call.arguments) == ("c1", "look", {"at": 1})


async def test_content_in_parts_is_joined(ask):
    parts = [{"type": "thinking"}, {"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert (await ask(OPENAI, completion(content=parts))).result.text == "ab"


@pytest.mark.parametrize(
    ("preset", "reply", "code", "words"),
    [
        (OPENAI, completion(refusal="I will not"), "refused", "I will not"),
        (OPENAI, completion("content_filter", content="Half"), "refused", "content_filter"),
        (OPENAI, completion("length", content="Half"), "truncated", "raise max_tokens"),
        (OPENAI, completion("length", content=""), "truncated", "reasoning"),
        (OPENAI, completion(content="\n "), "no_result", "allow_empty"),
        (OPENAI, completion() | {"error": {"message": "upstream"}}, "job_failed", "upstream"),
        (
            ANTHROPIC,
            message("Half", stop_reason="refusal", stop_details={"explanation": "policy"}),
            "refused",
            "policy",
        ),
        (ANTHROPIC, message("Half", stop_reason="max_tokens"), "truncated", "raise max_tokens"),
        (ANTHROPIC, message("Half", stop_reason="pause_turn"), "truncated", "pause_turn"),
        (
            ANTHROPIC,
            message("{", stop_reason="schema_enforcement_failed"),
            "invalid_output",
            "schema",
        ),
        (OPENAI, completion("abort", content="Half"), "job_failed", "abort"),
        (OPENAI, completion("insufficient_system_resource", content="Half"), "job_failed", "res"),
        (OPENAI, completion("MAX_TOKENS", content="Half"), "truncated", "raise max_tokens"),
    ],
)
async def test_less_than_a_whole_answer_fails_and_is_counted(ask, preset, reply, code, words):
    answer = await ask(preset, reply)
    assert (answer.code, answer.usage, answer.misconfigured) == (code, USED, False)
    assert words in answer.message


@pytest.mark.parametrize("text", ["Half", "Half" * 400_000], ids=["short", "paged"])
async def test_the_paid_part_of_a_truncated_answer_is_in_the_record(
    deploy, serve, monkeypatch, text
):
    monkeypatch.setenv("CHAT_KEY", KEY)
    peer = Peer(OPENAI, serve)
    peer.on_submit(completion("length", content=text))
    client = await deploy({"handlers": {"chat": peer.table | {"api_key_env": "CHAT_KEY"}}})

    record = await (await client.submit("chat", peer.speaks.params)).wait()

    assert (record.status, record.error.code) == ("FAILED", "truncated")
    assert (record.result["text"], record.result["truncated"]) == (text, True)


async def test_a_server_that_takes_no_get_is_not_thought_to_be_down(serve, ctx):
    peer = Peer(OPENAI, serve)
    peer.api.routes["GET /"] = Answer({}, 501)
    await peer.handler.probe(ctx)
    peer.api.routes["GET /"] = Answer({}, 502)
    with pytest.raises(Exception, match="still down"):
        await peer.handler.probe(ctx)


async def test_a_truncated_answer_can_be_kept_unless_it_is_empty(ask):
    result = (await ask(OPENAI, completion("length", content="Half"), allow_truncated=True)).result
    assert (result.text, result.truncated) == ("Half", True)
    assert (await ask(OPENAI, completion("length"), allow_truncated=True)).code == "no_result"


@pytest.mark.parametrize(
    ("preset", "reply", "raised"),
    [
        (OPENAI, openai_error(429, "quota", "insufficient_quota", "new_code"), AccountRejected),
        (OPENAI, openai_error(429, "limit", None, "project_spend_limit_exceeded"), AccountRejected),
        (OPENAI, openai_error(400, "spent", "budget_exceeded", "400"), AccountRejected),
        (OPENAI, Answer({"error": "slow down"}, 429), Throttled),
        (OPENAI, openai_error(503, "overloaded", "server_error"), Throttled),
        (OPENAI, Answer({"error": "server busy, please try again."}, 503), Throttled),
        (OPENAI, Answer(b"upstream reset", 503), ServerError),
        (OPENAI, openai_error(500, "oops", "server_error"), ServerError),
        (OPENAI, {"error": {"code": 502, "message": "inside a 200"}}, ServerError),
        (ANTHROPIC, Answer(b"upstream reset", 529), ServerError),
        (ANTHROPIC, Answer(b"Bad gateway", 502), ServerError),
        ("runway", Answer(b"Bad gateway", 502), ServerError),
        ("runway", Answer(b"oops", 500), UnexpectedReply),
        (OPENAI, Answer(b"A timeout occurred", 524), UnexpectedReply),
        (
            ANTHROPIC,
            anthropic_error(429, "rate_limit_error", code="enforced_spend_limit_reached"),
            AccountRejected,
        ),
        (
            ANTHROPIC,
            anthropic_error(429, "rate_limit_error", code="ramp_limit_exceeded"),
            Throttled,
        ),
        (
            ANTHROPIC,
            anthropic_error(400, "invalid_request_error", "You have reached your specified limits"),
            AccountRejected,
        ),
        (
            ANTHROPIC,
            anthropic_error(400, "invalid_request_error", "Your credit balance is too low to go"),
            AccountRejected,
        ),
        (ANTHROPIC, anthropic_error(529, "overloaded_error"), Throttled),
        (ANTHROPIC, anthropic_error(504, "timeout_error"), UnexpectedReply),
    ],
)
async def test_a_throttle_an_empty_account_and_a_doubt_are_told_apart(ask, preset, reply, raised):
    with pytest.raises(raised):
        await ask(preset, reply)


async def test_a_request_that_no_minute_has_room_for_is_not_sent_for_ever(ask):
    reply = openai_error(429, "Request too large for m", "tokens", "rate_limit_exceeded")
    answer = await ask(OPENAI, reply)
    assert ("too large" in answer.message, answer.usage) == (True, None)


@pytest.mark.parametrize(
    ("preset", "reply"),
    [
        (OPENAI, openai_error(404, "The model `m` does not exist", code="model_not_found")),
        (ANTHROPIC, anthropic_error(404, "not_found_error", "model: m")),
    ],
)
async def test_an_unknown_default_model_counts_against_the_handler(ask, preset, reply):
    assert (await ask(preset, reply, {"prompt": "hi"}, defaults={"model": "m"})).misconfigured
    assert not (await ask(preset, reply, {"prompt": "hi", "model": "m"})).misconfigured
