"""The URLs in a task's parameters and result."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from sluicegate.model.records import StoredFile

URL = re.compile(r"https?://[^\s/?#]+([^\s?#]*)\S*", re.IGNORECASE)
_MOST_INPUTS = 200


class Link(BaseModel):
    """A file that a result links to."""

    url: str
    field: str = ""
    """Where in the result it is, such as "video.url". Places in lists are left out."""
    required: bool = True
    """False if it may be only a link to a page, which is no loss if it cannot be had."""
    file: StoredFile | None = None
    """Set once it has been saved."""


def inputs_in(params: Any) -> list[str]:
    """Short marks of the URLs in a task's parameters, which providers often repeat."""
    return [mark(text) for _, text in texts_in(params) if URL.fullmatch(text)][:_MOST_INPUTS]


def mark(url: str) -> str:
    return hashlib.blake2b(url.encode(errors="replace"), digest_size=5).hexdigest()


def texts_in(value: Any, field: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from texts_in(item, f"{field}.{key}"[:200] if field else str(key)[:200])
    elif isinstance(value, list):
        for item in value:
            yield from texts_in(item, field)
