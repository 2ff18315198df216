"""How OpenAI and Anthropic word a request, an answer, an error and their limits."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from sluicegate.model.usage import TASKS
from sluicegate.testing.buckets import Bucket


class Asked(BaseModel):
    """The fields of a request that shape its answer. As at the vendors, "0.2" is no number."""

    model_config = ConfigDict(strict=True)

    model: str
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    system: str | list[Any] = ""
    max_tokens: Annotated[int, Field(gt=0)] = 4096
    max_completion_tokens: Annotated[int, Field(gt=0)] | None = None
    temperature: float | None = None
    response_format: dict[str, Any] = {}
    output_config: dict[str, Any] = {}

    @property
    def longest(self) -> int:
        return self.max_completion_tokens or self.max_tokens


@dataclass(frozen=True)
class Completion:
    text: str
    cut_off: bool
    input: int
    """With the next two, which are parts of it."""
    cached: int
    cache_writes: int
    output: int
    """With the reasoning."""
    reasoning: int
    reasoning_apart: bool


class Protocol(ABC):
    server_errors: tuple[int, ...] = (500, 502, 503)

    @abstractmethod
    def limited_tokens(self, asked: Asked, made: Completion) -> int:
        """What a call takes from a limit in `tokens`."""

    @abstractmethod
    def answer(self, id: str, asked: Asked, made: Completion) -> dict[str, Any]: ...

    @abstractmethod
    def error(self, status: int, message: str) -> dict[str, Any]: ...

    @abstractmethod
    def headers(self, bucket: Bucket) -> dict[str, str]: ...


class OpenAi(Protocol):
    def limited_tokens(self, asked: Asked, made: Completion) -> int:
        return max(made.input, asked.longest)

    def answer(self, id: str, asked: Asked, made: Completion) -> dict[str, Any]:
        message = {"role": "assistant", "content": made.text, "refusal": None}
        stop = "length" if made.cut_off else "stop"
        cache = {"cached_tokens": made.cached, "cache_write_tokens": made.cache_writes}
        return {
            "id": id,
            "object": "chat.completion",
            "created": int(time.time()),
            "model": asked.model,
            "choices": [{"index": 0, "message": message, "finish_reason": stop}],
            "usage": {
                "prompt_tokens": made.input,
                "completion_tokens": made.output - made.reasoning * made.reasoning_apart,
                "total_tokens": made.input + made.output,
                "prompt_tokens_details": cache,
                "completion_tokens_details": {"reasoning_tokens": made.reasoning},
            },
        }

    def error(self, status: int, message: str) -> dict[str, Any]:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        code = "rate_limit_exceeded" if status == 429 else None
        return {"error": {"message": message, "type": kind, "param": None, "code": code}}

    def headers(self, bucket: Bucket) -> dict[str, str]:
        if not (kind := {TASKS: "requests", "tokens": "tokens"}.get(bucket.unit)):
            return {}
        return {
            f"x-ratelimit-limit-{kind}": str(bucket.per_minute),
            f"x-ratelimit-remaining-{kind}": str(bucket.remaining),
            f"x-ratelimit-reset-{kind}": f"{bucket.used / bucket.refill:.3f}s",
        }


class Anthropic(Protocol):
    server_errors = (500, 502, 503, 529)

    def limited_tokens(self, asked: Asked, made: Completion) -> int:
        return made.input - made.cached + made.output

    def answer(self, id: str, asked: Asked, made: Completion) -> dict[str, Any]:
        return {
            "id": id,
            "type": "message",
            "role": "assistant",
            "model": asked.model,
            "content": [{"type": "text", "text": made.text}],
            "stop_reason": "max_tokens" if made.cut_off else "end_turn",
            "usage": {
                "input_tokens": made.input - made.cached - made.cache_writes,
                "cache_read_input_tokens": made.cached,
                "cache_creation_input_tokens": made.cache_writes,
                "output_tokens": made.output,
            },
        }

    def error(self, status: int, message: str) -> dict[str, Any]:
        kinds = {400: "invalid_request_error", 402: "billing_error", 404: "not_found_error"}
        kinds |= {429: "rate_limit_error", 529: "overloaded_error"}
        error = {"type": kinds.get(status, "api_error"), "message": message}
        return {"type": "error", "error": error}

    def headers(self, bucket: Bucket) -> dict[str, str]:
        kind = "requests" if bucket.unit == TASKS else bucket.unit.replace("_", "-")
        full = datetime.now(UTC) + timedelta(seconds=bucket.used / bucket.refill)
        return {
            f"anthropic-ratelimit-{kind}-limit": str(bucket.per_minute),
            f"anthropic-ratelimit-{kind}-remaining": str(bucket.remaining),
            f"anthropic-ratelimit-{kind}-reset": f"{full:%Y-%m-%dT%H:%M:%SZ}",
        }
