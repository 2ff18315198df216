"""What the tables of the presets for language models cannot say."""

import json
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import cached_property
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal

import httpx
import jmespath
from jmespath.parser import ParsedResult
from pydantic import BaseModel, Field, PlainValidator, StrictBool, ValidationError, ValidationInfo
from pydantic_core import to_json

from sluicegate.handlers.bodies import Unusable
from sluicegate.handlers.chat import ChatRequest, ChatResult, templated_request
from sluicegate.handlers.contract import Context, Failed, Submitted, Succeeded
from sluicegate.handlers.documents import parse
from sluicegate.handlers.http.direct import DirectHandler
from sluicegate.handlers.http.expressions import search
from sluicegate.handlers.http.reading import NotNow, ResultReader
from sluicegate.handlers.http.replies import Reply
from sluicegate.handlers.http.tables import BilledCall, DirectTable, Statuses
from sluicegate.handlers.media import Text
from sluicegate.handlers.output import BySchema, Output, json_in
from sluicegate.handlers.presets.parameters import require_model
from sluicegate.handlers.presets.tokens import INPUT_PARTS, estimate_tokens, reconcile, typical
from sluicegate.handlers.prompts import Prompt
from sluicegate.handlers.schemas import Schema, enforceable, requires_every_field
from sluicegate.model.errors import describe_invalid
from sluicegate.model.files import File
from sluicegate.model.records import ErrorCode
from sluicegate.model.usage import GivenAmount, Usage, UsageLike

_DEFAULT_MAX_TOKENS = 4096
"""Without a limit on the answer, no estimate would hold."""
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
_READ_BY_THE_MODEL = (
    "system",
    "messages",
    "tools",
    "functions",
    "response_format",
    "output_config",
)
_NO_SAMPLING_SINCE = "2026-10-21"
"""From this version on, Anthropic's API has no `temperature`, `top_p` or `top_k`."""
_REASKS = 2
_ANSWER_TOKENS, _FIELD_TOKENS = 100, 15
"""A guess at an answer in words, and at each field of one in JSON."""
_SHORTEST_TIMEOUT = 600.0
_SECONDS_PER_TOKEN = 3600 / 128_000
"""As in the vendors' own clients."""

_WHOLE_STOPS = (
    "stop",
    "stop_sequence",
    "end_turn",
    "eos",
    "eos_token",
    "tool_calls",
    "tool_use",
    "function_call",
)
_BAD_STOPS = {
    "length": ErrorCode.TRUNCATED,
    "max_tokens": ErrorCode.TRUNCATED,
    "model_length": ErrorCode.TRUNCATED,
    "model_context_window_exceeded": ErrorCode.TRUNCATED,
    "pause_turn": ErrorCode.TRUNCATED,
    "content_filter": ErrorCode.REFUSED,
    "refusal": ErrorCode.REFUSED,
    "safety": ErrorCode.REFUSED,
    "recitation": ErrorCode.REFUSED,
    "schema_enforcement_failed": ErrorCode.INVALID_OUTPUT,
    "abort": ErrorCode.JOB_FAILED,
    "error": ErrorCode.JOB_FAILED,
    "insufficient_system_resource": ErrorCode.JOB_FAILED,
    "malformed_function_call": ErrorCode.JOB_FAILED,
}
"""Of both protocols, since gateways pass on the word of the model behind them."""

_NATIVE_STOP = jmespath.compile("body.choices[0].native_finish_reason")
_REASONING = jmespath.compile(
    "body.usage.completion_tokens_details.reasoning_tokens || body.usage.reasoning_tokens"
)
_ERROR_ALONE = jmespath.compile("!(body.choices || body.content || body.usage) && body.error.code")
_FAILED_GENERATION = jmespath.compile(
    "body.error.code == 'json_validate_failed' && [body.error.failed_generation]"
)
_FORMAT = jmespath.compile("response_format.type || output_config.format.type")


def _output(given: object, info: ValidationInfo) -> Any:
    assert info.context
    return info.context["read_output"](given)


