"""Opening a task file and choosing its reader."""

import codecs
import io
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from sluicegate.batch.input.csv_rows import csv_rows
from sluicegate.batch.input.json_rows import json_rows
from sluicegate.batch.input.rows import MAX_ROW, Hints, Rows
from sluicegate.model.errors import BadInput

MAX_FILE = 2 * 2**30

_TABLES = {".csv", ".tsv"}
_JSON_LINES = {".jsonl", ".ndjson"}
_WORKBOOKS = {".xlsx", ".xlsm"}
_OTHER_WORKBOOKS = {".xls", ".xlsb", ".ods", ".numbers"}
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def read_rows(file: Path, hints: Hints) -> Rows:
    """Text is read once, so it may come from a pipe."""
    suffix = file.suffix.lower()
    try:
        if file.stat().st_size > MAX_FILE:
            raise BadInput(f"it is over the limit of {MAX_FILE // 2**30} GiB; split it")
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from None
    if suffix in _OTHER_WORKBOOKS:
        raise BadInput("this kind of workbook is not read; save it as .xlsx or CSV")
    if suffix in _WORKBOOKS:
        from sluicegate.batch.input.workbook import workbook_rows  # openpyxl is slow to import

        return Rows(workbook_rows(file, hints))
    if hints.sheet is not None:
        raise BadInput("--sheet goes with a workbook (.xlsx)")
    lines = _lines(file, hints.encoding)
    blank, first = 0, ""
    for first in lines:
        if first.strip():
            break
        blank += first.count("\n")
    if first.startswith("```"):
        raise BadInput(f"line {blank + 1}: delete the ``` lines around the rows")
    lines = chain(("\n" for _ in range(blank)), [first], lines)
    told_a_table = suffix in _TABLES or hints.separator or hints.names is not None
    looks_like_json = not told_a_table and first.lstrip().startswith(("{", "["))
    if suffix in (".json", *_JSON_LINES) or looks_like_json:
        return Rows(json_rows(lines, hints.known, one_a_line=suffix in _JSON_LINES), table=False)
    return csv_rows(lines, hints)


def _lines(file: Path, encoding: str | None) -> Iterator[str]:
    """Yield the lines, without byte-order marks. An overlong one comes in pieces."""
    number = 1
    try:
        with file.open("rb") as raw:
            if raw.peek(4).startswith(b"PK\3\4"):
                raise BadInput(
                    "this is a workbook or a zip file; a workbook's name must end in .xlsx"
                )
            if raw.peek(3).startswith(codecs.BOM_UTF8):  # It may have been saved again since.
                encoding = "utf-8"
            encoding = encoding or ("utf-16" if raw.peek(2)[:2] in _BYTE_ORDER_MARKS else "utf-8")
            with io.TextIOWrapper(raw, encoding) as text:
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
