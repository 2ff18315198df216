"""Recognising a task that a plain Temporal client has started again.

Unless its starter says otherwise, Temporal lets a workflow follow a closed one of the same id.
"""

from temporalio.client import WorkflowExecutionDescription

from sluicegate.store.deployment import Deployment, start_of, was_reset
from sluicegate.store.jobs import find_job
from sluicegate.store.missing import describe, unless_unsupported
from sluicegate.store.names import FIRST_RUN
from sluicegate.store.shapes import SUMMARY_MEMO
from sluicegate.store.tasks import read_details, read_request


async def repeated_run(
    deployment: Deployment, run: WorkflowExecutionDescription
) -> WorkflowExecutionDescription | None:
    """The earlier run of the same request, if this one began without knowing of it."""
    id = deployment.names.task_id(run.id)
    # `run_task` refuses a known id by itself, and lists are too slow for every task.
    if run.parent_id or not await _began_without_a_past(deployment, run):
        return None
    if (earlier := await _run_before(deployment, run)) is None or await find_job(deployment, run):
        return None
    new, old = [await read_request(deployment, id, each.run_id) for each in (run, earlier)]
    handlers = old.handler, (await read_details(earlier)).first_handler
    if new.handler not in handlers or (new.tenant, new.params) != (old.tenant, old.params):
        return None
    return await repeated_run(deployment, earlier) or earlier


async def _began_without_a_past(deployment: Deployment, run: WorkflowExecutionDescription) -> bool:
    # The mark alone proves nothing, since a starter may copy another run's search attributes.
    created = (
        run.typed_search_attributes.get(FIRST_RUN) and SUMMARY_MEMO in run.raw_info.memo.fields
    )
    if created or (await read_details(run)).created_at:
        return False
    start = await start_of(deployment.handle(run))
    follows = start.continued_execution_run_id or was_reset(run, start)
    return not (follows or SUMMARY_MEMO in start.memo.fields)


async def _run_before(
    deployment: Deployment, run: WorkflowExecutionDescription
) -> WorkflowExecutionDescription | None:
    with unless_unsupported():
        for each in await deployment.runs_of(run.id):
            if each.start_time < run.start_time:
                return await describe(deployment.handle(each))
    return None
