"""Parses a provider's JSON within a bound on memory, and checks that a result can be stored."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from sluicegate.handlers.bodies import TooLarge, Unusable
from sluicegate.store.blobs import MAX_RESULT, PIECE

MAX_DEPTH = 250
"""pydantic serialises 255 levels, and a record around the result takes a few."""
_MAX_DIGITS = 4300
"""Python refuses to convert a longer whole number to or from text."""
_BYTES_IN_MEMORY = {b"{": 190, b"[": 80, b",": 36, b'"': 8}
"""Roughly what Python needs for the value that each mark stands for."""
_WIDE = re.compile(rb"[\xf0-\xf4]|\\u[dD][89abAB]")
"""One such character, an emoji for example, makes every character of its text take four bytes."""


class LongNumber(str):
    """Stands in for a number of too many digits, so that the rest of its reply can be read."""


def parse(content: bytes) -> Any:
    """Return the value, with None for NaN and the infinities. Raises ValueError if not JSON."""
    with suppress(ValueError):
        return from_json(content, allow_inf_nan=False)
    # This parser takes more memory, but also UTF-16, NaN and half of a surrogate pair.
    try:
        return json.loads(content, parse_int=_whole_number, parse_constant=lambda _: None)
    except RecursionError:
        raise Unusable(f"the reply is nested more than {MAX_DEPTH} levels deep") from None


def _whole_number(digits: str) -> int | LongNumber:
    return int(digits) if len(digits) <= _MAX_DIGITS else LongNumber(f"{digits[:20]}...")


def memory_needed(content: bytes) -> int:
    """Estimate the bytes that JSON and its values take. `[{},{},...]` grows more than 20 times."""
    needed, in_text, start = 2 * len(content), False, 0
    text, wide = 0, False
    while start < len(content):
        piece = content[start : start + PIECE].replace(b"\\\\", b"")
        # A backslash at the end escapes the first byte of the next piece.
        start += PIECE + piece.endswith(b"\\")
        parts = piece.replace(b'\\"', b"").split(b'"')
        marks = b'"'.join(parts[in_text::2])
        needed += sum(marks.count(mark) * size for mark, size in _BYTES_IN_MEMORY.items())
        needed -= len(marks)
        text += len(piece) - len(marks)
        wide |= (not piece.isascii() or b"\\u" in piece) and bool(_WIDE.search(piece))
        if len(parts) > 1 or start >= len(content):
            needed += 3 * text * wide
            # Only the last text of this piece can go on in the next.
            text, wide = 0, wide and bool(_WIDE.search(parts[-1]))
        in_text ^= len(parts) % 2 == 0
    return needed


def check_result(result: object) -> None:
    """Raise `Unusable` for plain data that could never be stored."""
    size = 0
    levels: list[Iterator[object]] = [iter([result])]
    while levels:
        for value in levels[-1]:
            if isinstance(value, dict | list):
                if len(levels) > MAX_DEPTH:
                    raise Unusable(f"the result is nested more than {MAX_DEPTH} levels deep")
                if isinstance(value, dict):
                    size += sum(map(_key_size, value))
                levels.append(iter(value.values() if isinstance(value, dict) else value))
                break
            if isinstance(value, LongNumber) or (type(value) is int and value.bit_length() > 14280):
                raise Unusable(f"the result holds a number of more than {_MAX_DIGITS:,} digits")
            size += len(value) if isinstance(value, str) else 1
        else:
            levels.pop()
    if size > MAX_RESULT:
        raise TooLarge(
            f"the result has over {size // PIECE} MiB, and at most {MAX_RESULT // PIECE} MiB can "
            "be stored; fetch it from the provider by its job id"
        )


def _key_size(key: object) -> int:
    try:
        return len(str(key).encode())
    except UnicodeEncodeError:
        message = f"the result has a key with half of a surrogate pair: {str(key)[:50]!a}"
        raise Unusable(message) from None
