"""What the closed runs of admission or the ledger still tell of its state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from temporalio import workflow as current
from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import WorkflowExecutionStartedEventAttributes
from temporalio.client import WorkflowExecutionDescription, WorkflowExecutionStatus, WorkflowHistory
from temporalio.converter import (
    ActivitySerializationContext,
    PayloadCodec,
    SerializationContext,
    WithSerializationContext,
)
from temporalio.worker import (
    ExecuteWorkflowInput,
    Interceptor,
    Replayer,
    UnsandboxedWorkflowRunner,
    WorkflowInboundInterceptor,
)

from sluicegate.model.logs import log
from sluicegate.recovery.listing import first_page
from sluicegate.store.controls import Note
from sluicegate.store.deployment import Deployment, was_reset
from sluicegate.store.missing import describe
from sluicegate.store.queries import with_id
from sluicegate.workflows.admission import AdmissionWorkflow
from sluicegate.workflows.ledger import LedgerWorkflow

Singleton = type[AdmissionWorkflow] | type[LedgerWorkflow]


@dataclass
class Remains:
    state: bytes
    until: float
    """The state has every decision that was made before this time."""
    whole: bool
    """No later decision is missing."""
    controls_known: bool
    """No pause and no run-time limit can be missing."""


async def read_remains(
    deployment: Deployment, kind: Singleton, id: str, last: WorkflowExecutionDescription | None
) -> Remains | None:
    """`last` is the run that closed last, unless that was deleted. None if no run is left."""
    reset = None
    if last:
        history = await deployment.handle(last).fetch_history()
        if not was_reset(last, _start(history)):
            return await _read(deployment, kind, history)
        reset = history

    listed = await first_page(deployment, with_id(id), lambda run: run.execution.workflow_id == id)
    for each in sorted(listed, key=lambda run: run.start_time.ToNanoseconds(), reverse=True):
        handle = deployment.temporal.get_workflow_handle(id, run_id=each.execution.run_id)
        if (run := await describe(handle)) is None or run.close_time is None:
            continue
        if run.task_queue != deployment.names.admission_queue:
            break  # This run and those before it are of an earlier format.
        history = await handle.fetch_history()
        if was_reset(run, _start(history)):
            continue
        remains = await _read(deployment, kind, history)
        if reset:
            signals = await _signals(deployment, reset, after=0)
            later = [signal for signal in signals if signal.time >= run.close_time.timestamp()]
            remains.state = kind.catch_up(remains.state, later)
        # A reset terminates the current run, which then has all that came before the reset.
        remains.controls_known = bool(reset) and run.status == WorkflowExecutionStatus.TERMINATED
        remains.whole = False
        return remains
    return None


async def cannot_replay(deployment: Deployment, run: WorkflowExecutionDescription) -> bool:
    try:
        await _replay(deployment, await deployment.handle(run).fetch_history())
    except current.NondeterminismError:
        return True
    return False


async def _read(deployment: Deployment, kind: Singleton, history: WorkflowHistory) -> Remains:
    """Replay a run. Failing that, its input and its signals still give its settings."""
    events = history.events
    read_up_to = max(e.workflow_task_completed_event_attributes.started_event_id for e in events)
    handle = deployment.temporal.get_workflow_handle(history.workflow_id)
    started = events[0].workflow_execution_started_event_attributes
    state, whole = (await deployment.decode(handle, started.input.payloads))[0], True
    if read_up_to:
        try:
            state = await _replay(deployment, history)
        except Exception as error:
            log.warning("the history of %s does not replay: %r", history.workflow_id, error)
            read_up_to, whole = 0, False
    state = kind.catch_up(state, await _signals(deployment, history, after=read_up_to))
    until = events[-1 if whole else 0].event_time.ToNanoseconds() / 1e9
    return Remains(state, until, whole, controls_known=True)


async def _signals(deployment: Deployment, history: WorkflowHistory, after: int) -> list[Note]:
    """The signals and accepted updates that follow the event with the id `after`."""
    handle = deployment.temporal.get_workflow_handle(history.workflow_id)
    signals = []
    for event in history.events[after:]:
        signal = event.workflow_execution_signaled_event_attributes
        update = event.workflow_execution_update_accepted_event_attributes.accepted_request.input
        if name := signal.signal_name or update.name:
            args = await deployment.decode(handle, signal.input.payloads or update.args.payloads)
            signals.append(Note(name, args, event.event_time.ToNanoseconds() / 1e9))
    return signals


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

    converter = deployment.temporal.data_converter
    if codec := converter.payload_codec:
        codec = _OnQueue(codec, deployment.names.admission_queue)
    await Replayer(
        workflows=[AdmissionWorkflow, LedgerWorkflow],
        workflow_runner=UnsandboxedWorkflowRunner(),
        namespace=deployment.temporal.namespace,
        data_converter=replace(converter, payload_codec=codec),
        interceptors=[Keeper()],
        build_id="sluicegate",
    ).replay_workflow(history)
    return instances[-1].snapshot()


@dataclass(frozen=True)
class _OnQueue(PayloadCodec, WithSerializationContext):
    """Tells a codec the activities' true task queue, since a replay runs on one of its own."""

    codec: PayloadCodec
    task_queue: str

    def with_context(self, context: SerializationContext) -> Self:
        if not isinstance(self.codec, WithSerializationContext):
            return self
        if isinstance(context, ActivitySerializationContext):
            context = replace(context, activity_task_queue=self.task_queue)
        return replace(self, codec=self.codec.with_context(context))

    async def encode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await self.codec.encode(payloads)

    async def decode(self, payloads: Sequence[Payload]) -> list[Payload]:
        return await self.codec.decode(payloads)


def _start(history: WorkflowHistory) -> WorkflowExecutionStartedEventAttributes:
    return history.events[0].workflow_execution_started_event_attributes
