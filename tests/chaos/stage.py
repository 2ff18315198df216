"""The deployment that the faults strike: a server, two workers, the providers and a client."""

import asyncio
import itertools
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from unittest.mock import patch

from temporalio.service import RPCError

from sluicegate import Client, Unavailable, embedded
from tests.chaos import plan, skew
from tests.chaos.providers import providers_apart
from tests.support import PrivateServer, WorkerProcess, build_library, write_config

_WORKERS = 2
_TASK_QUEUE = "chaos"
_PROMPT_DELETION = (
    "--dynamic-config-value=history.transferProcessorEnsureCloseBeforeDelete=false",
)
"""A deletion would take up to a minute, and workers would always see the termination first."""


class Stage:
    def __init__(self, evidence, providers, server, client, config_file, stack, seed):
        self.directory = config_file.parent
        self.evidence = evidence
        self.providers = providers
        self.server = server
        self.client = client
        self.workers = asyncio.Queue()
        """Each worker that no fault has in hand, with its API key."""
        self.server_stays = asyncio.Lock()
        self.all_ended = asyncio.Event()
        self._config_file = config_file
        self._stack = stack
        self._seed = seed
        self._numbers = itertools.count()
        self._skew_library = build_library(skew.SOURCE, self.directory)

    async def add_worker(self):
        """Its key is its own, which tells its requests apart in the providers' logs."""
        key = f"key-of-worker-{(number := next(self._numbers))}"
        ahead = plan.SKEWS[(self._seed + number) % len(plan.SKEWS)]
        env = skew.environment(ahead, self._skew_library) | {
            plan.KEY_VARIABLE: key,
            plan.KEYS_URL_VARIABLE: self.providers.keys_url(),
            plan.DIRECTORY_VARIABLE: str(self.directory),
        }
        async with self.server_stays:  # a worker does not start without one
            worker = WorkerProcess(
                self._config_file, self.server.address, env=env, module="tests.chaos.worker"
            )
            self._stack.callback(worker.kill)  # leaving it would print its whole log
            await worker.__aenter__()
        self.workers.put_nowait((worker, key))

    def note(self, text):
        seconds = time.monotonic() - self.evidence.began
        print(f"seed {self._seed} {seconds:7.1f} s  {text}", file=sys.stderr)


@asynccontextmanager
async def staged(evidence, directory, options):
    async with AsyncExitStack() as stack:
        providers = stack.enter_context(providers_apart(options.find))
        stack.enter_context(
            patch.object(embedded, "_SETTINGS", embedded._SETTINGS + _PROMPT_DELETION)
        )
        server = await stack.enter_async_context(PrivateServer(directory / "server", _TASK_QUEUE))
        config = plan.config(providers.handlers(), options)
        file = write_config(directory / "sluicegate.toml", config, _TASK_QUEUE)
        client = await Client.connect(server.address, config=file)
        stage = Stage(evidence, providers, server, client, file, stack, options.seed)
        for _ in range(_WORKERS):
            await stage.add_worker()
        yield stage


async def insist(call, *args, **options):
    """Repeat a call until Temporal and a worker are there to answer it."""
    while True:
        try:
            return await call(*args, **options)
        except (Unavailable, RPCError):
            await asyncio.sleep(0.5)
