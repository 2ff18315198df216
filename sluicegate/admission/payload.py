"""Keeping admission's carried state within Temporal's payload limit of 2 MiB.

Holders, charges, unsent notices, the backlog, the meters and the stops each have a share of it.
"""

from collections import Counter

from sluicegate.admission.backlog import SPARE_BYTES, Backlog, size_of
from sluicegate.admission.messages import Discard, Entry, Grant, Lane, Notice, Refusal
from sluicegate.admission.state import AdmissionState, Filing, Holder

_HOLDERS_BYTES = 500_000
_MOST_BORROWED = 400_000
"""What holders may take of the backlog's share, while that has room."""
_FILED_BYTES = 10
UNCORRECTED_BYTES = 60_000
"""About a thousand charges. An older one can no longer be corrected, and its estimate stands."""
_NOTICES_BYTES = 100_000
_TENANT_BYTES = 60
"""For the amounts that go with a tenant's name."""


class HoldersRoom:
    """The holders' share. When they are many, the tickets of settled ones go to pages.

    Admission needs a ticket only until its submit has settled. The audit needs it for good.
    """

    def __init__(self, state: AdmissionState, backlog: Backlog) -> None:
        self._state, self._backlog = state, backlog
        self._size = self._unfiled = 0
        self._kinds: Counter[tuple[Lane, str]] = Counter()
        """Filed holders by lane and cost, which are stored once for all that share them."""
        self._on_page: Counter[str] = Counter()

    def is_free(self, *, spare: bool) -> bool:
        more = 2 * SPARE_BYTES if spare else 0
        beyond = self._size - _HOLDERS_BYTES - more
        return beyond < 0 or (beyond < _MOST_BORROWED and self._backlog.free + more > 0)

    def count(self, holder: Holder, sign: int) -> None:
        if holder.page:
            kind = holder.lane, holder.entry.ticket.cost
            self._kinds[kind] += sign
            self._on_page[holder.page] += sign
            first = self._kinds[kind] == (sign > 0)
            size = _FILED_BYTES + (size_of(kind[0]) + len(kind[1]) if first else 0)
        else:
            size = grant_size(holder.entry) + len(holder.account.encode())
            self._unfiled += sign * size
        self._size += sign * size
        self._backlog.lent = max(0, self._size - _HOLDERS_BYTES)

    def wrote(self, page: str) -> None:
        """Its holders may all have ended meanwhile."""
        self._on_page[page] += 0

    def plan(self) -> list[str]:
        """Order a filing if one is due, and return the pages that no holder needs any more."""
        state, most = self._state, self._backlog.sizes.running
        if self._unfiled > most and state.filing is None:
            grants, size = [], 0
            for grant, holder in state.holders.items():
                if not (holder.page or holder.attempt) and size < most:
                    grants.append(grant)
                    size += grant_size(holder.entry)
            if size > most // 10:
                state.filings += 1
                state.filing = Filing(f"{state.epoch}-holders-{state.filings}", grants)
        empty = [page for page, holders in self._on_page.items() if not holders]
        for page in empty:
            del self._on_page[page]
        return empty


def notices_fit(state: AdmissionState) -> bool:
    """Whether what waits to be sent is within its share. If not, it will be once it has left.

    Notices cannot be dropped instead: a task whose refusal was lost would wait for ever.
    """
    loans = state.loans
    tenants = (*loans.changed, *loans.credit, *(loans.borrow.tenants if loans.borrow else ()))
    notices = sum(map(_notice_size, state.unacknowledged.values()))
    names = sum(len(tenant.encode()) + _TENANT_BYTES for tenant in tenants)
    return notices + names <= _NOTICES_BYTES and state.journal.is_small


def grant_size(entry: Entry) -> int:
    return size_of(entry.lane) + size_of(entry.ticket) + 15


def _notice_size(notice: Notice) -> int:
    match notice:
        case Grant():
            return grant_size(notice.entry) + len(notice.account.encode())
        case Refusal():
            return size_of(notice.ticket) + len(notice.reason.encode())
        case Discard():
            return len(notice.page)
