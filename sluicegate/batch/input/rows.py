"""What the readers of task files have in common."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sluicegate.model.errors import BadInput

# Room for parameters of the largest size, their escapes, and columns that only pass through.
MAX_ROW = 2**20


class Row(NamedTuple):
    place: str
    """Where the user finds it, such as "line 7"."""
    fields: dict[str, Any]
    skipped: str | None = None
    """Why it is not to be sent, whatever it holds."""


class Cell(str):
    """A cell's text, with what else a workbook knows of it."""

    value: Any = None
    """The number, date, time, duration or bool that the text stands for."""
    number_format = "General"
    link: str | None = None
    """The target of its hyperlink. It is empty if a formula hides it."""


class Unusable(Cell):
    """A value that may pass through to the output, but must not be sent."""

    why: str

    @classmethod
    def because(cls, text: str, why: str) -> "Unusable":
        cell = cls(text)
        cell.why = why
        return cell


class Unnamed(str):
    """Stands for the name of a column that has none of its own, and that only passes through."""


class Rows(NamedTuple):
    rows: Iterator[Row]
    table: bool = True
    """Its values are cells: all text, and empty where there is no value."""
    separator: str | None = None
    """That of a text file with several columns."""


class KnownNames:
    """Field names that are recognised in another case, or with spaces for underscores."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = list(names)
        self._folded = {fold(name): name for name in reversed(self._exact)}

    def __contains__(self, name: str) -> bool:
        return fold(name) in self._folded

    def spelling(self, name: str) -> str:
        return name if name in self._exact else self._folded.get(fold(name), name)


@dataclass(frozen=True)
class Hints:
    """What a reader is told about a file, and where it reports what it leaves out."""

    known: KnownNames
    used: Callable[[tuple[str, ...]], Collection[str]]
    """Of these columns, those that go into a task. What the others hold refuses no file."""
    warn: Callable[[str], None]
    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    names: Sequence[str] | None = None
    """The columns of a table that has no header."""
    chosen: bool = False
    """The user has named the columns to use, so no other needs a name."""
    header_accepted: bool = False
    """Rows have been paid for under this header, however much it looks like data."""
    include_hidden: bool = False


def too_large(place: str) -> BadInput:
    return BadInput(
        f"{place}: the row is over the limit of {MAX_ROW:,} characters;"
        " put the data in a file of its own, and pass its path or URL"
    )


def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())
