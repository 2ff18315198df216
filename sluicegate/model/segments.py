"""Any id or name as one segment of a URL's path."""

from urllib.parse import quote, unquote

_DOTS = (".", "..")
"""Browsers drop these segments, even if escaped. They get a space, which no id begins with."""


def segment(text: str) -> str:
    return quote(f" {text}" if text in _DOTS else text, safe="")


def read_segment(value: str) -> str:
    text = unquote(value)
    return text[1:] if text[:1] == " " and text[1:] in _DOTS else text
