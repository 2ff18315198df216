"""The rows of JSON Lines or of a JSON array, read one at a time."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from typing import Any

import ijson  # type: ignore[import-untyped]

from sluicegate.batch.input.rows import MAX_ROW, KnownNames, Row, too_large
from sluicegate.model.errors import BadInput

_DEEPEST = 100
_ESCAPES = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]|(\\ud[89a-f])", re.IGNORECASE)
_LONG_NUMBER = re.compile(r"(?<!\d)\d{4000}")
_SHAPES = 'write the rows as an array, [{"url": ...}, ...], or one a line in a .jsonl file'


def parse_value(text: str) -> Any:
    """Read one JSON value as strictly as a row is read. Raises ValueError."""
    try:
        values = [value for _, value in _values([text], unwrap=False)]
    except BadInput as error:
        raise ValueError(str(error).partition(": ")[2].removeprefix("not valid JSON: ")) from None
    if len(values) != 1:
        raise ValueError("expected one value")
    return values[0]


def json_rows(lines: Iterator[str], known: KnownNames, *, one_a_line: bool) -> Iterator[Row]:
    values = _values(lines, unwrap=True)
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


def _values(lines: Iterable[str], *, unwrap: bool) -> Iterator[tuple[str, Any]]:
    """Yield each value with its place. With `unwrap`, an outermost array gives its items."""
    nest: list[Any] = []
    key, place, items, began = "", "", 0, 0
    array = None  # True within that array, and False once it is too late for one

    def open_row() -> str:
        return place if nest else ""

    for line, read, events in _events(lines, open_row):
        for event, value in events:
            if event == "map_key":
                if (key := value) in nest[-1]:
                    raise BadInput(f"{place}: the key {key!r} comes twice in one object")
                continue
            if event in ("end_map", "end_array"):
                if not nest:
                    array = False
                elif len(nest) == 1:
                    yield place, nest[0]
                del nest[-1:]
                continue
            if not nest:
                if unwrap and array is None and (array := event == "start_array"):
                    items, began = 1, read
                    continue
                if items and not array:
                    raise BadInput(f"line {line}: there is more after the end of the array")
                place = f"item {items} (line {line})" if array else f"line {line}"
                items, began = items + bool(array), read
            if opens := event in ("start_map", "start_array"):
                value = {} if event == "start_map" else []
            elif type(value) is Decimal and not math.isfinite(value := float(value)):
                raise BadInput(f"{place}: a number is too large; write it as a string")
            if not nest:
                if not opens:
                    yield place, value
            elif type(nest[-1]) is dict:
                nest[-1][key] = value
            else:
                nest[-1].append(value)
            if opens:
                nest.append(value)
                if len(nest) > _DEEPEST:
                    raise BadInput(f"{place}: the row is nested too deeply")
        if nest and read - began > MAX_ROW:
            raise BadInput(f"{too_large(place)}. If it holds all the rows, {_SHAPES}")


def _events(
    lines: Iterable[str], row: Callable[[], str]
) -> Iterator[tuple[int, int, list[tuple[str, Any]]]]:
    """Parse piece by piece. Yield each one's line, the characters so far, and its events.

    `row` gives the place of the row that is being read, if any.
    """
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    line, read, rest, blank, last = 1, 0, "", True, 1
    try:
        for piece in chain(lines, [""]):
            text, rest = rest + piece, ""
            if piece and piece[-1] != "\n":  # Cut where no number or escape is.
                text, comma, rest = text.rpartition(",")
                text += comma
                if len(rest) > MAX_ROW:
                    raise too_large(f"line {line}")
            _refuse_what_ijson_misreads(text, line)
            if text.strip():
                blank, last = False, line
            if text:
                parser.send(text.encode())
            if not (piece or blank):
                parser.close()
            read += len(text)
            yield last, read, events
            events.clear()
            line += piece.endswith("\n")
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0].rpartition(" error: ")[2].rstrip(".")
        if "invalid char" in cause:
            cause += "; names and texts need double quotes, and NaN must be null"
        elif "unallowed token" in cause or "invalid object key" in cause:
            cause += "; is there a comma too many?"
        yield last, read, events  # What came before the fault may say more, or show its row.
        place = row() or f"line {last}"
        where = "" if place == f"line {last}" else f" on line {last}"
        raise BadInput(f"{place}: not valid JSON{where}: {cause}") from None
    finally:
        with suppress(ijson.JSONError):
            parser.close()


def _refuse_what_ijson_misreads(text: str, line: int) -> None:
    if "\\u" in text and any(_ESCAPES.findall(text)):
        raise BadInput(f"line {line}: an escape is half of a surrogate pair, which is not text")
    if len(text) >= 4000 and _LONG_NUMBER.search(text):
        raise BadInput(f"line {line}: a number has thousands of digits")
