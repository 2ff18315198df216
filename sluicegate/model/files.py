"""How a task names a file: by its path and its digest, never by its bytes."""

import mimetypes
import os
import re
from collections.abc import Callable, Collection, Iterable
from typing import Annotated, Any, TypeGuard

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from sluicegate.model.errors import InvalidInput, describe_invalid

KEY = "$file"
"""In JSON, an object with this key is a `File`."""

UPLOAD = "upload:"
"""How the path of a file in `storage` begins."""

MAX_TOTAL_BYTES = 2**31
"""Of several files of one task, since a worker keeps copies of them all while it sends them."""

MOST_PAGES = 10**9

_UPLOAD = re.compile(UPLOAD + "[0-9a-f]{32}/[0-9a-f]{32}/[^/]+")
_SCALARS = frozenset({str, int, float, bool, type(None)})
_MORE_TYPES = {".webp": "image/webp", ".heic": "image/heic", ".md": "text/markdown"}
"""Older Pythons do not know these."""


class File(BaseModel):
    """An upload, or a file in the folder that `files` names. A handler reads it with `ctx.open`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, serialize_by_alias=True, validate_by_name=True
    )

    path: Annotated[str, Field(alias=KEY, min_length=1, max_length=4096)]
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")] | None = None
    """The client adds this and the size when the task is submitted."""
    size: Annotated[int, Field(ge=0)] | None = None
    pages: Annotated[
        int | None, Field(ge=1, le=MOST_PAGES, exclude_if=lambda pages: pages is None)
    ] = None
    """Of a PDF, as the client has counted them."""

    @model_validator(mode="before")
    @classmethod
    def _from_a_path(cls, value: object) -> object:
        return {KEY: os.fspath(value)} if isinstance(value, str | os.PathLike) else value

    @classmethod
    def of(cls, value: object) -> "File":
        """Take a path or a stored reference. Raises `InvalidInput`."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise InvalidInput(f"not a file's path: {describe_invalid(error)}") from None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_upload(self) -> bool:
        return bool(self.sha256 and _UPLOAD.fullmatch(self.path))

    @property
    def media_type(self) -> str:
        """Told by the name's extension."""
        extension = "." + self.name.rpartition(".")[2].lower()
        known = _MORE_TYPES.get(extension) or mimetypes.guess_type(f"file{extension}")[0]
        return known or "application/octet-stream"


def is_file(value: object) -> TypeGuard[File | dict[str, Any]]:
    return KEY in value if isinstance(value, dict) else type(value) is File


def replace_files(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return the parameters with `change` applied to each file, be it a `File` or its JSON."""
    items: Iterable[tuple[Any, Any]]
    if isinstance(value, dict):
        if KEY in value:
            return change(value)
        items = value.items()
    elif isinstance(value, (list, tuple)):
        items = enumerate(value)
    elif type(value) is File:
        return change(value)
    elif isinstance(value, BaseModel):
        items = (value.__dict__ | (value.__pydantic_extra__ or {})).items()
    else:
        return value
    changed = {}
    for key, old in items:
        if type(old) not in _SCALARS and (new := replace_files(old, change)) is not old:
            changed[key] = new
    if not changed:
        return value
    if isinstance(value, (list, tuple)):
        return [changed.get(index, item) for index, item in enumerate(value)]
    return value | changed if isinstance(value, dict) else value.model_copy(update=changed)


def check_total(sizes: Collection[int]) -> None:
    """A single file is as large as its handler allows."""
    if len(sizes) > 1 and sum(sizes) > MAX_TOTAL_BYTES:
        raise InvalidInput(
            f"the task's files have more than {MAX_TOTAL_BYTES // 2**30} GiB together; "
            "divide them between several tasks"
        )


def by_content(params: Any) -> Any:
    """The parameters without their files' folders, which may move while the work stays the same."""

    def described(given: object) -> list[str | None]:
        file = File.of(given)
        return [file.name, file.sha256]

    return replace_files(params, described)


def files_in(value: object) -> list[File]:
    found: list[File] = []

    def note(file: object) -> object:
        found.append(File.of(file))
        return file

    replace_files(value, note)
    return found
