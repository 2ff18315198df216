"""The journal of a provider's purchases, from which `usage` and every budget's count come.

Admission hears of each purchase once, and gathers what changes into numbered batches. The journal's
own workflow adds each batch to its `Book` once, however often it is sent. It names no task.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, NamedTuple

from sluicegate.admission.cost import Cost, add_dated, decode
from sluicegate.admission.messages import Dated
from sluicegate.admission.packing import Packer, in_order_of
from sluicegate.admission.spending import key_of
from sluicegate.model.periods import quarter_of

WRITE_INTERVAL = 5.0
"""The least time between two batches. Readers ask admission for what came since the last."""
_FULL = 400
"""A batch with this many entries is written at once."""

Sums = dict[str, Dated]
"""By `Charge.payer`."""
HEALTH = "*\t"
"""How the payer begins under which a handler's outcomes and waits are summed. No tenant is "*"."""
STARTED, WAITED = "started", "waited"
"""Those sums have these two units, and the keys of `Used.outcomes`."""
UNCONFIRMED = "?"
"""Put before a unit, it names the part of a sum that is estimates which will never be corrected."""


class Charge(NamedTuple):
    """A purchase's estimate, and whose it is."""

    tenant: str
    account: str
    quarter: int
    cost: str
    handler: str = ""

    @property
    def payer(self) -> str:
        return payer(self.tenant, self.account, self.handler)


def payer(tenant: str, account: str, handler: str) -> str:
    """Names are printable, so none has a tab."""
    return f"{tenant}\t{account}\t{handler}"


def names_in(payer: str) -> list[str]:
    """The tenant, the account and the handler."""
    return payer.split("\t")


class Estimate(NamedTuple):
    """A purchase whose true usage is not known yet."""

    charge: Charge
    reserved: bool
    """Its task is under way. Once that has ended, the estimate is also in the sums as spent."""
    task: str = ""
    """The `task_key` of a task that has ended, whose record a rebuild may ask about this."""


def task_key(id: str) -> str:
    """The journal outlasts `erase`, so it keeps no task's id."""
    return id and key_of(id, "")


_BY_CHARGE = in_order_of(lambda estimate: estimate.charge if estimate else ())


@dataclass
class Backfill:
    """Says which purchases an upgrade has still to add from the records of tasks."""

    epoch: str
    grants: int
    """It is to add those up to this grant of that epoch, and those of earlier epochs."""
    before: float
    entered: list[str]
    """The grants that admission has entered itself, and the digests of their tasks' ids."""
    estimates: dict[str, Charge]
    """By grant, the charges to count, since admission may yet send a correction of them."""


@dataclass
class Batch:
    epoch: str = ""
    number: int = 1
    at: float = 0
    spent: Sums = field(default_factory=dict)
    estimates: Annotated[dict[str, Estimate | None], _BY_CHARGE] = field(default_factory=dict)
    """By grant. None says that its true usage is in the sums now."""
    grants: dict[str, int] = field(default_factory=dict)
    """For each epoch, the number of the last grant that has been entered."""
    backfill: Backfill | None = None

    @property
    def size(self) -> int:
        return len(self.spent) + len(self.estimates) + bool(self.backfill)


@dataclass
class Unwritten:
    """Admission's side: the batch that is on its way, and the one that is gathering."""

    gathering: Batch = field(default_factory=Batch)
    writing: Batch | None = None
    last_at: float = 0

    @property
    def batches(self) -> list[Batch]:
        return [self.writing, self.gathering] if self.writing else [self.gathering]

    @property
    def due_at(self) -> float | None:
        if self.writing or not self.gathering.size:
            return None
        return 0 if self.gathering.size >= _FULL else self.last_at + WRITE_INTERVAL

    @property
    def is_small(self) -> bool:
        return all(batch.size <= _FULL for batch in self.batches)

    def enter(self, grant: str, estimate: Estimate | None) -> None:
        batch = self.gathering
        if grant not in batch.estimates:
            epoch, number = split_grant(grant)
            if epoch and number > batch.grants.get(epoch, 0):
                batch.grants[epoch] = number
        batch.estimates[grant] = estimate

    def spend(self, charge: Charge, cost: Cost) -> None:
        add_dated(self.gathering.spent, charge.payer, charge.quarter, cost)

    def let_stand(self, grant: str, charge: Charge) -> None:
        """There is no room to wait for a job's report any longer."""
        self.enter(grant, None)
        self.spend(charge, {UNCONFIRMED + unit: n for unit, n in decode(charge.cost).items()})

    def tally(self, handler: str, counts: Mapping[str, float], now: float) -> None:
        amounts = {unit: Decimal(str(round(count, 1))) for unit, count in counts.items()}
        add_dated(self.gathering.spent, f"{HEALTH}\t{handler}", quarter_of(now), amounts)

    def write_if_due(self, now: float) -> None:
        if self.due_at is not None and now >= self.due_at:
            self.writing = batch = self.gathering
            self.gathering, self.last_at, batch.at = Batch(batch.epoch, batch.number + 1), now, now

    def written(self, number: int) -> None:
        if self.writing and self.writing.number == number:
            self.writing = None


