"""A throw-away PostgreSQL on loopback, with default settings."""

import os
import secrets
import shutil
import signal
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from benchmarks.processes import child
from sluicegate.embedded import claim_port
from sluicegate.testing import until


def programs() -> Path:
    """The directory of PostgreSQL's programs, which Debian leaves off PATH."""
    debian = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    if not (initdb := shutil.which("initdb") or max(debian, default=None)):
        raise RuntimeError("DBOS needs PostgreSQL's server; on Debian, `apt install postgresql`")
    return Path(initdb).resolve().parent


@asynccontextmanager
async def postgres() -> AsyncIterator[str]:
    """Yield the URL of a database."""
    tools, password = programs(), secrets.token_hex()
    port = claim_port(None, "PostgreSQL")
    with tempfile.TemporaryDirectory(prefix="sluicegate-bench-") as directory:
        Path(directory, "password").write_text(password)  # noqa: ASYNC240
        options: dict[str, Any] = {"cwd": directory, "stdout": DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL does not run as root.
            options["user"] = "nobody"
            shutil.chown(directory, "nobody")

        async def succeeds(program: str, arguments: str) -> bool:
            async with child(tools / program, *arguments.split(), **options) as process:
                return await process.wait() == 0

        setup = "-D data -U bench -A scram-sha-256 --pwfile password -E UTF8 --no-locale --no-sync"
        if not await succeeds("initdb", setup):
            raise RuntimeError("initdb failed")
        settings = f"-D data -h 127.0.0.1 -p {port} -k {directory} --log-min-messages=panic"
        async with child(tools / "postgres", *settings.split(), stop=signal.SIGQUIT, **options):
            await until(lambda: succeeds("pg_isready", f"-h 127.0.0.1 -p {port} -U bench"))
            yield f"postgresql://bench:{password}@127.0.0.1:{port}/bench"
