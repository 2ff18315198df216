"""Child processes, and what Linux says that they have used."""

import asyncio
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent


@asynccontextmanager
async def child(
    *command: str | Path, stop: int = signal.SIGKILL, **options: Any
) -> AsyncIterator[Process]:
    process = await asyncio.create_subprocess_exec(*command, **options)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.send_signal(stop)
        await process.wait()


@asynccontextmanager
async def ready_child(*command: str | Path, **environment: str) -> AsyncIterator[Process]:
    """A child that has printed its first line. Its warnings go to our standard error."""
    env = child_environment(environment)
    async with child(*command, cwd=ROOT, env=env, stdin=PIPE, stdout=PIPE) as process:
        assert process.stdout is not None
        if not await process.stdout.readline():
            raise RuntimeError(f"{' '.join(map(str, command[:3]))} ended before it was ready")
        yield process


async def run(*command: str | Path, status: int = 0, **environment: str) -> None:
    """Run a child to its end, which must come with this exit status."""
    pipes = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE}
    async with child(*command, cwd=ROOT, env=child_environment(environment), **pipes) as process:
        _, errors = await process.communicate()
    if process.returncode != status:
        words = " ".join(map(str, command))[:200]
        raise RuntimeError(f"{words} ended with {process.returncode}: {errors.decode()[-1000:]}")


def child_environment(own: dict[str, str]) -> dict[str, str]:
    # Settings for the user's own Temporal must not lead a child there.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("TEMPORAL_")}
    inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    return inherited | {"TEMPORAL_CONFIG_FILE": os.devnull} | own


def cpu_seconds(*pids: int) -> float:
    """User and system time, of all threads."""
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")


def peak_mib(pid: int) -> float:
    """The most memory that the process has had resident."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024
