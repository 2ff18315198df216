"""The states to go on from when admission or the ledger has lost part of what it knew."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from sluicegate.admission import meters, tenant_budgets
from sluicegate.admission.controls import controls_of
from sluicegate.admission.cost import add_dated, decode
from sluicegate.admission.holders import charge_size
from sluicegate.admission.ledger import Ledger, LedgerState, Use
from sluicegate.admission.limits import InForce
from sluicegate.admission.loans import LoansState
from sluicegate.admission.messages import Borrow, Dated, Discard, Entry, Notice, Recall, Term, Want
from sluicegate.admission.payload import UNCORRECTED_BYTES
from sluicegate.admission.spending import Spending
from sluicegate.admission.state import AdmissionState, Charge, Holder
from sluicegate.model.budgets import Budget, Span
from sluicegate.model.usage import ZERO

_LIKELY_SPANS: tuple[Span, ...] = ("day", "month")


class Bought(NamedTuple):
    """A job, as its task's record has it."""

    provider: str
    at: float
    charge: Charge
    final: bool
    inherited: bool
    """An earlier life of the task bought it."""


@dataclass
class Census:
    """What the records of a provider's tasks and jobs show."""

    holders: dict[str, Holder] = field(default_factory=dict)
    sends: list[float] = field(default_factory=list)
    untimed_sends: int = 0

    def hold(self, grant: str, entry: Entry, *, job: bool, tenant: bool) -> None:
        """Count the slots of a grant. It counts as settled, so it cannot be renewed."""
        tenant = tenant and bool(entry.lane.tenant)
        if job or tenant:
            self.holders[grant] = Holder(0, entry, Term(0, 0), False, False, job, tenant)


@dataclass
class Corrections:
    """What a provider has yet to take off tenants' counts, as jobs use less than their estimates.

    A rebuilt ledger must count these amounts too, or it would be told to subtract them twice.
    """

    to_come: dict[str, Charge] = field(default_factory=dict)
    """By grant, the estimates that count as spent and have not been corrected."""
    unreported: dict[str, Dated] = field(default_factory=dict)

    @classmethod
    def of(cls, state: AdmissionState) -> Self:
        held = {g: h.charge for g, h in state.holders.items() if h.quarter and not h.reserved}
        corrections, borrow = cls(state.uncorrected | held), state.loans.borrow
        asked = {t: want.spent or {} for t, want in borrow.tenants.items()} if borrow else {}
        for tenant, dated in (*asked.items(), *state.loans.spent.items()):
            for quarter, amounts in dated.items():
                refunds = {unit: -amount for unit, amount in amounts.items() if amount < 0}
                add_dated(corrections.unreported, tenant, quarter, refunds)
        return corrections


def rebuilt_admission(old: AdmissionState, epoch: str, census: Census) -> AdmissionState:
    """Keep the settings and rate windows of `old`. Tasks tell who holds slots and who waits."""
    unreported = (holder.term.not_after for holder in old.holders.values() if holder.token)
    for at in sorted([*census.sends, *unreported]):
        old.sends.add(at)
    using = Counter(h.entry.lane.tenant for h in census.holders.values() if h.tenant)
    # A borrow from a new epoch replaces all that the ledger has counted for the provider.
    borrow = Borrow(old.provider, epoch, 1, {tenant: Want(n, 0) for tenant, n in using.items()})
    pages = sorted({stub.page for queue in old.backlog.queues for stub in queue.stubs} - {""})
    discards: dict[int, Notice] = {n: Discard(page) for n, page in enumerate(pages, 1)}
    return AdmissionState(
        old.provider,
        epoch,
        windows=old.windows,
        spending=old.spending,
        uncorrected=old.uncorrected,
        limits=old.limits,
        files=old.files,
        sends=old.sends,
        untimed_sends=census.untimed_sends,
        job_seconds=old.job_seconds,
        holders=census.holders,
        loans=LoansState(version=1, borrow=borrow),
        recall=Recall(),
        notices=len(discards),
        unacknowledged=discards,
        **controls_of(old),
    )


