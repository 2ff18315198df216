"""What the tables of the presets for language models cannot say."""

from abc import abstractmethod
from contextlib import suppress
from typing import Any, ClassVar

import httpx
import jmespath
from jmespath.parser import ParsedResult
from pydantic import BaseModel, StrictBool, ValidationError

from sluicegate.handlers.bodies import Unusable
from sluicegate.handlers.chat import ChatRequest, ChatResult
from sluicegate.handlers.contract import Failed, Succeeded
from sluicegate.handlers.documents import parse
from sluicegate.handlers.http.direct import DirectHandler
from sluicegate.handlers.http.reading import NotNow, ResultReader
from sluicegate.handlers.http.replies import Reply
from sluicegate.handlers.http.tables import BilledCall, DirectTable
from sluicegate.handlers.presets.parameters import require_model
from sluicegate.handlers.presets.tokens import estimate_tokens
from sluicegate.model.errors import describe_invalid
from sluicegate.model.files import File
from sluicegate.model.records import ErrorCode
from sluicegate.model.usage import UsageLike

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


class ChatTable(DirectTable):
    allow_truncated: StrictBool = False


class Chat(DirectHandler):
    """Estimates tokens, and tells a whole answer from one that was refused or cut off."""

    table_model = ChatTable
    table: ChatTable

    stop_reason: ClassVar[ParsedResult]
    refusal: ClassVar[ParsedResult]
    bad_stops: ClassVar[dict[str, ErrorCode]]

    @property
    def params_model(self) -> type[BaseModel]:
        return ChatRequest

    def usage(self, params: BaseModel) -> UsageLike:
        body = self.stored(params)
        self.adapt(body)
        sent = estimate_tokens([body[name] for name in _READ_BY_THE_MODEL if name in body])
        longest = body[self._limit_name(body)] * (body.get("n") or 1)
        return {"input_tokens": sent, "output_tokens": longest, "tokens": sent + longest}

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
        return self.table.call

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
        return params.model_dump(mode="json", exclude_none=True)

    def _misfits(self, reader: ResultReader) -> bool:
        # A sound reply leaves out the parts that its answer lacks, such as the tool calls.
        return not reader.ended.word(self.stop_reason) or reader.value(reader.ended) is None

    def _read(self, reply: Reply, reader: ResultReader) -> Succeeded | Failed:
        stop = reply.word(self.stop_reason)
        problem = self.bad_stops.get(stop or "")
        if (words := reply.pick(self.refusal)) or problem is ErrorCode.REFUSED:
            message = f"the model refused to answer: {reply.excerpt(words or stop)}"
            return Failed(message, ErrorCode.REFUSED, stop)
        truncated = problem is ErrorCode.TRUNCATED
        if truncated and not self.table.allow_truncated:
            message = (
                f"the answer was cut off ({stop}); raise max_tokens, which counts a model's "
                f"reasoning too, or set allow_truncated = true: {reply}"
            )
            partial = None
            with suppress(NotNow, Unusable):
                partial = self._answer(reply, reader, stop, truncated=True)
            kept = partial.result if isinstance(partial, Succeeded) else None
            return Failed(message, ErrorCode.TRUNCATED, stop, partial_result=kept)
        if problem and not truncated:
            return Failed(f"the model stopped with {stop!r}: {reply}", problem, stop)
        return self._answer(reply, reader, stop, truncated=truncated)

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
    bad_stops: ClassVar = {
        "length": ErrorCode.TRUNCATED,
        "content_filter": ErrorCode.REFUSED,
        "error": ErrorCode.JOB_FAILED,
    }

    def adapt(self, values: dict[str, Any]) -> BilledCall:
        call = super().adapt(values)
        if system := values.pop("system", None):
            values["messages"] = [{"role": "system", "content": system}, *values["messages"]]
        return call

    def _part(self, file: File, *, is_picture: bool) -> dict[str, Any]:
        if is_picture:
            return {"type": "image_url", "image_url": {"url": file}}
        return {"type": "file", "file": {"filename": file.name, "file_data": file}}

    def _limit_name(self, values: dict[str, Any]) -> str:
        # OpenAI's reasoning models refuse the old name. Other servers may ignore the new one, and
        # would then answer without any limit.
        is_openai = httpx.URL(self.table.base_url).host.endswith("api.openai.com")
        new = "max_completion_tokens"
        return new if is_openai or new in values else "max_tokens"

    def _given(self, params: BaseModel) -> dict[str, Any]:
        given = super()._given(params)
        if "max_completion_tokens" in given:  # It outweighs a default under the other name.
            given["max_tokens"] = given["max_completion_tokens"]
        return given


class AnthropicMessages(Chat):
    stop_reason = jmespath.compile("body.stop_reason")
    refusal = jmespath.compile("body.stop_reason == 'refusal' && body.stop_details.explanation")
    bad_stops: ClassVar = {
        "max_tokens": ErrorCode.TRUNCATED,
        "model_context_window_exceeded": ErrorCode.TRUNCATED,
        "pause_turn": ErrorCode.TRUNCATED,
        "refusal": ErrorCode.REFUSED,
        "schema_enforcement_failed": ErrorCode.JOB_FAILED,
    }

    def _part(self, file: File, *, is_picture: bool) -> dict[str, Any]:
        source = {"type": "base64", "media_type": file.media_type, "data": file}
        return {"type": "image" if is_picture else "document", "source": source}
