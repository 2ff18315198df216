"""Pages: the sorted, immutable pieces in which a long backlog is kept outside admission."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from sluicegate.admission.messages import Entry, Lane, Ticket


class Stub(NamedTuple):
    """Stands in a lane for its tickets on one page."""

    first: Ticket
    page: str
    tickets: int


@dataclass(frozen=True)
class Rewrite:
    """An order to replace a page. Admission has one in flight at a time."""

    name: str
    """Unique. The new pages are named after it, so carrying it out twice changes nothing."""
    page: str | None
    add: list[Entry]
    drop: list[Entry]
    pull: list[tuple[Lane, int]]
    page_size: int


@dataclass(frozen=True)
class Rewritten:
    name: str
    pulled: list[Entry]
    stubs: list[tuple[Lane, Stub]]
    lost: bool = False
    """The old page had been deleted, so its tickets are in no line."""


def rewrite(order: Rewrite, old: Iterable[Entry]) -> tuple[Rewritten, dict[str, list[Entry]]]:
    """Return the answer to `order`, and the pages to store before giving it."""
    wanted = dict(order.pull)
    pulled: list[Entry] = []
    kept: list[Entry] = []
    for lane, group in groupby(sorted({*old, *order.add} - {*order.drop}), itemgetter(0)):
        entries, front = list(group), wanted.get(lane, 0)
        pulled += entries[:front]
        kept += entries[front:]

    count = -(-len(kept) // order.page_size)
    pages = {
        f"{order.name}.{n}": kept[n * len(kept) // count : (n + 1) * len(kept) // count]
        for n in range(count)
    }
    stubs = []
    for page, entries in pages.items():
        for lane, group in groupby(entries, itemgetter(0)):
            run = list(group)
            stubs.append((lane, Stub(run[0].ticket, page, len(run))))
    return Rewritten(order.name, pulled, stubs), pages
