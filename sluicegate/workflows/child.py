"""Running a task from a workflow of your own."""

from typing import Any

from pydantic_core import to_jsonable_python
from temporalio import workflow
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import (
    ApplicationError,
    CancelledError,
    ChildWorkflowError,
    TerminatedError,
)

from sluicegate.model.errors import BadInput
from sluicegate.model.params import check_storable
from sluicegate.model.records import ErrorCode, Record, Status, TaskError, TaskSpec, TaskSummary
from sluicegate.store.names import TASK_WORKFLOW, Names
from sluicegate.store.shapes import TaskOutcome


async def run_task(
    handler: str, params: Any, *, task_queue: str = "sluicegate", **options: Any
) -> Record:
    """Run a task as a child workflow, and return its record for every final status.

    The options are those of `Client.submit`. Cancelling or closing the caller cancels the task.
    """
    try:
        spec = TaskSpec.parse(handler=handler, params=params, **options)
        check_storable(spec.params, "params")
        check_storable(spec.metadata, "metadata")
    except BadInput as error:
        raise ApplicationError(str(error), type="InvalidTask", non_retryable=True) from None
    spec.params = to_jsonable_python(spec.params)
    summary = TaskSummary.of(spec, spec.id or workflow.uuid4().hex, workflow.now())
    try:
        outcome = await workflow.execute_child_workflow(
            TASK_WORKFLOW,
            spec.request(),
            id=Names(task_queue).task(summary.id),
            task_queue=task_queue,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
            static_summary=spec.headline(),
        )
    except ChildWorkflowError as error:
        cause = error.cause
        if isinstance(cause, ApplicationError) and cause.details:
            outcome = cause.details[0]
        elif isinstance(cause, CancelledError | TerminatedError):
            if workflow.cancellation_reason() is not None:
                raise
            code = ErrorCode.CANCELED if isinstance(cause, CancelledError) else ErrorCode.TERMINATED
            why = TaskError(code=code, message=f"the task was {code}")
            outcome = dict(summary) | {
                "status": Status.CANCELED,
                "error": why,
                "ended_at": workflow.now(),
            }
        else:
            raise
    if TaskOutcome.model_validate(outcome).result_pages:
        raise ApplicationError(
            f"the result is too large for a workflow; read task {summary.id!r} in an activity",
            type=ErrorCode.RESULT_TOO_LARGE.value,
            non_retryable=True,
        )
    return Record.model_validate(outcome | {"params": spec.params, "metadata": spec.metadata})
