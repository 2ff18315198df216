"""One run of a batch, from its checked rows to their outcomes. `run` and `map` both make one."""

import asyncio
import math
import time
from collections import Counter, deque
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from temporalio.service import RPCError

from sluicegate.batch.bundler import BATCH_API, DIRECT, WINDOW, Bundler
from sluicegate.batch.downloads import Downloads
from sluicegate.batch.forecast import Forecast, Likely, forecast, likely, slowest
from sluicegate.batch.plan import Choice, Plan, retried, shape_of
from sluicegate.batch.progress import Standing
from sluicegate.batch.runner import MOST_TASKS, TASKS_WINDOW, Runner, task_group
from sluicegate.batch.server import Server
from sluicegate.batch.spending import Spending
from sluicegate.batch.spool import Spool
from sluicegate.batch.state import Stage, State
from sluicegate.client import Client
from sluicegate.handlers.batches import batch_handler, discounted
from sluicegate.handlers.catalog import Catalog
from sluicegate.model.errors import BadInput, SluicegateError, StorageError
from sluicegate.model.limits import Limit
from sluicegate.model.records import Status
from sluicegate.model.units import counted
from sluicegate.model.usage import Usage, total
from sluicegate.store.disk import DEFAULT_DIRECTORY
from sluicegate.store.files import delete_files
from sluicegate.store.job_record import Ending

_PROVING_ROWS = 3
_FEWEST_MEASURED = 10
_LONGEST_CANCEL = 600.0
"""How long a vendor may take to cancel a batch."""
_SURE_SHARE = 0.8
"""Of the speed that the limits allow. The rest is left for rows that are sent again."""
_SHOW_SECONDS = 0.5
_EXPLAIN_SECONDS = 5
_SPEED_OVER = 60
"""The number of the latest looks at the progress that its speed is taken from."""
_UNREMARKABLE = ("ended", "running", "rate", "in_line", "submitting")


@dataclass(frozen=True)
class Options:
    choice: Choice = field(default_factory=Choice)
    maximum: Usage = field(default_factory=dict)
    retry_failed: bool = False
    may_pay_twice: bool = False
    dedupe: bool | None = None
    """None does as the batch's last run did."""
    task_per_row: bool = False
    batch_api: bool = False
    finish_within: float | None = None
    window: int | None = None
    download: bool = True


class Host(Protocol):
    """Whoever runs the batch."""

    def note(self, text: str) -> None: ...

    def show(self, standing: Standing) -> None: ...

    def sends_again(self, calls: int, usage: Usage) -> bool:
        """Whether to pay for calls that were cut off, and that may have been billed already."""

    def worker(self, client: Client) -> AbstractAsyncContextManager[object]: ...


