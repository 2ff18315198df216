"""The states to go on from when admission or the ledger has lost part of what it knew."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from sluicegate.admission.controls import controls_of
from sluicegate.admission.ledger import LedgerState, Use
from sluicegate.admission.loans import LoansState
from sluicegate.admission.messages import Borrow, Discard, Entry, Notice, Recall, Term, Want
from sluicegate.admission.state import AdmissionState, Holder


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
