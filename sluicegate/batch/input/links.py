"""A cell that shows words and links to a document: which of the two is sent."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from urllib.parse import unquote

from sluicegate.batch.input.rows import Cell, Unusable, fold

_LOCATION = re.compile(
    r"(.*url|(.*[._])?(uri|link|href|src|file|pdf|document|image|audio|video))s?"
)
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://|data:", re.IGNORECASE)
_FILE_URL = re.compile(r"^file:(///(?=[a-z]:|\\\\)|//(?=/))?", re.IGNORECASE)


class Links:
    """`declared` are the parameters that the handler says are URLs or files.

    Others are known by their names, unless they go into a `prompt`. Paths begin at `start`.
    """

    def __init__(self, declared: Collection[str], prompt: Collection[str], start: Path) -> None:
        self._declared = declared
        self._prompt = prompt
        self._start = start
        self.left_out: dict[str, None] = {}
        """The columns whose words were sent, and not their links."""

    def is_location(self, parameter: str) -> bool:
        named = parameter in self._declared or _LOCATION.fullmatch(fold(parameter))
        return bool(named) and parameter not in self._prompt

    def sent(self, parameter: str, column: str, cell: Cell) -> str:
        if cell.link is None or _URL.match(cell):
            return cell
        if not self.is_location(parameter):
            self.left_out[column] = None
            return cell
        # Unlike pathlib's, this never raises.
        if os.path.isfile(self._start / cell.replace("\\", "/")):  # noqa: PTH113
            return cell
        if not cell.link:
            why = "has a link whose target only a spreadsheet can work out; put the URL in a column"
            return Unusable.because(cell, why)
        return cell.link if _URL.match(cell.link) else unquote(_FILE_URL.sub("", cell.link))
