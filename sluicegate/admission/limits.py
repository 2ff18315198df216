"""Which limits are in force at a provider, and where each comes from.

An operator's limits lie over those of the workers' files. An account with none of a kind has those
of "*". What the provider states holds beside them all, so a number in a file is always a ceiling.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple, TypeVar

from sluicegate.admission.messages import POOL, Lane, ProviderSettings
from sluicegate.model.limits import KINDS, Kind, Limit, Limits, lay_over, slots_in, tightest
from sluicegate.model.reports import Origin, Source
from sluicegate.model.usage import TASKS, Amount

T = TypeVar("T")

DEFAULTS = "*"
"""The account or tenant whose limits hold for those that have none of their own."""


class Rule(NamedTuple):
    """A limit in force."""

    owner: str
    """Empty for the provider, or an account, or what `stated_for` gives."""
    limit: Limit
    origin: Origin = "file"
    by: str = ""
    """The operator who set it, or the handler whose replies state it."""
    beneath: Limit | None = None
    """The limit that an operator's has replaced."""

    @property
    def account(self) -> str:
        return self.owner.partition("\t")[0]

    @property
    def source(self) -> Source:
        beneath = None if self.beneath is None else str(self.beneath)
        return Source(origin=self.origin, by=self.by or None, beneath=beneath)


Authors = tuple[tuple[Limit, str], ...]
"""Who has set each of the limits that the latest change has left as they were."""


def authors_of(limits: Limits, by: str, earlier: Authors) -> Authors:
    """Who has set each of these, if `by` made the latest change."""
    return tuple((each, dict(earlier).get(each, by)) for each in limits)


class Override(NamedTuple):
    """An operator's limits of one kind, for one owner."""

    limits: Limits
    replaces: bool
    """Otherwise the limits beneath it stay, where they have other units or spans."""
    by: str = ""
    earlier: Authors = ()

    def after(self, old: "Override | None") -> "Override":
        """What holds when this is set on top of an earlier one. An empty list replaces all."""
        if self.replaces or not self.limits:
            return self._replace(replaces=True)
        if old is None:
            return self
        limits = lay_over(self.limits, old.limits)
        earlier = authors_of(limits[len(self.limits) :], old.by, old.earlier)
        return Override(limits, old.replaces, self.by, earlier)

    def over(self, owner: str, below: list[Rule]) -> list[Rule]:
        def beneath(limit: Limit) -> Limit | None:
            return next((rule.limit for rule in below if limit.replaces(rule.limit)), None)

        authors = authors_of(self.limits, self.by, self.earlier)
        own = [Rule(owner, each, "operator", by, beneath(each)) for each, by in authors]
        kept = lay_over(self.limits, () if self.replaces else (rule.limit for rule in below))
        return own + [rule for rule in below if rule.limit in kept[len(own) :]]


class Stated(NamedTuple):
    """A limit that a reply has named, and how much of it was left when that request arrived."""

    limit: Limit
    remaining: Amount | None
    at: float


@dataclass
class LimitsState:
    files: dict[str, ProviderSettings] = field(default_factory=dict)
    """What live workers' files give, by the digest of the file."""
    overrides: dict[Kind, dict[str, Override]] = field(default_factory=dict)
    stated: dict[str, list[Stated]] = field(default_factory=dict)


def stated_for(account: str, handler: str) -> str:
    """The owner of stated limits. Providers limit each key and model apart. No name has a tab."""
    return f"{account}\t{handler}"