class ChatTable(DirectTable):
    prompt: Text | None = None
    output: Annotated[Output, PlainValidator(_output)] | None = None
    output_mode: Literal["schema", "json", "prompt"] = "schema"
    """How the server is told of `output`. With the last two, the system prompt has the schema."""
    token_limit_counts: Literal["sum", "larger"] = "sum"
    """What the provider takes from a limit in `tokens`, of a call's input and its `max_tokens`."""
    allow_truncated: StrictBool = False
    whole_stops: Statuses = []
    """More words with which this server ends a whole answer. "" stands for none."""
    batch_discount: Annotated[GivenAmount, Field(le=1)] = Decimal("0.5")
    """The share that the vendor's batch API takes off each priced unit."""


class Chat(DirectHandler):
    """Counts tokens, and tells a whole answer from one that was refused, cut off or malformed."""

    table_model = ChatTable
    table: ChatTable
    keep_files = False  # A URL in an answer is only text, whatever it points to.
    units = ("tokens",)
    unit_parts = MappingProxyType(dict.fromkeys(INPUT_PARTS, "input_tokens"))

    stop_reason: ClassVar[ParsedResult]
    refusal: ClassVar[ParsedResult]
    schema_keywords: ClassVar[tuple[str, ...]] = ()
    """The keywords of a JSON Schema that this vendor enforces, and not every other."""

    def __init__(self, key: str, table: ChatTable, *, allow_private: bool):
        super().__init__(key, table, allow_private=allow_private)
        self.prompt = Prompt(table.prompt) if table.prompt else None
        self.reasks = _REASKS if table.output else 0
        self._request = ChatRequest
        if self.prompt:
            self._request = templated_request(self.prompt, table.defaults)
        # A stopping worker waits for this long.
        limits = map(table.defaults.get, ("max_tokens", "max_completion_tokens"))
        self.submit_timeout = _time_for(max((n for n in limits if type(n) is int), default=0))

    @property
    def params_model(self) -> type[BaseModel]:
        return self._request

    @property
    def file_params(self) -> Collection[str]:
        return {*super().file_params}.difference(self.prompt.names if self.prompt else ())

    def shape(self) -> dict[str, Any]:
        table = self.table
        form = table.output and [table.output.schema, table.output_mode]
        return super().shape() | {"prompt": table.prompt, "output": form}

    def reshaped(self, shape: Mapping[str, Any]) -> dict[str, Any]:
        """`shape` is a whole overlay, which also has what only prices the requests."""
        fields = super().reshaped(shape) | {"prompt": shape["prompt"]}
        fields["batch_discount"] = Decimal(shape["batch_discount"])
        if (form := shape["output"]) != self.shape()["output"]:
            fields["output"] = form and BySchema(form[0])
            fields["output_mode"] = form[1] if form else self.table.output_mode
        return fields

    def check_open_to_tenants(self, param: str) -> None:
        if not (self.prompt and param in self.prompt.names):
            super().check_open_to_tenants(param)

    def submit_seconds(self, estimate: Usage) -> float:
        return _time_for(float(estimate.get("output_tokens", 0)))

    def usage(self, params: BaseModel) -> UsageLike:
        body = self.stored(params)
        caches = b'"cache_control"' in to_json(body)
        self.adapt(body)
        sent = estimate_tokens([body[name] for name in _READ_BY_THE_MODEL if name in body])
        longest = body[self._limit_name(body)] * (body.get("n") or 1)
        tokens = sent + longest
        if self.table.token_limit_counts == "larger":
            tokens = max(typical(sent), longest)
        usage = {"input_tokens": sent, "output_tokens": longest, "tokens": tokens}
        # Writing to the cache costs more than plain input, and any call may be the one that does.
        return usage | ({"cache_write_tokens": sent} if caches else {})

    def typical(self, estimate: Usage) -> Usage:
        fields = len(self.table.output.schema.get("properties", ())) if self.table.output else 0
        sent = Decimal(typical(int(estimate["input_tokens"])))
        written = min(estimate["output_tokens"], Decimal(_FIELD_TOKENS * fields or _ANSWER_TOKENS))
        return {"input_tokens": sent, "output_tokens": written, "tokens": sent + written}

    def stored(self, params: BaseModel) -> dict[str, Any]:
        return self.table.defaults | self._given(params)

    def adapt(self, values: dict[str, Any]) -> BilledCall:
        require_model(values)
        if values.get("stream"):
            raise ValueError("a task keeps the whole answer, so it cannot be streamed")
        limit_name = self._limit_name(values)
        limit = values.pop("max_tokens", None) or values.get(limit_name, _DEFAULT_MAX_TOKENS)
        values[limit_name] = limit
        for name in (limit_name, "n"):
            if type(count := values.get(name, 1)) is not int or count < 1:
                raise ValueError(f"{name} must be a whole number above 0")
        if prompt := values.pop("prompt", None):
            if file := values.pop("file", None):
                prompt = [self._attachment(File.of(file)), {"type": "text", "text": prompt}]
            values["messages"] = [*values.get("messages", ()), {"role": "user", "content": prompt}]
        if self.table.output:
            self._ask_for(self.table.output, values)
        return self.table.call

    def _ask_for(self, output: Output, values: dict[str, Any]) -> None:
        if ("response_format" in values or "output_config" in values) and search(_FORMAT, values):
            raise ValueError("the handler's `output` sets the answer's format, so nothing else can")
        self._set_format(values, self._enforced)
        if not self._enforced:
            schema = json.dumps(output.schema, ensure_ascii=False)
            wish = f"Answer with nothing but JSON that fits this JSON Schema:\n{schema}"
            if isinstance(system := values.get("system"), list):
                values["system"] = [*system, {"type": "text", "text": wish}]
            else:
                values["system"] = f"{system}\n\n{wish}" if system else wish

    @cached_property
    def _enforced(self) -> Schema | None:
        """The schema that the server holds the model to, if it can."""
        if self.table.output and self.table.output_mode == "schema":
            return enforceable(self.table.output.schema, self.schema_keywords)
        return None

    @abstractmethod
    def _set_format(self, values: dict[str, Any], schema: Schema | None) -> None:
        """Ask for JSON in the vendor's own way."""

    def _attachment(self, file: File) -> dict[str, Any]:
        if file.media_type not in ("application/pdf", *_PICTURES):
            raise ValueError(f"{file.name!r} is not a PDF, or a PNG, JPEG, GIF or WebP picture")
        return self._part(file, is_picture=file.media_type in _PICTURES)

    @abstractmethod
    def _part(self, file: File, *, is_picture: bool) -> dict[str, Any]:
        """The part of a message that holds a file, whose content `inline_files` fills in."""

    def _limit_name(self, values: dict[str, Any]) -> str:
        return "max_tokens"

    def _given(self, params: BaseModel) -> dict[str, Any]:
        given = params.model_dump(mode="json", exclude_none=True)
        if "max_completion_tokens" in given:  # It outweighs a default under the other name.
            given["max_tokens"] = given["max_completion_tokens"]
        return given

    async def judge(
        self, reply: Reply, params: BaseModel, ctx: Context
    ) -> Submitted | Succeeded | Failed:
        if failed := search(_FAILED_GENERATION, reply.document):
            # The model has worked, and there is no report, so the estimate is counted.
            partial = ChatResult(text=str(failed[0] or ""))
            return Failed(str(reply), ErrorCode.INVALID_OUTPUT, usage={}, partial_result=partial)
        # A gateway that sends its 200 early, to keep the connection open, puts the true one inside.
        inner = str(search(_ERROR_ALONE, reply.document))
        if reply.response.is_success and re.fullmatch("[45][0-9][0-9]", inner):
            reply.inner_status = int(inner)
        answer = await super().judge(reply, params, ctx)
        if isinstance(answer, Submitted) or answer.usage is None:
            return answer
        answer = _with_true_usage(answer, reply)
        return self._with_data(answer, params) if isinstance(answer, Succeeded) else answer

    def _with_data(self, answer: Succeeded, params: BaseModel) -> Succeeded | Failed:
        """Check an answer whose request asked for JSON."""
        result: ChatResult = answer.result
        output = self.table.output
        asked = output or search(_FORMAT, self.stored(params)) in ("json_object", "json_schema")
        if result.tool_calls or not asked:
            return answer
        try:
            data = json_in(result.text)
            result.data = output.checked(data) if output else data
        except ValueError as error:
            return Failed(
                f"the answer does not have the form that was asked for: {error}",
                ErrorCode.TRUNCATED if result.truncated else ErrorCode.INVALID_OUTPUT,
                answer.provider_status,
                answer.job_id,
                usage=answer.usage,
                partial_result=result,
                warning=answer.warning,
            )
        return answer

    def _misfits(self, reader: ResultReader) -> bool:
        # A sound reply leaves out the parts that its answer lacks, such as the tool calls.
        return not reader.ended.word(self.stop_reason) or reader.value(reader.ended) is None

    def _read(self, reply: Reply, reader: ResultReader) -> Succeeded | Failed:
        stop = reply.word(self.stop_reason) or ""
        if (native := str(search(_NATIVE_STOP, reply.document))).casefold() in _BAD_STOPS:
            stop = stop if stop.casefold() in _BAD_STOPS else native
        problem = _BAD_STOPS.get(stop.casefold())
        if (words := reply.pick(self.refusal)) or problem is ErrorCode.REFUSED:
            message = f"the model refused to answer: {reply.excerpt(words or stop)}"
            return Failed(message, ErrorCode.REFUSED, stop or None)
        truncated = problem is ErrorCode.TRUNCATED
        whole = stop.casefold() in (*_WHOLE_STOPS, *self.table.whole_stops)
        if whole or (truncated and self.table.allow_truncated):
            return self._answer(reply, reader, stop or None, truncated=truncated)
        if not problem:
            answer = self._answer(reply, reader, stop or None, truncated=False)
            if isinstance(answer, Failed):
                return answer
            message = (
                f"nothing shows that the answer is whole; if {reply.excerpt(stop)!r} is how this "
                f"server ends one, list it in whole_stops: {reply}"
            )
            # A server that always says so would otherwise be paid for every waiting task.
            return Failed(message, ErrorCode.JOB_FAILED, stop or None, misconfigured=True)
        message = f"the model stopped with {stop!r}: {reply}"
        if truncated:
            message = (
                f"the answer was cut off ({stop}); raise max_tokens, which counts a model's "
                f"reasoning too, in the handler's defaults, or set allow_truncated = true: {reply}"
            )
        partial = None
        with suppress(NotNow, Unusable):
            partial = self._answer(reply, reader, stop, truncated=truncated)
        kept = partial.result if isinstance(partial, Succeeded) else None
        return Failed(message, problem, stop, partial_result=kept)

    def _answer(
        self, reply: Reply, reader: ResultReader, stop: str | None, *, truncated: bool
    ) -> Succeeded | Failed:
        answer = super()._read(reply, reader)
        if isinstance(answer, Failed):
            return answer
        result = _as_result(answer.result, reply)
        if not (result.text.strip() or result.tool_calls or self.table.call.allow_empty):
            raise reader.empty(reply)
        result.truncated, result.raw = truncated, reader.raw(reply, result.text)
        return Succeeded(result, stop)


