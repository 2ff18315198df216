"""Starting admission and the ledger, and bringing them back whole after a termination."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import workflow as current
from temporalio.api.enums.v1 import EventType
from temporalio.client import WorkflowExecutionDescription, WorkflowHistory
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.worker import (
    ExecuteWorkflowInput,
    Interceptor,
    Replayer,
    UnsandboxedWorkflowRunner,
    WorkflowInboundInterceptor,
)

from sluicegate.model.logs import log
from sluicegate.store.deployment import Deployment, Handle, describe
from sluicegate.workflows.admission import AdmissionWorkflow
from sluicegate.workflows.common import Signal
from sluicegate.workflows.ledger import LedgerWorkflow

Singleton = type[AdmissionWorkflow] | type[LedgerWorkflow]

_TASK_TIMEOUT = timedelta(seconds=20)
"""A replay that takes longer starts over, but a worker that dies in mid-task stalls us as long."""


async def ensure_running(
    deployment: Deployment,
    handle: Handle,
    workflow: Singleton,
    blank: Callable[[], bytes],
    summary: str,
) -> None:
    """Only a workflow that has never existed starts from `blank`.

    Signal-with-start would bring a terminated one back empty, to admit on top of running jobs.
    """
    run = await describe(handle)
    if run and run.close_time is None:
        return
    state = workflow.catch_up(*await _remains(deployment, run)) if run else blank()
    latest = await describe(handle)
    if (latest and latest.run_id) != (run and run.run_id):
        return  # another worker was quicker, and what we read may be out of date
    with suppress(WorkflowAlreadyStartedError):
        await deployment.temporal.start_workflow(
            workflow.run,
            args=[state],
            id=handle.id,
            task_queue=deployment.names.admission_queue,
            task_timeout=_TASK_TIMEOUT,
            static_summary=summary,
        )
        if run:
            log.warning("%s had closed, and goes on from where it was", handle.id)


async def _remains(
    deployment: Deployment, run: WorkflowExecutionDescription
) -> tuple[bytes, list[Signal]]:
    """The state that a closed run had reached, and the signals that it never got to."""
    handle = deployment.temporal.get_workflow_handle(run.id, run_id=run.run_id)
    history = await handle.fetch_history()
    events = history.events
    read_up_to = max(e.workflow_task_completed_event_attributes.started_event_id for e in events)
    state = (
        await _replay(deployment, history) if read_up_to else (await deployment.input(handle))[0]
    )
    unread = []
    for event in events[read_up_to:]:
        if event.event_type == EventType.EVENT_TYPE_WORKFLOW_EXECUTION_SIGNALED:
            signal = event.workflow_execution_signaled_event_attributes
            args = await deployment.decode(handle, signal.input.payloads)
            unread.append(Signal(signal.signal_name, args, event.event_time.ToNanoseconds() / 1e9))
    return state, unread


async def _replay(deployment: Deployment, history: WorkflowHistory) -> bytes:
    """Not a query: Temporal refuses those for good if the run's last workflow task kept failing."""
    instances: list[AdmissionWorkflow | LedgerWorkflow] = []

    class Keeping(WorkflowInboundInterceptor):
        async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
            instances.append(current.instance())
            return await super().execute_workflow(input)

    class Keeper(Interceptor):
        def workflow_interceptor_class(self, _: object) -> type[Keeping]:
            return Keeping

    await Replayer(
        workflows=[AdmissionWorkflow, LedgerWorkflow],
        workflow_runner=UnsandboxedWorkflowRunner(),
        namespace=deployment.temporal.namespace,
        data_converter=deployment.temporal.data_converter,
        interceptors=[Keeper()],
        build_id="sluicegate",
    ).replay_workflow(history)
    return instances[-1].snapshot()
