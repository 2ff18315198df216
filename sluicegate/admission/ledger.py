"""The tenant ledger: lends the slots of each tenant's quota to the providers that ask."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sluicegate.admission.messages import UNKNOWN_FILE, Borrow, Loan, Want
from sluicegate.admission.packing import Packer
from sluicegate.admission.strictest import least_by_name
from sluicegate.model.reports import TenantStatus


class TenantTerms(NamedTuple):
    """None leaves the value to the next source: run time, the tenant's table, then "*"."""

    quota: int | None = None
    weight: float | None = None


@dataclass(slots=True)
class Use:
    """One tenant's slots. Tenants without a quota are counted too, since one may come."""

    held: dict[str, int] = field(default_factory=dict)
    line: list[str] = field(default_factory=list)
    """Providers that were told "full", in the order of their turns."""
    offered: list[str] = field(default_factory=list)
    """Providers with a slot set aside until they next borrow."""


class LastAnswer(NamedTuple):
    epoch: str
    version: int
    loans: dict[str, Loan]


@dataclass
class LedgerState:
    version: Literal[1] = 1
    file: dict[str, TenantTerms] = field(default_factory=dict)
    """The strictest of `files`."""
    overrides: dict[str, TenantTerms] = field(default_factory=dict)
    tenants: dict[str, Use] = field(default_factory=dict)
    exchanges: dict[str, LastAnswer] = field(default_factory=dict)
    offers: int = 0
    unacknowledged: dict[int, tuple[str, str]] = field(default_factory=dict)
    """The provider and tenant of each offer that the provider may not have heard of."""
    providers: list[str] = field(default_factory=list)
    handlers: list[str] = field(default_factory=list)
    """Every name that a worker has served, which tells a typo from a missing worker."""
    files: dict[str, dict[str, TenantTerms]] = field(default_factory=dict)
    """The terms that live workers' files give, by digest. Release 0.1 drops this field."""


LEDGER = Packer(LedgerState)
_UNSET = TenantTerms()


class Ledger:
    def __init__(self, state: LedgerState, *, legacy: bool = False) -> None:
        self.state = state
        self._legacy = legacy
        state.files = {} if legacy else state.files or {UNKNOWN_FILE: state.file}

    def terms(self, tenant: str) -> tuple[int | None, float]:
        state = self.state
        quota, weight = None, 1.0
        for name in ("*", tenant):
            for terms in (state.file.get(name), state.overrides.get(name)):
                if terms:
                    quota = quota if terms.quota is None else terms.quota
                    weight = terms.weight or weight
        return quota, weight

    def configure(
        self,
        file: Mapping[str, TenantTerms],
        providers: Iterable[str],
        handlers: Iterable[str],
        digest: str = UNKNOWN_FILE,
    ) -> None:
        if self._legacy:
            self.state.file = dict(file)
        else:
            self.state.files[digest] = dict(file)
            self.state.file = _strictest_terms(self.state.files.values())
        self.state.providers = sorted({*self.state.providers, *providers})
        self.state.handlers = sorted({*self.state.handlers, *handlers})
        self._offer_to_all()

    def lapse(self, digest: str) -> None:
        """Forget a file that no live worker has, unless it is the last."""
        files = self.state.files
        if len(files) > 1 and files.pop(digest, None) is not None:
            self.state.file = _strictest_terms(files.values())
            self._offer_to_all()

    def override(self, overrides: Mapping[str, TenantTerms]) -> None:
        self.state.overrides = {t: terms for t, terms in overrides.items() if terms != _UNSET}
        self._offer_to_all()

    def lend(self, borrow: Borrow) -> dict[str, Loan]:
        """Answer a provider. A repeat gets the same answer, and a stale request gets nothing."""
        last = self.state.exchanges.get(borrow.provider)
        if last and last.epoch == borrow.epoch and borrow.version <= last.version:
            return last.loans if borrow.version == last.version else {}
        wants = borrow.tenants
        if last and last.epoch != borrow.epoch:  # admission was rebuilt, and reports anew
            wants = dict.fromkeys(self.state.tenants, Want(0, 0)) | wants
        loans = {}
        for tenant, want in wants.items():
            loan = self._lend(borrow.provider, tenant, want)
            if want.more:
                loans[tenant] = loan
        self.state.exchanges[borrow.provider] = LastAnswer(borrow.epoch, borrow.version, loans)
        return loans

    def acknowledge(self, offers: Iterable[int]) -> None:
        for number in offers:
            self.state.unacknowledged.pop(number, None)

    def status(self, tenant: str) -> TenantStatus:
        quota, weight = self.terms(tenant)
        use = self.state.tenants.get(tenant)
        return TenantStatus(
            name=tenant,
            quota=quota,
            weight=weight,
            overridden=tenant in self.state.overrides,
            active=sum(use.held.values()) if use else 0,
        )

    def _lend(self, provider: str, tenant: str, want: Want) -> Loan:
        quota, weight = self.terms(tenant)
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
        return Loan(slots, weight)

    def _offer_to_all(self) -> None:
        for tenant, use in self.state.tenants.items():
            self._offer(tenant, use, self.terms(tenant)[0], len(use.line))

    def _offer(self, tenant: str, use: Use, quota: int | None, providers: int) -> None:
        for _ in range(providers):
            if quota is not None and not _room(use, quota):
                return
            use.offered.append(provider := use.line.pop(0))
            self.state.offers += 1
            self.state.unacknowledged[self.state.offers] = provider, tenant


def _strictest_terms(files: Collection[Mapping[str, TenantTerms]]) -> dict[str, TenantTerms]:
    quotas = least_by_name(
        [{n: t.quota for n, t in f.items() if t.quota is not None} for f in files]
    )
    weights = least_by_name([{n: t.weight for n, t in f.items() if t.weight} for f in files])
    return {n: TenantTerms(quotas.get(n), weights.get(n)) for file in files for n in file}


def _room(use: Use, quota: int) -> int:
    return max(0, quota - sum(use.held.values()) - len(use.offered))