def _time_for(tokens: float) -> float:
    return max(_SHORTEST_TIMEOUT, tokens * _SECONDS_PER_TOKEN)


def _with_true_usage(answer: Succeeded | Failed, reply: Reply) -> Succeeded | Failed:
    result = answer.result if isinstance(answer, Succeeded) else answer.partial_result
    answered = bool(result and (result.text or result.tool_calls))
    try:
        usage = reconcile(answer.usage or {}, search(_REASONING, reply.document), answered=answered)
    except ValueError as error:
        warning = f"the provider's report of tokens cannot be true, so the estimate stands: {error}"
        return replace(answer, usage={}, warning=warning)
    return replace(answer, usage=usage)


def _as_result(picked: object, reply: Reply) -> ChatResult:
    if isinstance(picked, dict):
        fields = {name: value for name, value in picked.items() if value is not None}
    else:
        fields = {"text": picked or ""}
    try:
        result = ChatResult.model_validate(fields)
    except ValidationError as error:
        raise NotNow(f"{describe_invalid(error, 'call.result')}: {reply}") from None
    for call in result.tool_calls:
        if isinstance(call.arguments, str):
            with suppress(ValueError):
                call.arguments = parse(call.arguments.encode())
    return result


class OpenAiChat(Chat):
    """Takes the system prompt as a message, and has two names for the limit on the answer."""

    stop_reason = jmespath.compile("body.choices[0].finish_reason")
    refusal = jmespath.compile("body.choices[0].message.refusal")
    schema_keywords = (
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("minItems", "maxItems", "pattern"),
    )

    def adapt(self, values: dict[str, Any]) -> BilledCall:
        call = super().adapt(values)
        if system := values.pop("system", None):
            values["messages"] = [{"role": "system", "content": system}, *values["messages"]]
        return call

    def _set_format(self, values: dict[str, Any], schema: Schema | None) -> None:
        if schema:
            form = {"name": "output", "schema": schema, "strict": self._strict}
            values["response_format"] = {"type": "json_schema", "json_schema": form}
        elif self.table.output_mode == "json":
            values["response_format"] = {"type": "json_object"}

    def _part(self, file: File, *, is_picture: bool) -> dict[str, Any]:
        if is_picture:
            return {"type": "image_url", "image_url": {"url": file}}
        return {"type": "file", "file": {"filename": file.name, "file_data": file}}

    def _limit_name(self, values: dict[str, Any]) -> str:
        # OpenAI's reasoning models refuse the old name. Other servers may ignore the new one, and
        # would then answer without any limit.
        new = "max_completion_tokens"
        return new if self._is_openai or new in values else "max_tokens"

    @cached_property
    def _is_openai(self) -> bool:
        return httpx.URL(self.table.base_url).host.endswith("api.openai.com")

    @cached_property
    def _strict(self) -> bool:
        return bool(self._enforced and requires_every_field(self._enforced))


