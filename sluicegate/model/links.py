"""Which of the URLs in a result are its files."""

import hashlib
import mimetypes
import re
from collections.abc import Collection, Iterator
from typing import Any

from pydantic import BaseModel

from sluicegate.model.files import StoredFile

_URL = re.compile(r"https?://[^\s/?#]+([^\s?#]*)\S*", re.IGNORECASE)
_FILE_FIELD = re.compile(r"(?i)(?<!pro)file|video|image|audio|pdf|download|^(output.)?ur[li]s?$")
_MOST_UNLISTED = 100
"""A result with more URLs than this, and no list `files`, has links as its data."""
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


def links_in(result: Any, inputs: Collection[str] = ()) -> list[Link]:
    """The URLs in a result's list `files`, or else anywhere in it, but for the task's `inputs`."""
    listed = isinstance(result, dict) and isinstance(result.get("files"), list)
    texts = list(_texts(result["files"], "files") if listed else _texts(result))
    urls = {text: field for field, text in reversed(texts) if _URL.fullmatch(text)}
    only_urls = all(text in urls for _, text in texts)
    links = [
        Link(url=url, field=urls[url], required=listed or only_urls or _is_file(url, urls[url]))
        for url in dict.fromkeys(text for _, text in texts if text in urls)
        if listed or _mark(url) not in inputs
    ]
    return links if listed or len(links) <= _MOST_UNLISTED else []


def inputs_in(params: Any) -> list[str]:
    """Short marks of the URLs in a task's parameters, which providers often repeat."""
    return [_mark(text) for _, text in _texts(params) if _URL.fullmatch(text)][:_MOST_INPUTS]


def type_by_name(url: str) -> str | None:
    """The media type that a URL's extension gives. A web page has none."""
    path = match[1] if (match := _URL.fullmatch(url)) else ""
    kind = mimetypes.guess_type(f"file/{path.rpartition('/')[2]}", strict=False)[0]
    return None if kind is None or "html" in kind or "php" in kind else kind


def _is_file(url: str, field: str) -> bool:
    return bool(type_by_name(url) or _FILE_FIELD.search(field))


def _mark(url: str) -> str:
    return hashlib.blake2b(url.encode(errors="replace"), digest_size=5).hexdigest()


def _texts(value: Any, field: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield field, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _texts(item, f"{field}.{key}"[:200] if field else str(key)[:200])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, field)
