"""Finding the Temporal server for a batch, or starting one."""

from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from sluicegate.client import Client
from sluicegate.client.connection import connection_settings
from sluicegate.embedded import AlreadyServing, embedded_server, take_lock
from sluicegate.handlers.contract import Handler
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput
from sluicegate.model.under_test import working_data
from sluicegate.store.disk import DEFAULT_DIRECTORY


@dataclass(frozen=True)
class Server:
    client: Client
    own: bool
    """This process started it, so no worker runs on it yet."""
    identity: str
    """Stays the same when the address changes, and changes when the data is replaced."""
    retention: float
    """The seconds for which an ended task is kept."""

    @classmethod
    async def describe(cls, client: Client, *, own: bool) -> "Server":
        request = DescribeNamespaceRequest(namespace=client.temporal.namespace)
        reply = await client.temporal.workflow_service.describe_namespace(request, retry=True)
        identity = f"namespace {reply.namespace_info.id}, task queue {client.config.task_queue}"
        return cls(client, own, identity, reply.config.workflow_execution_retention_ttl.seconds)


@asynccontextmanager
async def batch_server(
    config: Config, handlers: Iterable[Handler[Any]] = ()
) -> AsyncIterator[Server]:
    """Use the configured server, else that of a `dev` in this directory, else an embedded one."""
    async with AsyncExitStack() as stack:
        address, own = None, False
        # A test in the developer's own folder uses its deployment, as any client of its does.
        if not connection_settings() and working_data(DEFAULT_DIRECTORY) == DEFAULT_DIRECTORY:
            try:
                address, own = await stack.enter_async_context(_embedded()), True
            except AlreadyServing as serving:
                if not (address := serving.address):
                    raise
        client = await Client.connect(address, config=config, handlers=handlers)
        yield await Server.describe(client, own=own)


@asynccontextmanager
async def _embedded() -> AsyncIterator[str]:
    # Unlike that of `dev`, the server of another `run` cannot be shared: it ends with its batch.
    with ExitStack() as stack:
        try:
            DEFAULT_DIRECTORY.mkdir(mode=0o700, exist_ok=True)
            lock = stack.enter_context((DEFAULT_DIRECTORY / "run.lock").open("ab"))
            take_lock(lock)
        except BlockingIOError:
            raise BadInput(
                f"another `sluicegate run` is using {DEFAULT_DIRECTORY}; wait for it to end. To run"
                " several batches at once, start `sluicegate dev` first"
            ) from None
        except OSError as error:
            raise BadInput(f"cannot store tasks in {DEFAULT_DIRECTORY}: {error.strerror}") from None
        async with embedded_server(DEFAULT_DIRECTORY, ui=False) as server:
            yield server.address
