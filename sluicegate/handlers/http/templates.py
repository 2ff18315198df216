"""Fills `{name}` placeholders so that a value stays text wherever it lands."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any
from urllib.parse import quote

from sluicegate.handlers.http.inline import FORMS
from sluicegate.model.files import File, is_file

Values = Mapping[str, Any]

_PLACEHOLDER = re.compile(rf"\{{\+?([A-Za-z_][\w-]*)(?::({'|'.join(FORMS)}))?\}}")


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def placeholders(template: object, forms: Collection[str] | None = None) -> set[str]:
    """Return the names used anywhere in a string, list or table, or those used in these forms."""
    found = (each for text in _strings(template) for each in _PLACEHOLDER.findall(text))
    return {name for name, form in found if forms is None or form in forms}


def lone_placeholders(template: object) -> set[str]:
    """Return the names of the placeholders that have no other text around them."""
    return {match[1] for match in map(_PLACEHOLDER.fullmatch, _strings(template)) if match}


def _strings(template: object) -> Iterator[str]:
    if isinstance(template, str):
        yield template
    elif isinstance(template, dict | list):
        for item in template.values() if isinstance(template, dict) else template:
            yield from _strings(item)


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
        return _value(alone, values)
    return _substitute(template, values, lambda text, _: text)


def fill_path(template: str, values: Values) -> str:
    """Fill a URL's path. Only `{+name}` can add segments, and no value can climb out of one."""
    return _substitute(template, values, _segments)


def header_value(name: str, value: object) -> bytes:
    """Refuse now what httpx would refuse only once connected, when the outcome is unknown."""
    text = as_text(value).strip(" ")
    if not text.isprintable():
        raise ValueError(f"the header {name} cannot hold a line break or control character")
    return text.encode()


def _value(placeholder: re.Match[str], values: Values) -> Any:
    name, form = placeholder.groups()
    value = values.get(name)
    if not form or value is None:
        return value
    if isinstance(value, list):
        return [_value(placeholder, {name: item}) for item in value]
    if is_file(value):
        return FORMS[form](File.of(value))
    if form == "data_url":
        return value  # Where a provider takes a data URL, it takes any other.
    raise ValueError(f"{name} must be a local file")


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
        if not match[2] and is_file(values[match[1]]):
            raise ValueError(f"{match[1]} is a local file, which cannot be part of a text")
        return escape(as_text(_value(match, values)), match[0].startswith("{+"))

    return _PLACEHOLDER.sub(replace, template)
