"""The I/O of admission and the ledger.

These are regular activities, never local ones, so that a decision is in history before anyone
acts on it. Each may run twice.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from temporalio import activity
from temporalio.service import RPCError

from sluicegate.admission.messages import (
    Borrow,
    Discard,
    Entry,
    Grant,
    Loan,
    Message,
    Notice,
    Refusal,
    Room,
)
from sluicegate.admission.packing import Packer
from sluicegate.admission.pages import Rewrite, Rewritten, rewrite
from sluicegate.admission.state import Holder
from sluicegate.model.logs import log
from sluicegate.store.blobs import read_page, write_page
from sluicegate.store.changes import Entries, write_changes
from sluicegate.store.controls import save_controls
from sluicegate.store.deployment import Deployment
from sluicegate.store.holders import file_tickets
from sluicegate.store.missing import unless_missing
from sluicegate.store.retries import warn_retrying
from sluicegate.store.slots import reconcile
from sluicegate.store.updates import send_update

PAGE = Packer(list[Entry])


class Delivery:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment

    @activity.defn(name="sluicegate.notify")
    async def notify(self, notices: list[Notice]) -> list[Message]:
        """Returns what frees the grants whose tasks have closed."""
        provider = self._deployment.names.provider(activity.info().workflow_id or "")
        return await self.deliver(provider, notices)

    async def deliver(self, provider: str, notices: Sequence[Notice]) -> list[Message]:
        replies = await asyncio.gather(*(self._notify(provider, each) for each in notices))
        return [message for messages in replies for message in messages]

    @activity.defn(name="sluicegate.borrow")
    async def borrow(self, borrow: Borrow) -> dict[str, Loan]:
        try:
            loans: dict[str, Loan] = await send_update(
                self._deployment.ledger, "lend", borrow, result_type=dict[str, Loan]
            )
        except RPCError as error:
            warn_retrying("check tenants' quotas and budgets", error)
            raise
        return loans

    @activity.defn(name="sluicegate.offer")
    async def offer(self, provider: str, tenants: list[str]) -> None:
        await self._deployment.tell(provider, [Room(tenants)])

    @activity.defn(name="sluicegate.rewrite")
    async def rewrite(self, order: Rewrite) -> Rewritten:
        old = await self._read(order.page) if order.page else []
        result, pages = rewrite(order, old or [])
        for name, entries in pages.items():
            await write_page(self._deployment, name, PAGE.pack(entries), keep=True)
        return replace(result, lost=old is None)

    @activity.defn(name="sluicegate.file")
    async def file(self, page: str, tickets: bytes) -> None:
        await file_tickets(self._deployment, page, tickets)

    @activity.defn(name="sluicegate.save_controls")
    async def save_controls(self, controls: bytes, at: float) -> None:
        await save_controls(self._deployment, activity.info().workflow_id or "", controls, at)

    @activity.defn(name="sluicegate.log_changes")
    async def log_changes(self, entries: Entries) -> None:
        await write_changes(self._deployment, entries)

    async def _notify(self, provider: str, notice: Notice) -> list[Message]:
        deployment = self._deployment
        with unless_missing():
            match notice:
                case Grant():
                    task = deployment.task(notice.entry.ticket.task)
                    await task.signal("grant", args=[notice, provider])
                case Refusal():
                    await deployment.task(notice.ticket.task).signal("refusal", notice)
                case Discard():
                    await deployment.page(notice.page).signal("discard")
            return []
        if not isinstance(notice, Grant):
            return []
        # This may be a repeat, of a grant that the task used before it closed.
        holder = Holder.new(0, notice.entry, notice.term)
        holder.account = notice.account
        return await reconcile(deployment, provider, notice.id, holder, delivered=False)

    async def _read(self, page: str) -> list[Entry] | None:
        with unless_missing():
            return PAGE.unpack(await read_page(self._deployment, page))
        log.warning("page %s of the backlog was deleted; finding its tasks again", page)
        return None
