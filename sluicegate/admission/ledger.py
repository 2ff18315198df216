"""The tenant ledger: lends each tenant's quota and budgets to the providers that ask."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple

from sluicegate.admission.cost import covered, slots_for
from sluicegate.admission.limits import DEFAULTS
from sluicegate.admission.messages import Borrow, Loan, Want
from sluicegate.admission.packing import Packer
from sluicegate.admission.plans import Groups, Plans
from sluicegate.admission.spending import Calendar, Recounted, key_of
from sluicegate.admission.tenant_budgets import TenantBudgets
from sluicegate.admission.terms import (
    NO_LAYERS,
    UNSET,
    Layers,
    TenantTerms,
    rules_of,
    strictest_terms,
)
from sluicegate.model.periods import quarter_of
from sluicegate.model.reports import TenantStatus


@dataclass(slots=True)
class Use:
    """One tenant's slots. Tenants without a quota are counted too, since one may come."""

    held: dict[str, int] = field(default_factory=dict)
    line: list[str] = field(default_factory=list)
    """Providers that were told "full", in the order of their turns."""
    offered: list[str] = field(default_factory=list)
    """Providers with room set aside until they next borrow."""
    needed: dict[str, int] = field(default_factory=dict)
    """By provider, the slots of a bundle that was turned down. Any other offer is of one slot."""

    def needed_by(self, provider: str) -> int:
        return self.needed.get(provider, 1)


class LastAnswer(NamedTuple):
    epoch: str
    version: int
    loans: dict[str, Loan]


@dataclass
class LedgerState:
    version: Literal[3] = 3
    """The format. A worker of another must not take this state for its own."""
    file: dict[str, TenantTerms] = field(default_factory=dict)
    """The strictest of `files`."""
    plans: Groups = field(default_factory=list)
    """What was set for tenants at run time, as of the last `Ledger.dump`."""
    tenants: dict[str, Use] = field(default_factory=dict)
    exchanges: dict[str, LastAnswer] = field(default_factory=dict)
    offers: int = 0
    unacknowledged: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The provider and tenant of each offer that the provider may not have heard of."""
    providers: list[str] = field(default_factory=list)
    handlers: list[str] = field(default_factory=list)
    """Every name that a worker has served, which tells a typo from a missing worker."""
    files: dict[str, dict[str, TenantTerms]] = field(default_factory=dict)
    """The terms that live workers' files give, by digest."""
    budgets: TenantBudgets = field(default_factory=TenantBudgets)


LEDGER = Packer(LedgerState)


