"""One deployment's workflows, as reached through a Temporal client."""

import asyncio
import dataclasses
import uuid
from collections.abc import Sequence
from datetime import timedelta
from itertools import count, filterfalse
from pathlib import Path
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.common.v1 import WorkflowExecution as RunId
from temporalio.api.history.v1 import WorkflowExecutionStartedEventAttributes
from temporalio.api.workflowservice.v1 import (
    DeleteWorkflowExecutionRequest,
    SignalWorkflowExecutionRequest,
)
from temporalio.client import (
    Client,
    WorkflowExecution,
    WorkflowHandle,
)
from temporalio.contrib.pydantic import PydanticPayloadConverter
from temporalio.converter import (
    ActivitySerializationContext,
    CompositePayloadConverter,
    DataConverter,
    DefaultFailureConverter,
    DefaultFailureConverterWithEncodedAttributes,
    WorkflowSerializationContext,
)

from sluicegate.admission.messages import Message
from sluicegate.model.backoff import backoff
from sluicegate.model.config import DEFAULT_STORAGE
from sluicegate.model.errors import ConfigError
from sluicegate.model.timings import Timings
from sluicegate.store.key_check import KeyCheck
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.names import PAGE_WORKFLOW, Names
from sluicegate.store.queries import with_id
from sluicegate.store.singletons import Directory, read_directory
from sluicegate.store.storage import Storage
from sluicegate.store.traces import is_temporals_tracing

Handle = WorkflowHandle[Any, Any]

_RPC_TIMEOUT = timedelta(seconds=30)


class _Converter(CompositePayloadConverter):
    """Pydantic's, but shared: each workflow would otherwise build its type adapters anew."""

    _converters = tuple(PydanticPayloadConverter().converters.values())

    def __init__(self) -> None:
        super().__init__(*self._converters)

    def from_payloads(
        self, payloads: Sequence[Payload], type_hints: list[type] | None = None
    ) -> list[Any]:
        for payload in payloads:
            if (encoding := payload.metadata.get("encoding", b"")) not in self.converters:
                raise ConfigError(
                    "this deployment is encrypted or encoded "
                    f"({encoding.decode(errors='replace')[:50]}), and this process cannot read "
                    "it; give it the workers' encryption_keys_env or data_converter"
                )
        return super().from_payloads(payloads, type_hints)


