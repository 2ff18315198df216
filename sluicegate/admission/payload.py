"""Keeping admission's carried state within Temporal's payload limit of 2 MiB.

Holders, charges, unsent notices, the backlog, the meters and the stops each have a share of it.
"""

from sluicegate.admission.backlog import size_of
from sluicegate.admission.messages import Discard, Entry, Grant, Notice, Refusal
from sluicegate.admission.state import AdmissionState

HOLDERS_BYTES = 500_000
UNCORRECTED_BYTES = 60_000
"""About a thousand charges. An older one can no longer be corrected, and its estimate stands."""
_NOTICES_BYTES = 100_000
_TENANT_BYTES = 60
"""For the amounts that go with a tenant's name."""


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
