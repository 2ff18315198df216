"""Finding the grants that may hold something for nobody, and having them reconciled.

One list of the open tasks and job workflows, for all providers, clears the healthy holders. Only
the others are looked into, one by one.
"""

import asyncio
import time
from dataclasses import dataclass

from temporalio.client import WorkflowExecutionDescription

from sluicegate.admission.state import Holder
from sluicegate.recovery.listing import list_pages
from sluicegate.store.deployment import Deployment
from sluicegate.store.holders import read_holders
from sluicegate.store.missing import describe
from sluicegate.store.names import JOB_WORKFLOW
from sluicegate.store.queries import OPEN, SENT, one_of, quoted
from sluicegate.store.retries import warning_on_failure
from sluicegate.store.slots import reconcile

_MOST_HEALTHY = 50
"""A round ends after looking into this many holders in vain. The next begins with the others."""
_AT_ONCE = 10


@dataclass
class _Held:
    provider: str
    grant: str
    holder: Holder


class Audit:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._checked_at: dict[str, float] = {}
        """When this worker last looked into each grant of its last round, or 0."""
        self._answers: dict[str, tuple[tuple[str, int], list[_Held]]] = {}
        """Each admission's holders, and its run and length then. Temporal Cloud bills a query."""
        self._pages = 1

    async def round(self) -> int:
        """Audit every provider, since that takes none of its handlers.

        A holder is checked once two rounds have seen it. Returns the pages of its latest list.
        """
        providers = (await self._deployment.directory()).providers
        held = [
            each for found in await asyncio.gather(*map(self._held, providers)) for each in found
        ]
        old = [each for each in held if each.grant in self._checked_at]
        self._checked_at = {each.grant: self._checked_at.get(each.grant, 0) for each in held}
        if not old:
            return self._pages
        started = await self._open_workflows()
        suspects = [e for e in old if e.holder.attempt or not self._has_owner(e, started)]
        suspects.sort(key=lambda e: (self._checked_at[e.grant], self._has_owner(e, started)))
        healthy = 0
        while suspects and healthy < _MOST_HEALTHY:
            batch, suspects = suspects[:_AT_ONCE], suspects[_AT_ONCE:]
            healthy += (await asyncio.gather(*map(self._correct, batch))).count(False)
        return self._pages

    async def _held(self, provider: str) -> list[_Held]:
        admission = self._deployment.admission(provider)
        with warning_on_failure(f"audit provider {provider}"):
            run = await describe(admission)
            if run is None or run.close_time:
                return []
            version = run.run_id, run.history_length
            if (known := self._answers.get(provider)) and known[0] == version:
                return known[1]
            if run.raw_description.pending_workflow_task.attempt > 1:
                return []  # admission is struggling to replay, and a query would be one more replay
            holders = await read_holders(self._deployment, provider)
            if await self._lost_a_page(provider, run, holders):
                return []
            held = [_Held(provider, grant, holder) for grant, holder in holders.items()]
            self._answers[provider] = version, held
            return held
        return []

    async def _lost_a_page(
        self, provider: str, run: WorkflowExecutionDescription, holders: dict[str, Holder]
    ) -> bool:
        """Whether some holders' tickets could not be read. Their loss has admission rebuilt."""
        if not (nameless := {grant for grant, holder in holders.items() if holder.page}):
            return False
        # A page is discarded when its last holder ends, which may have been a moment ago.
        if nameless & (await read_holders(self._deployment, provider)).keys():
            await self._deployment.handle(run).terminate(
                reason="part of its list of running tasks is gone"
            )
        return True

    async def _open_workflows(self) -> dict[str, int]:
        """When each job workflow, and each task that shows a job, began its current run, in ms."""
        names = self._deployment.names
        ours = f"TaskQueue IN {one_of([names.task_queue, names.work_queue])}"
        query = f"{ours} AND {OPEN} AND (WorkflowType = {quoted(JOB_WORKFLOW)} OR {SENT})"
        pages = []
        with warning_on_failure("list running tasks"):  # every holder is then a suspect
            pages = [page async for page in list_pages(self._deployment, query)]
        self._pages = max(1, len(pages))
        return {
            run.execution.workflow_id: run.start_time.ToMilliseconds()
            for page in pages
            for run in page
        }

    def _has_owner(self, held: _Held, started: dict[str, int]) -> bool:
        names, holder = self._deployment.names, held.holder
        if names.job(held.grant) in started:
            return not (holder.tenant or holder.reserved)
        # A run that began later may be a retry, which knows nothing of this grant.
        began = started.get(names.task(holder.entry.ticket.task))
        return began is not None and began <= holder.entry.ticket.created

    async def _correct(self, held: _Held) -> bool:
        """Whether admission's count was wrong."""
        self._checked_at[held.grant] = time.monotonic()
        with warning_on_failure(f"reconcile a slot of provider {held.provider}"):
            if messages := await reconcile(
                self._deployment, held.provider, held.grant, held.holder
            ):
                await self._deployment.tell(held.provider, messages)
                return True
        return False
