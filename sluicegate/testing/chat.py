"""The simulated provider's language model, with its limits, its faults and its bill."""

import json
import math
import random
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Annotated, Any, Self

import jmespath
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from sluicegate.model.errors import BadInput, describe_invalid, unknown_name
from sluicegate.model.limits import Limits, Rate
from sluicegate.model.params import strings_in
from sluicegate.model.usage import TASKS
from sluicegate.testing.buckets import Bucket, Buckets
from sluicegate.testing.chat_protocols import Asked, Completion, Protocol
from sluicegate.testing.http import Reply
from sluicegate.testing.log import JobEntry, Log, RequestEntry
from sluicegate.testing.samples import sample

PRICES = {
    "per": "1000000",
    "input_tokens": "0.40",
    "cached_input_tokens": "0.10",
    "cache_write_tokens": "0.50",
    "output_tokens": "1.60",
}
"""What it charges in usd, as a handler's `prices.usd` would say it."""

_UNITS = (TASKS, "tokens", "input_tokens", "output_tokens")
_CHARACTERS_PER_TOKEN = 4
_SCHEMA = jmespath.compile("response_format.json_schema.schema || output_config.format.schema")


def _in_its_units(rate: Limits) -> Limits:
    for limit in rate:
        if limit.unit not in _UNITS:
            raise BadInput(unknown_name("unit", limit.unit, _UNITS))
    return rate


_Limits = Annotated[Rate, AfterValidator(_in_its_units)]
Share = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    """What a test may change while the provider runs."""

    model_config = ConfigDict(extra="forbid")

    def changed(self, changes: dict[str, Any]) -> Self:
        try:
            return self.model_validate(dict(self) | changes)
        except ValidationError as error:
            raise BadInput(describe_invalid(error)) from None


class _Settings(Settings):
    stated: _Limits = ()
    hidden: _Limits = ()
    shared: _Limits = ()
    server_errors: Share = 0
    broken_json: Share = 0
    cached: Share = 0
    cache_writes: Share = 0
    reasoning_tokens: Annotated[int, Field(ge=0)] = 0
    reasoning_apart: bool = False
    answer_tokens: Annotated[int, Field(gt=0, le=1_000_000)] = 10


