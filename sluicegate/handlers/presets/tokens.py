"""Estimates the tokens of a request without a tokenizer, and checks a server's report of them."""

import math
from collections.abc import Mapping
from typing import Any

from sluicegate.handlers.http.templates import as_text
from sluicegate.model.files import files_in

INPUT_PARTS = ("cached_input_tokens", "cache_write_tokens")
"""These are counted in `input_tokens` too."""

_COUNTS = ("input_tokens", "output_tokens", "tokens", *INPUT_PARTS)
_BYTES_PER_TOKEN = 3
"""English takes about four and Chinese about three, so this errs on the side of too many."""
_PER_ATTACHMENT = 2000
"""About a large picture. Its size in bytes says little, and a URL's says nothing."""
_PER_PAGE = 3000
"""A model is given each page of a PDF both as text and as a picture."""
_ATTACHMENTS = ("image", "image_url", "input_audio", "file", "document")
_PER_TABLE = 2


def estimate_tokens(value: object) -> int:
    """Count the text in any JSON value, with something for its structure."""
    if isinstance(value, dict):
        if value.get("type") in _ATTACHMENTS and not _holds_text(value):
            return _PER_PAGE * sum(file.pages or 0 for file in files_in(value)) or _PER_ATTACHMENT
        count, items = _PER_TABLE, [*value, *value.values()]
    else:
        count, items = 0, value if isinstance(value, list) else [value]
    for item in items:
        if type(item) is str and item.isascii():
            size = len(item)
        elif isinstance(item, (dict, list)):
            count += estimate_tokens(item)
            continue
        else:
            size = len(as_text(item).encode(errors="replace"))
        count -= size // -_BYTES_PER_TOKEN  # rounded up
    return count


def typical(estimate: int) -> int:
    """An estimate without its margin, at the four bytes a token that a provider's limiter takes."""
    return math.ceil(estimate * _BYTES_PER_TOKEN / 4)


def _holds_text(attachment: dict[str, object]) -> bool:
    source = attachment.get("source")
    return isinstance(source, dict) and source.get("type") in ("text", "content")


def reconcile(report: Mapping[str, Any], reasoning: object, *, answered: bool) -> dict[str, Any]:
    """Return the report with all reasoning as output. Raises ValueError if it cannot be true.

    Some servers count reasoning in the output, some beside it, and some only in the total.
    `answered` says that the model has written something.
    """
    counts = {unit: _count(unit, report[unit]) for unit in _COUNTS if unit in report}
    thought = 0 if reasoning is None else _count("reasoning_tokens", reasoning)
    sent, written = counts.get("input_tokens"), counts.get("output_tokens")
    # A total of 0 is how some servers leave it out.
    total = counts.pop("tokens", None) or None
    parts = sum(counts.get(unit, 0) for unit in INPUT_PARTS)
    if sent == 0 and answered:
        raise ValueError("it counts no input")
    if parts > (sent or 0):
        raise ValueError(f"it counts {parts:,} cached tokens in an input of {sent or 0:,}")
    if total and total < (known := (sent or 0) + (written or 0)):
        raise ValueError(f"its total of {total:,} is less than its input and output, {known:,}")
    if written is not None and thought > written:
        written += thought
    if total and sent is not None:
        written = max(written or 0, total - sent)
    if written == 0 and answered:
        raise ValueError("it counts no output")
    if written is not None and sent is not None:
        total = sent + written
    counts = {unit: count for unit, count in counts.items() if count or unit not in INPUT_PARTS}
    others = {unit: amount for unit, amount in report.items() if unit not in _COUNTS}
    sums = {"output_tokens": written, "tokens": total}
    return others | counts | {unit: count for unit, count in sums.items() if count is not None}


def _count(unit: str, value: object) -> int:
    text = as_text(value).removesuffix(".0")
    if not (text.isascii() and text.isdecimal() and len(text) <= 10):
        raise ValueError(f"its {unit} is not a count")
    return int(text)