class Run:
    def __init__(
        self, catalog: Catalog, handler: str, rows: Spool, state: State | None, options: Options
    ) -> None:
        self.handler, self.options = catalog.handler(handler), options
        self._catalog = catalog
        config = catalog.config
        # Both hooks are promised each row as a task. A bundle's files are kept only until copied.
        needs_tasks = config.policy or config.on_final
        leaves_files = self.handler.keep_files and not options.download
        self.bundles = self.handler.direct and not (
            options.task_per_row or needs_tasks or leaves_files
        )
        if options.finish_within and not options.batch_api:
            raise BadInput("--finish-within goes with --batch-api")
        if options.batch_api:
            batch_handler(self.handler, catalog.storage, catalog.credentials)
            if not self.bundles:
                raise BadInput("--batch-api cannot go with --task-per-row, `policy` or `on_final`")
        if not self.bundles and (options.window or 0) > MOST_TASKS:
            raise BadInput(f"--window: at most {MOST_TASKS:,} rows can be tasks at once")
        retry = retried(may_pay_twice=options.may_pay_twice) if options.retry_failed else ()
        self.plan = Plan(rows, state, shape_of(catalog, handler), retry, dedupe=options.dedupe)
        cut_off = self.plan.bundled_with(Status.SUBMIT_UNKNOWN) if options.may_pay_twice else []
        self.plan.choose(options.choice, also=cut_off, but=state.at_vendor() if state else ())
        self.spending: Spending | None = None
        self._state = state
        self._outcomes: Counter[Status] = Counter()
        self._last_error = ""
        self._total, self._pace = 0, ""
        self._caught_up: dict[str, Status] | None = {}

    def forecast(self) -> Forecast:
        options, reasks = self.options, 0 if self.bundles else self.handler.reasks
        # Every row may go at full price: to finish in time, or since it has had a task of its own.
        own_tasks = self._state.tasks() if self._state and options.batch_api else {}
        at_full_price = options.finish_within or (
            own_tasks and any(step.key in own_tasks for step in self.plan.chosen())
        )
        proving = 0 if self.plan.count_known(Status.SUCCEEDED) else _PROVING_ROWS
        direct_rows = math.inf if at_full_price else proving
        return forecast(
            self.plan,
            self._state,
            options.maximum,
            self._priced,
            direct_rows=direct_rows,
            reasks=reasks,
        )

    def rest(self) -> Likely | None:
        """After a sample, what the rows that are left are likely to use."""
        state = self._state
        sent = ((step.key, state.stored(step.key)) for step in self.plan.chosen()) if state else ()
        done = [key for key, row in sent if row and row.status is not Stage.WITHDRAWN]
        self.plan.choose(Choice(), without=done)
        return self.likely(self.forecast(), least=1)

    def likely(self, ahead: Forecast, least: int = _FEWEST_MEASURED) -> Likely | None:
        if guess := likely(self.plan, self._state, self.handler, ahead, least):
            guess.usage = self._priced(guess.usage)
        return guess

    def slowest(self, ahead: Forecast, guess: Likely | None) -> tuple[Limit, float] | None:
        """The rate in the file that sets the run's pace, and how long it makes that take."""
        if self.options.batch_api or not (step := next(self.plan.chosen(), None)):
            return None
        # What a call leaves of a refunded unit goes back to the rate.
        expected, refunded = guess.usage if guess else {}, self.handler.refunded_units
        usage = ahead.estimates | {unit: n for unit, n in expected.items() if unit in refunded}
        return slowest(self._catalog.limits_on(self.plan.spool[step.place].spec), usage)

    async def carry_out(
        self, server: Server, state: State, downloads: Downloads | None, host: Host
    ) -> None:
        plan, options, self._state = self.plan, self.options, state
        state.bind(server.identity, plan.shape, dedupe=plan.dedupes)
        state.rename(plan.renamed())
        self.spending = spending = Spending(plan, state, options.maximum, self.handler.reasks)
        download = partial(self._download, server, downloads)
        runner = Runner(server, state, plan, spending, may_pay_twice=options.may_pay_twice)
        bundler = Bundler(
            server,
            state,
            plan,
            spending,
            self.handler,
            self._row_ended,
            may_pay_twice=options.may_pay_twice,
        )
        await self._catch_up(runner, bundler, host)
        own_tasks = runner.tasks if self.bundles else None
        lacking_files = state.lacking_files() if downloads else []
        self._total += await runner.take(own_tasks, lacking_files)
        if not (self._total or bundler.next_in_line()):
            return
        if not server.own:
            await server.client.status()  # Without a worker, this fails where the rows would hang.
        elif strangers := await runner.hold_other_batches():
            earlier = f"Tasks that were submitted to {DEFAULT_DIRECTORY} earlier"
            host.note(f"{earlier} will run too: {strangers:,}.")
        async with AsyncExitStack() as stack:
            # These two are quicker, and find more, once the worker has stopped.
            stack.push_async_callback(runner.hold)
            stack.push_async_callback(bundler.collect)
            if server.own:
                await stack.enter_async_context(host.worker(server.client))
            stack.push_async_callback(bundler.hold, wait=True)
            stack.callback(asyncio.create_task(self._keep_showing(host)).cancel)
            stack.callback(asyncio.create_task(self._explain(server, runner, bundler, host)).cancel)
            window, ended = options.window or TASKS_WINDOW, self._task_ended
            try:
                async with task_group() as group:
                    group.create_task(runner.run(min(window, MOST_TASKS), ended, download))
                    bundler.begin(own_tasks, download, takes_over=options.choice.limit is None)
                    await self._run_bundles(bundler, host)
                if bundler.stubborn:
                    runner.take_over(bundler.stubborn)
                    await runner.run(min(window, MOST_TASKS), ended, download)
            except asyncio.CancelledError:
                host.note("Stopping. Rows that still wait are held until the next run.")
                raise

    def _priced(self, usage: Usage) -> Usage:
        return discounted(self.handler, usage) if self.options.batch_api else usage

    async def _catch_up(self, runner: Runner, bundler: Bundler, host: Host) -> None:
        """Learn what became of the rows that earlier runs left, and choose those to pay for."""
        plan, options = self.plan, self.options
        waiting, not_waiting = await runner.catch_up()
        under_way = await bundler.catch_up()
        ended, self._caught_up = self._caught_up or {}, None
        unknown = [key for key, status in ended.items() if status is Status.SUBMIT_UNKNOWN]
        unknown += set(plan.bundled_with(Status.SUBMIT_UNKNOWN)).difference(ended, under_way)
        again = [step for step in map(plan.sendable, unknown) if step]
        price = self._priced(total(step.estimate for step in again))
        if again and not (options.may_pay_twice or host.sends_again(len(again), price)):
            again = []
        also = [*waiting, *(step.key for step in again)]
        chosen = plan.choose(options.choice, also, without=[*not_waiting, *ended, *under_way])
        self._total = chosen + len(under_way)

    async def _run_bundles(self, bundler: Bundler, host: Host) -> None:
        options, window, began = self.options, self.options.window or WINDOW, time.monotonic()
        if options.batch_api:
            is_proven = bundler.open_batches or self.plan.count_known(Status.SUCCEEDED)
            if bundler.has_rows and not is_proven:
                await bundler.run(DIRECT, window, most=_PROVING_ROWS)
                self._check_proven()
            within = options.finish_within
            speed = _SURE_SHARE * await bundler.direct_speed() if within else 0

            def time_is_up() -> bool:
                if not (within and speed):  # With a limit of 0, going direct would not help.
                    return False
                needed = min(_LONGEST_CANCEL, within / 4) + self._rows_left() / speed
                return time.monotonic() > began + within - needed

            await bundler.run(BATCH_API, window, until=time_is_up)
            if time_is_up() and self._rows_left():
                host.note("To finish in time, what the vendor has not done goes as direct calls.")
                await bundler.cancel_batches()
        await bundler.run(DIRECT, window)

    def _check_proven(self) -> None:
        assert self.spending
        if self._rows_left() and not (self._outcomes[Status.SUCCEEDED] or self.spending.stopped_at):
            raise SluicegateError(
                f"none of the first {counted(_PROVING_ROWS, 'row')} has succeeded as a direct "
                f"call, so no batch was sent: {self._last_error or 'they are refused'}"
            )

    def _rows_left(self) -> int:
        return self._total - self._outcomes.total()

    def _row_ended(self, key: str, ending: Ending) -> None:
        if self._caught_up is not None:
            self._caught_up[key] = ending.status
        else:
            self._task_ended(ending.status)
            self._last_error = ending.error.message if ending.error else self._last_error

    def _task_ended(self, status: Status) -> None:
        self._outcomes[status] += 1

    async def _download(self, server: Server, downloads: Downloads | None, key: str) -> None:
        state = self._state
        assert state
        if downloads and (step := self.plan.step(key)) and (stored := state.stored(key)):
            ran_with = state.ran_with(key) | {"provider": None}  # that of the handler
            spec = self.plan.spool[step.place].spec.model_copy(update=ran_with)
            storage, id = server.client.deployment.storage, state.task_id(key)
            paths, error = await downloads.save(storage, key, id, stored, spec)
            state.set_files(key, paths, error)
            if id != stored.task_id and not error:  # The output has a bundled row's only copy.
                with suppress(StorageError):
                    await delete_files(storage, id, spec.tenant)

    async def _keep_showing(self, host: Host) -> None:
        assert self.spending
        looks: deque[tuple[float, int]] = deque(maxlen=_SPEED_OVER)
        while True:
            now, done = time.monotonic(), self._outcomes.total()
            if len(looks) < 2 or done > looks[-1][1]:
                looks.append((now, done))
            speed = (done - looks[0][1]) / (now - looks[0][0]) if done else 0
            failed = done - self._outcomes[Status.SUCCEEDED]
            host.show(Standing(done, self._total, failed, speed, self.spending.spent, self._pace))
            await asyncio.sleep(_SHOW_SECONDS)

    async def _explain(self, server: Server, runner: Runner, bundler: Bundler, host: Host) -> None:
        """Keep what sets the pace up to date, and say once for each reason what holds a row up."""
        told = set[str](_UNREMARKABLE)
        if server.own:
            told.add("no_worker")  # Ours is only busy.
        while True:
            before = runner.oldest_open() or bundler.next_in_line()
            await asyncio.sleep(_EXPLAIN_SECONDS)
            if id := bundler.next_in_line() or runner.next_in_line():
                with suppress(SluicegateError, RPCError):
                    why = await server.client.why(id)
                    is_limit = why.reason not in ("ended", "in_line", "submitting", "not_in_line")
                    self._pace = bundler.held_by or (why.message if is_limit else "")
            if before and before == (runner.oldest_open() or bundler.next_in_line()):
                with suppress(SluicegateError, RPCError):
                    why = await server.client.why(before)
                    if (news := why.problem or why.reason) not in told:
                        told.add(news)
                        host.note(f"The oldest row: {why.message}")
