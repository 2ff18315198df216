"""A batch's bundles as tasks: starting one, stopping one, and reading what became of its calls."""

import asyncio
import time
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

from temporalio.api.workflow.v1 import PendingActivityInfo
from temporalio.client import WorkflowExecutionDescription, WorkflowFailureError

from sluicegate.admission.messages import Outcome, Settle
from sluicegate.batch.plan import Lane
from sluicegate.batch.server import Server
from sluicegate.batch.state import OpenBundle, State
from sluicegate.client import steering
from sluicegate.client.restarting import retry
from sluicegate.client.starting import start
from sluicegate.handlers.batches import batch_handler
from sluicegate.handlers.configured import Configured
from sluicegate.handlers.connections import http_client
from sluicegate.model.errors import MayPayTwice, SluicegateError
from sluicegate.model.logs import log
from sluicegate.model.records import Bundle, Status, TaskSpec, TaskSummary
from sluicegate.model.usage import BATCHES, total
from sluicegate.store.bundles import (
    CALL,
    Answer,
    BatchFiles,
    BundledCall,
    pack,
    read_answers,
)
from sluicegate.store.job_record import SubmitReport
from sluicegate.store.jobs import activity_context, find_job
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.names import SUBMIT_ACTIVITY
from sluicegate.store.tasks import read_life, read_summary

_LOOK_AGAIN = 2.0


class Harvest(NamedTuple):
    """What a bundle has left."""

    answers: list[Answer]
    others: Outcome
    """What stands for the calls that have no answer: they were not sent, or nobody knows."""
    task: TaskSummary | None = None
    is_final: bool = False
    """The task's error holds for each row, as if it had been alone."""

    def may_be_at_vendor(self, bundle: OpenBundle) -> bool:
        """Whether a vendor's batch may have answers that its task has given up on."""
        is_lost = bundle.is_batch and not self.answers and self.others is Outcome.UNKNOWN
        return is_lost and self.task is not None


