"""Recognising a task that a plain Temporal client has started again.

Unless its starter says otherwise, Temporal lets a workflow follow a closed one of the same id.
"""

from temporalio.client import WorkflowExecutionDescription
from temporalio.service import RPCError, RPCStatusCode

from sluicegate.store.deployment import Deployment, describe
from sluicegate.store.jobs import find_job
from sluicegate.store.names import FIRST_RUN, with_id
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
    handle = deployment.temporal.get_workflow_handle(run.id, run_id=run.run_id)
    event = await anext(handle.fetch_history_events(page_size=1))
    start = event.workflow_execution_started_event_attributes
    was_reset = start.original_execution_run_id not in ("", run.run_id)
    return not (SUMMARY_MEMO in start.memo.fields or start.continued_execution_run_id or was_reset)


async def _run_before(
    deployment: Deployment, run: WorkflowExecutionDescription
) -> WorkflowExecutionDescription | None:
    temporal = deployment.temporal
    try:
        runs = [each async for each in temporal.list_workflows(with_id(run.id))]
    except RPCError as error:
        if error.status != RPCStatusCode.UNIMPLEMENTED:  # as on the time-skipping server
            raise
        return None
    earlier = (each for each in runs if each.id == run.id and each.start_time < run.start_time)
    last = max(earlier, key=lambda each: each.start_time, default=None)
    return (
        await describe(temporal.get_workflow_handle(run.id, run_id=last.run_id)) if last else None
    )
