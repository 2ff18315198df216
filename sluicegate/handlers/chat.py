"""A request to a language model, and its result, that look the same at every provider."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from sluicegate.handlers.media import LocalFile, Text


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

    @model_validator(mode="after")
    def _asks_something(self) -> Self:
        if self.file and not self.prompt:
            raise ValueError("give a prompt that says what to do with the file")
        if not (self.prompt or self.messages):
            raise ValueError("give a prompt, or messages")
        return self


class ToolCall(BaseModel):
    id: str | None = None
    name: str
    arguments: Any = None
    """Parsed from JSON. If the model wrote something else, this is that text."""


class ChatResult(BaseModel):
    text: str = ""
    tool_calls: list[ToolCall] = []
    truncated: bool = False
    """The answer was cut off. Its task has failed, unless the handler has `allow_truncated`."""
    raw: Any = None
    """The provider's own reply."""
