"""Finding the runs of earlier formats, and starting each again in today's.

One workflow does it for all workers. It keeps no list of what is done: a run that has been started
again is no longer old. So an upgrade that was cut short is simply run again.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Collection
from datetime import timedelta
from operator import itemgetter
from typing import Any

from temporalio import activity, workflow
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.client import WorkflowExecutionDescription
from temporalio.common import RetryPolicy, WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError

from sluicegate.activities.calls import unless_stopped
from sluicegate.activities.heartbeats import Heartbeats
from sluicegate.model.logs import log
from sluicegate.model.records import Status
from sluicegate.recovery.listing import first_page, list_pages
from sluicegate.store.deployment import Deployment
from sluicegate.store.holders import read_holders
from sluicegate.store.journal import providers_with_journals, read_latest
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.names import (
    ADMISSION_WORKFLOW,
    FORMAT,
    TASK_WORKFLOW,
    UPGRADE_WORKFLOW,
)
from sluicegate.store.queries import OPEN, all_tasks, at, one_of, runs_on
from sluicegate.store.retries import warning_on_failure
from sluicegate.store.shapes import SUMMARY_MEMO
from sluicegate.upgrade import earlier, others, tasks
from sluicegate.upgrade.backfill import backfill

Listed = list[WorkflowExecutionInfo]

_WAITING = Status.PENDING_SUBMIT
_AT_ONCE = 16
_LOOK_INTERVAL = 5.0
_ROUTINE_LOOKS = 12
"""With no old worker about, only one look in so many lists runs. Old clients still start some."""


@workflow.defn(name=UPGRADE_WORKFLOW)
class UpgradeWorkflow:
    @workflow.run
    async def run(self, providers: list[str]) -> None:
        await workflow.execute_activity_method(
            Upgrade.carry_out,
            providers,
            summary="Start the runs of earlier formats again",
            start_to_close_timeout=timedelta(days=3650),
            heartbeat_timeout=timedelta(seconds=10),
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=5)),
        )


class Upgrade:
    def __init__(
        self, deployment: Deployment, providers: Collection[str], timezone: str | None
    ) -> None:
        self._timezone = timezone
        self._deployment = deployment
        self._providers = sorted(providers)

    async def is_due(self) -> bool:
        """Whether an earlier format still has the deployment, so that this worker must wait."""
        names = self._deployment.names
        owners = [names.ledger, *map(names.admission, self._providers)]
        return any(await asyncio.gather(*map(self._old, [*owners, *map(names.controls, owners)])))

    async def take_over(self) -> None:
        """Return once admission and the ledger are in today's format. The tasks follow."""
        log.info("the deployment is of an earlier release; taking over once its workers have gone")
        while True:
            with warning_on_failure("take over from the earlier release"):
                if not await self.is_due():
                    return
                await self._begin()
            await asyncio.sleep(0.5)

    async def watch(self) -> None:
        """An old worker or client that turns up later begins old runs. Have those restarted."""
        looks = 0
        while True:
            with warning_on_failure("look for runs of earlier releases"):
                if looks % _ROUTINE_LOOKS == 0 or await earlier.last_poll(self._deployment):
                    queries = self._old_others(), self._old_tasks(0)
                    if any([await first_page(self._deployment, query) for query in queries]):
                        await self._begin()
            looks += 1
            await asyncio.sleep(_LOOK_INTERVAL)

    @activity.defn(name="sluicegate.upgrade")
    async def carry_out(self, providers: list[str]) -> None:
        # The heartbeat keeps the time of the takeover, before which any task may be old.
        taken_over = list(activity.info().heartbeat_details) or [0.0]
        heartbeats = Heartbeats(lambda: tuple(taken_over))

        async def work() -> None:
            # A new ledger names its providers only after its first step, so the old one is asked.
            known = {*providers, *(await self._deployment.directory()).providers}
            if await self._restart_singletons(known):
                taken_over[0] = time.time()
                heartbeats.hasten(0)
            # An old run may not show yet what it has bought, so the journals come last.
            await self._restart_the_rest(taken_over[0])
            await self._fill_journals(known)

        try:
            if not (working := await unless_stopped(work())).done():
                raise ApplicationError("the worker is stopping; another will carry on")
            working.result()
        finally:
            heartbeats.stop()

    async def _begin(self) -> None:
        deployment = self._deployment
        await deployment.temporal.start_workflow(
            UpgradeWorkflow.run,
            self._providers,
            id=deployment.names.upgrade,
            task_queue=deployment.names.admission_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            static_summary=f"Starts the runs of earlier releases again, in format {FORMAT}",
        )

    async def _restart_singletons(self, known: set[str]) -> bool:
        """Wait for the old workers to go, unless they have lost the deployment already."""
        deployment, names = self._deployment, self._deployment.names
        while ledger := await self._old(names.ledger):
            if not await earlier.old_worker_answers(deployment, ledger):
                break
            await asyncio.sleep(1)
        query = f"{runs_on(earlier.admission_queue(names), ADMISSION_WORKFLOW)} AND {OPEN}"
        listed = (run.execution.workflow_id for run in await first_page(deployment, query))
        # The ledger is last, so that until all are done it tells workers to wait.
        owners = [*sorted({*listed, *map(names.admission, known)}), names.ledger]
        old = [await self._old(id) for id in (names.changes, *map(names.controls, owners), *owners)]
        for run in filter(None, old):
            await others.restart(deployment, run)
        return any(old)

    async def _fill_journals(self, known: set[str]) -> None:
        while True:
            with warning_on_failure("fill the journal from the records of tasks"):
                providers = known.union(await providers_with_journals(self._deployment))
                books = {each: (await read_latest(self._deployment, each))[0] for each in providers}
                if not (waiting := {each: book for each, book in books.items() if book.backfill}):
                    return
                await backfill(self._deployment, waiting, self._timezone)
            await asyncio.sleep(0.5)

    async def _old(self, id: str) -> WorkflowExecutionDescription | None:
        run = await describe(self._deployment.temporal.get_workflow_handle(id))
        return run if run and earlier.is_old(run, self._deployment.names) else None

    async def _restart_the_rest(self, taken_over: float) -> None:
        """Go round until a round finds nothing new, since lists may lag and a restart may fail."""
        done: set[str] = set()
        while True:
            old_tasks = await self._listed(self._old_tasks(taken_over), done)
            # The `on_final` child of an open task has nothing to say, and goes once that has.
            waiting = {run.execution.run_id for run in old_tasks}
            old_others = await self._listed(self._old_others(), done)
            runs = [run for run in old_others if run.parent_execution.run_id not in waiting]
            if not (runs or old_tasks):
                return
            log.info("starting %d tasks of an earlier release again", len(old_tasks))
            async with asyncio.TaskGroup() as group:
                for some in (runs, *await self._in_order(old_tasks)):
                    await self._restart_each(some, group, done)
            await asyncio.sleep(1)

    async def _listed(self, query: str, done: set[str]) -> Listed:
        pages = list_pages(self._deployment, query)
        return [run async for page in pages for run in page if run.execution.run_id not in done]

    async def _restart_each(self, runs: Listed, group: asyncio.TaskGroup, done: set[str]) -> None:
        """The first go one by one, so that the front of a line keeps its exact order."""
        turns, width = asyncio.Semaphore(1), 1

        async def restart(run: WorkflowExecutionInfo) -> None:
            nonlocal width
            with warning_on_failure("start a run of an earlier release again"):
                try:
                    finished = await self._restart(run)
                finally:
                    turns.release()
                    if width < _AT_ONCE:
                        width += 1
                        turns.release()
                while not finished:
                    await asyncio.sleep(1)
                    finished = await self._restart(run)
                done.add(run.execution.run_id)

        for run in runs:
            await turns.acquire()
            group.create_task(restart(run))

    async def _restart(self, listed: WorkflowExecutionInfo) -> bool:
        """False if it is too early."""
        deployment, id = self._deployment, listed.execution
        run = await describe(deployment.temporal.get_workflow_handle(id.workflow_id))
        if run is None or run.run_id != id.run_id or run.close_time:
            return True
        if run.workflow_type == TASK_WORKFLOW:
            return await tasks.restart(deployment, run)
        await others.restart(deployment, run)
        return True

    async def _in_order(self, runs: Listed) -> tuple[Listed, Listed]:
        """The tasks that hold a slot, and then the first of each line, the second, and so on."""
        deployment, holding = self._deployment, set[str]()
        for provider in (await deployment.directory()).providers:
            with unless_missing():
                holders = (await read_holders(deployment, provider)).values()
                holding |= {deployment.names.task(each.entry.ticket.task) for each in holders}
        active, waiting = [], []
        for run in runs:
            id, shown = run.execution.workflow_id, await self._shown(run)
            if id in holding or shown.get("status", _WAITING) != _WAITING:
                active.append(run)
            else:
                line = tuple(shown.get(name) for name in ("handler", "account", "tenant"))
                place = -shown.get("priority", 0), run.start_time.ToNanoseconds()
                waiting.append((place, line, run))
        ahead: Counter[object] = Counter()
        turns = []
        for _, line, run in sorted(waiting, key=itemgetter(0)):
            turns.append((ahead[line], run))
            ahead[line] += 1
        return active, [run for _, run in sorted(turns, key=itemgetter(0))]

    async def _shown(self, run: WorkflowExecutionInfo) -> dict[str, Any]:
        await asyncio.sleep(0)  # Thousands are decoded, and the worker must go on meanwhile.
        if SUMMARY_MEMO not in run.memo.fields:
            return {}
        converter = self._deployment.converter(run.execution.workflow_id)
        [stored] = await converter.decode([run.memo.fields[SUMMARY_MEMO]])
        shown: dict[str, Any] = stored[0] if isinstance(stored, list) else stored
        return shown

    def _old_tasks(self, taken_over: float) -> str:
        """The time finds the tasks too, should a server not index the builds of workers."""
        early = f" OR StartTime < {at(taken_over)}" if taken_over else ""
        ours = all_tasks(self._deployment.names)
        return f"{ours} AND {OPEN} AND ({earlier.BY_AN_OLD_WORKER}{early})"

    def _old_others(self) -> str:
        names = self._deployment.names
        queues = one_of([names.task_queue, earlier.admission_queue(names)])
        return f"WorkflowType IN {one_of(others.KINDS)} AND TaskQueue IN {queues} AND {OPEN}"
