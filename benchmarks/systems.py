"""Sluicegate and its baselines, each started afresh and driven in the same way."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import count, cycle
from pathlib import Path
from typing import Any

import tomlkit

from benchmarks.peers.bare_worker import LIMITED_QUEUE, QUEUE
from benchmarks.peers.bare_workflow import Bare
from benchmarks.postgres import postgres
from benchmarks.processes import ROOT, ready_child
from benchmarks.provider import Provider, simulated_provider
from benchmarks.report import note
from benchmarks.server import Server, temporal_server
from sluicegate import Client, TaskSpec
from sluicegate.web import create_app
from sluicegate.web.server import listen, serving

DBOS_PYTHON = ROOT / ".venv-bench/bin/python"
CALLERS = 8
"""Tasks that are being created at once, in a flood."""


@dataclass(frozen=True)
class Setup:
    """Whatever is not here has its default."""

    workers: int = 2
    job_seconds: float | None = 0
    reply_seconds: float = 0
    findable: bool = False
    callbacks: bool = False
    poll_wait: float | None = 0.1
    rate: int | None = None
    token_rate: str | None = None
    concurrency: int | None = None
    account_slots: int | None = None
    tenants: int = 0
    """Tasks belong to this many tenants in turn."""
    quota: int | None = None


class System:
    name: str
    provider: Provider
    queue_polling = 0.0
    """Seconds between a worker's looks at its queue, if it is not told of new tasks."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.worker_pids: list[int] = []
        self._stack = AsyncExitStack()
        self._numbers = count()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._stack:
            setup = self.setup
            self.provider = await self._stack.enter_async_context(
                simulated_provider(
                    setup.job_seconds, setup.reply_seconds, setup.findable, setup.callbacks
                )
            )
            await self._start()
            note(f"{self.name}: worker pids {' '.join(map(str, self.worker_pids))}")
            yield

    def names(self, tasks: int) -> Iterable[str]:
        return (f"task-{next(self._numbers)}" for _ in range(tasks))

    async def submit(self, name: str) -> None:
        raise NotImplementedError

    async def load(self, tasks: int) -> None:
        """Create tasks in order."""
        for name in self.names(tasks):
            await self.submit(name)

    async def flood(self, tasks: int) -> None:
        """Create tasks without back-pressure."""
        names = self.names(tasks)

        async def caller() -> None:
            for name in names:
                await self.submit(name)

        await asyncio.gather(*(caller() for _ in range(CALLERS)))

    async def _start(self) -> None:
        raise NotImplementedError

    async def _start_workers(self, *command: str | Path, **environment: str) -> None:
        for _ in range(self.setup.workers):
            worker = await self._stack.enter_async_context(ready_child(*command, **environment))
            self.worker_pids.append(worker.pid)


class OnTemporal(System):
    server: Server

    async def _start(self) -> None:
        self.server = await self._stack.enter_async_context(temporal_server())


class Sluicegate(OnTemporal):
    name = "Sluicegate"
    client: Client

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._tenants = cycle([f"tenant-{n}" for n in range(setup.tenants)] or [None])

    async def submit(self, name: str, **options: Any) -> None:
        await self.client.submit("job", **self._fields(name) | options)

    async def load(self, tasks: int) -> None:
        specs = (TaskSpec(handler="job", **self._fields(name)) for name in self.names(tasks))
        async for _ in self.client.submit_many(specs):
            pass

    def _fields(self, name: str) -> dict[str, Any]:
        labels = {"tenant": next(self._tenants), "account": self.setup.account_slots and "main"}
        return {"params": {"name": name} | labels} | labels

    async def _start(self) -> None:
        await super()._start()
        setup, file = self.setup, self.server.directory / "sluicegate.toml"
        limits = {
            "rate": setup.rate and f"{setup.rate}/s",
            "concurrency": setup.concurrency,
            "accounts": setup.account_slots and {"main": {"concurrency": setup.account_slots}},
        }
        config: dict[str, Any] = {
            "providers": {"acme": _given(limits)},
            "tenants": {"*": _given({"quota": setup.quota})},
            "handlers": {"job": _given(self.provider.handler | {"poll_interval": setup.poll_wait})},
        }
        if setup.token_rate:
            config["providers"]["acme"]["rate"] = setup.token_rate
            config["handlers"]["job"]["usage"] = {"tokens": "params.tokens"}
        if setup.callbacks:
            listener = self._stack.enter_context(listen("127.0.0.1", 0))
            config["public_url"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
        file.write_text(tomlkit.dumps(config))
        await self._start_workers(
            *(sys.executable, "-m", "sluicegate", "worker", "--log-level=warning"),
            SLUICEGATE_CONFIG=str(file),
            TEMPORAL_ADDRESS=self.server.address,
        )
        self.client = Client(self.server.temporal, config=file)
        if setup.callbacks:  # in this process, which only waits meanwhile
            app = create_app(self.client, authenticate=lambda _: None)
            await self._stack.enter_async_context(serving(app, listener))


class BareTemporal(OnTemporal):
    """Of the limits it knows only the rate, as that of a task queue."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.name = "task-queue limit" if setup.rate else "bare Temporal"

    async def submit(self, name: str) -> None:
        args = [name, LIMITED_QUEUE if self.setup.rate else QUEUE]
        await self.server.temporal.start_workflow(Bare.run, args=args, id=name, task_queue=QUEUE)

    async def _start(self) -> None:
        await super()._start()
        settings = {
            "address": self.server.address,
            "url": self.provider.url,
            "poll_wait": self.setup.poll_wait,
            "rate": self.setup.rate,
        }
        await self._start_workers(
            sys.executable, "-m", "benchmarks.peers.bare_worker", json.dumps(settings)
        )


class Dbos(System):
    """Of the limits it is given the rate and the concurrency."""

    def __init__(self, setup: Setup, queue_polling: float) -> None:
        super().__init__(setup)
        self.queue_polling = queue_polling
        self.name = f"DBOS at {queue_polling:g} s"

    async def submit(self, name: str) -> None:
        assert self._caller.stdin is not None
        self._caller.stdin.write(f"{name}\n".encode())
        await self._caller.stdin.drain()

    async def _start(self) -> None:
        setup, app = self.setup, (DBOS_PYTHON, "-m", "benchmarks.peers.dbos_app")
        database = await self._stack.enter_async_context(postgres())
        settings = {
            "database": database,
            "url": self.provider.url,
            "poll_wait": setup.poll_wait,
            "queue": {
                "limiter": setup.rate and {"limit": setup.rate, "period": 1},
                "global_concurrency": setup.concurrency,
                "polling_interval_sec": self.queue_polling,
            },
        }
        await self._start_workers(*app, "work", json.dumps(settings))
        self._caller = await self._stack.enter_async_context(
            ready_child(*app, "enqueue", json.dumps({"database": database, "at_once": CALLERS}))
        )


def both_dbos(setup: Setup) -> list[System]:
    """At its default polling interval, and at a tenth of that."""
    return [Dbos(setup, 1), Dbos(setup, 0.1)]


def _given(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}
