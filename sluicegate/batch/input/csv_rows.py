"""The rows of a table as spreadsheets save it, whatever its separator and title."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice
from typing import NamedTuple

from sluicegate.batch.input.rows import MAX_ROW, KnownNames, Row, too_large
from sluicegate.model.errors import BadInput

_SEPARATORS = ",;\t|"
_HEAD_LINES = 30
_TOTALS = re.compile(r"((grand |sub)?totals?:?|合计|总计)\n[-\d.,\s]*", re.IGNORECASE)


class _Record(NamedTuple):
    line: int
    cells: list[str]
    after_blank: bool

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    def __str__(self) -> str:
        return f"line {self.line} ({', '.join(filter(None, self.cells))[:60]!r})"


def csv_rows(lines: Iterator[str], known: KnownNames, warn: Callable[[str], None]) -> Iterator[Row]:
    # The module's own limit is lower than ours, and is set for the whole process.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    head = list(islice(lines, _HEAD_LINES))
    layouts = [_Layout(head, separator, known) for separator in _SEPARATORS]
    layout = max(layouts, key=_Layout.fit)
    records = _records(chain(head, lines), layout.separator)
    for header in records:
        if header.line == layout.header_line:
            break
        warn(f"Skipping {header}, which is above the header.")
    else:
        return
    layout.check_certain(layouts)
    _check_header(header, known)
    for record in records:
        # Exports that were joined end to end repeat their header.
        if record.cells != header.cells:
            yield Row(f"line {record.line}", _fields(header, record, layout.separator))


def _records(lines: Iterable[str], separator: str) -> Iterator[_Record]:
    """Yield the records that are not blank."""
    start, size, after_blank = 1, 0, False

    def bounded() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > MAX_ROW:
                raise too_large(f"line {start}")
            yield line

    reader = csv.reader(bounded(), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if any(cells):
                yield _Record(start, cells, after_blank)
            start, size, after_blank = reader.line_num + 1, 0, not any(cells)
    except csv.Error as error:
        raise BadInput(
            f"line {start}: a quoted cell does not end where it should ({error});"
            ' close it with ", and write a quote inside it as ""'
        ) from None


class _Layout:
    """How the start of the file reads with one separator."""

    def __init__(self, head: list[str], separator: str, known: KnownNames) -> None:
        self.separator = separator
        self._known = known
        self._records: list[_Record] = []
        # Quotes may not parse with this separator, or the head may end inside them.
        with suppress(BadInput):
            self._records.extend(dropwhile(_is_remark, _records(head, separator)))
        self._index = self._find_header()

    @property
    def header_line(self) -> int | None:
        return self._records[self._index].line if self._records else None

    def fit(self) -> tuple[int, bool, float]:
        """Rank by known names, then by having columns, then by rows that match the header."""
        if not self._records:
            return -1, False, 0
        header = self._records[self._index]
        return self._names(header), header.filled > 1, self._agreement(self._index)

    def check_certain(self, layouts: list["_Layout"]) -> None:
        """Refuse to guess where another reading is as likely and would give other tasks."""
        first, header = self._records[0], self._records[self._index]
        rivals = [each.separator for each in layouts if each.fit() == self.fit()]
        if header.filled > 1 and len(rivals) > 1:
            raise BadInput(
                f"{header} may be separated by {rivals[0]!r} or by {rivals[1]!r};"
                " put its column names in quotes"
            )
        if self._names(header):
            return
        # With one column, or with nothing to set a title apart, a title looks like a header.
        if header.filled == 1:
            apart = (record for record in self._records[1:4] if record.after_blank)
            rival = next((record for record in apart if _naming(record) >= _naming(first)), None)
        else:
            bare = header is not first and len(first.cells) == 1 and not header.after_blank
            rival = header if bare else None
        if rival:
            raise BadInput(
                f"cannot tell whether the header is {first} or {rival}; delete any title and"
                f" blank rows above the data, and quote cells that hold {self.separator!r}"
            )

    def _find_header(self) -> int:
        records = self._records
        for index, record in enumerate(records):
            wider = all(above.filled < record.filled for above in records[:index])
            if self._names(record) and (wider or record.after_blank):
                return index
        # No name is known: take the first row that fills its columns and that the rest follow.
        for index, record in enumerate(records):
            if record.filled > 1 and self._agreement(index) == 1 and not self._outgrown(index):
                if all(above.filled < record.filled for above in records[:index]):
                    return index
                break
        return 0

    def _outgrown(self, index: int) -> bool:
        """Whether it is a padded title: the next row fills columns that it leaves empty."""
        below = self._records[index + 1 : index + 2]
        return any(record.filled > self._records[index].filled for record in below)

    def _names(self, record: _Record) -> int:
        return sum(cell in self._known for cell in record.cells)

    def _agreement(self, index: int) -> float:
        header, *below = self._records[index:]
        alike = sum(len(record.cells) == len(header.cells) for record in below)
        return alike / len(below) if below else float(index == 0)


def _is_remark(record: _Record) -> bool:
    return record.filled == 1 and record.cells[0].startswith(("# ", "sep="))


def _naming(record: _Record) -> tuple[bool, bool]:
    """Rank how much a cell looks like a column's name."""
    cell = record.cells[0]
    return "://" not in cell, cell.isidentifier() and cell.islower()


def _check_header(header: _Record, known: KnownNames) -> None:
    seen = set()
    for name in filter(None, header.cells):
        if "://" in name:
            raise BadInput(f"{header} is data; add a first row that names the columns")
        if "\0" in name:
            raise BadInput(f"{header} is not text; if the file is UTF-16, say so with --encoding")
        if known.spelling(name) in seen:
            raise BadInput(f"line {header.line}: two columns are named {name!r}; rename one")
        seen.add(known.spelling(name))


def _fields(header: _Record, record: _Record, separator: str) -> dict[str, str]:
    names, cells = header.cells, record.cells
    # A missing or a surplus cell may have moved the others into the wrong columns.
    if any(names[len(cells) :]) or any(cells[len(names) :]):
        raise BadInput(
            f"{record} has {len(cells)} cells, but the header on line {header.line} has"
            f" {len(names)}; give each column a cell, quote cells that hold {separator!r},"
            " and delete titles and notes"
        )
    if _TOTALS.fullmatch("\n".join(cells)):
        raise BadInput(f"{record} looks like a row of totals; delete it")
    for column, (name, cell) in enumerate(zip(names, cells, strict=False), 1):
        if cell and not name:
            raise BadInput(
                f"line {record.line}: {cell[:60]!r} is in column {column}, which has no name"
                f" on line {header.line}; name the column or delete it"
            )
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}
