"""The rows of a table, in text or in a workbook. Whatever may be misread is refused."""

import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, dropwhile, islice, pairwise, takewhile, zip_longest
from operator import not_
from typing import NamedTuple

from sluicegate.batch.input.rows import Hints, KnownNames, Row, Unnamed, Unusable
from sluicegate.model.errors import BadInput

HEAD = 30
"""The header is looked for in this many lines."""

_FOOT = 3
"""A footer has at most this many lines."""

_TOTAL = re.compile(
    r"((grand |sub-?|sous-)?total[se]?( général| general)?|totaal|итого|合计|总计|合計) ?:?",
    re.IGNORECASE,
)
_SUM = re.compile(r"(sum(m[ea])?|somme|gesamt) ?:?", re.IGNORECASE)
"""Ordinary words too, so they label a total only in the last row, and beside a number."""
_AMOUNT = re.compile(r"[-\d.,\s]*")
_UNIT = re.compile(r"[-=:\u2013\u2014]*|\([^\d()]{1,8}\)|\[[^\d\[\]\"]{1,8}\]")
_DOCUMENT = re.compile(r"\w+://.*|.*\.(pdf|png|jpe?g|tiff?|webp|docx?|mp[34]|wav)", re.IGNORECASE)
_DATA = re.compile(rf".*://.*|{_DOCUMENT.pattern}|[-+\d.,]+", re.IGNORECASE)
_FILE = re.compile(r".*\.[A-Za-z]\w{1,4}|data:.*|[\w.-]+\.[A-Za-z]+/\S*")
_HIDDEN = "it is hidden or filtered out; --include-hidden sends such rows"
_NO_HEADER = "add a first row that names the columns, or pass --no-header --columns NAME,..."


class Record(NamedTuple):
    """A line of the table that is not blank."""

    place: str
    cells: list[str]
    after_blank: bool
    sums: Sequence[int] = ()
    """The columns where it has a formula that adds up the cells above."""
    hidden: bool = False

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    def fills(self, columns: Collection[int]) -> bool:
        return any(cell and column in columns for column, cell in enumerate(self.cells))

    def __str__(self) -> str:
        return f"{self.place} ({', '.join(filter(None, self.cells))[:60]!r})"


def table_rows(records: Iterator[Record], hints: Hints, *, ragged: bool = False) -> Iterator[Row]:
    """A workbook is `ragged`: its rows end with their last value, and no cell can have moved."""
    head = list(islice(records, HEAD))
    if hints.names is not None:
        header = Record("--columns", list(hints.names), False)
    elif found := Head(head, hints.known, ragged=ragged).confirmed():
        header = found
        *titles, _ = head[: head.index(header) + 1]
        for title in titles:
            hints.warn(f"Skipping {title}, which is above the header.")
        del head[: len(titles) + 1]
        _check_names(header, head, hints)
    else:
        return
    names, used = _columns(header, hints)
    if head and hints.names is None:
        _refuse_units(head[0], used)
    regular = all(names)
    # The label of a total stands in the first named column or before it, and never in the last.
    labels = min(len(list(takewhile(not_, names))) + 1, len(names) - 1)
    tail: deque[Record] = deque(maxlen=_FOOT)
    # Exports that were joined end to end repeat their header. In one column, it may be a value.
    body = (each for each in chain(head, records) if each.cells != header.cells or len(names) == 1)
    for record, following in pairwise(chain(body, [None])):
        assert record
        tail.append(record)
        cells = record.cells
        skipped = "it repeats the header" if hints.names is None and cells == header.cells else None
        totals = _label_of_totals(cells, labels, _TOTAL)
        if not hints.header_accepted:
            # A sum beside a whole row in the middle belongs to a summary next to the table.
            is_whole = following and all(record.fills([column]) for column in used)
            totals += [column for column in record.sums if column in used or not is_whole]
            if following is None and record.filled > 1:
                totals += _label_of_totals(cells, labels, _SUM)
        # A name that is merged over two rows comes again in the second.
        if ragged and head and record is head[0] and (again := _repeated(header.cells, cells)):
            if not used.isdisjoint(again):
                raise BadInput(f"the header seems to go on in {record}; give it one row")
            skipped = "it looks like a second row of the header"
        if record.hidden and not hints.include_hidden:
            skipped = _HIDDEN
        elif totals:
            skipped = "it looks like a row of totals"
            if not used.isdisjoint(totals):
                raise BadInput(
                    f"{record} looks like a row of totals; delete it, or use JSON if it is a task"
                )
        if regular and len(cells) == len(names):
            yield Row(record.place, dict(zip(names, cells, strict=True)), skipped)
        else:
            yield Row(record.place, _irregular(header, names, record, hints, ragged), skipped)
    if tail and not (hints.header_accepted or skipped):
        _refuse_footer([each for each in head if each.cells != header.cells], list(tail), used)


