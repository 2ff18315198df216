"""The records of a sheet in an Excel workbook, with each cell as text."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.utils import column_index_from_string

from sluicegate.batch.input.package import Layout, link_target, parts, usual_package
from sluicegate.batch.input.rows import MAX_ROW, Cell, Hints, Row, Unusable, fold, too_large
from sluicegate.batch.input.table import HEAD, Record, table_rows
from sluicegate.model.errors import BadInput, unknown_name

MAX_ROWS = 2**20
"""Excel's own limit."""

_TERM = r'"((?:[^"]|"")*)"|\$?([A-Z]{1,3})\$?(\d+)'
_HYPERLINK = re.compile(
    rf"=HYPERLINK\(\s*((?:{_TERM})(?:\s*&\s*(?:{_TERM}))*)\s*[,)]", re.IGNORECASE
)
"""One whose target is made of texts and cells."""
_ENCRYPTED_OR_OLD = bytes.fromhex("d0cf11e0")
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")
_SUM = re.compile(
    r"=(?:SUM|AVERAGE|COUNTA?|SUBTOTAL)\((?:\d+,)?(?:([A-Z]+)\d+:\1(\d+)|\w*\[[^@#\[\]]+\])\)"
)
"""Over a range or a table's column. One with `$` is filled down, as for a running count."""
_ZERO_PADDED = re.compile(r"0[-0 ]*0")


def workbook_rows(file: Path, hints: Hints) -> Iterator[Row]:
    with ExitStack() as stack:
        # It warns of parts that it would drop if it saved the workbook.
        warnings.filterwarnings("ignore", module="openpyxl")
        yield from table_rows(_guarded(_records(file, hints, stack), file), hints, ragged=True)


def _guarded(records: Iterator[Record], file: Path) -> Iterator[Record]:
    try:
        yield from records
    except BadInput:
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged part makes it meet.
        cause = f"{type(error).__name__}: {error!s:.100}"
        with suppress(OSError), file.open("rb") as start:
            if start.read(4) == _ENCRYPTED_OR_OLD:
                cause = "it has a password, or is in the old format .xls"
        raise BadInput(
            f"cannot be read as a workbook ({cause}); open it in a spreadsheet, and save it as a"
            " plain .xlsx or as CSV"
        ) from None


def _records(file: Path, hints: Hints, stack: ExitStack) -> Iterator[Record]:
    package = stack.enter_context(usual_package(file))
    archive = stack.enter_context(ZipFile(package))

    def open_book(*, values: bool) -> Any:
        book = load_workbook(package, read_only=True, data_only=values, keep_links=False)
        for sheet in stack.enter_context(closing(book)).worksheets:
            sheet.reset_dimensions()  # Some programs misstate them.
        return book

    sheet = _choose(open_book(values=False), hints)
    layout = Layout(archive, sheet._worksheet_path)
    # A program that cannot work out its formulas asks for this, and stores 0 for each.
    unworked = any(
        b'fullCalcOnLoad="1"' in archive.read(p)
        for p in parts(archive)
        if "workbook.xml" in p.filename
    )
    # openpyxl gives either formulas or their values, so the first formula opens the sheet again.
    values: Iterator[Any] | None = None
    values_read, after_blank = 0, False
    # Only the first row of a merged cell stores its value.
    carried: dict[int, tuple[int, str]] = {}
    links: list[tuple[range, int, str]] = []
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > MAX_ROWS:
            raise BadInput(f"the sheet has more than {MAX_ROWS:,} rows")
        cells = list(map(_text, row))
        if formulas := [column for column, cell in enumerate(row) if cell.data_type == "f"]:
            values = values or open_book(values=True)[sheet.title].iter_rows()
            worked_out, values_read = next(islice(values, number - values_read - 1, None)), number
            for column in formulas:
                cells[column] = _formula(worked_out[column], unworked)
        if links := [link for link in links if number <= link[1]] + layout.links.get(number, []):
            for column, text in enumerate(cells):
                for columns, _, target in links:
                    if text and column in columns:
                        cells[column] = _linked(text, target)
        for column in formulas:
            formula = str(getattr(row[column].value, "text", row[column].value))
            if cells[column] and "HYPERLINK(" in formula.upper():
                cells[column] = _linked(cells[column], _target(formula, cells, number))
        if any(cells):
            for column, last in layout.merged.get(number, ()):
                carried[column] = last, cells[column] if column < len(cells) else ""
            for column, (last, text) in carried.items():
                if number <= last:
                    cells += [""] * (column + 1 - len(cells))
                    cells[column] = text
            while not cells[-1]:
                cells.pop()
            if sum(map(len, cells)) > MAX_ROW:
                raise too_large(f"row {number}")
            sums = [column for column in formulas if _adds_its_column(row[column])]
            yield Record(f"row {number}", cells, after_blank, sums, number in layout.hidden)
        after_blank = not any(cells)


