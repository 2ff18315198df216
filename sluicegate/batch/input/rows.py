"""What the readers of task files have in common."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from sluicegate.model.errors import BadInput

# Room for parameters of the largest size, their escapes, and columns that only pass through.
MAX_ROW = 2**20


class Row(NamedTuple):
    place: str
    """Where the user finds it, such as "line 7"."""
    fields: dict[str, Any]


def too_large(place: str) -> BadInput:
    return BadInput(
        f"{place}: the row is over the limit of {MAX_ROW:,} characters;"
        " upload the data and pass its URL"
    )


class KnownNames:
    """Field names that are recognised in another case, or with spaces for underscores."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = list(names)
        self._folded = {_fold(name): name for name in reversed(self._exact)}

    def __contains__(self, name: str) -> bool:
        return _fold(name) in self._folded

    def spelling(self, name: str) -> str:
        return name if name in self._exact else self._folded.get(_fold(name), name)


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())