def _columns(header: Record, hints: Hints) -> tuple[list[str], set[int]]:
    """Return a name of its own for each column that has one, and the columns that are used."""
    names = list(header.cells)
    first: dict[str, str] = {}
    for name in filter(None, names):
        first.setdefault(hints.known.spelling(name), name)
    used = hints.used(tuple(first.values()))
    for column, name in enumerate(header.cells):
        if name and ((same := first[hints.known.spelling(name)]) != name or name in names[:column]):
            if same in used:
                raise BadInput(f"{header.place}: two columns are named {name!r}; rename one")
            names[column] = Unnamed(f"{name} (column {column + 1})")
    return names, {column for column, name in enumerate(names) if name in used}


def _refuse_units(first: Record, used: Collection[int]) -> None:
    if all(map(_UNIT.fullmatch, first.cells)) and first.fills(used):
        raise BadInput(f"{first} looks like units or a rule under the header; delete it")


class Head:
    """The start of a table, and which of its records is the header."""

    def __init__(self, records: Sequence[Record], known: KnownNames, *, ragged: bool = False):
        self._records = list(dropwhile(_is_remark, records))
        self._known = known
        self._ragged = ragged
        self._index = self._find_header()

    @property
    def header(self) -> Record | None:
        return self._records[self._index] if self._records else None

    @property
    def fit(self) -> tuple[int, bool, float, int]:
        """Rank readings: by known names, several columns, matching rows, and fewest titles."""
        if not self.header:
            return -1, False, 0, 0
        wide = _width(self.header) > 1
        return self._names(self.header), wide, self._agreement(self._index), -self._index

    def confirmed(self) -> Record | None:
        """Return the header, unless another record is as likely to be it."""
        if not (header := self.header) or self._names(header):
            return header
        first = self._records[0]
        # With one column, or with nothing to set a title apart, a title looks like a header.
        if _width(header) == 1:
            apart = (record for record in self._records[1:4] if record.after_blank)
            rival = next((record for record in apart if _naming(record) >= _naming(first)), None)
        else:
            bare = len(first.cells) == 1 and not header.after_blank
            unsure = bare and (not self._ragged or _naming(first) == (True, True))
            rival = header if unsure and header is not first else None
        if rival:
            raise BadInput(
                f"cannot tell whether the header is {first} or {rival}; name the columns to send"
                " with --columns, or delete any title, and quote cells that hold the separator"
            )
        return header

    def _find_header(self) -> int:
        records, widest, found = self._records, 0, None
        for index, record in enumerate(records):
            wider = record.filled > widest
            if found is None:
                if self._names(record) and (wider or record.after_blank):
                    found = index
            # A title may have a known name too, as "Account: Acme" does.
            elif (
                wider and record.after_blank and self._names(record) >= self._names(records[found])
            ):
                found = index
            widest = max(widest, record.filled)
        if found is not None:
            return found
        # No name is known: take the first record that is the widest so far and fits those below.
        widest = 1
        for index, record in enumerate(records):
            outgrown = any(_width(row) > _width(record) for row in records[index + 1 : index + 2])
            if _width(record) > 1 and self._agreement(index) == 1 and not outgrown:
                return index if _width(record) > widest else 0
            widest = max(widest, _width(record))
        return 0

    def _names(self, record: Record) -> int:
        return sum(cell in self._known for cell in record.cells)

    def _agreement(self, index: int) -> float:
        header, *below = self._records[index:]
        alike = sum(self._ragged or len(record.cells) == len(header.cells) for record in below)
        return alike / len(below) if below else float(index == 0)


def _width(record: Record) -> int:
    """The filled cells, with a first one that is empty, as it is above pandas' row numbers."""
    return record.filled + (not record.cells[0] and all(record.cells[1:]))