def _choose(book: Any, hints: Hints) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if (wanted := hints.sheet) is not None:
        if not (named := [name for name in sheets if fold(name) == fold(wanted)]):
            raise BadInput(f"--sheet: {unknown_name('sheet', wanted, sheets)}")
        return sheets[wanted if wanted in sheets else named[0]]
    visible = {name: sheet for name, sheet in sheets.items() if sheet.sheet_state == "visible"}
    heads = {name: _head(sheet) for name, sheet in visible.items()}
    used = [name for name, head in heads.items() if head]
    # Beside the one sheet that has the task's columns, the others are notes.
    likely = [name for name in used if any(cell in hints.known for cell in heads[name])]
    if len(used) > 1 and len(likely) == 1:
        hints.warn(f"Reading the sheet {likely[0]!r}, the only one with a known column.")
        return sheets[likely[0]]
    if len(used) > 1:
        raise BadInput(f"it has the sheets {', '.join(map(repr, used))}; choose one with --sheet")
    if not used:
        raise BadInput("there are no rows")
    return sheets[used[0]]


def _head(sheet: Any) -> list[str]:
    rows = (row for row in islice(sheet.values, MAX_ROWS) if any(row))
    return [str(value) for row in islice(rows, HEAD) for value in row if value is not None]


def _linked(text: str, target: str | None) -> Cell:
    cell = _as_cell(text)
    cell.link = target
    return cell


def _target(formula: str, cells: list[str], number: int) -> str | None:
    """Where a formula with HYPERLINK leads, as in `Cell.link`. It may use its own row's cells."""
    if not (found := _HYPERLINK.match(formula)):
        return ""
    target = ""
    for text, letters, row in re.findall(_TERM, found[1], re.IGNORECASE):
        if letters:
            column = column_index_from_string(letters)
            text = cells[column - 1] if column <= len(cells) else ""
            if int(row) != number or isinstance(text, Unusable):
                return ""
            if isinstance(text, Cell) and text.value is not None:
                if type(text.value) is not int:
                    return ""
                text = str(text.value)  # A formula sees a number without its format.
        target += text if letters else text.replace('""', '"')
    return target and link_target(target)


def _adds_its_column(cell: Any) -> bool:
    if not (found := _SUM.fullmatch(str(cell.value).upper())):
        return False
    column, last = found.groups()
    return column is None or (column == cell.column_letter and int(last) < cell.row)


def _formula(cell: Any, unworked: bool) -> str:
    if (cell.value is None and cell.data_type != "str") or (unworked and cell.value == 0):
        why = "is a formula with no stored value; open the workbook, recalculate it and save it"
        return Unusable.because("#FORMULA", why)
    return _text(cell)


def _text(cell: Any) -> str:
    match value := cell.value:
        case str() if cell.data_type == "e":
            return Unusable.because(value, f"holds the error {value}; correct it or empty the cell")
        case str():
            return _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), value).strip()
        case bool():
            text = str(value).lower()
        case int() | float():
            text = _number(value, _format(cell))
        case datetime() if value.time() == time():
            text = value.date().isoformat()
        case date() | time():
            text = value.isoformat()
        case timedelta():
            text = _number(value.total_seconds(), "")
        case _:
            return ""
    typed = _as_cell(text)
    typed.value, typed.number_format = value, _format(cell)
    return typed


def _as_cell(text: str) -> Cell:
    return text if isinstance(text, Cell) else Cell(text)


def _format(cell: Any) -> str:
    try:
        return str(cell.number_format)
    except IndexError:  # Some programs name a style that they have not written.
        return Cell.number_format


def _number(value: float, format: str) -> str:
    text = f"{Decimal(f'{value:.15g}'):f}"  # A spreadsheet keeps 15 digits.
    if abs(value) >= 1e15:
        why = "is a number of over 15 digits, whose last ones a spreadsheet loses; make it text"
        return Unusable.because(text, why)
    # An id such as 007, or 01234-567, is often a number whose format shows the zeros.
    pattern = format.replace("\\", "")
    if text.isdecimal() and _ZERO_PADDED.fullmatch(pattern) and len(text) <= pattern.count("0"):
        digits = iter(text.zfill(pattern.count("0")))
        return "".join(next(digits) if mark == "0" else mark for mark in pattern)
    return text