class InForce:
    def __init__(self, state: LimitsState) -> None:
        self.state = state
        self.changed()

    def changed(self) -> None:
        """Call this whenever a limit of the state has changed."""
        self.file = strictest(self.state.files.values())
        self._own: dict[str, list[Rule]] = {}
        self._on: dict[tuple[str, str], tuple[list[Rule], list[Rule]]] = {}
        self._per_call: dict[str, list[Rule]] = {}

    def of(self, owner: str, kind: Kind | None = None) -> list[Rule]:
        """One owner's limits."""
        if (rules := self._own.get(owner)) is None:
            _, is_stated, handler = owner.partition("\t")
            stated = (each.limit for each in self.state.stated.get(owner, ()))
            rules = self._own[owner] = (
                [Rule(owner, limit, "provider", handler) for limit in stated]
                if is_stated
                else [rule for each in KINDS for rule in self._layered(owner, each)]
            )
        return [rule for rule in rules if rule.limit.kind == kind] if kind else rules

    def limits(self, owner: str, kind: Kind) -> Limits:
        return tuple(rule.limit for rule in self.of(owner, kind))

    def slots(self, owner: str) -> int | None:
        return slots_in(rule.limit for rule in self.per_call(owner))

    def per_call(self, owner: str) -> list[Rule]:
        """The limits that hold up all single calls alike: slots, and a provider's request rate."""
        if (rules := self._per_call.get(owner)) is None:
            kinds = ("concurrency",) if owner else ("concurrency", "rate")
            tasks = (rule for rule in self.of(owner) if rule.limit.unit == TASKS)
            rules = self._per_call[owner] = [rule for rule in tasks if rule.limit.kind in kinds]
        return rules

    def on(self, account: str, handler: str) -> list[Rule]:
        """All the limits that a task of this account, or of none, has to fit."""
        return self._split(account, handler)[0]

    def by_cost(self, account: str, handler: str) -> list[Rule]:
        return self._split(account, handler)[1]

    def choices(self, account: str) -> tuple[str, ...]:
        """The accounts that a lane's tasks may be given."""
        if account != POOL:
            return (account,)
        # Once every file has dropped the pool, the handler's own key is meant.
        return ("",) if self.file.pool is None else self.file.pool

    def named_accounts(self) -> set[str]:
        """Those that a file or an operator has given limits, or that have stated any."""
        tables: list[Iterable[str]] = [*self.file.limits.values(), *self.state.overrides.values()]
        names = (*self.state.stated, *(name for table in tables for name in table))
        return {name.partition("\t")[0] for name in names} - {""}

    def may_have_budget(self, lane: Lane) -> bool:
        """Whether a budget may count a lane's tasks. Only the ledger knows those of tenants."""
        rules = (self.by_cost(each, lane.handler) for each in self.choices(lane.account))
        return bool(lane.tenant) or any(r.limit.kind == "budget" for each in rules for r in each)

    def _split(self, account: str, handler: str) -> tuple[list[Rule], list[Rule]]:
        if (both := self._on.get((account, handler))) is None:
            owners = dict.fromkeys(("", account, stated_for(account, handler)))
            rules = [rule for owner in owners for rule in self.of(owner)]
            others = [rule for rule in rules if rule not in self.per_call(rule.account)]
            both = self._on[account, handler] = rules, others
        return both

    def _layered(self, owner: str, kind: Kind) -> list[Rule]:
        file = self.file.limits.get(kind, {})
        if owner in ("", DEFAULTS) or owner in file:
            below = [Rule(owner, limit) for limit in file.get(owner, ())]
        else:
            below = [Rule(owner, limit, "*") for limit in self.limits(DEFAULTS, kind)]
        override = self.state.overrides.get(kind, {}).get(owner)
        return override.over(owner, below) if override else below


def strictest(files: Collection[ProviderSettings]) -> ProviderSettings:
    """What holds while workers' files differ."""
    pools = [file.pool for file in files if file.pool is not None]
    limits = {kind: by_name([f.limits.get(kind, {}) for f in files], tightest) for kind in KINDS}
    return ProviderSettings(
        limits={kind: owners for kind, owners in limits.items() if owners},
        unknown_hold=max(
            (f.unknown_hold for f in files if f.unknown_hold is not None), default=None
        ),
        max_waiting=min((f.max_waiting for f in files if f.max_waiting is not None), default=None),
        # Any worker may be handed the submit, so it must have the account's key.
        pool=tuple(a for a in pools[0] if all(a in pool for pool in pools)) if pools else None,
        stating=tuple(sorted({handler for file in files for handler in file.stating})),
        timezone=min((file.timezone for file in files if file.timezone), default=None),
    )


def by_name(tables: Collection[Mapping[str, T]], choose: Callable[[list[T]], T]) -> dict[str, T]:
    """Choose among the tables' values for each name. One that lacks a name gives its default."""

    def values(name: str) -> list[T]:
        keys = ((table, DEFAULTS if name and name not in table else name) for table in tables)
        return [table[key] for table, key in keys if key in table]

    return {name: choose(values(name)) for table in tables for name in table}


def differ(files: Mapping[str, object]) -> bool:
    first = next(iter(files.values()), None)
    return any(file != first for file in files.values())


def exceeds(count: int | Decimal, limit: int | None) -> bool:
    return limit is not None and count > limit
