"""Opening a task file and choosing its reader."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from sluicegate.batch.input.csv_rows import csv_rows
from sluicegate.batch.input.json_rows import json_rows
from sluicegate.batch.input.rows import MAX_ROW, KnownNames, Row
from sluicegate.model.errors import BadInput

_TABLES = {".csv", ".tsv"}
_JSON = {".json", ".jsonl", ".ndjson"}
_WORKBOOKS = {".xlsx", ".xls", ".ods", ".numbers"}


def read_rows(
    file: Path, encoding: str | None, known: KnownNames, warn: Callable[[str], None]
) -> tuple[Iterator[Row], bool]:
    """Return the file's rows, and whether it is a table. It is read once, so it may be a pipe."""
    suffix = file.suffix.lower()
    if suffix in _WORKBOOKS:
        raise BadInput("this is a workbook; save the sheet as CSV")
    lines = _lines(file, encoding or "utf-8")
    blank, first = 0, ""
    for first in lines:
        if first.strip():
            break
        blank += first.count("\n")
    if first.startswith("```"):
        raise BadInput(f"line {blank + 1}: delete the ``` lines around the rows")
    lines = chain(("\n" for _ in range(blank)), [first], lines)
    if suffix in _JSON or (suffix not in _TABLES and first.lstrip().startswith(("{", "["))):
        return json_rows(lines), False
    return csv_rows(lines, known, warn), True


def _lines(file: Path, encoding: str) -> Iterator[str]:
    """Yield the lines, without byte-order marks. An overlong one comes in pieces."""
    number = 1
    try:
        with file.open(encoding=encoding) as text:
            while line := text.readline(MAX_ROW + 2):
                yield line.removeprefix("\ufeff")
                number += line.endswith("\n")
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None
    except LookupError:
        raise BadInput(f"--encoding: {encoding!r} is not a text encoding") from None
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            number += error.object.count(b"\n", 0, error.start)
        raise BadInput(
            f"line {number} is not {encoding}; save the file as UTF-8, or name its encoding,"
            " such as --encoding cp1252, gb18030 or utf-16"
        ) from None
