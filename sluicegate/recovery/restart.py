"""Starting admission and the ledger, and bringing them back when they have closed or vanished.

Signal-with-start would bring one back empty, to admit on top of the jobs that are running.
"""

import asyncio
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from temporalio.client import WorkflowExecutionDescription
from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.admission.controls import take_controls
from sluicegate.admission.journal import Book
from sluicegate.admission.ledger import LEDGER, LedgerState
from sluicegate.admission.limits import InForce, LimitsState
from sluicegate.admission.messages import Dated, Pause
from sluicegate.admission.packing import Packer
from sluicegate.admission.provider import LONGEST_TERM, Admission
from sluicegate.admission.rebuild import (
    complete_journal,
    rebuilt_admission,
    rebuilt_ledger,
    refill_windows,
)
from sluicegate.admission.state import STATE, AdmissionState, Paused
from sluicegate.model.logs import log
from sluicegate.recovery.census import take_census
from sluicegate.recovery.files import WorkerFile
from sluicegate.recovery.listing import first_page
from sluicegate.recovery.remains import Remains, Singleton, read_remains
from sluicegate.store.controls import has_admission, read_controls
from sluicegate.store.deployment import Deployment, Handle
from sluicegate.store.holders import TICKETS, file_tickets
from sluicegate.store.journal import end_epochs, read_book
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.names import ADMISSION_WORKFLOW, LEDGER_WORKFLOW, PROVIDER
from sluicegate.store.queries import OPEN, SENT, has_name, runs_on, with_name
from sluicegate.workflows.admission import AdmissionWorkflow
from sluicegate.workflows.ledger import LedgerWorkflow
from sluicegate.workflows.singleton import LEDGER_SUMMARY, PURPOSE_MEMO, admission_summary

_TASK_TIMEOUT = timedelta(seconds=20)
"""A replay that takes longer starts over, but a worker that dies in mid-task stalls us as long."""
_QUERY_TIMEOUT = timedelta(seconds=20)
_CLOCK_DOUBT = 3600.0
"""How far this worker's clock may be ahead, without a rebuild forgetting part of a rate window."""
_INDEX_DOUBT = 60.0
"""How long before the journal's last batch a task may have closed whose reports came after it."""
_LATE_REPORTS = 3600.0
"""How long after a purchase an audit may still have corrected it, although its task had closed."""
_BY = "Sluicegate"
_ADMISSION_DELETED = (
    "the workflow that keeps its limits was deleted, and so was its copy, so a pause or limits "
    "set at run time may be lost; set them again, then resume"
)
_BORROWED: Any = tuple[dict[str, int], dict[str, Dated]]
_LEDGER_DELETED = (
    "the workflow that keeps tenants' limits was deleted, and so was its copy, so plans, quotas "
    "and budgets set at run time may be lost; set them again, then resume"
)

S = TypeVar("S", AdmissionState, LedgerState)
Run = WorkflowExecutionDescription | None


