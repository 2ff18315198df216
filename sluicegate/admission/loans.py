"""A provider's side of tenants' quotas and budgets: what it has borrowed from the ledger.

The ledger's count for a provider is never below the truth. A slot is used only in the pass that
follows its loan, and a lower count is reported only when no loan is on its way.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice

from sluicegate.admission.cost import Cost, add, add_dated, copy_of, covered, slots_for
from sluicegate.admission.messages import Allowance, Borrow, Dated, Loan, Want
from sluicegate.model.usage import ZERO, Amount, total

_CHANGES_AT_ONCE = 1000
_MOST_CHECKS = 200
"""More would swell the state while the ledger is silent. The rest are checked at their turns."""


@dataclass
class LoansState:
    version: int = 0
    borrow: Borrow | None = None
    """The request that the ledger has not answered yet."""
    changed: dict[str, None] = field(default_factory=dict)
    """Tenants that the ledger must hear about."""
    credit: dict[str, int] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    """Those other than 1 that came with the credit, which the next run may be the one to use."""
    allowances: dict[str, Allowance] = field(default_factory=dict)
    lent: dict[str, dict[str, Amount]] = field(default_factory=dict)
    """The amounts that came with the credit."""
    spent: dict[str, Dated] = field(default_factory=dict)
    """What the ledger has yet to hear of."""
    quotas: dict[str, int] = field(default_factory=dict)
    """Of the tenants that have jobs which have outlived their tasks."""


class Loans:
    def __init__(self, state: LoansState, provider: str, epoch: str, full: Iterable[str]) -> None:
        self.state = state
        self.full = set(full)
        """Tenants to pass over until the ledger says there is room."""
        self.silent = False
        """The ledger is late with its answer, so every tenant is passed over until it comes."""
        self.using: Counter[str] = Counter()
        self.jobs: Counter[str] = Counter()
        """Each tenant's job slots."""
        self.outlived: Counter[str] = Counter()
        """Those of them whose tasks have ended, and so hold none of the quota."""
        self.weights = dict(state.weights)
        self.last_quotas: dict[str, int] = {}
        """Of the tenants in the ledger's answers to this run."""
        self.unlent = 0
        """How many tasks that need no loan were chosen together with those that have credit now."""
        self._asked_unlent = 0
        self._reserved: dict[str, Dated] = {}
        self._provider = provider
        self._epoch = epoch

    def is_full(self, tenant: str) -> bool:
        return tenant in self.full and tenant not in self.state.credit

    def has_its_share(self, tenant: str) -> bool:
        """Whether the tenant's jobs here, with those that outlived their tasks, fill its quota."""
        quota = self.state.quotas.get(tenant)
        return quota is not None and self.jobs[tenant] >= quota

    def count_job(self, tenant: str, jobs: int, outlived: int) -> None:
        self.jobs[tenant] += jobs
        self.outlived[tenant] += outlived

    def forget_share(self, tenant: str) -> None:
        """Once no job of the tenant's outlives its task, the ledger's count is enough."""
        if not self.outlived[tenant]:
            self.state.quotas.pop(tenant, None)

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

    def most_reserved(self) -> dict[str, Dated]:
        """As `upper_bound`, for amounts."""
        most = deepcopy(self._reserved)
        for tenant, want in self.state.borrow.tenants.items() if self.state.borrow else ():
            add_dated(most, tenant, want.quarter, total(want.costs))
        return most

    def check(self, tenant: str) -> None:
        """Learn soon what the tenant's budgets allow, though it may not be the tenant's turn."""
        borrow = self.state.borrow
        asked = tenant in self.full or (borrow and tenant in borrow.tenants)
        if not asked and len(self.state.changed) < _MOST_CHECKS:
            self.state.changed[tenant] = None

    def reserve(self, tenant: str, quarter: int, cost: Cost, sign: int) -> None:
        add_dated(self._reserved, tenant, quarter, cost, sign)

    def report(self, tenant: str, quarter: int, spent: Cost) -> None:
        add_dated(self.state.spent, tenant, quarter, spent)

    def spend(self, tenant: str, quarter: int, cost: Cost) -> bool:
        """Use as much of the credit and the amounts as a grant takes."""
        if self.state.credit.get(tenant, 0) < slots_for(cost):
            return False
        lent = self.state.lent.get(tenant, {})
        if cost and (allowance := self.state.allowances.get(tenant)):
            counted = allowance.room.keys() & cost.keys()
            if quarter != allowance.quarter or any(cost[u] > lent.get(u, ZERO) for u in counted):
                return False
        add(lent, cost, -1)
        if credit := self.state.credit.pop(tenant) - slots_for(cost):
            self.state.credit[tenant] = credit
        return True

    def return_credit(self) -> list[str]:
        """Return the tenants whose loans were not used exactly."""
        state = self.state
        tenants = [*state.credit, *(tenant for tenant, left in state.lent.items() if left)]
        state.credit, state.weights, state.allowances, state.lent = {}, {}, {}, {}
        self.unlent = 0
        return tenants

    def ask(self, wanted: Mapping[str, Sequence[Cost]], quarter: int, unlent: int) -> None:
        state, self._asked_unlent = self.state, unlent
        tenants = {}
        for tenant in dict.fromkeys((*wanted, *islice(state.changed, _CHANGES_AT_ONCE))):
            costs = tuple(map(dict, wanted.get(tenant, ())))
            reserved, spent = (
                copy_of(self._reserved.get(tenant, {})) or None,
                state.spent.pop(tenant, None),
            )
            using, more = self.using.get(tenant, 0), sum(map(slots_for, costs))
            tenants[tenant] = Want(
                using, more, quarter, costs, reserved, spent, self.outlived[tenant] > 0
            )
        if tenants:
            state.version += 1
            state.borrow = Borrow(self._provider, self._epoch, state.version, tenants)
            state.changed = {t: None for t in state.changed if t not in tenants}

    def answered(self, version: int, loans: Mapping[str, Loan]) -> None:
        state = self.state
        if state.borrow is None or state.borrow.version != version:
            return
        for tenant, (slots, weight, allowance, quota) in loans.items():
            want = state.borrow.tenants[tenant]
            self.weights[tenant] = weight
            state.quotas.pop(tenant, None)
            self.last_quotas.pop(tenant, None)
            if quota is not None:
                self.last_quotas[tenant] = quota
            if quota is not None and self.outlived[tenant]:
                state.quotas[tenant] = quota
            if slots:
                state.credit[tenant] = slots
            if slots and weight != 1:
                state.weights[tenant] = weight
            if slots and want.costs:
                add(state.lent.setdefault(tenant, {}), total(covered(want.costs, slots)))
            # A change that overtook this answer may already have made room.
            current = tenant not in state.changed
            if allowance:
                state.allowances[tenant] = allowance._replace(short=allowance.short and current)
            if slots < (allowance.fitting if allowance else want.more) and current:
                self.full.add(tenant)
        state.borrow, self.unlent = None, self._asked_unlent
