"""The rows of JSON Lines or of a JSON array, read one at a time."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from sluicegate.batch.input.rows import MAX_ROW, KnownNames, Row, Unusable, too_large
from sluicegate.handlers.http.templates import as_text
from sluicegate.model.errors import BadInput
from sluicegate.model.params import strings_in

_DEEPEST = 100
_NOT_SPACE = re.compile(r"\S", re.ASCII)
_SHAPES = 'write the rows as an array, [{"url": ...}, ...], or one a line in a .jsonl file'


def parse_value(text: str) -> Any:
    """Read one JSON value as strictly as a row is read. Raises ValueError."""
    reader = _Reader([text])
    try:
        reader.peek()
        value = reader.value("line 1")
    except BadInput as error:
        raise ValueError(str(error).partition(": ")[2].removeprefix("not valid JSON: ")) from None
    if reader.peek():
        raise ValueError("expected one value")
    if flaw := _flaw(value):
        raise ValueError(f"it {flaw}")
    return value


def json_rows(lines: Iterator[str], known: KnownNames, *, one_a_line: bool) -> Iterator[Row]:
    values = _values(_Reader(lines))
    first = list(islice(values, 2))
    if len(first) == 1 and not one_a_line and first[0][0].startswith("line"):
        _refuse_a_whole_table(first[0][1], known)
    for place, value in chain(first, values):
        if not isinstance(value, dict):
            raise BadInput(f"{place}: a row must be a JSON object, not {value!r:.40}; {_SHAPES}")
        yield Row(place, value)


def _refuse_a_whole_table(only: object, known: KnownNames) -> None:
    """A file's only object may be all its rows, which would be paid for as one task."""
    if not isinstance(only, dict) or not only:
        return
    kinds = {type(value) for value in only.values()}
    if kinds == {list} or (kinds == {dict} and "params" not in only):
        shape = "a table by columns or by index, where pandas needs orient='records'"
    else:
        shape = ""
    for name, value in only.items():
        items = value if isinstance(value, list) and name not in known else []
        if items and all(isinstance(item, dict | list) for item in items):
            shape = f"an object with the rows inside {name!r}"
    if shape:
        raise BadInput(f"the file holds {shape}; {_SHAPES}. If it is one row, put it in [ ]")


def _values(reader: "_Reader") -> Iterator[tuple[str, Any]]:
    """Yield each value with its place. An outermost array gives its items."""
    if reader.peek() != "[":
        while reader.peek():
            yield (place := f"line {reader.line}"), reader.value(place)
        return
    reader.take()
    items = 0
    while (mark := reader.peek()) != "]":
        if items and mark != ",":
            cause = "expecting ',' between rows" if mark else "the array has no closing ]"
            raise BadInput(f"line {reader.line}: not valid JSON: {cause}")
        if items:
            reader.take()
            reader.peek()
        items += 1
        yield (place := f"item {items} (line {reader.line})"), reader.value(place)
    reader.take()
    if reader.peek():
        raise BadInput(f"line {reader.line}: there is more after the end of the array")


class _Reader:
    """Keeps more than the largest row in memory, so that the standard library can parse each.

    What must not be sent, such as NaN, becomes `Unusable`, since its field may only pass through.
    """

    def __init__(self, lines: Iterable[str]) -> None:
        self.line = 1
        self._lines = iter(lines)
        self._text, self._at, self._ended = "", 0, False
        self._flawed = False
        self._decode = json.JSONDecoder(
            object_pairs_hook=self._object, parse_float=self._float, parse_constant=self._constant
        ).raw_decode

    def peek(self) -> str:
        """Go on to the next character that is no space, and return it. It is "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            if self._ended:
                return ""
            self._move(len(self._text))
            self._fill()
        self._move(found.start())
        return found[0]

    def take(self) -> None:
        self._at += 1

    def value(self, place: str) -> Any:
        if len(self._text) - self._at <= MAX_ROW and not self._ended:
            self._fill()
        text, start, self._flawed = self._text, self._at, False
        try:
            value, end = self._decode(text, start)
            brackets = text.count("{", start, end) + text.count("[", start, end)
            if brackets > _DEEPEST and _depth(value) > _DEEPEST:
                raise RecursionError
        except RecursionError:
            raise BadInput(f"{place}: the row is nested too deeply") from None
        except json.JSONDecodeError as error:
            end = len(text) if error.msg.startswith("Unterminated") else error.pos
            if end - start <= MAX_ROW:
                raise self._invalid(place, error) from None
        except ValueError:
            raise BadInput(f"{place}: a number has thousands of digits") from None
        if end - start > MAX_ROW:
            raise BadInput(f"{too_large(place)}. If it holds all the rows, {_SHAPES}")
        self._move(end)
        if self._flawed and isinstance(value, dict):
            for name, field in value.items():
                if not isinstance(field, str) and (flaw := _flaw(field)):
                    value[name] = Unusable.because(json.dumps(field, ensure_ascii=False), flaw)
        return value

    def _invalid(self, place: str, error: json.JSONDecodeError) -> BadInput:
        line = self.line + self._text.count("\n", self._at, error.pos)
        cause = (error.msg[0].lower() + error.msg[1:]).removesuffix(" at").removesuffix(" starting")
        if (mark := self._text[error.pos : error.pos + 1]) in ("]", "}"):
            cause += "; is there a comma too many?"
        elif mark and cause == "expecting value":
            cause += "; texts need double quotes"
        where = "" if line == self.line else f" on line {line}"
        return BadInput(f"{place}: not valid JSON{where}: {cause}")

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> None:
        pieces = [self._text[self._at :]]
        size = len(pieces[0])
        for piece in self._lines:
            pieces.append(piece)
            if (size := size + len(piece)) > 2 * MAX_ROW:
                break
        else:
            self._ended = True
        self._text, self._at = "".join(pieces), 0

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(whole := dict(pairs)) < len(pairs):
            for key, count in Counter(key for key, _ in pairs).items():
                if count > 1:
                    why = f"is unclear, since the key {key!r} comes twice in one object"
                    whole[key] = self._unusable(as_text(whole[key]), why)
        return whole

    def _float(self, text: str) -> float | Unusable:
        if math.isfinite(number := float(text)):
            return number
        return self._unusable(text, "holds a number that is too large; write it as a string")

    def _constant(self, text: str) -> Unusable:
        return self._unusable(text, f"holds what JSON does not have; {text} must be null")

    def _unusable(self, text: str, why: str) -> Unusable:
        self._flawed = True
        return Unusable.because(text, why)


def _flaw(value: object) -> str | None:
    return next((text.why for text in strings_in(value) if isinstance(text, Unusable)), None)


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