class Ledger:
    def __init__(self, state: LedgerState) -> None:
        self.state = state
        self.plans = Plans(state.plans)
        self._quarter = 0

    def dump(self) -> LedgerState:
        self.state.plans = self.plans.dump()
        return self.state

    def terms(self, tenant: str) -> TenantTerms:
        terms = UNSET
        for name in (DEFAULTS, tenant):
            if file := self.state.file.get(name):
                terms = file.over(terms)
            if (layers := self.plans.get(name)) is not NO_LAYERS:
                terms = layers.over(terms)
        return terms

    def configure(
        self,
        file: Mapping[str, TenantTerms],
        providers: Iterable[str],
        handlers: Iterable[str],
        digest: str,
    ) -> None:
        self.state.files[digest] = dict(file)
        self._apply_files()
        self.state.providers = sorted({*self.state.providers, *providers})
        self.state.handlers = sorted({*self.state.handlers, *handlers})
        self._offer_to(self._everyone())

    def lapse(self, digest: str) -> None:
        """Forget a file that no live worker has, unless it is the last."""
        files = self.state.files
        if len(files) > 1 and files.pop(digest, None) is not None:
            self._apply_files()
            self._offer_to(self._everyone())

    def set_layers(self, changes: Mapping[str, Layers], *, only: bool = False) -> int:
        """Return how many tenants that has changed. With `only`, all other plans go."""
        plans, given = self.plans, changes
        if only:
            others = {name: plans.get(name)._replace(plan=UNSET) for name in plans.names}
            changes = others | dict(changes)
        different = {name: each for name, each in changes.items() if each != plans.get(name)}
        with self._changing(different):
            dropped = plans.drop_unnamed(keep=given) if only else 0
            for tenant, layers in different.items():
                plans.set(tenant, layers)
        if dropped:  # They have the budgets of "*" now.
            self.state.budgets.spending.due[DEFAULTS] = None
        self._offer_to(self._everyone() if dropped or DEFAULTS in different else different)
        return len(different) + dropped

    def begin_recount(self, now: float) -> None:
        spending = self.state.budgets.spending

        def calendars() -> dict[str, Calendar]:
            names, unnamed, usual = list(spending.due), {}, self.terms(DEFAULTS)
            if DEFAULTS in spending.due:
                calendar = cache(lambda layers: layers.over(usual).calendar)
                unnamed = {key: calendar(each) for key, each in self.plans.unnamed().items()}
                names += *self.state.file, *self.plans.names
            return unnamed | {key_of(n, ""): self.terms(n).calendar for n in (DEFAULTS, *names)}

        if spending.due and not spending.recount:
            spending.begin_recount(now, calendars)
            self._wake_all()  # in case there is nothing to count

    def recounted(self, result: Recounted) -> None:
        if self.state.budgets.spending.recounted(result):
            self._wake_all()

    def lend(self, borrow: Borrow) -> dict[str, Loan]:
        """Answer a provider. A repeat gets the same answer, and a stale request gets nothing."""
        provider, budgets = borrow.provider, self.state.budgets
        last = self.state.exchanges.get(provider)
        if last and last.epoch == borrow.epoch and borrow.version <= last.version:
            return last.loans if borrow.version == last.version else {}
        wants = borrow.tenants
        if last and last.epoch != borrow.epoch:  # admission was rebuilt, and reports anew
            wants = dict.fromkeys(self.state.tenants, Want(0, 0)) | wants
        if borrow.rebuilt:  # What it had reported may differ from what its journal now has.
            budgets.reserved.pop(provider, None)
            budgets.spending.due[DEFAULTS] = None
        loans = {}
        for tenant, want in wants.items():
            loan = self._lend_within_budget(borrow, tenant, want)
            if want.more or want.outlived or loan.allowance:
                loans[tenant] = loan
        self.state.exchanges[provider] = LastAnswer(borrow.epoch, borrow.version, loans)
        return loans

    def acknowledge(self, offers: Iterable[int]) -> None:
        for number in offers:
            self.state.unacknowledged.pop(number, None)

    def status(self, tenant: str, now: float = 0) -> TenantStatus:
        terms, layers = self.terms(tenant), self.plans.get(tenant)
        own, use = layers.over(UNSET), self.state.tenants.get(tenant)
        rules = rules_of(tenant, self.state.file.get(tenant, UNSET), layers, self.terms(DEFAULTS))
        sources = {rule.limit: rule.source for rule in rules}
        balances = self.state.budgets.balances(tenant, terms, quarter_of(now))
        return TenantStatus(
            name=tenant,
            quota=terms.quota,
            quota_source=next((rule.source for rule in rules if rule.limit.span is None), None),
            weight=terms.weight or 1.0,
            overridden=own.quota is not None or own.weight is not None,
            active=sum(use.held.values()) if use else 0,
            limits=[each.shown(sources[each.budget]) for each in balances],
        )

    def statuses(
        self, also: Iterable[str], now: float, after: str = "", most: int | None = None
    ) -> list[TenantStatus]:
        """Of the tenants that have terms, slots or little budget left, and of some others."""
        names = {*self.state.file, *self.plans.names, *self.state.tenants, *also}
        names.update(self.state.budgets.nearly_spent)
        return [self.status(name, now) for name in sorted(n for n in names if n > after)[:most]]

    def _apply_files(self) -> None:
        file = strictest_terms(self.state.files.values())
        with self._changing({**self.state.file, **file}):
            self.state.file = file

    @contextmanager
    def _changing(self, tenants: Iterable[str]) -> Iterator[None]:
        """Have these tenants recounted if the block gives them a budget that was not counted."""
        before = {tenant: self.terms(tenant) for tenant in tenants}
        yield
        spending = self.state.budgets.spending
        for tenant, terms in before.items():
            after = self.terms(tenant)
            spending.budgets_changed(tenant, terms.calendar, after.calendar)
            if tenant == DEFAULTS and terms.timezone != after.timezone:
                spending.due[DEFAULTS] = None  # also for those with budgets of their own

    def _lend_within_budget(self, borrow: Borrow, tenant: str, want: Want) -> Loan:
        provider, terms, budgets = borrow.provider, self.terms(tenant), self.state.budgets
        allowance = None
        if want.quarter:
            if want.quarter > self._quarter:
                budgets.forget_before(want.quarter)
                self._quarter = want.quarter
            if budgets.take_report(borrow, tenant, terms, want):
                self._wake(tenant)
            allowance = budgets.allow(provider, tenant, terms, want) if terms.budget else None
        fitting = want._replace(more=allowance.fitting) if allowance else want
        slots = self._lend(provider, tenant, terms.quota, fitting)
        if want.quarter:
            budgets.lend(provider, tenant, terms, want, slots)
        if want.outlived:
            budgets.tell_of_changes(provider, tenant, want.quarter)
        return Loan(slots, terms.weight or 1.0, allowance, terms.quota)

    def _lend(self, provider: str, tenant: str, quota: int | None, want: Want) -> int:
        use = self.state.tenants.get(tenant) or self.state.tenants.setdefault(tenant, Use())
        use.held[provider] = want.using
        if provider in use.offered:
            use.offered.remove(provider)
            use.line.insert(0, provider)
        elif provider not in use.line:
            use.line.append(provider)

        # Providers ahead in line go first, or one would always retake the slot that it freed.
        if ahead := use.line.index(provider):
            self._offer(tenant, use, quota, ahead)
        slots = want.more if quota is None else min(want.more, _room(use, quota))
        if use.line[0] != provider:  # What room there is gathers for a bundle that is ahead.
            slots = 0
        use.needed.pop(provider, None)
        if slots < want.more and want.costs:  # Only whole tasks are lent slots.
            lent = covered(want.costs, slots)
            slots = sum(map(slots_for, lent))
            if (needed := slots_for(want.costs[len(lent)])) > 1:
                use.needed[provider] = needed
        use.held[provider] += slots
        if slots or not want.more:
            use.line.remove(provider)
            if slots < want.more:
                use.line.append(provider)
        if use.line:
            self._offer(tenant, use, quota, len(use.line))

        if not use.held[provider]:
            del use.held[provider]
        if not (use.held or use.line or use.offered):
            del self.state.tenants[tenant]
        return slots

    def _everyone(self) -> list[str]:
        """The tenants that some provider may wait for."""
        return list({**self.state.tenants, **self.state.budgets.short})

    def _offer_to(self, tenants: Iterable[str]) -> None:
        for tenant in tenants:
            if use := self.state.tenants.get(tenant):
                self._offer(tenant, use, self.terms(tenant).quota, len(use.line))
            self._wake(tenant)

    def _wake_all(self) -> None:
        for tenant in list(self.state.budgets.short):
            self._wake(tenant)

    def _wake(self, tenant: str) -> None:
        for provider in self.state.budgets.short.pop(tenant, ()):
            self._tell(provider, tenant)

    def _offer(self, tenant: str, use: Use, quota: int | None, providers: int) -> None:
        for _ in range(providers):
            needed = use.needed_by(use.line[0])
            if quota is not None and _room(use, quota) < max(1, min(needed, quota)):
                return
            use.offered.append(provider := use.line.pop(0))
            self._tell(provider, tenant)

    def _tell(self, provider: str, tenant: str) -> None:
        self.state.offers += 1
        self.state.unacknowledged[self.state.offers] = provider, tenant


def _room(use: Use, quota: int) -> int:
    return max(0, quota - sum(use.held.values()) - sum(map(use.needed_by, use.offered)))
