"""Fills `{name}` placeholders so that a value stays text wherever it lands."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

Values = Mapping[str, Any]

_PLACEHOLDER = re.compile(r"\{\+?([A-Za-z_][\w-]*)\}")


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def placeholders(template: object) -> set[str]:
    """Return the names used anywhere in a string, list or table."""
    if isinstance(template, dict):
        template = list(template.values())
    if isinstance(template, list):
        return set().union(*map(placeholders, template))
    return set(_PLACEHOLDER.findall(template)) if isinstance(template, str) else set()


def fill(template: Any, values: Values) -> Any:
    """Fill a string, list or table.

    A placeholder that stands alone keeps its value's type, and without a value its key is left
    out. So is a list's item that lacks any value.
    """
    if isinstance(template, dict):
        filled = {key: fill(item, values) for key, item in template.items()}
        return {key: item for key, item in filled.items() if item is not None}
    if isinstance(template, list):
        given = {name for name, value in values.items() if value is not None}
        return [fill(item, values) for item in template if placeholders(item) <= given]
    if not isinstance(template, str):
        return template
    if alone := _PLACEHOLDER.fullmatch(template):
        return values.get(alone[1])
    return _substitute(template, values, lambda text, _: text)


def fill_path(template: str, values: Values) -> str:
    """Fill a URL's path. Only `{+name}` can add segments, and no value can climb out of one."""
    return _substitute(template, values, _segments)


def fill_headers(templates: Mapping[str, str], values: Values) -> dict[str, bytes]:
    return {name: header_value(name, item) for name, item in fill(templates, values).items()}


def header_value(name: str, value: object) -> bytes:
    """Refuse now what httpx would refuse only once connected, when the outcome is unknown."""
    text = as_text(value).strip(" ")
    if not text.isprintable():
        raise ValueError(f"the header {name} cannot hold a line break or control character")
    return text.encode()


def _segments(text: str, keep_slashes: bool) -> str:
    if not keep_slashes:
        return _segment(text)
    parts = text.removeprefix("/").split("/")
    # Some servers decode a path before they resolve it, so encoding the dots would not be enough.
    if {".", ".."} & set(re.split(r"[/\\]", text)):
        raise ValueError(f"{text[:100]!r} cannot be part of a path, since it has a . or .. segment")
    return "/".join(quote(part, safe=":@") for part in parts)


def _segment(text: str) -> str:
    return quote(text, safe="") if text.strip(".") else "%2E" * len(text)


def _substitute(template: str, values: Values, escape: Callable[[str, bool], str]) -> str:
    def replace(match: re.Match[str]) -> str:
        if values.get(match[1]) in (None, ""):
            raise ValueError(f"the parameter {match[1]!r} is required")
        return escape(as_text(values[match[1]]), match[0].startswith("{+"))

    return _PLACEHOLDER.sub(replace, template)
