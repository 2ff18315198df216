"""Counting a provider's slots, sends and purchases from the records of its tasks.

Each task is read once for all three. Two readings could find a purchase and miss its slot, and no
audit would then correct its estimate.
"""

import asyncio
import time

from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus

from sluicegate.admission.cost import NOTHING, encode, slots_for
from sluicegate.admission.journal import Book, Charge, task_key
from sluicegate.admission.messages import Entry, Lane, Ticket
from sluicegate.admission.rebuild import Bought, Census
from sluicegate.model.groups import batched
from sluicegate.model.periods import quarter_of
from sluicegate.model.records import Status, TaskSummary
from sluicegate.recovery.listing import list_pages
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import JobRecord
from sluicegate.store.jobs import Trace, read_hand_over, trace_job
from sluicegate.store.missing import describe
from sluicegate.store.names import JOB_WORKFLOW, PROVIDER, SUBMIT_ACTIVITY
from sluicegate.store.purchases import read_receipts, runs_since
from sluicegate.store.queries import all_tasks, at, runs_on, with_name
from sluicegate.store.shapes import Purchase
from sluicegate.store.tasks import read_life, read_purchases

_AT_ONCE = 20
_LONGEST_PERIOD = 32 * 86400


async def take_census(
    deployment: Deployment, provider: str, book: Book, *, sends_since: float, open_since: float
) -> Census:
    """Its purchases are those of the tasks that were still open at `open_since`, or began later."""
    counter, names = _Counter(deployment, provider, sends_since), deployment.names
    open_since = max(open_since, time.time() - _LONGEST_PERIOD)
    # A task that shows as waiting may have just got a grant.
    may_hold = await _ids(
        deployment,
        f"{all_tasks(names)} AND ({with_name(PROVIDER, provider)} OR {PROVIDER.name} IS NULL) AND "
        "(ExecutionStatus IN ('Running', 'Terminated', 'TimedOut') "
        f"OR CloseTime > {at(sends_since)})",
    )
    may_have_bought = await _ids(deployment, runs_since(deployment, open_since))

    async def count(id: str) -> None:
        if (run := await describe(deployment.temporal.get_workflow_handle(id))) is None:
            return
        life = await read_life(deployment, run)
        # A task that is at another provider has published all that it has bought here.
        is_here = id in may_hold or (not run.close_time and life.provider in (None, provider))
        trace = await trace_job(deployment, run) if is_here else None
        if trace and trace.job:
            _forget_partial_ending(trace.job, run)
            await counter.count_slots(run, life, trace, trace.job)
        if id in may_have_bought:
            purchases = await read_purchases(deployment, run, job=trace.job if trace else None)
            counter.census.created[task := task_key(life.id)] = life.created_at.timestamp()
            counter.count_purchases(life.tenant, purchases, task)

    # Tasks first, since a slot only ever passes from a task to a job workflow unannounced.
    for ids in batched(may_hold | may_have_bought, _AT_ONCE):
        await asyncio.gather(*map(count, ids))
    jobs = f"{runs_on(names.work_queue, JOB_WORKFLOW)} AND ExecutionStatus != 'Completed'"
    for ids in batched(await _ids(deployment, jobs), _AT_ONCE):
        await asyncio.gather(*map(counter.count_job_workflow, ids))
    # After the tasks, since one that is being erased has its receipt before it goes.
    for receipt in await read_receipts(deployment, min(sends_since, open_since)):
        counter.count_purchases(receipt.tenant, receipt.purchases)
        sends = (job.at for job in receipt.purchases if job.provider == provider)
        counter.census.sends += [at for at in sends if at > sends_since]
    await counter.count_outlived(book)
    return counter.census


async def _ids(deployment: Deployment, query: str) -> dict[str, None]:
    """All at once: a task that closes moves in the list, and could be missed while we read."""
    pages = list_pages(deployment, query)
    return {run.execution.workflow_id: None async for page in pages for run in page}


class _Counter:
    def __init__(self, deployment: Deployment, provider: str, sends_since: float) -> None:
        self.census = Census()
        self._deployment = deployment
        self._provider = provider
        self._sends_since = sends_since

    async def count_slots(
        self, run: WorkflowExecutionDescription, life: TaskSummary, trace: Trace, job: JobRecord
    ) -> None:
        if job.call.provider != self._provider:
            return
        is_open = run.close_time is None
        sent = job.tracking.submitted if job.tracking else None
        if sent is None and run.close_time:
            sent = run.close_time.timestamp()
        requests = slots_for(job.call.estimate)
        if sent is None:
            self.census.untimed_sends += requests
        elif sent > self._sends_since:
            self.census.sends += [sent] * requests

        if await self.count_job_workflow(self._deployment.names.job(job.grant)):
            return
        # A task that waits after a retry, or to buy another job, would never release the old grant.
        if job.grant in trace.received or not is_open:
            entry = _entry(job, created=round(life.created_at.timestamp() * 1000))
            waits = job.ending and life.status is Status.PENDING_SUBMIT
            self.census.hold(job.grant, entry, job=not job.ending, tenant=is_open and not waits)

    async def count_job_workflow(self, id: str) -> bool:
        """Whether there is one."""
        run = await describe(self._deployment.temporal.get_workflow_handle(id))
        if run and run.status != WorkflowExecutionStatus.COMPLETED:
            job = (await read_hand_over(self._deployment, run)).job
            if job.call.provider == self._provider:
                self.census.hold(job.grant, _entry(job, created=0), job=True, tenant=False)
        return run is not None

    def count_purchases(self, tenant: str | None, jobs: list[Purchase], task: str = "") -> None:
        for job in (each for each in jobs if each.provider == self._provider):
            whose = tenant or "", job.account or ""
            charge = Charge(*whose, quarter_of(job.at), encode(job.usage), job.handler)
            self.census.bought[job.grant] = Bought(job.at, charge, job.final, task)

    async def count_outlived(self, book: Book) -> None:
        """Add what job workflows know of the book's estimates that no task has listed."""
        bought, deployment = self.census.bought, self._deployment
        for grant, (charge, *_) in book.estimates.items():
            if grant in bought or (watcher := await describe(deployment.job(grant))) is None:
                continue
            job = (await read_hand_over(deployment, watcher)).job
            if used := job.used:
                reported = charge._replace(cost=encode(used.amounts) or NOTHING)
                bought[grant] = Bought(charge.quarter, reported, True)
            # One that has ended with no word has left it to its task, unless that was deleted.
            elif watcher.status != WorkflowExecutionStatus.COMPLETED or not job.call.purchase:
                bought[grant] = Bought(charge.quarter, charge, False)


def _forget_partial_ending(job: JobRecord, run: WorkflowExecutionDescription) -> None:
    """A bundle's checkpoints say how it would end if it were cut off, while its calls go on."""
    submits = (each.activity_type.name for each in run.raw_description.pending_activities)
    is_bundle = job.ending is not None and job.ending.answers is not None
    if is_bundle and not run.close_time and SUBMIT_ACTIVITY in submits:
        job.ending = None


def _entry(job: JobRecord, created: int) -> Entry:
    """No task asks with the attempt -1, so this entry is never taken for one that waits."""
    call = job.call
    lane = Lane(call.tenant or "", call.account or "", call.handler)
    return Entry(lane, Ticket(0, created, created, call.task_id, -1, encode(call.estimate)))
