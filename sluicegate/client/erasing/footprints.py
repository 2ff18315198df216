"""Finding every run that belongs to a task, and whether the task may be erased."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from temporalio.client import WorkflowExecution, WorkflowExecutionDescription

from sluicegate.admission.state import HOLDERS
from sluicegate.client.connection import ask
from sluicegate.client.restarting import last_life
from sluicegate.client.runs import Run, list_runs, pauses, search
from sluicegate.handlers.result_files import links_in
from sluicegate.model.errors import BadInput, MovedOn
from sluicegate.model.records import TaskSpec
from sluicegate.store.bundles import read_answers, unpack_calls
from sluicegate.store.deployment import Deployment
from sluicegate.store.events import settle_end
from sluicegate.store.files import own_uploads
from sluicegate.store.job_record import HEARTBEAT_TIMEOUT, Answers
from sluicegate.store.jobs import find_job, trace_job
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.names import FINAL_BATCH_WORKFLOW
from sluicegate.store.outcomes import read_outcome
from sluicegate.store.purchases import Receipt
from sluicegate.store.queries import all_tasks, quoted
from sluicegate.store.shapes import TaskOutcome
from sluicegate.store.tasks import describe_task, parse_request, read_life, read_purchases


@dataclass
class Footprint:
    id: str
    last: WorkflowExecutionDescription
    receipt: Receipt
    runs: list[Run] = field(default_factory=list)
    """In the order of their deletion. The task's latest run is last."""
    grants: set[str] = field(default_factory=set)
    providers: set[str] = field(default_factory=set)
    """Those that it has had a grant for."""
    active: tuple[float, float] = (0, 0)
    """From its first submit to the end of its last workflow."""
    helpers: set[str] = field(default_factory=set)
    """The ids of its job workflows, its on_final workflows and the one that `resolve` starts."""
    old_pages: set[str] = field(default_factory=set)
    """Format 1 named a page after its content, so other tasks may have these too."""
    uploads: set[str] = field(default_factory=set)
    """Their keys in `storage`."""
    rows: set[str] = field(default_factory=set)
    """The ids under which a bundle has kept files, which its command may never have collected."""


async def footprints(
    deployment: Deployment, seen: Mapping[str, str | None]
) -> tuple[list[Footprint], dict[str, BadInput]]:
    """The tasks that may be erased, and by id why the others may not."""
    names, tasks, refusals = deployment.names, list[Footprint](), dict[str, BadInput]()

    async def find(id: str) -> None:
        try:
            tasks.append(await _ended(deployment, id, seen[id]))
        except BadInput as error:
            refusals[id] = error

    async def examine(task: Footprint) -> None:
        try:
            await _examine(deployment, task, [run for run in own if run.id == task.last.id])
        except BadInput as error:
            refusals[task.id] = error

    async def confirm(task: Footprint) -> None:
        latest = await describe(deployment.task(task.id))
        if latest and latest.run_id != task.last.run_id:
            refusals[task.id] = started_again(task.id)

    await asyncio.gather(*map(find, seen))
    async for _ in pauses("list the tasks' runs"):
        own = await list_runs(deployment, [task.last.id for task in tasks])
        missing = {task.last.run_id: task for task in tasks}.keys() - {run.run_id for run in own}
        # One that is in no list and no longer exists is being erased by somebody else.
        unlisted = [task.last for task in tasks if task.last.run_id in missing]
        if not any([await _describe(deployment, run) for run in unlisted]):
            break
    await asyncio.gather(*map(examine, tasks))
    tasks = [task for task in tasks if task.id not in refusals]

    prefixes = {t.id: (names.page(names.result_prefix(t.id)), names.events_of(t.id)) for t in tasks}
    helpers = {id for task in tasks for id in task.helpers}
    others = await list_runs(deployment, helpers, sum(prefixes.values(), ()))
    for task in tasks:
        found = [r for r in others if r.id in task.helpers or r.id.startswith(prefixes[task.id])]
        found += await _unshared_pages(deployment, task, tasks)
        task.runs = list(dict.fromkeys([*(Run(run.id, run.run_id) for run in found), *task.runs]))
    # The lists above may have the workflows of a life that has begun since, and that must go on.
    await asyncio.gather(*map(confirm, tasks))
    return [task for task in tasks if task.id not in refusals], refusals


def started_again(id: str) -> BadInput:
    return BadInput(f"task {id!r} was started again while it was being erased; erase it again")


async def _ended(deployment: Deployment, id: str, seen: str | None) -> Footprint:
    run, life = await last_life(deployment, await describe_task(deployment, id))
    if seen not in (None, run.run_id):
        raise MovedOn(id, life.status)
    if run.close_time is None:
        raise BadInput(f"task {id!r} is {life.status}; cancel it or let it end, then erase it")
    began, ended = life.created_at.timestamp(), run.close_time.timestamp()
    receipt = Receipt(tenant=life.tenant, life_began=began, ended=ended, purchases=[])
    return Footprint(id, run, receipt)


