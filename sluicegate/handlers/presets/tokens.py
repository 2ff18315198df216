"""Estimates the tokens of a request without the model's tokenizer."""

import math

from sluicegate.handlers.http.templates import as_text

_BYTES_PER_TOKEN = 3
"""English takes about four and Chinese about three, so this errs on the side of too many."""
_PER_ATTACHMENT = 2000
"""About a large picture or a page. Its size in bytes says little, and a URL's says nothing."""
_ATTACHMENTS = ("image", "image_url", "input_audio", "file", "document")
_PER_TABLE = 2


def estimate_tokens(value: object) -> int:
    """Count the text in any JSON value, with something for its structure."""
    if isinstance(value, list):
        return sum(map(estimate_tokens, value))
    if not isinstance(value, dict):
        return math.ceil(len(as_text(value).encode(errors="replace")) / _BYTES_PER_TOKEN)
    if value.get("type") in _ATTACHMENTS and not _holds_text(value):
        return _PER_ATTACHMENT
    return _PER_TABLE + estimate_tokens([*value, *value.values()])


def _holds_text(attachment: dict[str, object]) -> bool:
    source = attachment.get("source")
    return isinstance(source, dict) and source.get("type") in ("text", "content")
