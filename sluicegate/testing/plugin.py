"""Fixtures for pytest with pytest-asyncio: `pytest_plugins = ["sluicegate.testing.plugin"]`."""

import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack
from typing import Any

import pytest
import pytest_asyncio
from temporalio.testing import WorkflowEnvironment

from sluicegate.embedded import EmbeddedServer, embedded_server, find_program
from sluicegate.testing.deployment import Deploy, TimeSkipping
from sluicegate.testing.provider import SimulatedProvider


@pytest.fixture
def make_provider() -> Iterator[Callable[..., SimulatedProvider]]:
    """Starts simulated providers that stop with the test."""
    with ExitStack() as stack:

        def make(**options: Any) -> SimulatedProvider:
            return stack.enter_context(SimulatedProvider(**options))

        yield make


@pytest.fixture
def provider(make_provider: Callable[..., SimulatedProvider]) -> SimulatedProvider:
    """A simulated provider without limits, whose jobs end at once."""
    return make_provider()


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def temporal_server(
    tmp_path_factory: pytest.TempPathFactory,
) -> AsyncIterator[EmbeddedServer]:
    """A real Temporal server, shared by the tests of this process."""
    async with embedded_server(tmp_path_factory.mktemp("temporal"), ui=False, sync=False) as server:
        yield server


@pytest.fixture
def task_queue() -> str:
    """A name that keeps this test's tasks and limits apart from all others on the server."""
    return f"test-{uuid.uuid4().hex[:12]}"


@pytest_asyncio.fixture
async def deploy(temporal_server: EmbeddedServer, task_queue: str) -> AsyncIterator[Deploy]:
    """`await deploy(config)` gives a client, with a worker that runs until the test ends."""
    async with AsyncExitStack() as workers:
        yield Deploy(temporal_server.address, task_queue, workers)


@pytest_asyncio.fixture
async def time_skipping(task_queue: str) -> AsyncIterator[TimeSkipping]:
    """A server of this test's own, whose clock the test moves."""
    environment = await WorkflowEnvironment.start_time_skipping(
        test_server_existing_path=find_program("temporal-test-server")
    )
    async with environment, AsyncExitStack() as workers:
        address = environment.client.service_client.config.target_host
        yield TimeSkipping(environment, Deploy(address, task_queue, workers))
