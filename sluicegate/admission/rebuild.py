"""The states to go on from when admission or the ledger has lost part of what it knew."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sluicegate.admission.cost import add, counted, decode
from sluicegate.admission.holders import charge_size
from sluicegate.admission.journal import Book, Charge, Estimate, split_grant
from sluicegate.admission.ledger import LedgerState, Use
from sluicegate.admission.limits import DEFAULTS, InForce
from sluicegate.admission.loans import LoansState
from sluicegate.admission.messages import Borrow, Dated, Discard, Entry, Notice, Recall, Term, Want
from sluicegate.admission.meters import Meters
from sluicegate.admission.payload import UNCORRECTED_BYTES
from sluicegate.admission.spending import Spending
from sluicegate.admission.state import AdmissionState, Holder
from sluicegate.admission.tenant_budgets import TenantBudgets
from sluicegate.model.periods import QUARTER
from sluicegate.model.usage import TASKS


class Bought(NamedTuple):
    """A job, as its task's record has it."""

    at: float
    charge: Charge
    final: bool
    task: str = ""
    """Its `task_key`."""


@dataclass
class Census:
    """What the records of a provider's tasks and jobs show."""

    holders: dict[str, Holder] = field(default_factory=dict)
    sends: list[float] = field(default_factory=list)
    untimed_sends: int = 0
    bought: dict[str, Bought] = field(default_factory=dict)
    """By grant, the jobs of every task that was open at the book's last batch, or began later."""
    created: dict[str, float] = field(default_factory=dict)
    """When each of those tasks was created, by `task_key`."""

    def deny(self, estimate: Estimate) -> bool:
        """Whether the task of an estimate was read, so that it would list any purchase.

        A missing record proves nothing, and nor does that of a later task with the same id.
        """
        created = self.created.get(estimate.task, math.inf)
        return estimate.reserved or created < estimate.charge.quarter + QUARTER

    def hold(self, grant: str, entry: Entry, *, job: bool, tenant: bool) -> None:
        """Count the slots of a grant. It counts as settled, so it cannot be renewed."""
        tenant = tenant and bool(entry.lane.tenant)
        if job or tenant:
            self.holders[grant] = Holder(0, entry, Term(0, 0), False, False, job, tenant)


def rebuilt_admission(old: AdmissionState, epoch: str, census: Census) -> AdmissionState:
    """Keep the settings and rate windows of `old`. Tasks tell who holds slots and who waits."""
    unreported = ((h.term.not_after, int(h.tokens[TASKS])) for h in old.holders.values() if h.token)
    for at, requests in sorted([*Counter(census.sends).items(), *unreported]):
        old.sends.add(at, requests)
    using: Counter[str] = Counter()
    for holder in census.holders.values():
        if holder.tenant:
            using[holder.lane.tenant] += holder.slots
    # A borrow from a new epoch replaces all that the ledger has counted for the provider.
    borrow = Borrow(
        old.provider, epoch, 1, {tenant: Want(n, 0) for tenant, n in using.items()}, rebuilt=True
    )
    pages = {stub.page for queue in old.backlog.queues for stub in queue.stubs}
    pages |= {holder.page for holder in old.holders.values()}
    discards: dict[int, Notice] = {n: Discard(p) for n, p in enumerate(sorted(pages - {""}), 1)}
    return AdmissionState(
        old.provider,
        epoch,
        windows=old.windows,
        spending=Spending(old.spending.periods, due={DEFAULTS: None}),
        limits=old.limits,
        paused=old.paused,
        sends=old.sends,
        untimed_sends=census.untimed_sends,
        job_seconds=old.job_seconds,
        holders=census.holders,
        loans=LoansState(version=1, borrow=borrow),
        recall=Recall(),
        notices=len(discards),
        unacknowledged=discards,
    )


def refill_windows(old: AdmissionState, until: float, bought: Mapping[str, Bought]) -> None:
    """Add to a state's windows the sends that they lack. They have all from before `until`."""
    windows = Meters(old, InForce(old.limits))
    for holder in old.holders.values():
        if holder.token:
            _, account, handler, _ = holder.lane
            windows.fill_windows(account, handler, holder.tokens, holder.term.not_after)
    for grant, job in sorted(bought.items(), key=lambda pair: pair[1].at):
        if job.at > until and grant not in old.holders:
            cost = counted(job.charge.cost, "rate")
            windows.fill_windows(job.charge.account, job.charge.handler, cost, job.at)


def complete_journal(state: AdmissionState, book: Book, census: Census) -> None:
    """Have a rebuilt admission write what its predecessor had not, and go on with its estimates.

    The book says which purchases it has: those with an estimate, and those up to its last grants.
    """
    journal, bought = state.journal, census.bought

    def follow(grant: str, charge: Charge, task: str) -> None:
        """Count an estimate as spent, and keep it until its job reports."""
        journal.enter(grant, Estimate(charge, reserved=False, task=task))
        if holder := state.holders.get(grant):
            lane, ticket = holder.entry
            holder.entry = Entry(lane, ticket._replace(cost=charge.cost))
            holder.quarter = charge.quarter
        else:
            state.uncorrected[grant] = charge

    for grant, entry in book.estimates.items():
        charge, reserved, task = entry
        job, estimate = bought.get(grant), decode(charge.cost)
        over = job.final if job else census.deny(entry)
        change = dict(estimate if not over else decode(job.charge.cost) if job else {})
        add(change, {} if reserved else estimate, -1)
        journal.spend(charge, change)
        if over:
            journal.enter(grant, None)
        else:
            follow(grant, charge, job.task if job and job.task else task)
    for grant, job in bought.items():
        epoch, number = split_grant(grant)
        is_new = number > book.grants[epoch] if epoch in book.grants else job.at >= book.began
        if is_new and grant not in book.estimates:
            journal.spend(job.charge, decode(job.charge.cost))
            if job.final:
                journal.enter(grant, None)
            else:
                follow(grant, job.charge, job.task)
    size = sum(map(charge_size, state.uncorrected.values()))
    while size > UNCORRECTED_BYTES:
        charge = state.uncorrected.pop(grant := next(iter(state.uncorrected)))
        size -= charge_size(charge)
        journal.let_stand(grant, charge)


def rebuilt_ledger(
    old: LedgerState,
    borrowed: Mapping[str, Mapping[str, int]],
    reserved: Mapping[str, dict[str, Dated]] | None = None,
) -> LedgerState:
    """Keep the settings of `old`, and count the most that each provider may have borrowed.

    Each provider is then offered room for these tenants, and answers with its exact use. What
    tenants have spent is recounted from the journals.
    """
    tenants: dict[str, Use] = {}
    offers = [(p, t) for p, slots in borrowed.items() for t in slots]
    for provider, tenant in offers:
        tenants.setdefault(tenant, Use()).held[provider] = borrowed[provider][tenant]
    unacknowledged = dict(enumerate(offers, 1))
    spending = Spending(old.budgets.spending.periods, due={DEFAULTS: None})
    budgets = TenantBudgets(spending, dict(reserved or {}), nearly_spent=old.budgets.nearly_spent)
    return replace(
        old,
        budgets=budgets,
        tenants=tenants,
        exchanges={},
        offers=len(unacknowledged),
        unacknowledged=unacknowledged,
        providers=sorted({*old.providers, *borrowed}),
    )
