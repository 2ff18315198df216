"""When each of a worker's checks runs. While all is well, none of them writes anything."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio.client import WorkflowExecutionDescription, WorkflowQueryFailedError
from temporalio.service import RPCError

from sluicegate.activities.track import Tracker
from sluicegate.handlers.catalog import Catalog
from sluicegate.recovery import old_runs
from sluicegate.recovery.alarm import Alarm
from sluicegate.recovery.audit import Audit
from sluicegate.recovery.fallback import Fallback, handlers_with_fallbacks
from sluicegate.recovery.files import WorkerFile
from sluicegate.recovery.gauges import Gauges
from sluicegate.recovery.listing import in_turns
from sluicegate.recovery.peers import count_workers
from sluicegate.recovery.remains import cannot_replay
from sluicegate.recovery.restart import Restarter
from sluicegate.recovery.terminated import Terminated
from sluicegate.store.deployment import Deployment
from sluicegate.store.journal import keep_open
from sluicegate.store.missing import describe
from sluicegate.store.retries import warning_on_failure

_CHECK_INTERVAL = 2.0
_GAUGE_INTERVAL = 5.0
_JOURNAL_INTERVAL = 5.0
_START_PATIENCE = 10.0
"""A first check that takes longer, such as a rebuild, goes on while the worker serves."""
_LEDGER_PATIENCE = timedelta(seconds=2)
_SUSPECT_AFTER = 1
_STUCK_AFTER = 5
"""Failures in a row of one workflow task."""


class Supervisor:
    """In its methods, a `provider` of None stands for the ledger."""

    def __init__(
        self, deployment: Deployment, catalog: Catalog, tracker: Tracker, identity: str
    ) -> None:
        self._deployment = deployment
        self._catalog = catalog
        self._tracker = tracker
        self._identity = identity
        self.file = WorkerFile(deployment, catalog)
        self._restarter = Restarter(deployment, self.file)
        self._announced: set[str | None] = set()
        self._examined: dict[str, tuple[str, int]] = {}
        self._duties: list[asyncio.Task[None]] = []

    async def start(self, *, announces: bool) -> None:
        """Put this worker's file into force, and begin the checks.

        `announces` says that somebody is to hear of tasks' ends.
        """
        providers = self._catalog.providers
        # The order tells a first start from a deletion: the ledger exists before any admission,
        # and hears of a provider only once that provider's admission exists.
        with warning_on_failure("start counting tenants' quotas and budgets"):
            if await describe(self._deployment.ledger) is None:
                await self._restarter.start_ledger(None)
        await self._watch(providers)
        await self._watch([None])
        # Clients know this worker's handlers and providers once the ledger has read them.
        with suppress(RPCError, WorkflowQueryFailedError):
            await self._deployment.ledger.query("tenant", "*", rpc_timeout=_LEDGER_PATIENCE)

        gauges = Gauges(self._deployment)
        for provider in providers:
            self.spawn(_every(_GAUGE_INTERVAL, "read the gauges", partial(gauges.update, provider)))
            reopen = partial(keep_open, self._deployment, provider)
            self.spawn(_every(_JOURNAL_INTERVAL, f"check the journal of {provider}", reopen))
            if handlers_with_fallbacks(self._catalog):
                check = Fallback(self._deployment, self._catalog, provider).check
                self.spawn(_every(_CHECK_INTERVAL, f"check the fallbacks of {provider}", check))
        self.spawn(_every(_CHECK_INTERVAL, "probe workers' files", self.file.end_lapsed_files))
        shared = partial(in_turns, self._deployment, self._identity)
        self.spawn(shared("audit the slots", Audit(self._deployment).round))
        if (alarm := Alarm(self._deployment, self._catalog.config)).is_wanted:
            self.spawn(shared("see what needs attention", alarm.round))
        if announces:
            self.spawn(shared("find terminated tasks", Terminated(self._deployment).round))
        if self._deployment.encrypted:
            renew = partial(old_runs.renew_old_runs, self._deployment)
            self.spawn(_every(old_runs.INTERVAL, "end old runs", renew))
        if any(provider.poll_rate for provider in providers.values()):
            await self._share_poll_rates()
            self.spawn(_every(_CHECK_INTERVAL, "count the workers", self._share_poll_rates))

    async def stop(self) -> None:
        for duty in self._duties:
            duty.cancel()
        await asyncio.gather(*self._duties, return_exceptions=True)

    async def _watch(self, providers: Iterable[str | None]) -> None:
        """Check each from now on, and wait for the first checks. A failure affects no other."""

        async def watch(provider: str | None, checked: asyncio.Future[None]) -> None:
            what = "check tenants' limits" if provider is None else f"check provider {provider}"
            with warning_on_failure(what):
                await self._check(provider)
            checked.set_result(None)
            await _every(_CHECK_INTERVAL, what, partial(self._check, provider))

        first = {provider: asyncio.get_running_loop().create_future() for provider in providers}
        for provider, checked in first.items():
            self.spawn(watch(provider, checked))
        await asyncio.wait(first.values(), timeout=_START_PATIENCE)

    async def _check(self, provider: str | None) -> None:
        deployment = self._deployment
        run = await describe(
            deployment.ledger if provider is None else deployment.admission(provider)
        )
        if run and run.task_queue != deployment.names.admission_queue:
            return  # It is of an earlier format, and the upgrade will start it again.
        if run is None or run.close_time:
            if provider is None:
                await self._restarter.start_ledger(run)
            else:
                await self._restarter.start_admission(provider, run)
            run = None
            self._announced.discard(provider)  # a rebuilt ledger knows no handler's name
        elif run.raw_description.pending_workflow_task.attempt > _SUSPECT_AFTER:
            await self._end_if_broken(run)
        if provider not in self._announced:
            await self.file.announce(provider)
            self._announced.add(provider)
        elif run and run.raw_description.pending_workflow_task.attempt > _STUCK_AFTER:
            raise RuntimeError(f"{run.id} keeps failing; terminate it, and a worker rebuilds it")
        elif run:
            await self.file.keep_in_force(provider, run)

    async def _end_if_broken(self, run: WorkflowExecutionDescription) -> None:
        """A run whose history does not replay can never go on, and a rebuild keeps every limit."""
        failure = run.run_id, run.raw_description.pending_workflow_task.attempt
        if self._examined.get(run.id) == failure:
            return
        self._examined[run.id] = failure
        if await cannot_replay(self._deployment, run):
            handle = self._deployment.handle(run)
            await handle.terminate(reason="its history does not replay; a worker rebuilds it")

    async def _share_poll_rates(self) -> None:
        workers = await count_workers(self._deployment, self._identity)
        for provider, config in self._catalog.providers.items():
            if config.poll_rate:
                self._tracker.share_poll_rate(provider, workers)

    def spawn(self, duty: Coroutine[Any, Any, None]) -> None:
        """Run a duty until the worker stops."""
        self._duties.append(asyncio.create_task(duty))


async def _every(seconds: float, what: str, duty: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        with warning_on_failure(what):
            await duty()
