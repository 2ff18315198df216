"""The product's own pytest plugin, plus real processes for the tests that kill them."""

import gc
import logging
import os
from contextlib import AsyncExitStack, suppress

import pytest

from sluicegate.testing import loopback
from tests.support import PrivateServer, WorkerProcess, write_config

pytest_plugins = ["sluicegate.testing.plugin"]

# Many servers and workers share the cores. Fewer threads and rarer collections in each of them
# save about a sixth of their CPU.
os.environ |= {"GOMAXPROCS": "1", "GOGC": "400", "TOKIO_WORKER_THREADS": "1"}
gc.set_threshold(20_000)
# A tenth more is saved if a process that wakes does not push another off its core at once.
with suppress(AttributeError, OSError):  # Only Linux has this policy.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

LONG = (
    "tests/upgrade/",
    "tests/faults/test_crashes.py",
    "tests/cli/test_demo.py",
    "tests/cli/test_full_disk.py",
    "tests/cli/test_readme.py",
    "tests/web/test_browser.py",
    "tests/web/test_openapi.py",
    "tests/simulation/test_simulation.py",
    "tests/privacy/",
    "tests/providers/test_direct.py",
    "tests/usage/test_budgets.py",
)
"""Where there are tests that take half a minute or more, the longest first."""


SERVERS = {"temporal_server", "time_skipping", "private_server"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only tests that need no server")


def is_quick(item):
    return SERVERS.isdisjoint(item.fixturenames) and not item.get_closest_marker("slow")


def pytest_collection_modifyitems(config, items):
    """In a parallel run, spread the long tests over the first half, so that none ends it alone."""
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)
    if hasattr(config, "workerinput"):
        long = [item for path in LONG for item in items if item.nodeid.startswith(path)]
        places = {item: n for n, item in enumerate(items)}
        places |= {item: n * len(items) / len(long) / 2 for n, item in enumerate(long)}
        items.sort(key=places.get)


def pytest_collection_finish():
    """What is imported by now lives to the end, so the garbage collector need not look at it."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    """Keep the developer's Temporal cluster and configuration out of reach."""
    for name in list(os.environ):
        if name.startswith(("TEMPORAL_", "SLUICEGATE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "no-profiles.toml"))


@pytest.fixture(scope="session")
def refusing_temporal(tmp_path_factory):
    """A `temporal` program that only notes that it was called."""
    program = tmp_path_factory.mktemp("bin") / "temporal"
    program.write_text('#!/bin/sh\ntouch "$0.called"\nexit 1\n')
    program.chmod(0o755)
    return program


@pytest.fixture(autouse=True)
def _no_server_if_quick(pytestconfig, monkeypatch, refusing_temporal):
    """This also catches a server that a command starts in another process."""
    if pytestconfig.getoption("quick"):
        monkeypatch.setenv("PATH", str(refusing_temporal.parent), prepend=os.pathsep)
    yield
    if (called := refusing_temporal.with_suffix(".called")).exists():
        called.unlink()
        pytest.fail("this test starts a Temporal server; mark it with `pytest.mark.slow`")


@pytest.fixture(autouse=True)
def _usual_logging():
    """A command that an earlier test ran in this process may have set a level."""
    logging.getLogger("sluicegate").setLevel(logging.NOTSET)


@pytest.fixture
def _on_linux():
    if not loopback.is_supported():
        pytest.skip("only on Linux can the time-skipping server be kept on loopback")


@pytest.fixture
def time_skipping(_on_linux, time_skipping):
    return time_skipping


@pytest.fixture
def config_file(tmp_path, task_queue):
    """`config_file(dict_or_toml)` writes sluicegate.toml for the test's task queue."""
    return lambda config: write_config(tmp_path / "sluicegate.toml", config, task_queue)


@pytest.fixture
async def spawn_worker(temporal_server, config_file):
    """`await spawn_worker(config)` gives a serving worker process, killed with the test.

    `(await deploy(config, worker=False))` is a client for it.
    """
    async with AsyncExitStack() as stack:

        async def spawn(config, *args, address=temporal_server.address, env=None):
            worker = WorkerProcess(config_file(config), address, *args, env=env)
            return await stack.enter_async_context(worker)

        yield spawn


@pytest.fixture
async def private_server(tmp_path, task_queue):
    """A server that the test may kill and start again. It has a `deploy` of its own."""
    async with PrivateServer(tmp_path / "server", task_queue) as server:
        yield server
