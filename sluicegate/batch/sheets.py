"""Writing a table, as text or as a workbook, so that a spreadsheet runs none of its cells."""

import csv
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from datetime import date, time, timedelta
from functools import cache
from pathlib import Path
from typing import Any

from sluicegate.batch.input.rows import Cell
from sluicegate.handlers.http.templates import as_text
from sluicegate.model.cells import defused

LONGEST_CELL = 32_767
"""Excel's limit, in units of UTF-16."""
MOST_ROWS = 2**20 - 1
"""Below the header of a sheet."""

Table = Iterable[Sequence[Any]]
"""Rows of JSON values, None for an empty cell, and `Cell`s that were read from a workbook."""

_OPTIONS = ("constant_memory", "use_zip64", "nan_inf_to_errors")


def write_csv(path: Path, table: Table, separator: str) -> None:
    # Excel takes a file for UTF-8 only if it has a byte-order mark.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(map(_csv_cell, row) for row in table)


def _csv_cell(value: object) -> str:
    if isinstance(value, str):
        return defused(value)
    return "" if value is None else as_text(value)


def write_workbook(path: Path, table: Table, set_aside: Callable[[str], str]) -> None:
    """`set_aside` saves a text that no cell can hold, and returns what to show in its place."""
    from xlsxwriter import Workbook  # type: ignore[import-untyped]
    from xlsxwriter.exceptions import FileCreateError  # type: ignore[import-untyped]

    with path.open("wb") as file, warnings.catch_warnings():
        # It warns of each link that Excel has no room for. Such a cell keeps its text.
        warnings.filterwarnings("ignore", module="xlsxwriter")
        book = Workbook(file, dict.fromkeys(_OPTIONS, True))
        write = _Sheet(book, set_aside).write
        for row, values in enumerate(table):
            for column, value in enumerate(values):
                if value is not None:
                    write(row, column, value)
        try:
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None  # the OSError


class _Sheet:
    def __init__(self, book: Any, set_aside: Callable[[str], str]) -> None:
        self._set_aside = set_aside
        self._sheet = book.add_worksheet("results")
        self._sheet.freeze_panes(1, 0)
        self._quoted = book.add_format({"quote_prefix": True})
        self._linked = book.get_default_url_format()
        self._format = cache(lambda format: book.add_format({"num_format": format}))

    def write(self, row: int, column: int, value: object) -> None:
        if type(value) is str:
            self._write_text(row, column, value)
        elif isinstance(value, Cell):
            self._write_as_read(row, column, value)
        elif isinstance(value, bool):
            self._sheet.write_boolean(row, column, value)
        elif _fits_a_cell(value):
            self._sheet.write_number(row, column, value)
        else:
            self._write_text(row, column, as_text(value))

    def _write_as_read(self, row: int, column: int, cell: Cell) -> None:
        if cell.link:  # The value that is written next leaves the link in place.
            url = cell.link if "://" in cell.link else f"external:{cell.link}"
            self._sheet.write_url(row, column, url, string=" ")
        if isinstance(cell.value, date | time | timedelta):
            self._sheet.write_datetime(row, column, cell.value, self._format(cell.number_format))
        elif cell.value is not None:
            self._sheet.write(row, column, cell.value, self._format(cell.number_format))
        else:
            self._write_text(row, column, cell, self._linked if cell.link else None)

    def _write_text(self, row: int, column: int, text: str, style: object = None) -> None:
        if not text:
            return
        if not text.isascii():
            text = text.encode(errors="backslashreplace").decode()
        if 2 * len(text) > LONGEST_CELL and len(text.encode("utf-16-le")) > 2 * LONGEST_CELL:
            text = self._set_aside(text)
        if text.startswith("<r>") and text.endswith("</r>"):
            # xlsxwriter would take this for its own markup, and write it unescaped.
            self._sheet.write_rich_string(row, column, text[0], text[1], text[2:])
        else:
            # The quote keeps it text once somebody has edited it.
            style = style or (None if text[0].isalpha() else self._quoted)
            self._sheet.write_string(row, column, text, style)


def _fits_a_cell(number: object) -> bool:
    """A spreadsheet keeps 15 digits, and has no NaN or infinity."""
    if isinstance(number, float):
        return math.isfinite(number)
    return isinstance(number, int) and abs(number) < 10**15