class AnthropicMessages(Chat):
    """Also takes a request that was written for OpenAI, so that it can be the fallback of one."""

    stop_reason = jmespath.compile("body.stop_reason")
    refusal = jmespath.compile("body.stop_reason == 'refusal' && body.stop_details.explanation")

    def adapt(self, values: dict[str, Any]) -> BilledCall:
        if limit := values.pop("max_completion_tokens", None):
            values.setdefault("max_tokens", limit)
        if stop := values.pop("stop", None):
            values.setdefault("stop_sequences", [stop] if isinstance(stop, str) else stop)
        unknown = ["seed", "frequency_penalty", "presence_penalty"]
        if self.table.call.headers.get("anthropic-version", "") >= _NO_SAMPLING_SINCE:
            unknown += ["temperature", "top_p", "top_k"]
        for name in unknown:
            values.pop(name, None)
        call = super().adapt(values)
        # Left out, these would change the answer. Refused here, a fallback passes this handler by.
        for name in ("response_format", "reasoning_effort", "n"):
            if values.pop(name, None) not in (None, 1):
                raise ValueError(f"Anthropic's API has no {name}")
        return call

    def _set_format(self, values: dict[str, Any], schema: Schema | None) -> None:
        if schema:
            form = {"type": "json_schema", "schema": schema}
            values["output_config"] = {**values.get("output_config", {}), "format": form}

    def _part(self, file: File, *, is_picture: bool) -> dict[str, Any]:
        source = {"type": "base64", "media_type": file.media_type, "data": file}
        return {"type": "image" if is_picture else "document", "source": source}
