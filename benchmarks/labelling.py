"""Sluicegate and its peers, each labelling a file of reviews as one whole command."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import reviews
from benchmarks.fast_model import FastModel, allow_many_connections, fast_model
from benchmarks.postgres import postgres
from benchmarks.processes import ROOT, child_environment, peak_mib
from sluicegate.testing import SimulatedProvider

SLUICEGATE = sys.executable, "-m", "sluicegate"
RUN = *SLUICEGATE, "run", "label", "--file", reviews.FILE, "--out", reviews.OUT, "--yes"
KILLED = -signal.SIGKILL
AT_ONCE = 1000
"""The calls that a peer may have open."""
_AMPLE = {"stated_requests": 10**7, "stated_tokens": 10**11}
"""The provider states its limits, as OpenAI does, but they never bind."""
_OFFLINE = {
    "OPENAI_API_KEY": "none",
    "NO_PROXY": "127.0.0.1",
    "TELEMETRY_ENABLED": "false",
    "CURATOR_VIEWER": "false",
    "CURATOR_CACHE_DIR": "curator",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HOME": "huggingface",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

Condition = Callable[[], Awaitable[bool]]


@dataclass
class Ran:
    """A command that has ended."""

    began: float
    seconds: float = 0
    status: int = 0
    cpu_seconds: float = 0
    """With that of the processes that it started."""
    peaks: dict[int, tuple[str, float]] = field(default_factory=dict)
    """For it and each of those processes: the program, and the most MiB that it had resident."""
    output: str = ""
    errors: str = ""

    @property
    def killed(self) -> bool:
        return self.status == KILLED

    def expect(self, *statuses: int) -> "Ran":
        if self.status not in statuses:
            raise RuntimeError(f"the command ended with {self.status}: {self.errors[-1000:]}")
        return self


async def command(directory: Path, *words: str, kill_when: Condition, **environment: str) -> Ran:
    """Run a command until it ends, or until it is time for `kill -9`."""
    allow_many_connections()
    env = child_environment({"PYTHONPATH": str(ROOT), **environment})
    env.pop("SLUICEGATE_CONFIG", None)
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        ran = Ran(time.monotonic())
        # Not asyncio's subprocess, which would throw away what the process has used.
        process = subprocess.Popen(  # noqa: ASYNC220
            words, cwd=directory, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=errors
        )
        end = asyncio.ensure_future(asyncio.to_thread(os.wait4, process.pid, 0))
        try:
            while not end.done() and not await kill_when():
                ran.peaks |= _peaks(process.pid)
                await asyncio.wait([end], timeout=0.2)
        finally:
            if not end.done():
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
            _, status, used = await end
            process.returncode = ran.status = os.waitstatus_to_exitcode(status)
        ran.seconds, ran.cpu_seconds = time.monotonic() - ran.began, used.ru_utime + used.ru_stime
        output.seek(0)
        errors.seek(0)
        ran.output, ran.errors = output.read(), errors.read()
    return ran


def after(seconds: float) -> Condition:
    end = time.monotonic() + seconds

    async def is_over() -> bool:
        return time.monotonic() > end

    return is_over


def _peaks(pid: int) -> dict[int, tuple[str, float]]:
    peaks = {}
    with suppress(OSError, IndexError):  # It has just ended.
        peaks[pid] = Path(f"/proc/{pid}/comm").read_text().strip(), peak_mib(pid)
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                peaks |= _peaks(int(child))
    return peaks


class Job(NamedTuple):
    """A fresh directory with the reviews, and a provider that nobody has called yet."""

    directory: Path
    rows: int
    model: FastModel
    words: tuple[str, ...]
    environment: dict[str, str]

    async def run(self, *options: str, kill_when: Condition | None = None, **more: str) -> Ran:
        kill_when = kill_when or after(patience(self.rows))
        environment = self.environment | more
        return await command(
            self.directory, *self.words, *options, kill_when=kill_when, **environment
        )

    async def finish(self, *options: str, **environment: str) -> Ran:
        """Run to the end, where each row must have its own answer."""
        ran = (await self.run(*options, **environment)).expect(0)
        require_answers(self.directory, self.rows)
        return ran


def right_answers(directory: Path) -> int:
    return sum(row.is_right for row in reviews.read_labels(directory))


def require_answers(directory: Path, rows: int) -> None:
    if (right := right_answers(directory)) != rows:
        raise RuntimeError(f"only {right} of {rows} rows have their own answers")


def patience(rows: int) -> float:
    """The seconds after which a run is taken to hang."""
    return 300 + rows / 50


@contextmanager
def review_directory(rows: int) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="sluicegate-bench-") as name:
        reviews.write_reviews(Path(name), rows)
        yield Path(name)


@asynccontextmanager
async def our_job(rows: int, **limits: Any) -> AsyncIterator[Job]:
    async with fast_model(**_AMPLE) as model:
        with review_directory(rows) as directory:
            reviews.write_config(directory, model.url, limits)
            yield Job(directory, rows, model, RUN, {})


@contextmanager
def batch_vendor() -> Iterator[SimulatedProvider]:
    """The simulator, which has the batch APIs, giving the same answers as the fast model."""
    with SimulatedProvider() as vendor:
        vendor.chat.answer = lambda body: reviews.label(reviews.marker_in(body))
        yield vendor


class Peer(NamedTuple):
    name: str
    module: str
    options: tuple[str, ...] = ()
    venv: str = "bench"

    @asynccontextmanager
    async def job(
        self, rows: int, per_second: int | None = None, resumes: bool = False
    ) -> AsyncIterator[Job]:
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            model = await enter(fast_model(**_AMPLE))
            settings = {
                "file": reviews.FILE,
                "out": reviews.OUT,
                "url": model.url,
                "model": reviews.MODEL,
                "prompt": reviews.PROMPT,
                "max_tokens": reviews.MAX_TOKENS,
                "at_once": AT_ONCE,
                "per_second": per_second,
                "resumes": resumes,
                "database": await enter(postgres()) if self is DBOS else None,
            }
            python = str(ROOT / f".venv-{self.venv}/bin/python")
            words = python, "-m", f"benchmarks.peers.{self.module}", json.dumps(settings)
            directory = stack.enter_context(review_directory(rows))
            environment = _OFFLINE | {"OPENAI_BASE_URL": model.url}
            yield Job(directory, rows, model, words + self.options, environment)


SCRIPT = Peer("script", "with_openai")
AIOHTTP_SCRIPT = Peer("script on aiohttp", "with_openai", ("aiohttp",))
DBOS = Peer("DBOS", "with_dbos")
PEERS = [
    SCRIPT,
    AIOHTTP_SCRIPT,
    Peer("Curator", "with_curator", venv="curator"),
    Peer("async-batch-llm", "with_async_batch_llm"),
    Peer("lm-deluge", "with_lm_deluge"),
    DBOS,
]