@dataclass
class Snapshot:
    """What a reader needs from admission, as of one moment."""

    batches: list[Batch]
    """Those that the book may lack."""
    noted: int
    """The number of the last change that admission has noted for a recount of its own."""
    unreported: dict[str, Dated]
    """By tenant, what the ledger has yet to hear of."""
    borrows: int
    borrowing: bool
    """The ledger may not have answered the last of those requests yet."""


class Segment(NamedTuple):
    """A page that holds sums of one day, and never changes."""

    page: str
    first: int
    last: int
    """The first and the last quarter that it has."""


@dataclass
class Book:
    """All of a provider's journal: its latest sums, and where the earlier ones are."""

    spent: Sums = field(default_factory=dict)
    oldest_at: float = 0
    """When the first batch was made whose sums are not on a page yet."""
    segments: list[Segment] = field(default_factory=list)
    estimates: Annotated[dict[str, Estimate], _BY_CHARGE] = field(default_factory=dict)
    batches: dict[str, int] = field(default_factory=dict)
    """For each epoch of admission, the number of its last batch."""
    grants: dict[str, int] = field(default_factory=dict)
    ended: list[str] = field(default_factory=list)
    """The epochs that a rebuild has accounted for. A late batch of theirs must not count."""
    began: float = 0
    """When an upgrade began the journal. Earlier purchases come from the backfill."""
    at: float = 0
    """When the last batch was made."""
    whole_since: float = 0
    retention: float = 0
    timezone: str | None = None
    """Both as the last batch's worker had them, so that an idle provider's days expire too."""
    backfill: Backfill | None = None

    def add(self, batch: Batch) -> None:
        last = self.batches.get(batch.epoch, 0)
        if batch.epoch in self.ended or batch.number <= last:
            return
        if batch.number > last + 1 or batch.backfill:  # What came before is not here.
            self.whole_since = max(self.whole_since, batch.at)
        self.batches[batch.epoch], self.at = batch.number, max(self.at, batch.at)
        if batch.backfill:
            self.backfill, self.began = batch.backfill, batch.backfill.before
        self.oldest_at = self.oldest_at or batch.at
        add_sums(self.spent, batch.spent)
        for grant, estimate in batch.estimates.items():
            self.estimates.pop(grant, None)
            if estimate:
                self.estimates[grant] = estimate
        for epoch, number in batch.grants.items():
            self.grants[epoch] = max(number, self.grants.get(epoch, 0))

    def end_epochs(self, epochs: list[str]) -> None:
        self.ended = sorted({*self.ended, *epochs})

    def fill(self, segments: list[Segment], whole_since: float) -> None:
        if self.backfill:
            self.segments += segments
            self.backfill, self.whole_since = None, whole_since

    def open_amounts(self) -> Iterator[tuple[Estimate, Cost]]:
        return ((each, decode(each.charge.cost)) for each in self.estimates.values())


def add_sums(sums: Sums, more: Sums) -> None:
    for name, dated in more.items():
        for quarter, amounts in dated.items():
            add_dated(sums, name, quarter, amounts)


def without_tenants(sums: Sums) -> Sums:
    """The sums of each account and handler, for all tenants together."""
    merged: Sums = {}
    for name, dated in sums.items():
        _, account, handler = names_in(name)
        add_sums(merged, {name if name.startswith(HEALTH) else payer("", account, handler): dated})
    return merged


def split_grant(grant: str) -> tuple[str, int]:
    """Its epoch and its number. A purchase of format 1 has an id that is no grant's."""
    epoch, _, number = grant.rpartition("-")
    return (epoch, int(number)) if number.isdecimal() and "-" not in epoch else ("", 0)


BATCH, BOOK, SNAPSHOT = Packer(Batch), Packer(Book), Packer(Snapshot)
