"""Moving waiting tasks to their fallbacks, once their own handler has been closed for a while.

The front of the line moves first, a batch at a time, so a long backlog needs no timers and stops
moving as soon as its provider is back. Every worker does this, and a task moves only once.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from datetime import datetime, timedelta

from sluicegate.activities.delivery import PAGE
from sluicegate.admission.closures import Closures
from sluicegate.admission.messages import Entry, Lane
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.moves import fallbacks
from sluicegate.model.logs import log
from sluicegate.model.records import Status, TaskSpec
from sluicegate.model.units import parse_duration
from sluicegate.store.blobs import read_page
from sluicegate.store.changing import change_task
from sluicegate.store.deployment import Deployment, describe, unless_missing
from sluicegate.store.retries import warning_on_failure
from sluicegate.store.shapes import Change
from sluicegate.store.tasks import read_details, read_life, read_request

_BATCH = 40
_AT_ONCE = 4
"""Few, so that the tasks which are running keep their share of the workers."""
_QUERY_TIMEOUT = timedelta(seconds=10)


def handlers_with_fallbacks(catalog: Catalog) -> list[str]:
    """Also those that are fallbacks, since a task may go on from one to the next."""
    lists = {key: handler.fallback for key, handler in catalog.handlers.items() if handler.fallback}
    return sorted({*lists, *(key for keys in lists.values() for key in keys)})


class Fallback:
    """For one provider."""

    def __init__(self, deployment: Deployment, catalog: Catalog, provider: str) -> None:
        self._deployment = deployment
        self._catalog = catalog
        self._provider = provider
        self._handlers = handlers_with_fallbacks(catalog)
        self._closed_since: dict[Lane, float] = {}
        self._quiet_at: tuple[str, int] | None = None
        self._tried: set[Entry | str] = set()
        """The entries that have moved or that no fallback accepts, and pages with no others."""
        self._open: dict[tuple[str, Lane, str], bool] = {}
        """Whether each fallback is open, as of this batch."""
        self._moving = asyncio.Semaphore(_AT_ONCE)

    async def check(self) -> None:
        """Move tasks for as long as there are some that can move."""
        run = await describe(self._deployment.admission(self._provider))
        if run is None or run.close_time or self._quiet_at == (run.run_id, run.history_length):
            return
        while await self._move_a_batch():
            pass
        if not self._closed_since:
            self._quiet_at = run.run_id, run.history_length
            self._tried.clear()

    async def _move_a_batch(self) -> bool:
        admission, now = self._deployment.admission(self._provider), time.monotonic()
        closed: Closures = await admission.query(
            "closures",
            args=[self._handlers, time.time()],
            result_type=Closures,
            rpc_timeout=_QUERY_TIMEOUT,
        )
        since = self._closed_since
        self._closed_since = {
            lane: since.get(lane) or since.get(Lane("", "", lane.handler), now)
            for lane in closed.lanes
        }
        batch, self._open = [], {}
        async for entry in self._candidates(closed):
            batch.append(entry)
            if len(batch) == _BATCH:
                break
        random.shuffle(batch)  # so that workers seldom try the same task at once
        return any(await asyncio.gather(*map(self._try, batch)))

    async def _candidates(self, closed: Closures) -> AsyncIterator[Entry]:
        if not any(map(self._is_due, self._closed_since)):
            return
        for entry in closed.entries:
            if entry not in self._tried and self._is_due(entry.lane):
                yield entry
        for page in (page for page in closed.pages if page not in self._tried):
            with unless_missing():  # it has been rewritten meanwhile
                entries = PAGE.unpack(await read_page(self._deployment, page))
                if not (untried := [entry for entry in entries if entry not in self._tried]):
                    self._tried.add(page)
                for entry in untried:
                    if self._is_due(entry.lane):
                        yield entry

    def _is_due(self, lane: Lane) -> bool:
        if (since := self._closed_since.get(lane._replace(tenant=""))) is None:
            return False
        wait = parse_duration(self._catalog.handlers[lane.handler].fallback_after)
        return time.monotonic() >= since + wait

    async def _try(self, entry: Entry) -> bool:
        """False if the task has to be tried again later."""
        async with self._moving:
            with warning_on_failure(f"move a task of provider {self._provider} to its fallback"):
                if await self._move(entry):
                    self._tried.add(entry)
        return entry in self._tried

    async def _move(self, entry: Entry) -> bool:
        deployment, id = self._deployment, entry.ticket.task
        run = await describe(deployment.task(id))
        life = run and await read_life(deployment, run)
        if not (run and life) or life.handler != entry.lane.handler or life.status.final:
            return True
        spec, first = await read_request(deployment, id), (await read_details(run)).first_handler
        targets = list(fallbacks(self._catalog, spec, life.created_at, first))
        for target in targets:
            if await self._is_open(target, life.created_at):
                if await change_task(deployment, id, Change.between(spec, target)):
                    message = "task %s: falls back from handler %r to %r"
                    log.info(message, id, spec.handler, target.handler, extra={"task_id": id})
                return True
        return not targets or life.status is not Status.PENDING_SUBMIT

    async def _is_open(self, target: TaskSpec, created: datetime) -> bool:
        plan = self._catalog.plan(target, created)
        lane = Lane("", target.account or plan.account, target.handler)
        if (key := (plan.provider, lane, plan.cost)) not in self._open:
            self._open[key] = not await self._deployment.admission(plan.provider).query(
                "is_closed", args=[lane, time.time(), plan.cost], rpc_timeout=_QUERY_TIMEOUT
            )
        return self._open[key]
