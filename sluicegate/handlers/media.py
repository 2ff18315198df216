"""OCR and video requests and results that look the same at every provider."""

import re
from typing import Annotated, Any, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from sluicegate.model.files import File

_PLAIN_URL = re.compile(r"https?://[a-z0-9.-]+/")
"""Most URLs begin like this, and need no slow parsing."""


def _web_url(value: object) -> object:
    if value is None or (isinstance(value, str) and _PLAIN_URL.match(value)):
        return value
    parts = urlsplit(value) if isinstance(value, str) else None
    if not (parts and parts.scheme in ("http", "https") and parts.hostname):
        raise ValueError(
            "must be an http or https URL; give a local file as `file` (for a video, `image_file` "
            "or `last_frame_file`), or upload it and pass a URL that outlives the wait"
        )
    return value


WebUrl = Annotated[str | None, BeforeValidator(_web_url)]
Text = Annotated[str, Field(min_length=1)]
LocalFile = Annotated[File | None, Field(exclude_if=lambda file: file is None)]
"""Left out when unset, so that a request without a file is stored as release 0.1 stores it."""


class MediaResult(BaseModel):
    model_config = ConfigDict(extra="forbid")

    files: list[str] = []
    """URLs at the provider. Most expire within hours."""
    raw: Any = None
    """The provider's own reply."""


class OcrResult(MediaResult):
    text: str | None = None
    """The document's text, as Markdown where the provider writes it."""


class VideoResult(MediaResult):
    """The video is the first of `files`."""


class MediaRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    result_model: ClassVar[type[MediaResult]]
    key_fields: ClassVar[dict[str, str]]
    """Each field for an object key, with the URL field that a `prepare` hook fills from it."""
    file_fields: ClassVar[dict[str, str]]
    """Each field for a local file, with the URL field whose place it takes."""

    model: Text | None = None
    options: dict[str, JsonValue] = {}
    """Options of one provider. A handler refuses those that its table does not name."""

    @model_validator(mode="after")
    def _options_are_not_fields(self) -> Self:
        if fields := self.options.keys() & type(self).model_fields.keys():
            raise ValueError(f"{min(fields)} is a field of the request, not one of its options")
        return self

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        for field, url in self.file_fields.items():
            if getattr(self, field) and getattr(self, url):
                raise ValueError(f"give {field} or {url}, not both")
        return self


class OcrRequest(MediaRequest):
    """Read a document, given by `url`, by a local `file` or by an object `key`."""

    result_model = OcrResult
    key_fields: ClassVar = {"key": "url"}
    file_fields: ClassVar = {"file": "url"}

    url: WebUrl = None
    file: LocalFile = None
    key: Text | None = None
    file_name: Text | None = None
    """For providers that tell the format by the name. Defaults to the end of the path."""
    pages: Annotated[str, Field(pattern=r"^\d+(-\d+)?(,\d+(-\d+)?)*$")] | None = None
    """Such as "1-3,7"."""
    language: Text | None = None

    @model_validator(mode="after")
    def _has_a_document(self) -> Self:
        if not (self.url or self.file or self.key):
            raise ValueError("give the document's url, its local file, or its object key")
        return self


class VideoRequest(MediaRequest):
    """Generate a video from a prompt, and optionally from its first and last frames."""

    result_model = VideoResult
    key_fields: ClassVar = {"image_key": "image_url", "last_frame_key": "last_frame_url"}
    file_fields: ClassVar = {"image_file": "image_url", "last_frame_file": "last_frame_url"}

    prompt: Text
    negative_prompt: Text | None = None
    image_url: WebUrl = None
    image_file: LocalFile = None
    image_key: Text | None = None
    last_frame_url: WebUrl = None
    last_frame_file: LocalFile = None
    last_frame_key: Text | None = None
    duration: Annotated[int, Field(gt=0)] | None = None
    """In seconds."""
    resolution: Annotated[str, Field(pattern=r"^\d+p$")] | None = None
    """Such as "720p"."""
    aspect_ratio: Annotated[str, Field(pattern=r"^\d+:\d+$")] | None = None
    seed: int | None = None

    @model_validator(mode="after")
    def _starts_before_it_ends(self) -> Self:
        first = self.image_url or self.image_file or self.image_key
        if (self.last_frame_url or self.last_frame_file or self.last_frame_key) and not first:
            raise ValueError(
                "a last frame needs a first frame: give image_url, image_file or image_key"
            )
        return self
