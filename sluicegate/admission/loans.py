"""A provider's side of tenant quotas: the slots that it has borrowed from the ledger.

The ledger's count for a provider is never below the truth. A slot is used only in the pass that
follows its loan, and a lower count is reported only when no loan is on its way.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice

from sluicegate.admission.messages import Borrow, Loan, Want

_CHANGES_AT_ONCE = 1000


@dataclass
class LoansState:
    version: int = 0
    borrow: Borrow | None = None
    """The request that the ledger has not answered yet."""
    changed: dict[str, None] = field(default_factory=dict)
    """Tenants that the ledger must hear about."""
    credit: dict[str, int] = field(default_factory=dict)


class Loans:
    def __init__(self, state: LoansState, provider: str, epoch: str, full: Iterable[str]) -> None:
        self.state = state
        self.full = set(full)
        """Tenants to pass over until the ledger says there is room."""
        self.silent = False
        """The ledger is late with its answer, so every tenant is passed over until it comes."""
        self.using: Counter[str] = Counter()
        self.weights: dict[str, float] = {}
        self._provider = provider
        self._epoch = epoch

    def is_full(self, tenant: str) -> bool:
        return tenant in self.full and tenant not in self.state.credit

    def blocks(self, tenant: str) -> bool:
        return self.silent or self.is_full(tenant)

    def upper_bound(self) -> dict[str, int]:
        """The most slots that each tenant may hold here. It names those that wait for room too."""
        state = self.state
        asked = {t: want.more for t, want in state.borrow.tenants.items()} if state.borrow else {}
        slots = self.using + Counter(state.credit) + Counter(asked)
        return dict.fromkeys(sorted(self.full), 0) | slots

    def reconsider(self, tenant: str) -> None:
        """Something may have made room for the tenant."""
        self.full.discard(tenant)
        self.state.changed[tenant] = None

    def spend(self, tenant: str) -> bool:
        credit = self.state.credit.pop(tenant, 0)
        if credit > 1:
            self.state.credit[tenant] = credit - 1
        return credit > 0

    def return_credit(self) -> None:
        for tenant in self.state.credit:
            self.reconsider(tenant)
        self.state.credit.clear()

    def ask(self, wanted: Mapping[str, int]) -> None:
        state = self.state
        names = dict.fromkeys((*wanted, *islice(state.changed, _CHANGES_AT_ONCE)))
        tenants = {t: Want(self.using.get(t, 0), wanted.get(t, 0)) for t in names}
        if tenants:
            state.version += 1
            state.borrow = Borrow(self._provider, self._epoch, state.version, tenants)
            state.changed = {t: None for t in state.changed if t not in tenants}

    def answered(self, version: int, loans: Mapping[str, Loan]) -> None:
        state = self.state
        if state.borrow is None or state.borrow.version != version:
            return
        for tenant, loan in loans.items():
            self.weights[tenant] = loan.weight
            if loan.slots:
                state.credit[tenant] = loan.slots
            # A change that overtook this answer may already have made room.
            if loan.slots < state.borrow.tenants[tenant].more and tenant not in state.changed:
                self.full.add(tenant)
        state.borrow = None