def recount_admission(old: AdmissionState, until: float, bought: Mapping[str, Bought]) -> None:
    """Add to a state what it does not count as spent. It has all that was done before `until`."""
    limits = InForce(old)
    windows = meters.Meters(old, limits)
    for holder in old.holders.values():
        if holder.token:
            windows.sent(holder.lane.account, holder.cost, holder.term.not_after)
    for grant, job in sorted(bought.items(), key=lambda pair: pair[1].at):
        held = old.holders.get(grant)
        if job.provider != old.provider:
            continue
        if job.at > until and not held:
            windows.sent(job.charge.account, decode(job.charge.cost), job.at)
        # A grant that the state made, and no longer holds, was spent when it was released. Its
        # number tells better than its time, which a submit in flight does not have yet.
        epoch, _, number = grant.rpartition("-")
        released = int(number) <= old.grants if epoch == old.epoch else job.at <= until
        if held.reserved if held else not released:
            old.spending.forget_before(job.charge.quarter)
            for name in dict.fromkeys(("", job.charge.account)):
                budgets, zone = limits.budgets(name), old.limits.timezone
                _recount(old.spending, name, budgets, zone, job, 0 if until else meters.MOST_COUNTS)
        if not job.final:
            old.uncorrected[grant] = job.charge
    size = sum(map(charge_size, old.uncorrected.values()))
    while size > UNCORRECTED_BYTES:
        size -= charge_size(old.uncorrected.pop(next(iter(old.uncorrected))))


def recount_ledger(
    old: LedgerState,
    until: float,
    bought: Mapping[str, Bought],
    reserved: dict[str, dict[str, Dated]],
    reserving: Collection[str],
    corrections: Collection[Corrections],
) -> None:
    """As `recount_admission`. The providers will report the grants that are still `reserving`."""
    ledger, spare = Ledger(old), 0 if until else tenant_budgets.MOST_COUNTS
    for books in (_unreported(old, until, bought), *(each.unreported for each in corrections)):
        for tenant, dated in books.items():
            old.budgets.spend(tenant, ledger.terms(tenant), dated)
    estimates = {grant: charge for each in corrections for grant, charge in each.to_come.items()}
    old.budgets.reserved, old.budgets.short = reserved, {}
    for grant, job in sorted(bought.items(), key=lambda pair: pair[1].at):
        old.budgets.spending.forget_before(job.charge.quarter)
        counted = job.inherited and job.at < until
        if (tenant := job.charge.tenant) and grant not in reserving and not counted:
            terms, owed = (
                ledger.terms(tenant),
                job._replace(charge=estimates.get(grant, job.charge)),
            )
            _recount(old.budgets.spending, tenant, terms.budget or (), terms.timezone, owed, spare)


def _unreported(old: LedgerState, until: float, bought: Mapping[str, Bought]) -> dict[str, Dated]:
    """The reservations that no job in `bought` explains.

    Their tasks may have closed before `until`, with the report of their spending still to come.
    """
    left: dict[str, Dated] = {}
    for tenants in old.budgets.reserved.values():
        for tenant, dated in tenants.items():
            for quarter, amounts in dated.items():
                add_dated(left, tenant, quarter, amounts)
    for job in bought.values():
        if job.charge.tenant in left and job.at <= until and not job.inherited:
            add_dated(left, job.charge.tenant, job.charge.quarter, decode(job.charge.cost), -1)
    return {
        tenant: {q: {u: n for u, n in amounts.items() if n > 0} for q, amounts in dated.items()}
        for tenant, dated in left.items()
    }


def _recount(
    spending: Spending,
    name: str,
    budgets: tuple[Budget, ...],
    timezone: str | None,
    job: Bought,
    spare: int,
) -> None:
    """Budgets that were set at run time may be lost, and must not be fresh when they are set again.

    So up to half of `spare` counts are kept for budgets that are not in force.
    """
    cost = decode(job.charge.cost)
    likely = [Budget(ZERO, span, unit) for span in _LIKELY_SPANS for unit in cost]
    kept = likely if spending.counts < spare // 2 else []
    spending.add(name, [*budgets, *kept], timezone, job.charge.quarter, cost)


def rebuilt_ledger(old: LedgerState, borrowed: Mapping[str, Mapping[str, int]]) -> LedgerState:
    """Keep the settings of `old`, and count the most that each provider may have borrowed.

    Each provider is then offered room for these tenants, and answers with its exact use.
    """
    tenants: dict[str, Use] = {}
    offers = [(p, t) for p, slots in borrowed.items() for t in slots]
    for provider, tenant in offers:
        tenants.setdefault(tenant, Use()).held[provider] = borrowed[provider][tenant]
    unacknowledged = dict(enumerate(offers, 1))
    return replace(
        old,
        tenants=tenants,
        exchanges={},
        offers=len(unacknowledged),
        unacknowledged=unacknowledged,
        providers=sorted({*old.providers, *borrowed}),
    )
