"""Language models, written from the types in their vendors' SDKs and not from our presets."""

from tests.handlers.presets.protocols.common import LATER, TEXT, Direct
from tests.handlers.stub import Answer

ASKED = {"model": "m", "system": "Be brief.", "prompt": "Sum it up."}
USER = {"role": "user", "content": "Sum it up."}
RESULT = {"text": TEXT, "tool_calls": [], "truncated": False}
USED = {"input_tokens": 12, "output_tokens": 5, "tokens": 17}


def completion(finish_reason="stop", **message):
    message = {"role": "assistant", "content": None, "refusal": None} | message
    return {
        "id": "j1",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [{"index": 0, "finish_reason": finish_reason, "message": message}],
        "usage": {"prompt_tokens": 12, "completion_tokens": 5, "total_tokens": 17},
    }


def openai_error(status, message, type=None, code=None, headers=None):
    error = {"message": message, "type": type, "param": None, "code": code}
    return Answer({"error": error}, status, headers or {})


def openai_chat(api, store):
    system = {"role": "system", "content": "Be brief."}
    return Direct(
        params=ASKED,
        submit="POST /chat/completions",
        sent={"model": "m", "messages": [system, USER], "max_tokens": 4096},
        accepted=completion(content=TEXT),
        result=RESULT,
        empty=completion(content=""),
        throttled=openai_error(429, "Rate limit reached", "tokens", "rate_limit_exceeded", LATER),
        expired=openai_error(401, "key expired", "invalid_request_error", "invalid_api_key"),
        rejected=openai_error(400, "bad input", "invalid_request_error"),
    )


def message(*content, stop_reason="end_turn", **more):
    cached = {"cache_creation_input_tokens": None, "cache_read_input_tokens": 0}
    return {
        "id": "j1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [{"type": "text", "text": c} if isinstance(c, str) else c for c in content],
        "stop_reason": stop_reason,
        "stop_details": None,
        "usage": {"input_tokens": 12, "output_tokens": 5, **cached},
    } | more


def anthropic_error(status, type, message="no", code=None, headers=None):
    details = {"details": {"error_code": code}} if code else {}
    error = {"type": type, "message": message, **details}
    return Answer({"type": "error", "error": error, "request_id": "r1"}, status, headers or {})


def anthropic_messages(api, store):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    return Direct(
        params=ASKED,
        submit="POST /messages",
        headers={"anthropic-version": "2026-10-21"},
        sent={"model": "m", "system": "Be brief.", "messages": [USER], "max_tokens": 4096},
        accepted=message(thought, TEXT[:3], TEXT[3:]),
        result=RESULT,
        empty=message(thought),
        throttled=anthropic_error(429, "rate_limit_error", headers=LATER),
        expired=anthropic_error(401, "authentication_error", "key expired"),
        rejected=anthropic_error(400, "invalid_request_error", "bad input"),
    )
