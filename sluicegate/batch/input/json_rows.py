"""The rows of JSON Lines or of a JSON array, read one at a time."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

from sluicegate.batch.input.rows import MAX_ROW, Row, too_large
from sluicegate.model.errors import BadInput

_SPACE = re.compile(r"\s*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the key {name!r} comes twice in one object")
    return fields


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a number that JSON can hold; write null or a string")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite)


def parse_value(text: str) -> Any:
    """Read one JSON value as strictly as a row is read. Raises ValueError."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None


def json_rows(lines: Iterator[str]) -> Iterator[Row]:
    text = _Text(lines)
    if not text.take("["):
        while text.peek():
            yield text.row(f"line {text.line}")
        return
    for item in count(1):
        if text.peek() == "]":
            break
        yield text.row(f"item {item} (line {text.line})")
        if not text.take(","):
            break
    if not text.take("]"):
        raise BadInput(f"line {text.line}: not valid JSON: expected ',' or ']' after item {item}")
    if text.peek():
        raise BadInput(f"line {text.line}: there is more after the end of the array")


class _Text:
    """A cursor that keeps one row's worth of text ahead of it, however long the file is."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self._buffer = ""
        self._at = 0
        self.line = 1

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end."""
        while True:
            self._fill()
            space = _SPACE.match(self._buffer, self._at)
            if not (space and space[0]):
                return self._buffer[self._at : self._at + 1]
            self._advance(space.end())

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def row(self, place: str) -> Row:
        if self.peek() != "{":
            found = self._buffer[self._at : self._at + 40].partition("\n")[0]
            raise BadInput(f'{place}: a row must be a JSON object, {{"url": ...}}, not {found!r}')
        try:
            fields, end = _DECODER.raw_decode(self._buffer, self._at)
        except json.JSONDecodeError as error:
            reached = len(self._buffer) if error.msg.startswith("Unterminated") else error.pos
            if reached - self._at > MAX_ROW:
                raise too_large(place) from None
            line = self.line + self._buffer.count("\n", self._at, error.pos)
            where = f" on line {line}" if line != self.line else ""
            raise BadInput(
                f"{place}: not valid JSON: {error.msg.removesuffix(' at')}{where}"
            ) from None
        except ValueError as error:
            raise BadInput(f"{place}: {error}") from None
        except RecursionError:
            raise BadInput(f"{place}: the row is nested too deeply") from None
        if end - self._at > MAX_ROW:
            raise too_large(place)
        self._advance(end)
        return Row(place, fields)

    def _advance(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _fill(self) -> None:
        size = len(self._buffer) - self._at
        if size > MAX_ROW:
            return
        more = []
        while size <= 2 * MAX_ROW and (line := next(self._lines, "")):
            more.append(line)
            size += len(line)
        if more:
            self._buffer, self._at = self._buffer[self._at :] + "".join(more), 0
