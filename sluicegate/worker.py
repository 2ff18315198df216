"""The worker: everything that one process runs for a deployment."""

import asyncio
import inspect
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from types import TracebackType
from typing import Any, Self

from temporalio.worker import UnsandboxedWorkflowRunner
from temporalio.worker import Worker as TemporalWorker

from sluicegate.activities.calls import Calls
from sluicegate.activities.delivery import Delivery
from sluicegate.activities.events import Events
from sluicegate.activities.journal import JournalActivities
from sluicegate.activities.lookups import Lookups
from sluicegate.activities.outbox import Outbox
from sluicegate.activities.policy import Policy
from sluicegate.activities.recall import Recaller
from sluicegate.activities.submit import Submits
from sluicegate.activities.tasks import TaskActivities
from sluicegate.activities.track import Tracker
from sluicegate.activities.webhooks import load_webhooks
from sluicegate.client import BlockingClient, Client
from sluicegate.client.connection import reaching_temporal
from sluicegate.handlers import transport  # noqa: F401 (or the first request would wait for it)
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.loading import load_function
from sluicegate.model.errors import ConfigError
from sluicegate.model.units import parse_duration
from sluicegate.recovery.supervisor import Supervisor
from sluicegate.store.addresses import ensure_secret
from sluicegate.store.names import FORMAT
from sluicegate.store.registration import register_search_attributes
from sluicegate.upgrade.earlier import IDENTITY_MARK
from sluicegate.upgrade.takeover import Upgrade, UpgradeWorkflow
from sluicegate.upgrade.tasks import carry_over
from sluicegate.workflows.admission import AdmissionWorkflow
from sluicegate.workflows.changes import ChangesWorkflow
from sluicegate.workflows.confirm import ConfirmWorkflow
from sluicegate.workflows.controls import ControlsWorkflow
from sluicegate.workflows.events import EndsWorkflow, EventWorkflow
from sluicegate.workflows.job import JobWorkflow
from sluicegate.workflows.journal import JournalWorkflow
from sluicegate.workflows.ledger import LedgerWorkflow
from sluicegate.workflows.page import PageWorkflow
from sluicegate.workflows.task.driver import TaskWorkflow
from sluicegate.workflows.threads import WorkflowThreads

ADMISSION_WORKFLOWS = (
    AdmissionWorkflow,
    LedgerWorkflow,
    ControlsWorkflow,
    ChangesWorkflow,
    JournalWorkflow,
)
TASK_WORKFLOWS = (TaskWorkflow, PageWorkflow)
WORK_WORKFLOWS = (JobWorkflow, EndsWorkflow, EventWorkflow, ConfirmWorkflow)
RUNNER = UnsandboxedWorkflowRunner()
"""No user's code runs in these workflows, so the sandbox checks them in our tests instead."""

_JOBS_PER_HANDLER = 50_000
"""More than admission ever lets run, so that tracking never takes a slot that a submit needs."""
_DRAIN_MARGIN = timedelta(minutes=14)
"""Beyond the longest submit, for its `prepare` and for recording its answer."""
_OPEN_FILES = 10_240
"""Each open call takes one. This is the most that macOS grants, where a shell begins with 256."""
_TAKEOVER_PATIENCE = 8.0
"""Long enough to take over from old workers that have gone already."""


@dataclass(frozen=True)
class FinalContext:
    """The second argument of an `on_final` that takes one."""

    client: Any
    """Of the same deployment: a `Client` for an async function, and else a `BlockingClient`."""