class Deployment:
    def __init__(
        self,
        temporal: Client,
        task_queue: str,
        storage: Path | str = DEFAULT_STORAGE,
        timings: Timings | None = None,
    ) -> None:
        # The caller's connection, codec and storage, with a converter that knows our models.
        settings, converter = temporal.config(), temporal.data_converter
        failures = converter.failure_converter_class
        if converter.payload_codec and failures is DefaultFailureConverter:
            # A failure's message may quote a provider, and would otherwise miss the codec.
            failures = DefaultFailureConverterWithEncodedAttributes
        settings["data_converter"] = dataclasses.replace(
            converter, payload_converter_class=_Converter, failure_converter_class=failures
        )
        settings["interceptors"] = [*filterfalse(is_temporals_tracing, settings["interceptors"])]
        self.names = Names(task_queue)
        self.timings = timings or Timings()
        self.keys = KeyCheck(Client(**settings), self.names, self.timings.keys_trusted)
        settings["interceptors"] = [self.keys, *settings["interceptors"]]
        self.temporal = Client(**settings)
        codec = self.converter(f"{task_queue}/files").payload_codec
        self.storage = Storage(storage, task_queue, codec)

    @property
    def encrypted(self) -> bool:
        return self.temporal.data_converter.payload_codec is not None

    def task(self, id: str, run_id: str | None = None) -> Handle:
        return self.temporal.get_workflow_handle(self.names.task(id), run_id=run_id)

    def admission(self, provider: str) -> Handle:
        return self.temporal.get_workflow_handle(self.names.admission(provider))

    def job(self, grant: str) -> Handle:
        return self.temporal.get_workflow_handle(self.names.job(grant))

    def page(self, name: str) -> Handle:
        return self.temporal.get_workflow_handle(self.names.page(name))

    def handle(self, run: WorkflowExecution) -> Handle:
        """Of this very run, though its workflow may have a later one."""
        return self.temporal.get_workflow_handle(run.id, run_id=run.run_id)

    @property
    def ledger(self) -> Handle:
        return self.temporal.get_workflow_handle(self.names.ledger)

    async def start_page(
        self, id: str, summary: str, data: bytes = b"", *, keep: bool = False, **options: Any
    ) -> Handle:
        """Store `data`, or only the id and a `memo`. The other options are Temporal's.

        If `keep`, it stays until it is discarded, and else for the namespace's retention.
        """
        options.setdefault("task_queue", self.names.task_queue)
        return await self.temporal.start_workflow(
            PAGE_WORKFLOW, args=[data, keep], id=id, static_summary=summary, **options
        )

    async def tell(self, provider: str, messages: Sequence[Message]) -> None:
        """Returns when the messages are in admission's history, which needs no worker."""
        await self.admission(provider).signal("receive", messages)

    async def tell_once(self, provider: str, messages: Sequence[Message]) -> None:
        """Without the SDK's retry, which waits a second if admission is continuing as new."""
        id = self.names.admission(provider)
        await self.signal_once(id, "receive", messages, str(uuid.uuid4()), retry=False)

    async def signal_once(
        self, id: str, signal: str, argument: object, request_id: str, *, retry: bool = True
    ) -> None:
        """A run takes only the first signal with each `request_id`."""
        await self.keys.before_write()
        request = SignalWorkflowExecutionRequest(
            namespace=self.temporal.namespace,
            workflow_execution=RunId(workflow_id=id),
            signal_name=signal,
            input=await self.converter(id).encode_wrapper([argument]),
            identity=self.temporal.identity,
            request_id=request_id,
        )
        await self.temporal.workflow_service.signal_workflow_execution(
            request, retry=retry, timeout=_RPC_TIMEOUT
        )

    async def delete(self, workflow_id: str, run_id: str) -> None:
        """Returns when Temporal has promised to delete the run, which takes it a while."""
        request = DeleteWorkflowExecutionRequest(
            namespace=self.temporal.namespace,
            workflow_execution=RunId(workflow_id=workflow_id, run_id=run_id),
        )
        with unless_missing():
            await self.temporal.workflow_service.delete_workflow_execution(request, retry=True)

    async def runs_of(self, workflow_id: str) -> list[WorkflowExecution]:
        """Those that the search index has, the newest first."""
        listed = self.temporal.list_workflows(with_id(workflow_id))
        runs = [run async for run in listed if run.id == workflow_id]
        return sorted(runs, key=lambda run: run.start_time, reverse=True)

    async def directory(self) -> Directory:
        ledger = await describe(self.ledger)
        return await read_directory(ledger) if ledger else Directory()

    async def decode(self, handle: Handle, payloads: Sequence[Payload], *types: Any) -> list[Any]:
        converter = self.converter(handle.id)
        return await converter.decode(payloads, list(types[: len(payloads)]) or None)

    async def decode_activity(
        self, activity: ActivitySerializationContext, payloads: Sequence[Payload], *types: Any
    ) -> list[Any]:
        """For an activity's input, result or heartbeat, which a codec may tie to that activity."""
        converter = self.temporal.data_converter.with_context(activity)
        return await converter.decode(payloads, list(types) or None) if payloads else []

    async def input(self, handle: Handle, *types: Any) -> list[Any]:
        """A run's arguments, read from its history."""
        return await self.decode(handle, (await start_of(handle)).input.payloads, *types)

    def converter(self, workflow_id: str) -> DataConverter:
        context = WorkflowSerializationContext(self.temporal.namespace, workflow_id)
        return self.temporal.data_converter.with_context(context)


async def start_of(handle: Handle) -> WorkflowExecutionStartedEventAttributes:
    first = await anext(handle.fetch_history_events(page_size=1))
    return first.workflow_execution_started_event_attributes


async def until_signals_show(handle: Handle) -> None:
    """Temporal keeps new signals out of a history until the workflow task under way has ended.

    If a worker freezes with that task, this lasts until the task times out.
    """

    async def started() -> int:
        run = (await handle.describe()).raw_description
        return run.pending_workflow_task.started_time.ToNanoseconds()

    if under_way := await started():
        for look in count():
            await asyncio.sleep(backoff(look, first=0.01, longest=0.5))
            if await started() != under_way:
                return


def was_reset(run: WorkflowExecution, start: WorkflowExecutionStartedEventAttributes) -> bool:
    """Whether a reset made this run, so that its history begins as a copy of another's."""
    return start.original_execution_run_id not in ("", run.run_id)
