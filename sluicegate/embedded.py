"""Temporal's development server, run as a child of this process on a SQLite file."""

import asyncio
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import IO

from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest
from temporalio.client import Client
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError

from sluicegate.model.errors import BadInput, Unavailable
from sluicegate.model.logs import log as logger
from sluicegate.store.disk import full_disk, serving
from sluicegate.store.names import SEARCH_ATTRIBUTES, type_name
from sluicegate.store.statistics import write_statistics

HOST = "127.0.0.1"
RETENTION = timedelta(days=30)
DATABASE = "temporal.db"
LOG = "temporal.log"

_START_SECONDS = 60
_LOCK_SECONDS = 2
_WATCH_SECONDS = 1
_SETTINGS = (
    f"--ip={HOST}",
    f"--db-filename={DATABASE}",
    "--sqlite-pragma=journal_mode=WAL",
    "--sqlite-pragma=secure_delete=ON",  # or what `erase` deletes would stay in the free pages
    # A run cannot be deleted until the server has noted that its close was dealt with.
    '--dynamic-config-value=history.transferProcessorUpdateAckInterval="2s"',
    # On one machine, more partitions only make tasks and pollers miss each other.
    "--dynamic-config-value=matching.numTaskqueueReadPartitions=1",
    "--dynamic-config-value=matching.numTaskqueueWritePartitions=1",
    # Its one shard would hand out work only 20 times a second, so each step would wait 50 ms.
    "--dynamic-config-value=history.transferProcessorMaxPollRPS=50",
    "--dynamic-config-value=frontend.enableServerVersionCheck=false",
    # The development server would read their definitions from disk 30 times for each task.
    "--dynamic-config-value=system.forceSearchAttributesCacheRefreshOnRead=false",
    *(f"--search-attribute={key.name}={type_name(key)}" for key in SEARCH_ATTRIBUTES),
)

# The shell becomes the server, leaving behind a watcher that kills it once its standard input
# closes. The kernel closes that pipe however we die. Killing the server loses nothing, since it
# syncs each write before it acknowledges it.
_TETHER = 'exec 9<&0; (read _ <&9; kill -s KILL 0) & exec "$@"'


class AlreadyServing(Unavailable):
    """Another command has the directory. `address` is None while its server is starting."""

    def __init__(self, directory: Path, address: str | None) -> None:
        advice = f"stop it, or set TEMPORAL_ADDRESS={address}" if address else "it is starting"
        super().__init__(f"another command is running Temporal on {directory}; {advice}")
        self.address = address


@dataclass(frozen=True)
class EmbeddedServer:
    address: str
    ui_url: str | None
    pid: int


@asynccontextmanager
async def embedded_server(
    directory: Path,
    *,
    port: int | None = None,
    ui_port: int | None = None,
    ui: bool = True,
    sync: bool = True,
    retention: timedelta = RETENTION,
) -> AsyncIterator[EmbeddedServer]:
    """Serve the workflows stored in `directory`. A port left as None is any free one.

    Tests turn `sync` off. Writes then survive the server's death, but not the machine's.
    """
    require_posix()
    program = find_program("temporal") or await _download()
    async with AsyncExitStack() as stack:
        try:
            # Private, because the database holds every task's parameters and results.
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # noqa: ASYNC240
            log = stack.enter_context((directory / LOG).open("ab"))
            lock = stack.enter_context((directory / "lock").open("a+b", buffering=0))
        except OSError as error:
            raise BadInput(f"cannot store tasks in {directory}: {error.strerror}") from None
        await _acquire(lock, directory)
        if full := full_disk(directory):
            raise Unavailable(full)
        stack.enter_context(serving(directory))
        lock.truncate(0)

        port = claim_port(port, "Temporal")
        ui_port = claim_port(ui_port, "Temporal's web UI") if ui else None
        if port == ui_port:
            raise BadInput(f"Temporal and its web UI cannot both use port {port}")
        command = [program, "server", "start-dev", *_SETTINGS, f"--port={port}"]
        command.append(f"--sqlite-pragma=synchronous={'FULL' if sync else 'OFF'}")
        command.append(f"--ui-port={ui_port}" if ui else "--headless")

        address = f"{HOST}:{port}"
        running = partial(_running, command, address, retention, directory, log, lock)
        await _create_database(directory, running)
        write_statistics(directory / DATABASE)
        process = await stack.enter_async_context(running())
        lock.write(address.encode())
        stack.callback(asyncio.create_task(_watch(process, directory)).cancel)
        yield EmbeddedServer(address, f"http://{HOST}:{ui_port}" if ui else None, process.pid)


def require_posix() -> None:
    """The server needs a shell, process groups and file locks. Nothing else in Sluicegate does."""
    if importlib.util.find_spec("fcntl") is None:
        raise Unavailable(
            "the embedded Temporal server needs Linux or macOS; use WSL, or set TEMPORAL_ADDRESS "
            "to a server that is running"
        )


