"""Writing a table, as text or as a workbook, so that a spreadsheet runs none of its cells."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from sluicegate.model.cells import defused

LONGEST_CELL = 32_767
"""Excel's limit, in units of UTF-16."""
MOST_ROWS = 2**20 - 1
"""Below the header of a sheet."""

Table = Iterable[Sequence[str]]

_NOT_XML = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write_csv(path: Path, table: Table, separator: str) -> None:
    # Excel takes a file for UTF-8 only if it has a byte-order mark.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(map(defused, row) for row in table)


def write_workbook(path: Path, table: Table, set_aside: Callable[[str], str]) -> None:
    """`set_aside` saves a text that no cell can hold, and returns what to show in its place."""
    # openpyxl is slow to import.
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet("results")
    sheet.freeze_panes = "A2"

    def cell(text: str) -> object:
        if not text:
            return None
        text = text.encode(errors="backslashreplace").decode()
        escaped = _NOT_XML.sub(lambda char: f"_x{ord(char[0]):04X}_", text)
        if len(escaped.encode("utf-16-le")) > 2 * LONGEST_CELL:
            escaped = set_aside(text)
        made = WriteOnlyCell(sheet, escaped)
        # As text, also once somebody has edited it. openpyxl would take "=" to begin a formula.
        made.data_type, made.quotePrefix = "s", not text[0].isalpha()
        return made

    for row in table:
        sheet.append(list(map(cell, row)))
    book.save(path)