class Restarter:
    """`last` is the closed run that a worker has found, or None if it found none."""

    def __init__(self, deployment: Deployment, file: WorkerFile) -> None:
        self._deployment = deployment
        self._file = file

    async def start_admission(self, provider: str, last: Run) -> None:
        handle = self._deployment.admission(provider)
        if state := await self._admission_state(handle, provider, last):
            await self._start(handle, state, last)

    async def start_ledger(self, last: Run) -> None:
        handle = self._deployment.ledger
        if state := await self._ledger_state(handle, last):
            await self._start(handle, state, last)

    async def _admission_state(self, handle: Handle, provider: str, last: Run) -> bytes | None:
        remains = await read_remains(self._deployment, AdmissionWorkflow, handle.id, last)
        if remains and remains.whole and await self._has_its_pages(STATE.unpack(remains.state)):
            return remains.state
        epoch, files = uuid.uuid4().hex[:12], {self._file.digest: self._file.limits[provider]}
        blank = AdmissionState(provider, epoch, limits=LimitsState(files))
        if not (last or remains or await self._has_admitted(provider)):
            return STATE.pack(blank)
        if await _overtaken(handle, last):
            return None

        log.warning("rebuilding %s from the records of its tasks", handle.id)
        await asyncio.sleep(LONGEST_TERM)  # by then each old grant has been used or has lapsed
        old = STATE.unpack(remains.state) if remains else blank
        old, whole = await self._with_controls(handle, AdmissionWorkflow, STATE, old, remains)
        if (
            book := await self._final_book(handle, provider, last, old.epoch if remains else None)
        ) is None:
            return None
        limits = InForce(old.limits)
        rules = (rule for owner in ("", *limits.named_accounts()) for rule in limits.of(owner))
        longest = max((rule.limit.seconds for rule in rules), default=0)
        since = max(remains.until if remains else 0, time.time() - longest - _CLOCK_DOUBT)
        # The lost batch may have corrected an estimate, so the tasks of recent ones are read too.
        lately = time.time() - _LATE_REPORTS
        recent = (q for each in book.estimates.values() if (q := each.charge.quarter) >= lately)
        oldest = min(since, book.at - _INDEX_DOUBT, *recent)
        census = await take_census(
            self._deployment, provider, book, sends_since=since, open_since=oldest
        )
        refill_windows(old, since, census.bought)
        state = rebuilt_admission(old, epoch, census)
        complete_journal(state, book, census)
        if not whole:
            log.warning("provider %s is paused: %s", provider, _ADMISSION_DELETED)
            state.paused = Paused(_BY, _ADMISSION_DELETED, time.time(), None)
        return STATE.pack(await self._within_payload(state))

    async def _has_its_pages(self, state: AdmissionState) -> bool:
        pages = {holder.page for holder in state.holders.values()} - {""}
        return all([await describe(self._deployment.page(page)) for page in pages])

    async def _within_payload(self, state: AdmissionState) -> AdmissionState:
        """File the tickets of running tasks as admission would, if they are too many to carry."""
        holders = Admission(state).holders
        while holders.room.plan() or state.filing:
            if order := state.filing:
                await file_tickets(
                    self._deployment, order.page, TICKETS.pack(holders.to_file(order))
                )
                holders.filed(order.page)
        return state

    async def _final_book(
        self, handle: Handle, provider: str, last: Run, epoch: str | None
    ) -> Book | None:
        """The journal, once no batch of the lost admission can come any more.

        None if another worker has rebuilt it meanwhile, since that epoch must not be ended.
        """
        book = await read_book(self._deployment, provider)
        if await _overtaken(handle, last):
            return None
        await end_epochs(self._deployment, provider, [*book.batches, epoch or ""])
        return await read_book(self._deployment, provider)

    async def _has_admitted(self, provider: str) -> bool:
        """Tells a first start from the deletion of every run."""
        if provider in (await self._deployment.directory()).providers:
            return True
        if await has_admission(self._deployment, provider):
            return True
        query = (
            f"{runs_on(self._deployment.names.task_queue)} AND "
            f"{with_name(PROVIDER, provider)} AND {SENT}"
        )
        sent = await first_page(self._deployment, query, lambda r: has_name(r, PROVIDER, provider))
        return bool(sent)

    async def _ledger_state(self, handle: Handle, last: Run) -> bytes | None:
        deployment, names = self._deployment, self._deployment.names
        remains = await read_remains(deployment, LedgerWorkflow, handle.id, last)
        if remains and remains.whole:
            return remains.state
        tenants = self._file.tenants
        blank = LedgerState(file=tenants, files={self._file.digest: tenants})
        old = LEDGER.unpack(remains.state) if remains else blank
        old, whole = await self._with_controls(handle, LedgerWorkflow, LEDGER, old, remains)
        admissions = await first_page(
            deployment, f"{runs_on(names.admission_queue, ADMISSION_WORKFLOW)} AND {OPEN}"
        )
        listed = (names.provider(run.execution.workflow_id) for run in admissions)
        borrowed, reserved = {}, {}
        # While there is no ledger, no provider can borrow more than it reports here.
        for provider in sorted({*listed, *old.providers, *self._file.limits}):
            with unless_missing():
                admission = deployment.admission(provider)
                borrowed[provider], reserved[provider] = await admission.query(
                    "borrowed", result_type=_BORROWED, rpc_timeout=_QUERY_TIMEOUT
                )
        for provider in self._file.limits.keys() - borrowed.keys():
            if await has_admission(deployment, provider):
                return None  # it was deleted too, and knows its tenants' slots once it is rebuilt
        if await _overtaken(handle, last):
            return None
        if not whole:
            for provider in borrowed:
                log.warning("provider %s is paused: %s", provider, _LEDGER_DELETED)
                await deployment.tell(provider, [Pause(_BY, _LEDGER_DELETED)])
        return LEDGER.pack(rebuilt_ledger(old, borrowed, reserved))

    async def _with_controls(
        self, handle: Handle, kind: Singleton, packer: Packer[S], old: S, remains: Remains | None
    ) -> tuple[S, bool]:
        """`old` with the latest controls that can be found, and whether none can be missing."""
        if remains and remains.controls_known:
            return old, True
        saved, notes = await read_controls(self._deployment, handle.id)
        caught_up = kind.catch_up(saved or packer.pack(old), notes)
        take_controls(old, packer.unpack(caught_up))
        return old, bool(saved)

    async def _start(self, handle: Handle, state: bytes, last: Run) -> None:
        if await _overtaken(handle, last):
            return
        if await start_singleton(self._deployment, handle.id, state) and last:
            log.warning("%s had closed, and goes on from where it was", handle.id)


async def start_singleton(deployment: Deployment, id: str, state: bytes) -> bool:
    """Start the ledger or an admission. False if it is running already."""
    names = deployment.names
    kind, summary = LEDGER_WORKFLOW, LEDGER_SUMMARY
    if id != names.ledger:
        kind, summary = ADMISSION_WORKFLOW, admission_summary(names.provider(id))
    with suppress(WorkflowAlreadyStartedError):
        await deployment.temporal.start_workflow(
            kind,
            args=[state],
            id=id,
            task_queue=names.admission_queue,
            task_timeout=_TASK_TIMEOUT,
            static_summary=summary,
            memo={PURPOSE_MEMO: summary},
        )
        return True
    return False


async def _overtaken(handle: Handle, last: Run) -> bool:
    """Whether another worker was quicker, so that what this one has read may be out of date."""
    latest = await describe(handle)
    return (latest and latest.run_id) != (last and last.run_id)