def take_lock(file: IO[bytes]) -> None:
    """Raises `BlockingIOError` if another process has it. Closing the file gives it back."""
    require_posix()
    import fcntl

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def find_program(name: str) -> str | None:
    """Look on PATH, then beside Python, since a virtual environment need not be activated."""
    found = shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent)
    return found and str(Path(found).absolute())


async def _download() -> str:
    """Return the official build, which the SDK fetches once and only by starting it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sluicegate"
    program = cache.absolute() / "temporal"
    if program.exists():
        return str(program)
    from temporalio.testing import WorkflowEnvironment  # It is slow to import, and needed once.

    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            trial = await WorkflowEnvironment.start_local(
                download_dest_dir=scratch,
                dev_server_log_level="never",
                dev_server_startup_timeout=timedelta(seconds=_START_SECONDS),
                runtime=Runtime(telemetry=TelemetryConfig(logging=None)),
            )
            await trial.shutdown()
            next(Path(scratch).iterdir()).replace(program)  # noqa: ASYNC240
    except (RuntimeError, OSError) as error:
        raise Unavailable(
            "the `temporal` program is not on PATH and could not be downloaded; install the"
            " Temporal CLI (https://docs.temporal.io/cli), for example with `brew install temporal`"
        ) from error
    return str(program)


async def _acquire(lock: IO[bytes], directory: Path) -> None:
    """Take the directory, allowing a moment for the server of a killed command to die."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            return take_lock(lock)
        except BlockingIOError:
            if time.monotonic() > deadline:
                lock.seek(0)
                raise AlreadyServing(directory, lock.read().decode() or None) from None
        await asyncio.sleep(0.05)


def claim_port(port: int | None, purpose: str) -> int:
    if port is not None and not 0 < port < 65536:
        raise BadInput(f"the port for {purpose} must be between 1 and 65535, not {port}")
    try:
        listener = socket.create_server((HOST, port or 0))
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise BadInput(f"cannot use port {port} for {purpose}: {reason}") from None
    # A closed connection leaves the port in TIME_WAIT. The server can still bind it, but the
    # kernel will not hand it to anyone else in the meantime.
    with listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])


async def _create_database(
    directory: Path, running: Callable[[], AbstractAsyncContextManager[object]]
) -> None:
    """Discard the file of a first start that was cut short: Temporal never completes a schema."""
    unfinished = directory / "first-start"
    if unfinished.exists() or not (directory / DATABASE).exists():
        unfinished.touch()
        for suffix in ("", "-wal", "-shm", "-journal"):  # Any other may be the user's backup.
            (directory / f"{DATABASE}{suffix}").unlink(missing_ok=True)
        async with running():
            unfinished.unlink()


@asynccontextmanager
async def _running(
    command: list[str],
    address: str,
    retention: timedelta,
    directory: Path,
    log: IO[bytes],
    lock: IO[bytes],
) -> AsyncIterator[subprocess.Popen[bytes]]:
    """Leaving the context kills the server, closes its tether and waits for its end."""
    with subprocess.Popen(  # noqa: ASYNC220
        ["/bin/sh", "-c", _TETHER, "sh", *command],
        cwd=directory,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        pass_fds=[lock.fileno()],  # The directory stays locked for as long as the server lives.
        start_new_session=True,  # Ctrl-C must not reach it: the worker needs it to drain.
    ) as process:
        try:
            await _wait_until_serving(process, address, retention, directory / LOG)
            yield process
        finally:
            process.kill()  # A fork of ours may be holding the tether open.


async def _wait_until_serving(
    process: subprocess.Popen[bytes], address: str, retention: timedelta, log: Path
) -> None:
    """Set the retention, which succeeds once the server is up."""
    request = UpdateNamespaceRequest(namespace="default")
    request.config.workflow_execution_retention_ttl.FromTimedelta(retention)
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        try:
            client = await Client.connect(address)
            await client.workflow_service.update_namespace(request, timeout=timedelta(seconds=5))
            return
        except (RuntimeError, RPCError):
            await asyncio.sleep(0.05)
    why = full_disk(log.parent) or f"{log} says why"
    raise Unavailable(f"the embedded Temporal server did not start; {why}")


async def _watch(process: subprocess.Popen[bytes], directory: Path) -> None:
    """Log that the disk has filled or the server has ended. On a full disk its own log cannot."""
    reported = None
    while process.poll() is None:
        full = full_disk(directory)
        if full and not reported:
            logger.error("%s", full)
        reported = full
        await asyncio.sleep(_WATCH_SECONDS)
    logger.error(
        "the embedded Temporal server has ended; %s. Starting it again carries on with every task",
        full_disk(directory) or f"{directory / LOG} may say why",
    )