class Worker:
    """Serves the client's handlers inside `async with`. Leaving lets submits in flight finish."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._running = AsyncExitStack()

    async def run(self) -> None:
        """Serve until cancelled."""
        async with self:
            await asyncio.Future()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            with reaching_temporal():
                await self._start(stack)
            self._running = stack.pop_all()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        tb: TracebackType | None,
    ) -> None:
        await self._running.__aexit__(kind, error, tb)

    def _context_for(self, on_final: Callable[..., Any]) -> FinalContext:
        if any(map(inspect.iscoroutinefunction, (on_final, type(on_final).__call__))):
            return FinalContext(self._client)
        return FinalContext(BlockingClient(self._client, asyncio.get_running_loop()))

    async def _start(self, stack: AsyncExitStack) -> None:
        catalog, deployment = self._client.catalog, self._client.deployment
        if not catalog.handlers:
            raise ConfigError("no handler is configured; `sluicegate init` writes a starter file")
        catalog.check_credentials()
        deployment.storage.check()
        _allow_many_connections()
        await stack.enter_async_context(deployment.keys.as_worker())
        calls = Calls(deployment, catalog)
        delivery = Delivery(deployment)
        outbox = Outbox(deployment, calls.clock, delivery)
        tracker = Tracker(calls, outbox)
        policy, lookups = Policy(calls, outbox), Lookups(calls, tracker.http)
        submits, events = Submits(calls, outbox, tracker, policy), Events(calls, self._context_for)
        stack.push_async_callback(submits.http.aclose)
        stack.push_async_callback(tracker.http.aclose)
        stack.push_async_callback(outbox.close)
        stack.push_async_callback(events.close)
        await register_search_attributes(deployment.temporal)
        if catalog.config.public_url:
            calls.callback_secret = await ensure_secret(deployment)

        identity = f"{deployment.temporal.identity}{IDENTITY_MARK}{uuid.uuid4().hex[:6]}"

        longest = max(parse_duration(h.submit_timeout) for h in catalog.handlers.values())
        workers: list[TemporalWorker] = []
        threads = stack.enter_context(WorkflowThreads())
        running = await stack.enter_async_context(AsyncExitStack())

        async def serve(task_queue: str, **options: Any) -> None:
            worker = TemporalWorker(
                deployment.temporal,
                task_queue=task_queue,
                identity=identity,
                # Without one, the SDK hashes every loaded module, for each worker.
                build_id=f"sluicegate-{FORMAT}",
                workflow_runner=RUNNER,
                workflow_task_executor=threads,
                graceful_shutdown_timeout=timedelta(seconds=longest) + _DRAIN_MARGIN,
                # One that is handed to a stopping worker is lost until it times out.
                disable_eager_activity_execution=True,
                # How long the workflows that a dead worker had cached wait for it.
                sticky_queue_schedule_to_start_timeout=timedelta(seconds=3),
                **options,
            )
            workers.append(await running.enter_async_context(worker))

        names, upgrade = (
            deployment.names,
            Upgrade(deployment, catalog.providers, catalog.config.timezone),
        )
        journal = JournalActivities(deployment, catalog.config)
        await serve(
            names.admission_queue,
            # A page here is a roll call.
            workflows=[*ADMISSION_WORKFLOWS, UpgradeWorkflow, PageWorkflow],
            activities=[
                delivery.notify,
                delivery.borrow,
                delivery.offer,
                delivery.rewrite,
                delivery.file,
                delivery.save_controls,
                delivery.log_changes,
                Recaller(deployment).recall,
                upgrade.carry_out,
                journal.write,
                journal.write_segment,
                journal.recount,
            ],
        )
        supervisor = Supervisor(deployment, catalog, tracker, identity)
        tasks = TaskActivities(calls, outbox, tracker, events, partial(carry_over, deployment))
        await serve(
            names.beacon(supervisor.file.digest),
            workflows=[PageWorkflow],
            max_cached_workflows=0,  # so that any worker with this file answers at once
        )

        async def serve_tasks() -> None:
            await supervisor.start(announces=bool(events.receivers))
            await serve(
                names.work_queue,
                workflows=WORK_WORKFLOWS,
                activities=[
                    outbox.post,
                    tasks.hand_over,
                    tasks.take_back,
                    tasks.inherit,
                    events.tell_each,
                    events.deliver,
                ],
                # Events for a receiver that hangs must not take every slot.
                max_concurrent_activities=_JOBS_PER_HANDLER,
            )
            await serve(
                names.task_queue,
                workflows=TASK_WORKFLOWS,
                activities=[outbox.post, tasks.check, events.announce, events.list_receivers],
                no_remote_activities=True,
                # Time spent waiting for the interpreter counts against the deadlock detector.
                max_concurrent_workflow_tasks=40,
            )
            for key in catalog.handlers:
                await serve(
                    names.handler_queue(key),
                    activities=[
                        submits.submit,
                        tracker.track,
                        tasks.check,
                        lookups.find,
                        lookups.confirm,
                        policy.ask,
                    ],
                    max_concurrent_activities=_JOBS_PER_HANDLER,
                    # These activities time their own heartbeats, and the SDK would hold them back.
                    max_heartbeat_throttle_interval=timedelta(milliseconds=100),
                )
            supervisor.spawn(upgrade.watch())

        stack.push_async_callback(threads.stop, workers)
        stack.callback(outbox.wind_down)
        stack.push_async_callback(supervisor.stop)
        if await upgrade.is_due():
            await stack.enter_async_context(_after_takeover(upgrade, serve_tasks))
        else:
            await serve_tasks()


def _allow_many_connections() -> None:
    with suppress(ImportError):  # Windows has no such limit.
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < (wanted := min(hard, _OPEN_FILES) if hard > 0 else _OPEN_FILES):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@asynccontextmanager
async def _after_takeover(
    upgrade: Upgrade, serve_tasks: Callable[[], Awaitable[None]]
) -> AsyncIterator[None]:
    """A deploy stops the old workers only once this one is ready, so that must not wait for them.

    A later failure cancels the task that entered the worker, as one of Temporal's workers does.
    """
    serving = asyncio.Event()
    owner = asyncio.current_task()
    assert owner is not None

    async def join() -> None:
        await upgrade.take_over()
        await serve_tasks()
        serving.set()
        await asyncio.Future()  # Temporal's workers cancel this task if they fail.

    def fail(_: object) -> None:
        owner.cancel()

    joining = asyncio.create_task(join())
    joining.add_done_callback(fail)
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(serving.wait(), _TAKEOVER_PATIENCE)
        yield
    finally:
        joining.remove_done_callback(fail)
        joining.cancel()
        with suppress(asyncio.CancelledError):
            await joining


def check_startable(catalog: Catalog) -> None:
    """Raise the `ConfigError` that a worker would as it starts, without needing a server."""
    config = catalog.config
    catalog.check_credentials()
    catalog.storage.check()
    load_webhooks(config)
    load_function(config.policy, "policy", config)
    load_function(config.on_final, "on_final", config)
