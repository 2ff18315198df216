"""The deployment that the faults strike: a server, workers, `serve`, providers and a client."""

import asyncio
import base64
import itertools
import os
import shlex
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from unittest.mock import patch

import pytest
from temporalio.api.workflowservice.v1 import UpdateNamespaceRequest
from temporalio.service import RPCError

from sluicegate import Client, Unavailable, embedded
from sluicegate.store.encryption import new_key
from tests.chaos import plan, skew
from tests.chaos.providers import providers_apart
from tests.chaos.serve import Serve
from tests.support import PrivateServer, WorkerProcess, build_library, change_server, write_config

_WORKERS = 2
_TASK_QUEUE = "chaos"
_PROMPT_DELETION = (
    "--dynamic-config-value=history.transferProcessorEnsureCloseBeforeDelete=false",
)
"""A deletion would take up to a minute, and workers would always see the termination first."""
_SHORT_RETENTIONS = (
    '--dynamic-config-value=system.namespaceMinRetentionLocal="1s"',
    '--dynamic-config-value=history.retentionTimerJitterDuration="1ms"',
    '--dynamic-config-value=system.namespaceCacheRefreshInterval="1s"',
)
"""Temporal would allow no less than an hour, and delete up to half an hour late."""


class Stage:
    def __init__(self, evidence, providers, server, serve, client, config_file, stack, seed):
        self.directory = config_file.parent
        self.evidence = evidence
        self.providers = providers
        self.server = server
        self.serve = serve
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

    async def start_serve(self):
        await self.serve.start(self._config_file, self.server.address)

    async def retain(self, seconds):
        """Set the retention of the runs that close from now on, also after a restart."""
        self.server.retention = timedelta(seconds=seconds) if seconds else embedded.RETENTION
        request = UpdateNamespaceRequest(namespace=self.client.temporal.namespace)
        request.config.workflow_execution_retention_ttl.FromTimedelta(self.server.retention)
        await self.client.temporal.workflow_service.update_namespace(request)

    def shows(self, text):
        """Whether the database or its write-ahead log has this text."""
        files = (self.directory / "server").glob(f"{embedded.DATABASE}*")
        return any(text.encode() in file.read_bytes() for file in files)

    def note(self, text):
        seconds = time.monotonic() - self.evidence.began
        print(f"seed {self._seed} {seconds:7.1f} s  {text}", file=sys.stderr)


@asynccontextmanager
async def staged(evidence, directory, options):
    async with AsyncExitStack() as stack:
        secret = base64.b64encode(os.urandom(32)).decode()
        stack.enter_context(patch.dict(os.environ, {plan.SECRET_VARIABLE: secret}))
        providers = stack.enter_context(providers_apart(options.find, secret))
        evidence.files_url = providers.files_url()
        settings = shlex.join(_PROMPT_DELETION + _SHORT_RETENTIONS)
        change_server(stack.enter_context(pytest.MonkeyPatch.context()), directory, add=settings)
        if options.encrypted:
            (directory / "encryption.key").write_text(key := new_key())  # to read a failed seed
            stack.enter_context(patch.dict(os.environ, {plan.ENCRYPTION_VARIABLE: key}))
        retention = timedelta(seconds=plan.FIRST_RETENTION)
        server = PrivateServer(directory / "server", _TASK_QUEUE, retention)
        await stack.enter_async_context(server)
        stack.callback((serve := Serve(directory)).kill)
        config = plan.config(
            providers.handlers(), serve.url, providers.webhook_url(), directory, options
        )
        file = write_config(directory / "sluicegate.toml", config, _TASK_QUEUE)
        client = await Client.connect(server.address, config=file)
        stage = Stage(evidence, providers, server, serve, client, file, stack, options.seed)
        async with asyncio.TaskGroup() as group:
            group.create_task(stage.start_serve())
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


@asynccontextmanager
async def paused(client, *providers):
    await asyncio.gather(*(insist(client.pause, provider) for provider in providers))
    yield
    await asyncio.gather(*(insist(client.resume, provider) for provider in providers))


async def provider_status(client, provider):
    return next(each for each in (await insist(client.status)).providers if each.name == provider)


async def until_waiting(client, provider, count):
    while (await provider_status(client, provider)).waiting < count:  # noqa: ASYNC110
        await asyncio.sleep(0.2)
