"""The I/O of the journal: writing it, and recounting budgets from it."""

import asyncio
from decimal import Decimal

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from sluicegate.activities.heartbeats import Heartbeats
from sluicegate.admission.cost import add
from sluicegate.admission.journal import Book, Snapshot, names_in
from sluicegate.admission.spending import RECOUNT, RECOUNTED, Recount, Recounted
from sluicegate.model.config import Config
from sluicegate.store.deployment import Deployment
from sluicegate.store.journal import (
    Journal,
    Keeping,
    add_batch,
    providers_with_journals,
    read_latest,
    read_snapshot,
    write_segment,
)
from sluicegate.store.missing import describe


class JournalActivities:
    def __init__(self, deployment: Deployment, config: Config) -> None:
        self._deployment = deployment
        self._providers = set(config.providers)
        self._keeping = Keeping(timezone=config.timezone, retention=config.usage_retention)

    @activity.defn(name="sluicegate.write_journal")
    async def write(self, batch: bytes) -> None:
        provider = self._deployment.names.provider(activity.info().workflow_id or "")
        await add_batch(self._deployment, provider, batch, self._keeping)

    @activity.defn(name="sluicegate.write_segment")
    async def write_segment(self, page: str, data: bytes) -> None:
        await write_segment(self._deployment, page, data)

    @activity.defn(name="sluicegate.recount")
    async def recount(self, packed: bytes) -> bytes:
        """For the ledger or an admission, whichever asks."""
        deployment, asker = self._deployment, activity.info().workflow_id or ""
        order, of_tenants = RECOUNT.unpack(packed), asker == deployment.names.ledger
        result, heartbeats = Recounted(order.number), Heartbeats(tuple)
        try:
            providers = [deployment.names.provider(asker)]
            for provider in await providers_with_journals(deployment) if of_tenants else providers:
                book, snapshot = await self._read(provider, of_tenants)
                start = min(period.start for period in order.periods)
                journal = await Journal.open(deployment, book, start, float("inf"))
                await asyncio.to_thread(count, result, order, journal, snapshot, of_tenants)
        finally:
            heartbeats.stop()
        return RECOUNTED.pack(result)

    async def _read(self, provider: str, of_tenants: bool) -> tuple[Book, Snapshot | None]:
        book, snapshot = await read_latest(self._deployment, provider)
        # With no admission the book is all there is. A rebuilt one has the ledger recount again.
        # A closed one may go on exactly where it was, with spending that is not in the book.
        may_go_on = snapshot is None and provider in self._providers
        if may_go_on and await describe(self._deployment.admission(provider)):
            waiting = f"The admission of {provider} has closed, and is about to go on."
            raise ApplicationError(waiting, category=ApplicationErrorCategory.BENIGN)
        if book.backfill:
            waiting = "The upgrade has not yet filled the journal."
            raise ApplicationError(waiting, category=ApplicationErrorCategory.BENIGN)
        # The ledger must have taken every request that the result says it includes.
        latest = snapshot if of_tenants else None
        while snapshot and latest and latest.borrowing and latest.borrows == snapshot.borrows:
            await asyncio.sleep(0.05)
            latest = await read_snapshot(self._deployment, provider)
        return book, snapshot


def count(
    result: Recounted, order: Recount, journal: Journal, snapshot: Snapshot | None, of_tenants: bool
) -> None:
    """Add one provider's spending to a recount, of tenants or else of itself and its accounts."""
    result.whole_since = max(result.whole_since, journal.book.whole_since)
    for period in order.periods:
        sums: dict[str, dict[str, Decimal]] = {}
        for payer, _, amounts in journal.spent(period.start, period.end):
            tenant, account, _ = names_in(payer)
            for name in {tenant} - {""} if of_tenants else {"", account}:
                add(sums.setdefault(name, {}), amounts)
        # The ledger will hear of these from admission itself.
        for tenant, dated in snapshot.unreported.items() if snapshot and of_tenants else ():
            for quarter in (each for each in dated if period.start <= each < period.end):
                add(sums.setdefault(tenant, {}), dated[quarter], -1)
        for name, amounts in sums.items():
            result.add(order, name, period, amounts)
    if snapshot:
        epoch = snapshot.batches[-1].epoch
        result.cuts[epoch] = snapshot.borrows if of_tenants else snapshot.noted
