"""What servers that call themselves compatible do differently."""

import gzip
import json
from array import array
from datetime import UTC, datetime

import pytest

from sluicegate import AccountRejected, ChatRequest, File, TaskSpec, Throttled
from sluicegate.handlers.bodies import reply_seconds
from sluicegate.handlers.folder import Folder
from sluicegate.handlers.http.replies import UnexpectedReply
from tests.handlers.presets.peer import ANTHROPIC, OPENAI, Peer, catalog_of
from tests.handlers.presets.protocols.chat import USED, completion, message, openai_error
from tests.handlers.stub import Answer, load, submit

ASKED = {"model": "m", "prompt": "p"}
JSON_MODE = ASKED | {"response_format": {"type": "json_object"}}


def inside_200(code, text="the provider returned an error"):
    return {"error": {"code": code, "message": text}}


@pytest.mark.parametrize("stop", ["stop", "eos", "STOP", "end_turn"])
async def test_the_words_for_a_whole_answer(ask, stop):
    assert (await ask(OPENAI, completion(stop, content="a"))).result.text == "a"


@pytest.mark.parametrize("stop", ["new_word", "", None])
async def test_an_answer_that_is_not_known_to_be_whole_fails_until_the_table_says(ask, stop):
    failed = await ask(OPENAI, completion(stop, content="a"), allow_truncated=True)
    assert (failed.code, failed.usage, failed.misconfigured) == ("job_failed", USED, True)
    assert "whole_stops" in failed.message
    answer = await ask(OPENAI, completion(stop, content="a"), whole_stops=[stop or ""])
    assert answer.result.text == "a"


@pytest.mark.parametrize(
    ("choice", "code"),
    [({"native_finish_reason": "MAX_TOKENS"}, "truncated"), (inside_200(502), "job_failed")],
)
async def test_a_gateways_stop_does_not_hide_what_the_model_said(ask, choice, code):
    reply = completion(content="Half")
    reply["choices"][0] |= choice
    failed = await ask(OPENAI, reply)
    assert (failed.code, failed.usage) == (code, USED)


@pytest.mark.parametrize(
    "text", ['{"a": 1}', '```json\n{"a": 1}\n```', '<think>Hm, {a}.</think>\n{"a": 1}']
)
async def test_json_that_was_asked_for_is_the_results_data(ask, text):
    assert (await ask(OPENAI, completion(content=text), JSON_MODE)).result.data == {"a": 1}


@pytest.mark.parametrize("text", ['{"a": 1', '{"a": NaN}', 'Sure! {"a": 1}', "``````"])
async def test_broken_json_fails_and_is_counted(ask, text):
    failed = await ask(OPENAI, completion(content=text), JSON_MODE)
    assert (failed.code, failed.usage, failed.partial_result.text) == ("invalid_output", USED, text)


async def test_broken_json_that_the_server_refuses_itself_counts_the_estimate(ask):
    error = {"code": "json_validate_failed", "failed_generation": "Sure!"}
    failed = await ask(OPENAI, Answer({"error": error}, 400), JSON_MODE)
    assert (failed.code, failed.usage, failed.partial_result.text) == (
        "invalid_output",
        {},
        "Sure!",
    )


@pytest.mark.parametrize(
    ("preset", "reply", "raised"),
    [
        (
            OPENAI,
            Answer([{"error": {"details": [{"reason": "API_KEY_INVALID"}]}}], 400),
            AccountRejected,
        ),
        (OPENAI, Answer({"error": "Incorrect API key provided: x***"}, 400), AccountRejected),
        (OPENAI, Answer({"error": "Team has used all available credits"}, 429), AccountRejected),
        (OPENAI, inside_200(402), AccountRejected),
        ("assemblyai", Answer({"error": "Your balance is negative."}, 400), AccountRejected),
        ("runway", Answer({"error": "You do not have enough credits."}, 400), AccountRejected),
        (OPENAI, inside_200(429), Throttled),
        (OPENAI, openai_error(498, "flex tier", code="capacity_exceeded"), Throttled),
        (OPENAI, openai_error(403, "Rate limit exceeded"), Throttled),
        (OPENAI, openai_error(429, "You exceeded your current quota, check billing"), Throttled),
        (OPENAI, inside_200(504, "overloaded"), UnexpectedReply),
    ],
)
async def test_the_words_say_that_the_key_or_the_load_is_at_fault(ask, preset, reply, raised):
    with pytest.raises(raised):
        await ask(preset, reply)


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (openai_error(403, "m requires moderation. Your input was flagged"), "refused"),
        (openai_error(400, "The response was filtered", code="content_filter"), "refused"),
        (openai_error(403, "Project p does not have access to model m"), None),
        (openai_error(413, "Request too large for m", code="rate_limit_exceeded"), None),
        (inside_200(400), None),
        (openai_error(500, "the request exceeds the available context size"), None),
        (Answer({"detail": [{"msg": "bad", "input": "insufficient credits"}]}, 422), None),
        (openai_error(400, "cannot parse 'Why an Invalid API key?'"), None),
    ],
)
async def test_the_words_say_that_the_request_is_at_fault(ask, reply, code):
    failed = await ask(OPENAI, reply, {"model": "m", "prompt": "Why an invalid API key?"})
    assert (failed.code, failed.usage) == (code, None)


