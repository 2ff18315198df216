"""Fixtures for pytest with pytest-asyncio: `pytest_plugins = ["sluicegate.testing.plugin"]`."""

import shutil
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import pytest
import pytest_asyncio

from sluicegate.client.connection import configured_address
from sluicegate.embedded import EmbeddedServer, embedded_server
from sluicegate.model.config import DEFAULT_STORAGE
from sluicegate.model.under_test import DEPLOYMENT, REAL_ADDRESS, REAL_FOLDER, Redirect
from sluicegate.testing.deployment import Deploy, TimeSkipping
from sluicegate.testing.provider import SimulatedProvider
from sluicegate.testing.time_skipping import ALLOW_ALL_INTERFACES, time_skipping_server


def pytest_addoption(parser: pytest.Parser) -> None:
    meaning = "let the time-skipping server listen on every network interface"
    parser.addini(ALLOW_ALL_INTERFACES, meaning, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    """A client that is made at import, or by a shared fixture, must not be a real one either."""
    patch = pytest.MonkeyPatch()
    patch.setenv(REAL_ADDRESS, configured_address())
    patch.setenv(REAL_FOLDER, str(Path.cwd()))
    patch.delenv(DEPLOYMENT, raising=False)  # An outer run of pytest may have set it.
    config.add_cleanup(patch.undo)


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
    async with _deployment(temporal_server.address, task_queue) as deploy:
        yield deploy


@pytest_asyncio.fixture
async def time_skipping(
    task_queue: str, pytestconfig: pytest.Config
) -> AsyncIterator[TimeSkipping]:
    """A server of this test's own, whose clock the test moves."""
    allowed = pytestconfig.getini(ALLOW_ALL_INTERFACES)
    async with (
        time_skipping_server(allow_all_interfaces=allowed) as temporal,
        _deployment(temporal.service_client.config.target_host, task_queue) as deploy,
    ):
        yield TimeSkipping(temporal, deploy)


@asynccontextmanager
async def _deployment(address: str, task_queue: str) -> AsyncIterator[Deploy]:
    """Until its workers have stopped, the application's own clients reach this deployment."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(DEPLOYMENT, str(Redirect(task_queue, address)))
        async with AsyncExitStack() as workers:
            yield Deploy(address, task_queue, workers)
    shutil.rmtree(DEFAULT_STORAGE / task_queue, ignore_errors=True)
