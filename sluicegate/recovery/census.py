"""Counting a provider's jobs and recent submits from the records of its tasks."""

import asyncio

from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus

from sluicegate.admission.cost import encode, slots_for
from sluicegate.admission.messages import Entry, Lane, Ticket
from sluicegate.admission.rebuild import Census
from sluicegate.model.records import Status
from sluicegate.recovery.listing import list_pages
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import JobRecord
from sluicegate.store.jobs import forget_partial_ending, read_hand_over, trace_job
from sluicegate.store.missing import describe
from sluicegate.store.names import JOB_WORKFLOW, PROVIDER
from sluicegate.store.purchases import read_receipts
from sluicegate.store.queries import all_tasks, at, runs_on, with_name
from sluicegate.store.tasks import read_life

_AT_ONCE = 20


async def take_census(deployment: Deployment, provider: str, sends_since: float) -> Census:
    """Read every task that may have a job: one that shows as waiting may have just got a grant."""
    counter = _Counter(deployment, provider, sends_since)
    names, since = deployment.names, at(sends_since)
    tasks = (
        f"{all_tasks(names)} AND "
        f"({with_name(PROVIDER, provider)} OR {PROVIDER.name} IS NULL) AND "
        f"(ExecutionStatus IN ('Running', 'Terminated', 'TimedOut') OR CloseTime > {since})"
    )
    jobs = f"{runs_on(names.work_queue, JOB_WORKFLOW)} AND ExecutionStatus != 'Completed'"
    # Tasks first, since a slot only ever passes from a task to a job workflow unannounced.
    for query, count in ((tasks, counter.count_task), (jobs, counter.count_job_workflow)):
        # Ids first: a task that closes moves in the list, and could be missed while we read.
        ids = [r.execution.workflow_id async for p in list_pages(deployment, query) for r in p]
        handles = list(map(deployment.temporal.get_workflow_handle, dict.fromkeys(ids)))
        for start in range(0, len(handles), _AT_ONCE):
            runs = await asyncio.gather(*map(describe, handles[start : start + _AT_ONCE]))
            await asyncio.gather(*(count(run) for run in runs if run))
    for receipt in await read_receipts(deployment, sends_since):
        sends = (job.at for job in receipt.purchases if job.provider == provider)
        counter.census.sends += [at for at in sends if at > sends_since]
    return counter.census


class _Counter:
    def __init__(self, deployment: Deployment, provider: str, sends_since: float) -> None:
        self.census = Census()
        self._deployment = deployment
        self._provider = provider
        self._sends_since = sends_since

    async def count_task(self, run: WorkflowExecutionDescription) -> None:
        trace = await trace_job(self._deployment, run)
        if (job := trace.job) is None or job.call.provider != self._provider:
            return
        forget_partial_ending(job, run)
        life, is_open = await read_life(self._deployment, run), run.close_time is None
        sent = job.tracking.submitted if job.tracking else None
        if sent is None and run.close_time:
            sent = run.close_time.timestamp()
        requests = slots_for(job.call.estimate)
        if sent is None:
            self.census.untimed_sends += requests
        elif sent > self._sends_since:
            self.census.sends += [sent] * requests

        if watcher := await describe(self._deployment.job(job.grant)):
            await self.count_job_workflow(watcher)
        # A task that waits after a retry, or to buy another job, would never release the old grant.
        elif job.grant in trace.received or not is_open:
            entry = _entry(job, created=round(life.created_at.timestamp() * 1000))
            waits = job.ending and life.status is Status.PENDING_SUBMIT
            self.census.hold(job.grant, entry, job=not job.ending, tenant=is_open and not waits)

    async def count_job_workflow(self, run: WorkflowExecutionDescription) -> None:
        if run.status != WorkflowExecutionStatus.COMPLETED:
            job = (await read_hand_over(self._deployment, run)).job
            if job.call.provider == self._provider:
                self.census.hold(job.grant, _entry(job, created=0), job=True, tenant=False)


def _entry(job: JobRecord, created: int) -> Entry:
    """No task asks with the attempt -1, so this entry is never taken for one that waits."""
    call = job.call
    lane = Lane(call.tenant or "", call.account or "", call.handler)
    return Entry(lane, Ticket(0, created, created, call.task_id, -1, encode(call.estimate)))
