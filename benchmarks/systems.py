"""Sluicegate and its baselines, each started afresh and driven in the same way."""

import asyncio
import base64
import json
import os
import sys
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import tomlkit

from benchmarks import on_final
from benchmarks.peers.bare_worker import LIMITED_QUEUE, QUEUE, Bare
from benchmarks.postgres import postgres
from benchmarks.processes import ROOT, ready_child, run
from benchmarks.provider import STALL, Provider, simulated_provider
from benchmarks.report import note
from benchmarks.server import Server, temporal_server
from sluicegate import Client, TaskSpec
from sluicegate.store.names import TASK_WORKFLOW
from sluicegate.testing import until
from sluicegate.web import create_app
from sluicegate.web.server import listen, serving

DBOS_PYTHON = ROOT / ".venv-bench/bin/python"
CALLERS = 8
"""Tasks that are being created at once, in a flood."""
KEYS = "BENCHMARK_KEYS"
"""The variable with the key of a deployment that is encrypted."""
_SECRET = "BENCHMARK_WEBHOOK_SECRET"
_SLOWEST_DRAIN = 10
"""Tasks a second."""


@dataclass(frozen=True)
class Setup:
    """Whatever is not here has its default."""

    workers: int = 2
    job_seconds: float | None = 0
    reply_seconds: float = 0
    findable: bool = False
    callbacks: bool = False
    poll_wait: float | None = None
    """The baselines have no default, and wait as long as Sluicegate does for a young job."""
    rate: int | None = None
    token_rate: str | None = None
    concurrency: int | None = None
    account_slots: int | None = None
    tenants: int = 0
    """Tasks belong to this many tenants in turn."""
    quota: int | None = None
    max_waiting: int | None = None
    budget: int | None = None
    """Each tenant's, in pages. A task uses three."""
    paused: tuple[str, ...] = ()
    """Further providers, which have no limit and begin paused."""
    on_final: bool = False
    webhook_and_file: bool = False
    """Each result links to a file that is kept, and each end is told in a signed webhook."""
    encrypted: bool = False
    program: str = "sluicegate"
    """The module whose command `worker` is run."""


class System:
    name: str
    provider: Provider
    queue_polling = 0.0
    """Seconds between a worker's looks at its queue, if it is not told of new tasks."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.worker_pids: list[int] = []
        self.created = 0
        """The names that have been given out."""
        self._stack = AsyncExitStack()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._stack:
            setup, enter = self.setup, self._stack.enter_async_context
            provider = simulated_provider(
                setup.job_seconds, setup.reply_seconds, setup.findable, setup.callbacks
            )
            async with asyncio.TaskGroup() as group:
                group.create_task(self._start_store())
                self.provider = await enter(provider)
            await self._start_workers()
            note(f"{self.name}: worker pids {' '.join(map(str, self.worker_pids))}")
            yield

    def names(self, tasks: int) -> Iterable[str]:
        for _ in range(tasks):
            self.created += 1
            yield f"task-{self.created - 1}"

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

    async def ends(self) -> list[float]:
        """When each task that has ended did so, in order."""
        return list((await self.provider.seen()).values())

    async def keep_busy(self, at_once: int, ends: int) -> None:
        """Create a task for each that ends, so that `at_once` are unfinished, up to `ends`."""
        async with asyncio.timeout(STALL) as stall:
            while (ended := len(await self.ends())) < ends:
                if lacking := ended + at_once - self.created:
                    stall.reschedule(asyncio.get_running_loop().time() + STALL)
                    await self.flood(lacking)
                await asyncio.sleep(0.05)

    async def _start_store(self) -> None:
        raise NotImplementedError

    async def _start_workers(self) -> None:
        raise NotImplementedError

    async def _start_worker(self, *command: str | Path, **environment: str) -> None:
        worker = await self._stack.enter_async_context(ready_child(*command, **environment))
        self.worker_pids.append(worker.pid)


class OnTemporal(System):
    server: Server
    workflow: str
    """The type of its tasks' workflows."""

    async def drain(self) -> None:
        """Wait until every task has succeeded."""

        async def ended() -> bool:
            return len(await self.ends()) >= self.created

        async def completed() -> bool:
            return await self.server.completed(self.workflow) >= self.created

        timeout = 2 * STALL + self.created / _SLOWEST_DRAIN
        for condition in ended, completed:
            await until(condition, interval=0.2, timeout=timeout)

    async def _start_store(self) -> None:
        self.server = await self._stack.enter_async_context(temporal_server())

    async def _start_together(self, *command: str | Path, **environment: str) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(self.setup.workers):
                group.create_task(self._start_worker(*command, **environment))


