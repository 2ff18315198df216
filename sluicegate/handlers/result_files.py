"""Which of the URLs in a result are its files."""

import mimetypes
import re
from collections.abc import Collection
from typing import Any

from sluicegate.model.links import URL, Link, mark, texts_in

_FILE_FIELD = re.compile(r"(?i)(?<!pro)file|video|image|audio|pdf|download|^(output.)?ur[li]s?$")
_LINK_FIELD = re.compile(
    r"(?i)^files\.|((\b|_)(file|video|image|audio|pdf|download)|ur[li]|link|href)s?$"
)
_MOST_UNLISTED = 100
"""With more URLs than this and no list `files`, those that do not look like files are data."""


def links_in(result: Any, inputs: Collection[str] = ()) -> list[Link]:
    """The URLs in a result's list `files`, or else anywhere in it, but for the task's `inputs`."""
    listed = isinstance(result, dict) and isinstance(result.get("files"), list)
    texts = list(texts_in(result["files"], "files") if listed else texts_in(result))
    urls = {text: field for field, text in reversed(texts) if URL.fullmatch(text)}
    only_urls = all(text in urls for _, text in texts)
    links = [
        Link(url=url, field=urls[url], required=listed or only_urls or _is_file(url, urls[url]))
        for url in dict.fromkeys(text for _, text in texts if text in urls)
        if listed or mark(url) not in inputs
    ]
    if listed or len(links) <= _MOST_UNLISTED:
        return links
    return [link for link in links if _is_file(link.url, link.field)]


def is_for_links(field: str) -> bool:
    """Whether a field's name says that it holds links, and not text that may happen to be one."""
    return bool(_LINK_FIELD.search(field))


def type_by_name(url: str) -> str | None:
    """The media type that a URL's extension gives. A web page has none."""
    path = match[1] if (match := URL.fullmatch(url)) else ""
    kind = mimetypes.guess_type(f"file/{path.rpartition('/')[2]}", strict=False)[0]
    return None if kind is None or "html" in kind or "php" in kind else kind


def _is_file(url: str, field: str) -> bool:
    return bool(type_by_name(url) or _FILE_FIELD.search(field))
