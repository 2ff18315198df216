"""A request to a language model, and its result, that look the same at every provider."""

from collections.abc import Collection
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from sluicegate.handlers.media import LocalFile, Text
from sluicegate.handlers.prompts import Prompt

T = TypeVar("T")
_Unstored = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
"""Left out when unset, so that a request or a result without it is stored as it always was."""

MORE_FIELDS = (
    *("tools", "tool_choice", "response_format", "output_config", "stop", "stop_sequences"),
    *("reasoning_effort", "thinking", "service_tier"),
)
"""The vendors' fields that a task may set beside a template's values, with those declared below."""


class ChatRequest(BaseModel):
    """Ask a model for one answer. Further fields are the provider's own, and are sent as given."""

    model_config = ConfigDict(extra="allow")

    prompt: Text | None = None
    """The user's message. It follows `messages`, if there are any."""
    file: LocalFile = None
    """A picture or a PDF that goes with the prompt."""
    messages: list[dict[str, JsonValue]] | None = None
    """In the provider's own form."""
    system: Text | list[dict[str, JsonValue]] | None = None
    model: Text | None = None
    max_tokens: Annotated[int, Field(gt=0)] | None = None

    # These are declared so that a spreadsheet's "0.2" is sent as a number.
    max_completion_tokens: _Unstored[int] = None
    n: _Unstored[int] = None
    seed: _Unstored[int] = None
    temperature: _Unstored[int | float] = None
    top_p: _Unstored[int | float] = None
    top_k: _Unstored[int] = None
    min_p: _Unstored[int | float] = None
    frequency_penalty: _Unstored[int | float] = None
    presence_penalty: _Unstored[int | float] = None
    repetition_penalty: _Unstored[int | float] = None
    logprobs: _Unstored[bool] = None
    top_logprobs: _Unstored[int] = None
    parallel_tool_calls: _Unstored[bool] = None
    stream: _Unstored[bool] = None

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if self.file and not self.prompt:
            raise ValueError("give a prompt that says what to do with the file")
        if not (self.prompt or self.messages):
            raise ValueError("give a prompt, or messages")
        return self


def templated_request(prompt: Prompt, defaults: Collection[str]) -> type[ChatRequest]:
    """The request of a handler with a template, whose other parameters are data and not sent."""
    sent = {*ChatRequest.model_fields, *MORE_FIELDS, *defaults}

    class TemplatedRequest(ChatRequest):
        @model_validator(mode="before")
        @classmethod
        def _fill_in(cls, params: Any) -> Any:
            if not isinstance(params, dict):
                return params
            if "prompt" in prompt.names or params.get("prompt") is None:
                params = prompt.apply(params)
            else:  # Its own prompt takes the template's place.
                params = {name: params[name] for name in params if name not in prompt.names}
            return {name: value for name, value in params.items() if name in sent}

    return TemplatedRequest


class ToolCall(BaseModel):
    id: str | None = None
    name: str
    arguments: Any = None
    """Parsed from JSON. If the model wrote something else, this is that text."""


class ChatResult(BaseModel):
    text: str = ""
    data: _Unstored[Any] = None
    """The text as JSON, where a format was asked for."""
    tool_calls: list[ToolCall] = []
    truncated: bool = False
    """The answer was cut off. Its task has failed, unless the handler has `allow_truncated`."""
    raw: Any = None
    """The provider's own reply."""
