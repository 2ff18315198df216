"""Connecting to Temporal, and saying plainly when it or the workers do not answer."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

from temporalio.client import (
    Client,
    WorkflowQueryFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.envconfig import ClientConfig, ClientConnectConfig
from temporalio.runtime import Runtime
from temporalio.service import PayloadLimitsConfig, RPCError, RPCStatusCode

from sluicegate.model.errors import ConfigError, Unavailable, Unconfirmed
from sluicegate.model.reports import TenantStatus
from sluicegate.store.deployment import Deployment, Handle
from sluicegate.store.disk import full_disk, with_disk_cause
from sluicegate.store.missing import describe
from sluicegate.store.retries import cancellable
from sluicegate.store.roll_call import nobody_answers

T = TypeVar("T")

DEFAULT_ADDRESS = "127.0.0.1:7233"
WORKER_TIMEOUT = timedelta(seconds=10)
"""Longer than a dead worker's workflows wait for it."""
_SLOW_SECONDS = 0.75
"""After this long without an answer, a roll call asks whether any worker runs."""
_NO_SIZE_WARNINGS = PayloadLimitsConfig(payloads_warn_size=0, memo_warn_size=0)
"""Sluicegate keeps its payloads within Temporal's limits, but past the sizes at which it warns."""


class NoWorker(Unavailable):
    def __init__(self, problem: str = "no worker is running, or none answers") -> None:
        # A server that cannot write cannot hand a request to a worker either.
        super().__init__(full_disk() or f"{problem}; start `sluicegate worker` or `sluicegate dev`")


def connection_settings() -> ClientConnectConfig:
    """What Temporal's environment variables and profiles say. It is empty if none is set."""
    try:
        return ClientConfig.load_client_connect_config()
    except (RuntimeError, ValueError, OSError) as error:
        raise ConfigError(f"Temporal's connection settings are not valid: {error}") from None


def configured_address() -> str:
    return connection_settings().get("target_host") or DEFAULT_ADDRESS


async def connect(address: str, runtime: Runtime | None) -> Client:
    return await _connect(connection_settings() | {"target_host": address}, runtime)


async def connect_local(address: str, runtime: Runtime | None = None) -> Client:
    """Connect without the namespace, key and TLS that the environment holds for another server."""
    return await _connect({"target_host": address}, runtime)


async def _connect(settings: ClientConnectConfig, runtime: Runtime | None) -> Client:
    address = settings["target_host"]
    try:
        return await Client.connect(**settings, runtime=runtime, payload_limits=_NO_SIZE_WARNINGS)
    except (RuntimeError, ValueError) as error:
        cause = "connection refused" if "refused" in str(error).lower() else str(error)[:300]
        advice = full_disk() or "start `sluicegate dev`, or set TEMPORAL_ADDRESS"
        raise Unavailable(f"cannot reach Temporal at {address} ({cause}); {advice}") from error


def describe_failure(error: RPCError) -> str:
    return with_disk_cause(f"Temporal: {error.message} ({error.status.name.lower()})", error)


@contextmanager
def reaching_temporal() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        raise Unavailable(describe_failure(error)) from error
    except WorkflowUpdateRPCTimeoutOrCancelledError as error:
        raise NoWorker from error


@asynccontextmanager
async def needing_a_worker(
    deployment: Deployment, within: timedelta | None = None
) -> AsyncIterator[None]:
    """End the block with `NoWorker` once it is known that none runs, or after `within`."""

    async def watch() -> None:
        await asyncio.sleep(_SLOW_SECONDS)
        with suppress(RPCError, ConfigError):  # A client that may not write just goes on waiting.
            if await nobody_answers(deployment) and not limit.expired():
                limit.reschedule(0)

    try:
        async with asyncio.timeout(within.total_seconds() if within else None) as limit:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        raise NoWorker from None


@asynccontextmanager
async def awaiting_worker(deployment: Deployment) -> AsyncIterator[None]:
    """For an update. Temporal keeps one that no worker has taken, and delivers it to the next."""
    try:
        async with needing_a_worker(deployment):
            with cancellable():
                yield
    except (NoWorker, WorkflowUpdateRPCTimeoutOrCancelledError):
        raise Unconfirmed("no worker has answered") from None


async def require_worker(deployment: Deployment) -> None:
    """Raises `NoWorker` unless one answers. It leaves nothing behind that a later one would do."""
    with reaching_temporal():
        if await describe(deployment.ledger) is None:
            raise NoWorker
        await ask(deployment, deployment.ledger, "tenant", "*", kind=TenantStatus)


async def ask(
    deployment: Deployment,
    handle: Handle,
    query: str,
    *args: Any,
    kind: type[T],
    within: timedelta = WORKER_TIMEOUT,
) -> T:
    """Query a workflow, which takes a worker."""
    try:
        async with needing_a_worker(deployment):
            answer: T = await handle.query(query, args=args, result_type=kind, rpc_timeout=within)
    except RPCError as error:
        if error.status in (
            RPCStatusCode.DEADLINE_EXCEEDED,
            RPCStatusCode.CANCELLED,
            RPCStatusCode.FAILED_PRECONDITION,
        ):
            raise NoWorker from error
        raise
    except WorkflowQueryFailedError as error:  # as for a run that was reset, until it is rebuilt
        raise Unavailable(f"{handle.id} cannot answer now: {error.message[:300]}") from error
    return answer
