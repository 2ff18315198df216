"""Starts Temporal's time-skipping server where no other host can reach it."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path

import temporalio.service
from temporalio.client import Client
from temporalio.testing import WorkflowEnvironment

from sluicegate.client.connection import connect_local
from sluicegate.embedded import HOST, find_program
from sluicegate.model.errors import Unavailable
from sluicegate.testing import loopback

ALLOW_ALL_INTERFACES = "sluicegate_allow_all_interfaces"
"""The pytest setting that lets the server run where it cannot be kept on loopback."""

_PROGRAM = "temporal-test-server"
_ADVICE = (
    "The time-skipping server would listen on every network interface, with no password. Run the "
    "test on Linux, such as in a container, or on a trusted network set "
    f"`{ALLOW_ALL_INTERFACES} = true` in pytest's configuration"
)


@asynccontextmanager
async def time_skipping_server(*, allow_all_interfaces: bool = False) -> AsyncIterator[Client]:
    """Gives a connection to a new server, which ends with the block."""
    if allow_all_interfaces:
        async with await WorkflowEnvironment.start_time_skipping(
            test_server_existing_path=find_program(_PROGRAM)
        ) as environment:
            yield environment.client
        return
    if not loopback.is_supported():
        raise Unavailable(f"`time_skipping` needs Linux on x86-64 or ARM64. {_ADVICE}")
    program = find_program(_PROGRAM) or await _download()
    with tempfile.TemporaryFile() as log:
        # The socket listens already, so a connection waits until the server accepts it.
        with socket.create_server((HOST, 0)) as listener:
            port = listener.getsockname()[1]
            command = [sys.executable, "-I", loopback.__file__, program, str(port)]
            process = subprocess.Popen(command, stdin=listener.fileno(), stdout=log, stderr=log)  # noqa: ASYNC220
        try:
            try:
                temporal = await connect_local(f"{HOST}:{port}")
            except Unavailable as error:
                log.seek(0)
                output = log.read(1000).decode(errors="replace").strip()
                raise Unavailable(
                    f"{program} did not start on loopback: {output}. {_ADVICE}"
                ) from error
            yield temporal
        finally:
            process.kill()
            process.wait()


async def _download() -> str:
    """Return the official build, which the SDK fetches only in order to start it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sluicegate"
    program = cache.absolute() / f"{_PROGRAM}-{temporalio.service.__version__}"
    if program.exists():
        return str(program)
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        problem = None
        try:
            # Given a flag that it does not know, the server exits before it listens.
            await WorkflowEnvironment.start_time_skipping(
                download_dest_dir=scratch,
                test_server_extra_args=["--download-only"],
                test_server_startup_timeout=timedelta(seconds=1),
            )
        except RuntimeError as error:
            problem = error
        for file in Path(scratch).iterdir():  # noqa: ASYNC240
            if file.suffix != ".downloading":
                return str(file.replace(program))
    raise Unavailable(f"`{_PROGRAM}` is not on PATH and could not be downloaded") from problem