class Bundles:
    def __init__(self, server: Server, state: State, handler: Configured, rows: int) -> None:
        self._server = server
        self._deployment = server.client.deployment
        self._storage = self._deployment.storage
        self._state = state
        self._handler = handler
        self._rows = rows

    async def start(
        self, bundle: OpenBundle, lane: Lane, calls: list[BundledCall], delay: float
    ) -> None:
        lines, usage = map(CALL.dump_json, calls), total(call.estimate for call in calls)
        if bundle.is_batch:
            await self._storage.put(BatchFiles.named(bundle.id).calls, b"\n".join([*lines, b""]))
        spec = TaskSpec(
            handler=self._handler.key,
            params={"file": bundle.id} if bundle.is_batch else {},
            id=self._state.task_id(bundle.id),
            tenant=lane.tenant or None,
            account=lane.account or None,
            priority=-lane.rank,
            delay=delay or None,
            timeout=lane.timeout or None,
            overlay=self._handler.overlay,
            batch_rows=self._rows,
            bundle=Bundle(
                handler=self._handler.key,
                usage=usage | {BATCHES: Decimal(1)} if bundle.is_batch else usage,
                calls="" if bundle.is_batch else pack(lines),
            ),
        )
        await start(self._deployment, self._server.client.catalog.check(spec))
        self._state.mark_created(bundle.id)

    async def wait(self, bundle: OpenBundle) -> Harvest:
        """Until nothing more can happen to its calls."""
        id, looked_up = self._state.task_id(bundle.id), False
        while True:
            await self.closed(bundle)
            harvest = await self.harvest(bundle)
            if harvest and harvest.may_be_at_vendor(bundle) and not looked_up:
                # Its time may have run out while no worker ran. A bundle's retry only asks again.
                looked_up, run = True, await self._deployment.task(id).describe()
                with suppress(MayPayTwice):
                    await retry(self._deployment, run, may_pay_twice=False)
            elif harvest:
                return harvest
            else:  # The vendor's batch goes on after its task, as it does while it is cancelled.
                await asyncio.sleep(_LOOK_AGAIN)

    async def closed(self, bundle: OpenBundle) -> None:
        with suppress(WorkflowFailureError), unless_missing():
            await self._deployment.task(self._state.task_id(bundle.id)).result()

    async def harvest(self, bundle: OpenBundle) -> Harvest | None:
        """None while more may happen to its calls."""
        run = await describe(self._deployment.task(self._state.task_id(bundle.id)))
        task = await read_life(self._deployment, run) if run else None
        files = BatchFiles.named(bundle.id)
        if bundle.is_batch and await self._storage.exists(files.answers):
            # Its task must count what it has used before the file may go.
            job = run and await find_job(self._deployment, run)
            if job and job.running:
                return None
            return Harvest(await files.read_answers(self._storage), Outcome.UNKNOWN, task)
        if run is None:
            # Temporal cannot yet have forgotten a task this young, but someone may have erased it.
            young = 0 <= time.time() - bundle.intended_at < self._server.retention
            is_unsent = young and not self._state.was_created(bundle.id)
            return Harvest([], Outcome.UNUSED if is_unsent else Outcome.UNKNOWN)
        job = await find_job(self._deployment, run)
        # On a shared server, a worker that was cut off may yet report more answers.
        is_over = run.close_time or (self._server.own and not _submits(run))
        if job and job.ending and job.ending.answers and is_over:
            answers = await read_answers(self._deployment, job.ending.answers)
            assert task
            task.handler, task.account = job.call.handler, job.call.account
            return Harvest(answers, Outcome.UNKNOWN, task)
        if run.close_time is None or (job and job.running):
            return None
        if job and job.ending and job.ending.error is None:
            raise SluicegateError(
                f"the answers of {bundle.id} are not in {self._storage.where};"
                " give the command and its workers one `storage`, and run it again"
            )
        if job and job.usage:
            return Harvest([], Outcome.UNKNOWN, task)
        if bundle.is_batch and task:
            await self._delete_upload(bundle, task)
        return Harvest([], Outcome.UNUSED, task)

    async def stop(self, bundle: OpenBundle, *, at_vendor: bool = False) -> None:
        """Send no more of its calls. A batch that its vendor has goes on, unless `at_vendor`."""
        id = self._state.task_id(bundle.id)
        if (run := await describe(self._deployment.task(id))) is None or run.close_time:
            return
        task = await read_summary(self._deployment, run)
        only = [Status.PENDING_SUBMIT] if bundle.is_batch and not at_vendor else list(Status)
        if not await steering.cancel(self._deployment, run, task, only):
            await steering.resume(self._deployment, id)  # Another batch's run may have held it.

    async def end_cut_off(self, bundle: OpenBundle) -> None:
        """Where no worker can be alive, end a bundle with its checkpoint, ahead of any timeout."""
        handle = self._deployment.task(self._state.task_id(bundle.id))
        if bundle.is_batch or (run := await describe(handle)) is None or run.close_time:
            return
        job = await find_job(self._deployment, run)
        if job is None or job.ending is None:
            return
        report = SubmitReport(settle=Settle(job.attempt, sent=True), ending=job.ending)
        for pending in _submits(run):
            submit = self._deployment.temporal.get_async_activity_handle(
                workflow_id=run.id, run_id=run.run_id, activity_id=pending.activity_id
            )
            context = activity_context(run, pending, pending.activity_options.task_queue.name)
            with unless_missing():
                await submit.with_context(context).complete(report)
                return
        with unless_missing():  # The submit has timed out, and its task waits for a late report.
            await handle.signal("report", report)

    async def discard(self, bundle: OpenBundle) -> None:
        """Call this once the state has the bundle's answers."""
        if bundle.is_batch:
            await self._storage.delete(BatchFiles.named(bundle.id).folder)

    async def _delete_upload(self, bundle: OpenBundle, task: TaskSummary) -> None:
        """A task may have ended between its upload and the create."""
        catalog = self._server.client.catalog
        handler = batch_handler(self._handler, self._storage, catalog.credentials)
        spec = TaskSpec(handler=task.handler, tenant=task.tenant, account=task.account)
        try:
            async with http_client(timeout=10) as http:
                ctx = catalog.direct_context(task.id, spec, http)
                warning = await handler.delete_upload(bundle.id, ctx)
        except SluicegateError as error:
            warning = f"the vendor may still have its upload: {error}"
        if warning:
            log.warning("task %s: %s", task.id, catalog.credentials.scrub_message(warning))


def _submits(run: WorkflowExecutionDescription) -> list[PendingActivityInfo]:
    pending = run.raw_description.pending_activities
    return [each for each in pending if each.activity_type.name == SUBMIT_ACTIVITY]
