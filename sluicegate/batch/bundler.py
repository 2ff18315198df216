"""Putting a batch's rows into bundles as the limits allow, and taking their answers back."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import takewhile
from typing import NamedTuple

from pydantic_core import to_json

from sluicegate.admission import messages
from sluicegate.admission.bundles import Sizing
from sluicegate.admission.cost import encode
from sluicegate.admission.messages import Outcome
from sluicegate.batch.bundles import Bundles, Harvest
from sluicegate.batch.feed import Owner
from sluicegate.batch.plan import Lane, Need, Plan, Step
from sluicegate.batch.queues import Queues
from sluicegate.batch.room import Room
from sluicegate.batch.server import Server
from sluicegate.batch.settling import Setback, Settlement, Settler
from sluicegate.batch.spending import Spending
from sluicegate.batch.state import OpenBundle, State
from sluicegate.batch.tries import Tries, unknown_ending
from sluicegate.client.connection import ask, reaching_temporal
from sluicegate.handlers.batches import discounted
from sluicegate.handlers.catalog import provider_of
from sluicegate.handlers.configured import Configured
from sluicegate.model.errors import SluicegateError, Unavailable
from sluicegate.model.files import KEY, files_in
from sluicegate.model.records import ErrorCode, Status, TaskSummary
from sluicegate.model.usage import BATCHES, Usage, total
from sluicegate.store.bundles import BundledCall
from sluicegate.store.job_record import Ending

WINDOW = 2000

_MOST_OPEN = 500
"""Each takes a long poll."""
_LANES_AT_ONCE = 20
_AHEAD = 4
"""The bundles that wait in line at once. With several tenants or accounts, half that for each."""
_SHORTEST_ROUND = 0.1
_LONGEST_ROUND = 0.4
_TIME_TO_STOP = 3.0
_FASTEST = 250
"""The rows a second that a plan may count on where no limit is known."""
_REFUSAL_HOLDS = 5.0
"""After this long, a budget may have been raised or have begun a new period."""


class Way(NamedTuple):
    """How bundles are sent, and how large that lets them be."""

    is_batch: bool
    calls: int
    bytes: int


DIRECT = Way(False, 250, 400_000)
BATCH_API = Way(True, 10_000, 40_000_000)


@dataclass
class _Open:
    bundle: OpenBundle
    rows: int
    lane: Lane | None = None
    """None for one that an earlier run has started."""
    is_granted: bool = False
    was_stopped: bool = False


class Bundler:
    """Call `catch_up`, then `begin` and `run` while a worker serves, then `hold` and `collect`."""

    def __init__(
        self,
        server: Server,
        state: State,
        plan: Plan,
        spending: Spending,
        handler: Configured,
        row_ended: Callable[[str, Ending], None],
        *,
        may_pay_twice: bool,
    ) -> None:
        self.stubborn: list[Step] = []
        """The rows that are to have tasks of their own."""
        self.held_by = ""
        """What kept the last round from making more bundles, if that was not the line."""
        self._server, self._state, self._plan = server, state, plan
        self._spending, self._handler, self._row_ended = spending, handler, row_ended
        self._bundles = Bundles(server, state, handler, plan.size)
        self._may_pay_twice = may_pay_twice
        self._settler = Settler(state, plan, handler)
        self._open: dict[str, _Open] = {}
        self._following: set[asyncio.Task[None]] = set()
        self._queues: Queues | None = None
        self._takes_over = False
        self._resends: list[Step] = []
        self._download: Callable[[str], Awaitable[None]] | None = None
        self._room = Room()
        self._over_budget: dict[str, tuple[Usage, TaskSummary, float]] = {}
        """By tenant, the estimate of a row that was refused alone, and its task."""
        self._turns: Counter[Owner] = Counter()
        self._is_proven = False
        """The latest bundle that was sent has had a good answer."""
        self._reserved: Usage | None = None
        """The spending that has last left no room under the maximum."""
        self._bundles_rows = False
        self._ended = 0
        self._news = asyncio.Event()
        self._began = time.monotonic()

    @property
    def open_batches(self) -> int:
        return sum(each.bundle.is_batch for each in self._open.values())

    @property
    def has_rows(self) -> bool:
        return bool(self._queues)

    def next_in_line(self) -> str | None:
        """The id of a bundle that waits for its grant, or else of the oldest."""
        ids = sorted(self._open, key=lambda id: self._open[id].is_granted)
        return self._state.task_id(ids[0]) if ids else None

    async def catch_up(self) -> list[str]:
        """Stop and collect what earlier runs have left. Return the rows still under way."""
        for bundle in self._state.open_bundles():
            self._open[bundle.id] = _Open(bundle, len(self._state.calls_of(bundle.id)))
            self._spending.expect(bundle.id)
        await self.hold(wait=not self._server.own)
        with reaching_temporal():
            for each in self._open.values() if self._server.own else ():
                await self._bundles.end_cut_off(each.bundle)
        await self.collect()
        under_way = (key for id in self._open for key, _ in self._state.calls_of(id))
        return [*under_way, *(step.key for step in self._resends)]

    def begin(
        self,
        own_tasks: Container[str] | None,
        download: Callable[[str], Awaitable[None]],
        *,
        takes_over: bool,
    ) -> None:
        """All chosen rows but for `own_tasks` are to be bundled, and with None, none is.

        `takes_over` also sends the rows that come back unsent from earlier runs' bundles.
        """
        self._queues = Queues(self._plan, own_tasks)
        self._download, self._takes_over = download, takes_over
        self._bundles_rows = own_tasks is not None
        self._send_again([(step, 0) for step in self._resends])
        for each in self._open.values():
            self._follow(each)

    async def run(
        self, way: Way, window: int, *, most: float = math.inf, until: Callable[[], bool] = bool
    ) -> None:
        """Take at most so many rows to their ends. Return early once `until` says so."""
        self._room, most = Room(), most + self._ended
        while not until():
            self._news.clear()
            for done in [each for each in self._following if each.done()]:
                self._following.remove(done)
                done.result()
            left = most - self._ended - len(self.stubborn)
            if left > 0 and self._queues and not self._spending.stopped_at:
                with reaching_temporal():
                    await self._top_up(way, window, max(0, left - self._rows_open()))
            elif not self._following:
                return
            await asyncio.sleep(_SHORTEST_ROUND)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _LONGEST_ROUND - _SHORTEST_ROUND)

    async def direct_speed(self) -> float:
        """How many rows a second could go as direct calls."""
        sent = (self._plan.step(key) for id in self._open for key, _ in self._state.calls_of(id))
        step = next(self._plan.chosen(), None) or next(filter(None, sent), None)
        with reaching_temporal():
            while not (sizing := await self._sizing(DIRECT, [[step]] if step else [])):  # noqa: ASYNC110
                await asyncio.sleep(_LONGEST_ROUND)
        return min([_FASTEST, *sizing.speeds])

    async def cancel_batches(self) -> None:
        """What the vendor has finished of them is kept."""
        with reaching_temporal():
            for each in [each for each in self._open.values() if each.bundle.is_batch]:
                each.was_stopped = True
                await self._bundles.stop(each.bundle, at_vendor=True)

    async def hold(self, *, wait: bool) -> None:
        """Send nothing more. A vendor's batch that has begun goes on, for the next run.

        `wait` gives the other bundles a moment to end, which takes a worker.
        """
        for task in self._following:
            task.cancel()
        self._queues, open = None, list(self._open.values())
        with reaching_temporal():
            for each in reversed(open):  # The latest are the likeliest to be still waiting.
                each.was_stopped = True
                await self._bundles.stop(each.bundle)
            with suppress(TimeoutError):
                async with asyncio.timeout(_TIME_TO_STOP):
                    for each in open if wait else ():
                        if not each.bundle.is_batch:
                            await self._bundles.closed(each.bundle)

    async def collect(self) -> None:
        """Take the answers of the bundles that have ended, and wait for no other."""
        with reaching_temporal():
            for each in list(self._open.values()):
                harvest = await self._bundles.harvest(each.bundle)
                if harvest and not harvest.may_be_at_vendor(each.bundle):
                    self._settle(each, harvest)
                    await self._bundles.discard(each.bundle)

    # Making bundles.

    async def _top_up(self, way: Way, window: int, most: float) -> None:
        """Have a few bundles of each tenant and account wait in line."""
        queues = self._queues
        assert queues is not None
        if self._spending.used is self._reserved and not self._spending.settled:
            return
        for lane in [lane for lane in queues.heads() if not lane.is_fresh]:
            self._give_up_resends(way, lane)
        heads = [lane for lane in queues.heads() if lane.is_fresh or not way.is_batch]
        waiting = self._waiting()
        ahead = _AHEAD if len(heads) == 1 and not way.is_batch else _AHEAD // 2
        heads.sort(key=lambda at: (waiting[at.owner] >= ahead, at[:3], self._turns[at.owner]))
        lanes = [lane for lane in heads[:_LANES_AT_ONCE] if not self._fail_over_budget(lane)]
        if not (sizing := await self._sizing(way, [queues[lane].sample() for lane in lanes])):
            return
        if way.is_batch:
            window = way.calls * _MOST_OPEN
        elif not self._is_proven:
            window = min(window, sizing.unanswered)
        waiting, self.held_by = self._waiting(), ""
        for turn in range(ahead):
            for lane, best in zip(lanes, sizing.sizes, strict=True):
                share = max(1, window // (2 * _AHEAD if self._is_proven else _AHEAD))
                size = int(min(best, self._room.size(lane.owner), way.calls, share, most))
                if waiting[lane.owner] + turn < ahead and (steps := queues[lane].first(size)):
                    if not self._has_room(way, window - len(steps)):
                        return
                    if not (started := await self._start(way, lane, steps)):
                        return
                    most -= started

    def _give_up_resends(self, way: Way, lane: Lane) -> None:
        """A key that has lapsed would be billed again, and a vendor's batch takes no keys."""
        assert self._queues is not None
        queue = self._queues[lane]
        steps = queue.first(DIRECT.calls)
        queue.take(len(steps))
        for step in reversed(steps):
            if way.is_batch or self._settler.tries(step.key).key_has_lapsed(self._handler):
                self._ended += 1
                self._row_ended(step.key, unknown_ending(""))
            else:
                self._queues.put_back(step, 0)

    def _waiting(self) -> Counter[Owner]:
        return Counter(o.lane.owner for o in self._open.values() if o.lane and not o.is_granted)

    def _rows_open(self) -> int:
        return sum(each.rows for each in self._open.values() if not each.bundle.is_batch)

    def _has_room(self, way: Way, rows: int) -> bool:
        if not self._room.takes(self.open_batches if way.is_batch else 0):
            self.held_by = "the vendor's queue is full" if way.is_batch else "the line is full"
        elif self._rows_open() > rows:
            self.held_by = (
                "--window is full" if self._is_proven else "the first answers are awaited"
            )
        return not self.held_by and len(self._following) < _MOST_OPEN

    async def _sizing(self, way: Way, samples: list[list[Step]]) -> Sizing | None:
        """Ask admission about bundles of rows like each sample. None if it does not answer now."""
        client, provider, calls = self._server.client, provider_of(self._handler), []
        any_account = messages.POOL if client.catalog.providers[provider].pool else ""
        for steps in samples:
            usage, lane = total(self._estimate(way, step) for step in steps), steps[0].lane
            cost = encode(usage | {BATCHES: Decimal(1)} if way.is_batch else usage)
            account = lane.account or any_account
            calls.append((messages.Lane(lane.tenant, account, self._handler.key), cost))
        prefix, admission = self._state.task_id(""), client.deployment.admission(provider)
        try:
            sizing = await ask(
                client.deployment, admission, "sizing", calls, prefix, time.time(), kind=Sizing
            )
        except Unavailable:  # The workers are away, or are rebuilding it.
            return None
        for id in sizing.granted:
            if granted := self._open.get(id.removeprefix(prefix)):
                granted.is_granted = True
        return sizing

    def _estimate(self, way: Way, step: Step) -> Usage:
        return discounted(self._handler, step.estimate) if way.is_batch else step.estimate

    async def _start(self, way: Way, lane: Lane, steps: list[Step]) -> int:
        """Make a bundle of as many of these rows as fit, and return how many that is."""
        calls, tries, size = list[BundledCall](), list[Tries](), 0
        # A vendor's file repeats the prompt and the schema in each line, and holds local files.
        shape = len(to_json(self._handler.overlay)) if way.is_batch else 0
        for step in steps:
            params = self._plan.spool[step.place].task["params"]
            size += len(written := to_json(params)) + shape
            if way.is_batch and KEY.encode() in written:
                size += sum(file.size or 0 for file in files_in(params))
            if calls and size > way.bytes:
                break
            so_far, id = self._settler.tries(step.key), self._state.task_id(step.key)
            tries.append(Tries(answers=so_far.answers) if step.need is Need.RETRY else so_far)
            key, estimate = f"{id}-{so_far.answers}", self._estimate(way, step)
            calls.append(BundledCall(id, key, params, estimate, bool(tries[-1].resends)))
        counts = [{} if call.is_resend else call.estimate for call in calls]
        # A resend costs nothing more, and so goes even if the maximum has been passed.
        resends = len(list(takewhile(lambda call: call.is_resend, calls)))
        if (fitting := max(resends, self._spending.fitting(counts))) < len(calls):
            self.held_by = "--max-usage is reserved"
            if not self._spending.settled and 2 * fitting < len(calls):
                self._reserved = self._spending.used
                return 0  # What is under way may yet leave room for more.
            if not fitting:
                self._spending.stopped_at = counts[0]
                return 0
            del calls[fitting:], counts[fitting:]
        opened = self._note_open(way, lane, list(zip(steps, counts, tries, strict=False)))
        # A delay counts from the start of the run, however late its rows are reached.
        delay = max(0, lane.delay - (time.monotonic() - self._began))
        await self._bundles.start(opened.bundle, lane, calls, delay)
        self._follow(opened)
        return len(calls)

    def _note_open(self, way: Way, lane: Lane, rows: list[tuple[Step, Usage, Tries]]) -> _Open:
        assert self._queues is not None
        self._queues[lane].take(len(rows))
        self._turns[lane.owner] += len(rows)
        stored = [(s.names, u, t.model_dump_json(exclude_defaults=True)) for s, u, t in rows]
        bundle = self._state.open_bundle(stored, is_batch=way.is_batch)
        self._spending.open_bundle(bundle.id, total(usage for _, usage, _ in rows))
        return self._open.setdefault(bundle.id, _Open(bundle, len(rows), lane))

    def _fail_over_budget(self, lane: Lane) -> bool:
        """Spare admission the rows that need no less than one which it has refused."""
        assert self._queues is not None
        refused, task, at = self._over_budget.get(lane.tenant, ({}, None, 0))
        if not refused or time.monotonic() > at + _REFUSAL_HOLDS:
            return False
        rows: list[tuple[Step, Usage, Tries]] = []
        for step in self._queues[lane].first(BATCH_API.calls):
            if any(step.estimate.get(unit, 0) < amount for unit, amount in refused.items()):
                break
            rows.append((step, {}, self._settler.tries(step.key)))
        if rows:
            harvest = Harvest([], Outcome.UNUSED, task, is_final=True)
            self._settle(self._note_open(DIRECT, lane, rows), harvest)
        return bool(rows)

    # Taking their answers.

    def _follow(self, open: _Open) -> None:
        async def follow() -> None:
            with reaching_temporal():
                harvest = await self._bundles.wait(open.bundle)
            task = harvest.task if harvest.may_be_at_vendor(open.bundle) else None
            if task and task.job_id and task.error and not self._may_pay_twice:
                raise SluicegateError(
                    f"the vendor may have the answers of its batch {task.job_id}, but they cannot "
                    f"be read: {task.error.message}. Run this again with the key that sent it, or "
                    "give them up with --may-pay-twice"
                )
            done = self._settle(open, harvest)
            await asyncio.shield(self._bundles.discard(open.bundle))
            if done.setback is Setback.HOPELESS and open.lane:
                assert harvest.task
                assert harvest.task.error
                raise SluicegateError(f"no bundle can be sent: {harvest.task.error.message}")
            assert self._download
            await asyncio.gather(*(self._download(row.key) for row in done.rows if row.has_files))

        self._following.add(task := asyncio.create_task(follow()))
        task.add_done_callback(lambda _: self._news.set())

    def _send_again(self, steps: list[tuple[Step, float]]) -> None:
        assert self._queues is not None
        for step, wait in reversed(steps):
            if self._bundles_rows:
                self._queues.put_back(step, wait)
            elif step.lane.is_fresh:  # A task of its own would have another idempotency key.
                self.stubborn.append(step)

    def _settle(self, open: _Open, harvest: Harvest) -> Settlement:
        bundle, task = open.bundle, harvest.task
        refused = task and task.error and task.error.code == ErrorCode.OVER_BUDGET
        if task and refused and open.lane and open.rows == 1 and not harvest.is_final:
            [(_, estimate)] = self._state.calls_of(bundle.id)
            self._over_budget[open.lane.tenant] = estimate, task, time.monotonic()
        done = self._settler.settle(bundle, harvest, was_stopped=open.was_stopped)
        self._state.close_bundle(bundle.id, done.rows)
        self._spending.close_bundle(bundle.id, total(row.usage for row in done.rows))
        del self._open[bundle.id]
        self._ended += len(done.ended)
        for key, ending in done.ended:
            self._row_ended(key, ending)
        if harvest.answers and not bundle.is_batch:
            self._is_proven = any(end.status is Status.SUCCEEDED for _, end in done.ended)
        if self._queues is None:
            self._resends += (step for step, _ in done.again if not step.lane.is_fresh)
        elif open.lane or self._takes_over:
            self.stubborn += done.stubborn
            self._send_again(done.again)
        owner = open.lane.owner if open.lane else ("", "")
        if done.setback is Setback.TOO_LARGE:
            self._room.too_large(owner, open.rows)
        elif done.setback is Setback.QUEUE_FULL:
            self._room.queue_full(owner, open.rows, self.open_batches)
        elif done.setback is Setback.LINE_FULL:
            self._room.back_off()
        elif harvest.answers:
            self._room.went_through(owner)
        return done