async def test_a_listed_status_outweighs_the_words(ask):
    failed = await ask(OPENAI, openai_error(400, "invalid api key"), errors={"rejected": [400]})
    assert "invalid api key" in failed.message


async def test_numbers_from_cells_are_sent_as_numbers(ask):
    cells = {"temperature": "0.2", "seed": "7", "logprobs": "TRUE", "stream": "false", "user": "7"}
    await ask(OPENAI, completion(content="a"), ASKED | cells)
    sent = [ask.sent.body[name] for name in cells]
    assert json.dumps(sent) == '[0.2, 7, true, false, "7"]'
    assert "temperature" not in ChatRequest(prompt="p").model_dump()


def test_numbers_and_arrays_like_numpys_are_stored_as_plain_ones():
    class Int64:
        def tolist(self):
            return 7

    params = {"prompt": "p", "seed": Int64(), "ids": array("i", [1, 2])}
    given = TaskSpec(handler="x", params=params, metadata={"n": Int64()})
    spec = catalog_of(OPENAI).check(given)
    assert given.request()["params"] == spec.params
    assert (spec.params, spec.metadata) == ({"prompt": "p", "seed": 7, "ids": [1, 2]}, {"n": 7})


@pytest.mark.parametrize("preset", [OPENAI, ANTHROPIC])
async def test_a_picture_is_sent_as_what_it_is_whatever_its_name(preset, serve, ctx, tmp_path):
    (tmp_path / "photo.png").write_bytes(b"\xff\xd8\xff\xe0 a JPEG")
    peer, file = Peer(preset, serve), Folder(tmp_path).attach(File(path="photo.png"), ())
    await submit(load(peer.table, files=tmp_path), ASKED | {"file": file}, ctx)
    assert b"image/jpeg" in peer.api.requests[0].content
    assert b"image/png" not in peer.api.requests[0].content


async def test_anthropic_takes_a_request_that_was_written_for_openai(ask):
    params = ASKED | {"temperature": 0, "seed": 1, "stop": "END", "max_completion_tokens": 9}
    await ask(ANTHROPIC, message("a"), params)
    assert ask.sent.body.keys() == {"model", "messages", "max_tokens", "stop_sequences"}
    assert (ask.sent.body["max_tokens"], ask.sent.body["stop_sequences"]) == (9, ["END"])
    await ask(
        ANTHROPIC, message("a"), params, call={"headers": {"anthropic-version": "2023-06-01"}}
    )
    assert ask.sent.body["temperature"] == 0


async def test_a_reply_is_asked_for_compressed(ask):
    packed = gzip.compress(json.dumps(completion(content="a")).encode())
    answer = await ask(OPENAI, Answer(packed, headers={"Content-Encoding": "gzip"}))
    assert (answer.result.text, ask.sent.headers["Accept-Encoding"]) == ("a", "gzip, deflate")


async def test_only_submit_timeout_bounds_an_answer(ask):
    cap = reply_seconds.set(0)
    try:
        answer = await ask(OPENAI, completion(content="a" * 1_000_000))
        assert (len(answer.result.text), reply_seconds.get()) == (1_000_000, 0)
    finally:
        reply_seconds.reset(cap)


@pytest.mark.parametrize(
    ("table", "max_tokens", "seconds"),
    [({}, 100, 600), ({}, 64_000, 1800), ({"submit_timeout": "1m"}, 64_000, 60)],
)
def test_a_call_may_take_as_long_as_its_max_tokens_needs(table, max_tokens, seconds):
    spec = TaskSpec(handler="x", params={"prompt": "p", "max_tokens": max_tokens})
    assert catalog_of(OPENAI, table).plan(spec, datetime.now(UTC)).submit_timeout == seconds
