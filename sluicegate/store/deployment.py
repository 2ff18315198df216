"""One deployment's workflows, as reached through a Temporal client."""

import dataclasses
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.workflowservice.v1 import SignalWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecutionDescription, WorkflowHandle
from temporalio.contrib.pydantic import PydanticPayloadConverter
from temporalio.converter import (
    CompositePayloadConverter,
    DataConverter,
    WorkflowSerializationContext,
)
from temporalio.service import RPCError, RPCStatusCode

from sluicegate.admission.messages import Message
from sluicegate.store.names import Names
from sluicegate.store.singletons import DIRECTORY_MEMO, Directory

Handle = WorkflowHandle[Any, Any]

_RPC_TIMEOUT = timedelta(seconds=30)


class _Converter(CompositePayloadConverter):
    """Pydantic's, but shared: each workflow would otherwise build its type adapters anew."""

    _converters = tuple(PydanticPayloadConverter().converters.values())

    def __init__(self) -> None:
        super().__init__(*self._converters)


class Deployment:
    def __init__(self, temporal: Client, task_queue: str) -> None:
        # The caller's connection, codec and storage, with a converter that knows our models.
        settings = temporal.config()
        settings["data_converter"] = dataclasses.replace(
            settings["data_converter"], payload_converter_class=_Converter
        )
        self.temporal = Client(**settings)
        self.names = Names(task_queue)

    def task(self, id: str, run_id: str | None = None) -> Handle:
        return self.temporal.get_workflow_handle(self.names.task(id), run_id=run_id)

    def admission(self, provider: str) -> Handle:
        return self.temporal.get_workflow_handle(self.names.admission(provider))

    def job(self, grant: str) -> Handle:
        return self.temporal.get_workflow_handle(self.names.job(grant))

    def page(self, name: str) -> Handle:
        return self.temporal.get_workflow_handle(self.names.page(name))

    @property
    def ledger(self) -> Handle:
        return self.temporal.get_workflow_handle(self.names.ledger)

    async def tell(self, provider: str, messages: Sequence[Message]) -> None:
        """Returns when the messages are in admission's history, which needs no worker."""
        await self.admission(provider).signal("receive", messages)

    async def tell_once(self, provider: str, messages: Sequence[Message], signal: str) -> None:
        """Without the SDK's retry, which waits a second if admission is continuing as new."""
        id = self.names.admission(provider)
        await self.signal_once(id, signal, messages, str(uuid.uuid4()), retry=False)

    async def signal_once(
        self, id: str, signal: str, argument: object, request_id: str, *, retry: bool = True
    ) -> None:
        """A run takes only the first signal with each `request_id`."""
        request = SignalWorkflowExecutionRequest(
            namespace=self.temporal.namespace,
            workflow_execution=WorkflowExecution(workflow_id=id),
            signal_name=signal,
            input=await self._converter(id).encode_wrapper([argument]),
            identity=self.temporal.identity,
            request_id=request_id,
        )
        await self.temporal.workflow_service.signal_workflow_execution(
            request, retry=retry, timeout=_RPC_TIMEOUT
        )

    async def directory(self) -> Directory:
        if (ledger := await describe(self.ledger)) is None:
            return Directory()
        return await ledger.memo_value(DIRECTORY_MEMO, Directory(), type_hint=Directory)

    async def decode(self, handle: Handle, payloads: Sequence[Payload], *types: Any) -> list[Any]:
        converter = self._converter(handle.id)
        return await converter.decode(payloads, list(types[: len(payloads)]) or None)

    async def input(self, handle: Handle, *types: Any) -> list[Any]:
        """A run's arguments, read from its history."""
        event = await anext(handle.fetch_history_events(page_size=1))
        payloads = event.workflow_execution_started_event_attributes.input.payloads
        return await self.decode(handle, payloads, *types)

    def _converter(self, workflow_id: str) -> DataConverter:
        context = WorkflowSerializationContext(self.temporal.namespace, workflow_id)
        return self.temporal.data_converter.with_context(context)


@contextmanager
def unless_missing() -> Iterator[None]:
    """Skip the rest of the block if its workflow does not exist or, for a signal, has closed."""
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


async def describe(handle: Handle) -> WorkflowExecutionDescription | None:
    with unless_missing():
        return await handle.describe()
    return None