class SimulatedChat:
    def __init__(self, lock: threading.Condition, log: Log) -> None:
        self.answer: Callable[[dict[str, Any]], Any] | None = None
        """Given a request's body, returns the answer: text, or a value to write as JSON."""
        self._lock = lock
        self._log = log
        self._settings = _Settings()
        self._buckets: dict[str | None, Buckets] = {}
        self._chance = random.Random(0)

    def set(self, /, **changes: Any) -> None:
        """Change these settings from now on, and keep the others. Raises `BadInput`."""
        with self._lock:
            self._settings = self._settings.changed(changes)
            for buckets in self._buckets.values():
                self._resize(buckets)

    def serve(
        self, protocol: Protocol, start: Callable[[RequestEntry], Reply], entry: RequestEntry
    ) -> Reply:
        """Answer under the provider's lock. `start` makes the call's job, or refuses it."""
        if entry.api_key not in self._buckets:
            self._resize(self._buckets.setdefault(entry.api_key, Buckets()))
        buckets = self._buckets[entry.api_key]
        buckets.refill()
        reply = self._reply(protocol, start, entry, buckets)
        stated = {k: v for bucket in buckets.stated for k, v in protocol.headers(bucket).items()}
        return replace(reply, headers={**stated, **reply.headers})

    def serve_line(self, protocol: Protocol, job: JobEntry) -> tuple[int, dict[str, Any]]:
        """Answer a line of a batch: under no rate limit, and at half the price."""
        try:
            asked = Asked.model_validate(job.params)
        except ValidationError as error:
            return 400, protocol.error(400, describe_invalid(error))
        made = self._complete(asked, job.params)
        job.usage = _bill(made)
        job.usage["usd"] /= 2
        self._log.jobs.append(job)
        return 200, protocol.answer(job.id, asked, made)

    def _resize(self, buckets: Buckets) -> None:
        buckets.resize(self._settings.stated, self._settings.hidden, self._settings.shared)

    def _reply(
        self,
        protocol: Protocol,
        start: Callable[[RequestEntry], Reply],
        entry: RequestEntry,
        buckets: Buckets,
    ) -> Reply:
        try:
            asked = Asked.model_validate(entry.params)
        except ValidationError as error:
            return Reply(400, protocol.error(400, describe_invalid(error)))
        made = self._complete(asked, entry.params)
        cost = {
            TASKS: 1,
            "tokens": protocol.limited_tokens(asked, made),
            "input_tokens": made.input - made.cached,
            "output_tokens": made.output,
        }
        for bucket in buckets.stated:
            if cost[bucket.unit] > max(bucket.per_minute, bucket.size):
                entry.over_limit = bucket.unit
                return Reply(429, protocol.error(429, f"Request too large in {bucket.unit}"))
        if full := buckets.blocking(cost):
            entry.over_limit = full.unit
            return _throttled(protocol, full, cost[full.unit])
        if self._chance.random() < self._settings.server_errors:
            status = self._chance.choice(protocol.server_errors)
            return Reply(status, protocol.error(status, "The server had an error"))
        if (started := start(entry)).status != 200:
            return started
        buckets.take(cost)
        job = self._log.jobs[-1]
        job.usage = _bill(made) | {"limited_tokens": cost["tokens"]}
        return Reply(200, protocol.answer(job.id, asked, made))

    def _complete(self, asked: Asked, body: dict[str, Any]) -> Completion:
        settings = self._settings
        answer = self.answer(body) if self.answer else self._make_up(asked, body)
        text = answer if isinstance(answer, str) else json.dumps(answer)
        if text.startswith(("{", "[")) and self._chance.random() < settings.broken_json:
            text = text[:-1]
        reasoning = min(settings.reasoning_tokens, asked.longest)
        kept = text[: (asked.longest - reasoning) * _CHARACTERS_PER_TOKEN]
        sent = input_tokens(body)
        cached = int(sent * settings.cached)
        return Completion(
            kept,
            cut_off=kept != text,
            input=sent,
            cached=cached,
            cache_writes=min(int(sent * settings.cache_writes), sent - cached),
            output=_tokens(kept) + reasoning,
            reasoning=reasoning,
            reasoning_apart=settings.reasoning_apart,
        )

    def _make_up(self, asked: Asked, body: dict[str, Any]) -> Any:
        """JSON for a schema that is sent, or that is the last line of the system prompt."""
        schema = _SCHEMA.search(body)
        system = [asked.system, *(m for m in asked.messages if m.get("role") == "system")]
        for text in strings_in(system):
            with suppress(ValueError):
                schema = schema or json.loads(text.rpartition("\n")[2])
        if isinstance(schema, dict):
            return sample(schema, random.Random(json.dumps(asked.messages)))
        if asked.response_format.get("type") == "json_object":
            return {"answer": "Yes."}
        return ("Yes " * self._settings.answer_tokens)[:-1] + "."


def input_tokens(body: dict[str, Any]) -> int:
    """A picture's data is no text, and the request's structure counts for a little."""
    read = strings_in([body.get("system"), body.get("messages"), _SCHEMA.search(body)])
    return 3 + _tokens("".join(each for each in read if " " in each or len(each) < 10_000))


def _tokens(text: str) -> int:
    return math.ceil(len(text) / _CHARACTERS_PER_TOKEN)


def _throttled(protocol: Protocol, bucket: Bucket, cost: int) -> Reply:
    wait = bucket.wait_for(cost)
    headers = {"retry-after": str(math.ceil(wait)), "retry-after-ms": str(math.ceil(wait * 1000))}
    return Reply(429, protocol.error(429, f"Rate limit reached for {bucket.unit}"), headers)


def _bill(made: Completion) -> dict[str, Any]:
    """It is worked out apart from a handler's prices, so that each can check the other."""
    billed = {
        "input_tokens": made.input - made.cached - made.cache_writes,
        "cached_input_tokens": made.cached,
        "cache_write_tokens": made.cache_writes,
        "output_tokens": made.output,
    }
    usd = sum(count * Decimal(PRICES[unit]) for unit, count in billed.items())
    totals = {"input_tokens": made.input, "tokens": made.input + made.output}
    return billed | totals | {"usd": usd / Decimal(PRICES["per"])}