async def _examine(deployment: Deployment, task: Footprint, runs: list[WorkflowExecution]) -> None:
    """Fill in the footprint from the task's histories. Raises if its job may be alive."""
    names, submits, finals = deployment.names, list[float](), list[str]()
    earlier = [await _describe(deployment, run) for run in runs if run.run_id != task.last.run_id]
    for run in (*filter(None, earlier), task.last):
        trace = await trace_job(deployment, run)
        jobs = [each for each in (trace.carried.earlier, trace.job) if each]
        task.grants |= trace.received | {g for each in jobs for g in (each.grant, each.attempt)}
        task.providers |= trace.providers | {each.call.provider for each in jobs}
        finals += await settle_end(deployment, run)
        submits += filter(None, [trace.first_activity])
        task.runs.append(Run(run.id, run.run_id))
        endings = [each.ending for each in jobs if each.ending]
        with suppress(BadInput):  # A plain Temporal client may have sent anything.
            spec = parse_request(trace.request)
            task.uploads |= own_uploads(spec.params, task.receipt.tenant)
            for answers in (each.answers for each in endings if each.answers):
                task.rows |= await _rows_with_files(deployment, spec, answers)
        task.old_pages |= {page for e in endings for page in e.result_pages if "/" not in page}
        if (task.uploads or any(each.files for each in endings)) and deployment.storage.is_absent:
            raise BadInput(
                f"task {task.id!r} has files, and they are not in {deployment.storage.where}; "
                "erase it where the workers' `storage` is"
            )
    helpers = [names.confirmation(task.id), *map(names.job, task.grants), *finals]

    ends = [task.receipt.ended]
    for id in helpers:
        helper = await _wound_up(deployment, task, id)
        if helper and helper.workflow_type != FINAL_BATCH_WORKFLOW:  # which has nothing but ids
            task.helpers.add(id)
            task.runs.insert(0, Run(id, helper.run_id))  # lists may not show it yet
            ends.append((helper.close_time or helper.start_time).timestamp())
    await _refuse_live_job(deployment, task)
    task.active = min(submits, default=task.receipt.life_began), max(ends)
    purchases = await read_purchases(deployment, task.last)
    task.receipt.purchases = [each.model_copy(update={"job_id": None}) for each in purchases]


async def _rows_with_files(deployment: Deployment, spec: TaskSpec, answers: Answers) -> set[str]:
    with unless_missing():  # An erase that was cut short has deleted the files before the pages.
        calls = unpack_calls(spec.bundle.calls) if spec.bundle else []
        return {
            calls[each.call].id
            for each in await read_answers(deployment, answers)
            if each.ending and not each.ending.error and links_in(each.ending.result)
        }
    return set()


async def _wound_up(deployment: Deployment, task: Footprint, id: str) -> WorkflowExecution | None:
    handle = deployment.temporal.get_workflow_handle(id)
    while (run := await describe(handle)) and run.close_time is None:
        if id.startswith(deployment.names.events_of(task.id)):
            break  # A webhook that is down must not keep a task's data from being erased.
        if time.time() < task.receipt.ended + deployment.timings.winding_up:
            await asyncio.sleep(0.2)
        elif run.workflow_type == FINAL_BATCH_WORKFLOW:
            raise BadInput(
                f"on_final has not yet taken task {task.id!r} or one that ended with it, or a "
                f"webhook is slow; erase it once the workflow {id} has ended"
            )
        elif id.startswith(deployment.names.on_final("")):
            raise BadInput(
                f"on_final has not yet taken task {task.id!r}; let it, or terminate the "
                f"workflow {id}, then erase the task"
            )
        else:
            raise _may_be_alive(task)
    return run


async def _refuse_live_job(deployment: Deployment, task: Footprint) -> None:
    job = await find_job(deployment, task.last)
    if job is None or job.ending:
        return
    # The polls of a terminated task save its files until their next heartbeat.
    saving = job.tracking and job.tracking.unsaved
    if job.unknown or (saving and time.time() < task.receipt.ended + HEARTBEAT_TIMEOUT):
        raise _may_be_alive(task)
    # No history has its end, as when the task was terminated. Its slot is held while it lives.
    admission = deployment.admission(job.call.provider)
    holders = HOLDERS.unpack(await ask(deployment, admission, "holders", kind=bytes))
    if any(holders[grant].job for grant in task.grants & holders.keys()):
        raise _may_be_alive(task)


def _may_be_alive(task: Footprint) -> BadInput:
    return BadInput(
        f"task {task.id!r} may have a job that is still running; wait for that to end, or "
        "resolve the task if its outcome is unknown, then erase it"
    )


async def _unshared_pages(
    deployment: Deployment, task: Footprint, erased: list[Footprint]
) -> list[WorkflowExecution]:
    """The runs of a task's old pages, unless a task that stays has the very same result."""
    names = deployment.names
    runs = await list_runs(deployment, [names.page(page) for page in task.old_pages])
    if not runs:
        return []
    written = runs[0].start_time, runs[-1].close_time or runs[-1].start_time
    query = (
        f"{all_tasks(deployment.names)} AND ExecutionStatus = 'Completed' AND "
        f"CloseTime >= {quoted(written[0].isoformat())} AND "
        f"StartTime <= {quoted(written[1].isoformat())}"
    )
    shared: set[str] = set()
    for other in await search(deployment, query):
        life = await read_life(deployment, other)
        if all(each.id != life.id for each in erased):
            with unless_missing():
                outcome = await read_outcome(deployment, deployment.handle(other))
                shared.update(map(names.page, TaskOutcome.model_validate(outcome).result_pages))
    return [run for run in runs if run.id not in shared]


async def _describe(
    deployment: Deployment, run: WorkflowExecution
) -> WorkflowExecutionDescription | None:
    return await describe(deployment.handle(run))