def _repeated(names: list[str], cells: list[str]) -> list[int]:
    pairs = enumerate(zip(names, cells, strict=False))
    return [column for column, (name, cell) in pairs if name and cell == name]


def _label_of_totals(cells: list[str], labels: int, label: re.Pattern[str]) -> list[int]:
    """The column of such a label, if there is one and only amounts follow it."""
    for column, cell in enumerate(cells[:labels]):
        if label.fullmatch(cell):
            amounts = (type(c) is Unusable or _AMOUNT.fullmatch(c) for c in cells[column + 1 :])
            return [column] if all(amounts) else []
    return []


def _refuse_footer(head: list[Record], tail: list[Record], used: Collection[int]) -> None:
    """Refuse last lines that are unlike the table's first rows, if they would be sent."""
    gap = next((index for index, record in enumerate(tail) if record.after_blank), None)
    foot = tail[-1:] if gap is None else tail[gap:]
    above, last = [record for record in head if record not in foot], tail[-1]
    column, text = next((column, cell) for column, cell in enumerate(last.cells) if cell)
    sent = any(record.fills(used) for record in foot)
    if not (above and sent) or _DATA.fullmatch(text) or _FILE.fullmatch(text):
        return
    over = ("".join(record.cells[column : column + 1]) for record in above)
    if (
        column in used
        and all(map(_DOCUMENT.fullmatch, over))
        and not any(map(_DOCUMENT.fullmatch, last.cells))
    ):
        raise BadInput(
            f"{last} looks like a footer, since it has no URL or file; delete it, or move it up"
            " if it is a task"
        )
    apart = gap is not None and not any(record.after_blank for record in above[1:])
    if apart and last.filled < max(2, min(record.filled for record in above)):
        raise BadInput(f"{foot[0]} looks like a footer; delete it, or else the blank row above it")


def _is_remark(record: Record) -> bool:
    return record.filled == 1 and record.cells[0].startswith(("# ", "sep="))


def _naming(record: Record) -> tuple[bool, bool]:
    """Rank how much a cell looks like a column's name."""
    cell = record.cells[0]
    return "://" not in cell, cell.isidentifier() and cell.islower()


def _check_names(header: Record, below: list[Record], hints: Hints) -> None:
    names = list(filter(None, header.cells))
    for name in names:
        if "\0" in name:
            raise BadInput(f"{header} is not text; if the file is UTF-16, say so with --encoding")
    if hints.header_accepted or any(name in hints.known for name in names):
        return
    for column, name in enumerate(header.cells):
        cells = [record.cells[column] for record in below if column < len(record.cells)]
        # A sentence above sentences is a row. Among other columns, a name may have three words.
        words = 2 if len(names) == 1 else 4
        sentences = _words(name) >= words and any(_words(cell) >= 2 for cell in cells or [name])
        if sentences or _DATA.fullmatch(name):
            raise BadInput(
                f"{header} looks like data; {_NO_HEADER}. If it is the header, name the columns"
                " to send with --columns"
            )
    if not hints.chosen:
        hints.warn(f"Taking {header} for the header.")


def _words(text: str) -> int:
    """Chinese and Japanese have no spaces, so six of their characters count as one more word."""
    return len(text.split()) + sum(char > "\u2e80" for char in text) // 6


def _irregular(
    header: Record, names: list[str], record: Record, hints: Hints, ragged: bool
) -> dict[str, str]:
    cells = record.cells
    # In text, a missing or a surplus cell may have moved the others into the wrong columns.
    if not ragged and (any(names[len(cells) :]) or any(cells[len(names) :])):
        raise BadInput(
            f"{record} has {len(cells)} cells, but the header ({header.place}) has {len(names)};"
            " give each column a cell, quote cells that hold the separator, and delete titles"
            " and notes"
        )
    fields: dict[str, str] = {}
    for column, (name, cell) in enumerate(zip_longest(names, cells, fillvalue=""), 1):
        if name:
            fields[name] = cell
        elif cell and (hints.chosen or (column == 1 and cell.isdecimal())):
            fields[Unnamed(f"column {column}")] = cell
        elif cell:
            raise BadInput(
                f"{record.place}: {cell[:60]!r} is in column {column}, which has no name"
                f" on {header.place}; name the column, delete it, or choose others with --columns"
            )
    return fields
