"""The records of a table that was saved as text, whatever its separator."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from sluicegate.batch.input.rows import MAX_ROW, Hints, Rows, too_large
from sluicegate.batch.input.table import HEAD, Head, Record, table_rows
from sluicegate.model.errors import BadInput

_SEPARATORS = ",;\t|"
_QUOTED_WORD = re.compile(r'(^|\t) *"[^"\t]*" *[^\s"]')


def csv_rows(lines: Iterator[str], hints: Hints) -> Rows:
    # The module's own limit is lower than ours, and is set for the whole process.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    start = list(islice(lines, HEAD))
    heads = {each: _readable(start, each) for each in hints.separator or _SEPARATORS}
    separator, wide = _choose(heads, hints)
    rows = table_rows(_records(chain(start, lines), separator), hints)
    return Rows(rows, separator=separator if wide else None)


def _choose(heads: dict[str, list[Record]], hints: Hints) -> tuple[str, bool]:
    """Return the separator that reads the start best, and whether it gives several columns."""
    if (names := hints.names) is not None:
        fitting = {s: sum(len(r.cells) == len(names) for r in rows) for s, rows in heads.items()}
        best, *rivals = _greatest(fitting)
        wide, first = len(names) > 1, heads[best][0] if fitting[best] else None
    else:
        starts = {separator: Head(records, hints.known) for separator, records in heads.items()}
        best, *rivals = _greatest({separator: head.fit for separator, head in starts.items()})
        wide, first = starts[best].fit[1], starts[best].header
    if wide and rivals and first:
        raise BadInput(
            f"{first} may be separated by {best!r} or by {rivals[0]!r}; say which with --separator"
        )
    return best, wide


def _greatest(scores: dict[str, Any]) -> list[str]:
    return [separator for separator, score in scores.items() if score == max(scores.values())]


def _readable(lines: list[str], separator: str) -> list[Record]:
    """Quotes may not parse with this separator, or the lines may end inside them."""
    records: list[Record] = []
    with suppress(BadInput):
        records.extend(_records(lines, separator))
    return records


def _records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    start, size, after_blank, last = 1, 0, False, ""

    def bounded() -> Iterator[str]:
        nonlocal size, last
        for last in lines:
            size += len(last)
            if size > MAX_ROW:
                raise too_large(f"line {start}")
            yield last

    reader = csv.reader(bounded(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        try:
            raw = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Many programs write tabs with no quoting at all, so a quote there may be only text.
            if not (separator == "\t" and reader.line_num == start and _QUOTED_WORD.search(last)):
                raise BadInput(
                    f"line {start}: a quoted cell does not end where it should ({error});"
                    ' close it with ", and write a quote inside it as ""'
                ) from None
            raw = last.split("\t")
        cells = list(map(str.strip, raw))
        if filled := any(cells):
            yield Record(f"line {start}", cells, after_blank)
        start, size, after_blank = reader.line_num + 1, 0, not filled
