"""The simulated provider, in a process of its own so that the driver's load cannot delay it."""

import asyncio
import multiprocessing
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from benchmarks.backend import FILE_BYTES, Backend
from sluicegate.testing import Fault, SimulatedProvider
from sluicegate.testing.log import JobEntry, Log

T = TypeVar("T")

STALL = 90.0
"""Seconds without progress after which a scenario is given up."""

# In the provider's process only.
_served: SimulatedProvider
_backend: Backend | None = None
_seen_at: dict[str, float] = {}


class _Noting(SimulatedProvider):
    """The log has no answers, and a poll's time alone cannot tell whether it saw the job's end."""

    @staticmethod
    def result_of(job: JobEntry) -> dict[str, Any]:
        _seen_at.setdefault(job.id, time.monotonic())
        size = job.params.get("file_bytes", FILE_BYTES)
        links = {"files": [f"{_backend.url}/{size}/{job.id}.png"]} if _backend else {}
        return SimulatedProvider.result_of(job) | links


class Provider:
    """It enforces no limit, so its log shows all that a system sends. Its clock is ours too."""

    def __init__(self, process: ProcessPoolExecutor, handler: dict[str, Any]) -> None:
        self._process = process
        self.handler = handler
        self.url: str = handler["base_url"]

    async def log(self) -> Log:
        return await self._call(_log)

    async def submits(self) -> int:
        return await self._call(_submits)

    async def polls(self) -> int:
        return await self._call(_polls)

    async def seen(self) -> dict[str, float]:
        """For each job that a poll has found done, when that was. The earliest come first."""
        return await self._call(_seen)

    async def start_backend(self, secret: str) -> str:
        """From now on each result links to a file. Returns the address for webhooks."""
        return await self._call(_start_backend, secret)

    async def heard(self) -> list[float]:
        """When the backend had the webhook of each task, in order."""
        return await self._call(_heard)

    async def unpolled_since(self, moment: float) -> int:
        """How many jobs have had no poll since then."""
        return await self._call(_unpolled_since, moment)

    async def finish(self) -> None:
        """End the jobs that run, and let later ones end at once."""
        await self._call(_finish)

    async def set_chat(self, settings: dict[str, Any]) -> None:
        await self._call(_set_chat, settings)

    async def fail(self, seconds: float, *, only_submits: bool) -> float:
        """Answer 503 for a while, and return when that will end."""
        return await self._call(_fail, seconds, only_submits)

    async def wait_for_submits(self, count: int) -> None:
        seen, since = 0, time.monotonic()
        while (now := await self.submits()) < count:
            if now > seen:
                seen, since = now, time.monotonic()
            elif time.monotonic() > since + STALL:
                raise TimeoutError(f"the provider saw {seen} of {count} submits, then no more")
            await asyncio.sleep(0.2)

    async def arrival(self, name: str) -> float:
        """Wait for the submit of the task with this name, and return when it came."""
        async with asyncio.timeout(STALL):
            while (at := await self._call(_arrival, name)) is None:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        return at

    async def _call(self, function: Callable[..., T], *args: object) -> T:
        return await asyncio.wrap_future(self._process.submit(function, *args))


@asynccontextmanager
async def simulated_provider(
    job_seconds: float | None = 0,
    reply_seconds: float = 0,
    findable: bool = False,
    callbacks: bool = False,
) -> AsyncIterator[Provider]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        handler = await asyncio.wrap_future(
            process.submit(_serve, job_seconds, reply_seconds, findable, callbacks)
        )
        yield Provider(process, handler)


def _serve(
    job_seconds: float | None, reply_seconds: float, findable: bool, callbacks: bool
) -> dict[str, Any]:
    global _served
    _served = _Noting(
        job_seconds=job_seconds, reply_seconds=reply_seconds, findable=findable, callbacks=callbacks
    ).__enter__()
    return _served.handler()


def _start_backend(secret: str) -> str:
    global _backend
    _backend = Backend(secret)
    return _backend.url


def _heard() -> list[float]:
    return sorted(_backend.heard.copy().values()) if _backend else []


def _fail(seconds: float, only_submits: bool) -> float:
    end = time.monotonic() + seconds
    for faults in [
        _served.on_submit,
        *([] if only_submits else [_served.on_poll, _served.on_find]),
    ]:
        faults.always(Fault.error(503), seconds=seconds)
    return end


def _set_chat(settings: dict[str, Any]) -> None:
    """Each bucket stays as full as it was, so that a new limit brings no debt and no stock."""
    chat = _served.chat
    with chat._lock:
        keys = chat._buckets.values()
        shares = [bucket.used / bucket.size for key in keys for bucket in key.stated]
        chat.set(**settings)
        for bucket, share in zip((b for key in keys for b in key.stated), shares, strict=True):
            bucket.used = share * bucket.size


def _finish() -> None:
    _served.job_seconds = 0
    _served.finish()


def _unpolled_since(moment: float) -> int:
    polled = {poll.job_id for poll in _served.log.polls if poll.at >= moment}
    return sum(job.id not in polled for job in _served.log.jobs)


def _log() -> Log:
    return _served.log + Log()  # a copy, in order of arrival


def _seen() -> dict[str, float]:
    return _seen_at.copy()


def _submits() -> int:
    return len(_served.log.submits)


def _polls() -> int:
    return len(_served.log.polls)


def _arrival(name: str) -> float | None:
    return next((entry.at for entry in reversed(_served.log.submits) if entry.name == name), None)
