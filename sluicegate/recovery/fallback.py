"""Moving waiting tasks to their fallbacks, once their own handler has been closed for a while.

The front of the line moves first, a batch at a time, so a long backlog needs no timers and stops
moving as soon as its provider is back. Every worker does this, and a task moves only once.
"""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from datetime import timedelta

from sluicegate.activities.delivery import PAGE
from sluicegate.admission.closures import Closures
from sluicegate.admission.messages import Entry, Lane
from sluicegate.handlers.catalog import Catalog, provider_of
from sluicegate.handlers.moves import alternatives, fallbacks
from sluicegate.model.logs import log
from sluicegate.model.units import parse_duration
from sluicegate.store.blobs import read_page
from sluicegate.store.changing import change_task
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import describe, unless_missing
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
        """The entries that have moved or that found nowhere to go, and pages with no others."""
        self._open: dict[tuple[str, Lane, str], bool] = {}
        """Whether each place that a task might go to is open, as of this batch."""
        self._due: set[Lane] = set()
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
            self._open.clear()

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
        await self._look_again()
        self._due = {lane for lane in self._closed_since if await self._is_due(lane)}
        batch = []
        async for entry in self._candidates(closed):
            batch.append(entry)
            if len(batch) == _BATCH:
                break
        random.shuffle(batch)  # so that workers seldom try the same task at once
        return any(await asyncio.gather(*map(self._try, batch)))

    async def _look_again(self) -> None:
        """Once a place has opened, the tasks that found nowhere to go get another try."""
        closed, self._open = [place for place, open in self._open.items() if not open], {}
        if any([await self._is_open(*place) for place in closed]):
            self._tried.clear()

    async def _candidates(self, closed: Closures) -> AsyncIterator[Entry]:
        if not self._due:
            return
        for entry in closed.entries:
            if entry not in self._tried and entry.lane._replace(tenant="") in self._due:
                yield entry
        for page in (page for page in closed.pages if page not in self._tried):
            with unless_missing():  # it has been rewritten meanwhile
                entries = PAGE.unpack(await read_page(self._deployment, page))
                if not (untried := [entry for entry in entries if entry not in self._tried]):
                    self._tried.add(page)
                for entry in untried:
                    if entry.lane._replace(tenant="") in self._due:
                        yield entry

    async def _is_due(self, lane: Lane) -> bool:
        """Whether the lane has waited long enough, and its tasks may have somewhere to go."""
        handlers = self._catalog.handlers
        wait = parse_duration(handlers[lane.handler].fallback_after)
        if time.monotonic() < self._closed_since[lane] + wait:
            return False
        firsts = [None, *(key for key in self._handlers if lane.handler in handlers[key].fallback)]
        for key in {
            key for first in firsts for key in alternatives(self._catalog, lane.handler, first)
        }:
            if await self._is_open(provider_of(handlers[key]), Lane("", "", key), ""):
                return True
        return False

    async def _try(self, entry: Entry) -> bool:
        """False if the task has to be tried again later."""
        async with self._moving:
            with warning_on_failure(f"move a task of provider {self._provider} to its fallback"):
                await self._move(entry)
                self._tried.add(entry)
        return entry in self._tried

    async def _move(self, entry: Entry) -> None:
        deployment, catalog, id = self._deployment, self._catalog, entry.ticket.task
        run = await describe(deployment.task(id))
        life = run and await read_life(deployment, run)
        if not (run and life) or life.handler != entry.lane.handler or life.status.final:
            return
        spec, details = await read_request(deployment, id), await read_details(run)
        created = life.created_at
        for target in fallbacks(
            catalog, spec, created, details.first_handler, details.first_account
        ):
            plan = catalog.plan(target, created)
            lane = Lane("", target.account or plan.account, target.handler)
            if await self._is_open(plan.provider, lane, plan.cost):
                if await change_task(deployment, id, Change.between(spec, target)):
                    message = "task %s: falls back from handler %r to %r"
                    log.info(message, id, spec.handler, target.handler, extra={"task_id": id})
                return

    async def _is_open(self, provider: str, lane: Lane, cost: str) -> bool:
        if (place := (provider, lane, cost)) not in self._open:
            closed = True
            with warning_on_failure(f"ask whether provider {provider} is open"):
                closed = await self._deployment.admission(provider).query(
                    "is_closed", args=[lane, time.time(), cost], rpc_timeout=_QUERY_TIMEOUT
                )
            self._open[place] = not closed
        return self._open[place]