class Sluicegate(OnTemporal):
    name = "Sluicegate"
    workflow = TASK_WORKFLOW
    client: Client
    environment: dict[str, str]
    """It leads a command to this deployment."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._tenants = cycle([f"tenant-{n}" for n in range(setup.tenants)] or [None])

    async def submit(self, name: str, **options: Any) -> None:
        await self.client.submit("job", **self._fields(name) | options)

    async def load(self, tasks: int) -> None:
        specs = (TaskSpec(handler="job", **self._fields(name)) for name in self.names(tasks))
        async for _ in self.client.submit_many(specs):
            pass

    async def ends(self) -> list[float]:
        if self.setup.on_final:  # or its calls could fall ever further behind, and cost nothing
            return sorted(map(float, self._finals.read_text().split()))
        if self.setup.webhook_and_file:  # likewise
            return await self.provider.heard()
        return await super().ends()

    async def command(self, *arguments: str, status: int = 0) -> None:
        await run(sys.executable, "-m", "sluicegate", *arguments, status=status, **self.environment)

    async def waiting(self, tenant: str | None = None) -> int:
        (acme,) = (each for each in (await self.client.status()).providers if each.name == "acme")
        return acme.waiting_by_tenant.get(tenant, 0) if tenant else acme.waiting

    async def wait_for_line(self, tasks: int, tenant: str | None = None) -> None:
        async def in_line() -> bool:
            return await self.waiting(tenant) == tasks

        await until(in_line, interval=0.25, timeout=STALL)

    def _fields(self, name: str) -> dict[str, Any]:
        labels = {"tenant": next(self._tenants), "account": self.setup.account_slots and "main"}
        return {"params": {"name": name} | labels} | labels

    def _config(self) -> dict[str, Any]:
        setup = self.setup
        limits = {
            "rate": setup.token_rate or (setup.rate and f"{setup.rate}/s"),
            "concurrency": setup.concurrency,
            "accounts": setup.account_slots and {"main": {"concurrency": setup.account_slots}},
        }
        terms = {"quota": setup.quota, "budget": setup.budget and f"{setup.budget} pages/month"}
        terms["max_waiting"] = setup.max_waiting
        usage = {"tokens": setup.token_rate and "params.tokens", "pages": setup.budget and 3}
        handler = {"poll_interval": setup.poll_wait, "usage": _given(usage) or None}
        handler["tenants"] = {"params": ["name", "x"]}
        return {
            "on_final": f"{on_final.__name__}:note" if setup.on_final else None,
            "encryption_keys_env": KEYS if setup.encrypted else None,
            "providers": {"acme": _given(limits)} | {name: {} for name in setup.paused},
            "tenants": {"*": _given(terms)},
            "handlers": {"job": _given(self.provider.handler | handler)},
        }

    async def _start_workers(self) -> None:
        setup, config = self.setup, _given(self._config())
        if setup.callbacks:
            listener = self._stack.enter_context(listen("127.0.0.1", 0))
            config["public_url"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
        secret = base64.b64encode(os.urandom(32)).decode()
        if setup.webhook_and_file:
            url = await self.provider.start_backend(secret)
            config |= {
                "webhooks": {
                    "backend": {"url": url, "secret_env": _SECRET, "events": ["task.ended"]}
                },
                "storage": str(self.server.directory / "files"),
                "allow_private_urls": True,
            }
        file = self.server.directory / "sluicegate.toml"
        file.write_text(tomlkit.dumps(config))
        self._finals = self.server.directory / "finals"
        self._finals.touch()
        self.environment = {
            "SLUICEGATE_CONFIG": str(file),
            "TEMPORAL_ADDRESS": self.server.address,
            on_final.FILE: str(self._finals),
            _SECRET: secret,
        }
        await self._start_together(
            sys.executable, "-m", setup.program, "worker", "--log-level=warning", **self.environment
        )
        self.client = Client(self.server.temporal, config=file)
        await asyncio.gather(*map(self.client.pause, setup.paused))
        if setup.callbacks:  # in this process, which only waits meanwhile
            app = create_app(self.client, authenticate=lambda _: None)
            await self._stack.enter_async_context(serving(app, listener))


class BareTemporal(OnTemporal):
    """Of the limits it knows only the rate, as that of a task queue."""

    workflow = Bare.__name__

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.name = "task-queue limit" if setup.rate else "bare Temporal"

    async def submit(self, name: str) -> None:
        args = [name, LIMITED_QUEUE if self.setup.rate else QUEUE]
        await self.server.temporal.start_workflow(Bare.run, args=args, id=name, task_queue=QUEUE)

    async def _start_workers(self) -> None:
        settings = {
            "address": self.server.address,
            "url": self.provider.url,
            "poll_wait": self.setup.poll_wait or 1,
            "rate": self.setup.rate,
        }
        await self._start_together(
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

    async def _start_store(self) -> None:
        self._database = await self._stack.enter_async_context(postgres())

    async def _start_workers(self) -> None:
        setup, database = self.setup, self._database
        app = DBOS_PYTHON, "-m", "benchmarks.peers.dbos_app"
        settings = {
            "database": database,
            "url": self.provider.url,
            "poll_wait": setup.poll_wait or 1,
            "queue": {
                "limiter": setup.rate and {"limit": setup.rate, "period": 1},
                "global_concurrency": setup.concurrency,
                "polling_interval_sec": self.queue_polling,
            },
        }
        for _ in range(setup.workers):  # in turn, since the first creates the database
            await self._start_worker(*app, "work", json.dumps(settings))
        self._caller = await self._stack.enter_async_context(
            ready_child(*app, "enqueue", json.dumps({"database": database, "at_once": CALLERS}))
        )


def both_dbos(setup: Setup) -> list[System]:
    """At its default polling interval, and at a tenth of that."""
    return [Dbos(setup, 1), Dbos(setup, 0.1)]


def _given(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}
