"""Taking the rows that have tasks of their own from a batch's plan to their outcomes.

Only a window of rows are tasks at any time, which bounds the long polls. Those that an
interruption leaves waiting are held on the server until a later run wants them.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Container, Iterable
from contextlib import asynccontextmanager
from typing import TypeVar

from sluicegate.batch.feed import feed
from sluicegate.batch.plan import Plan, Step, retried
from sluicegate.batch.server import Server
from sluicegate.batch.spending import Spending
from sluicegate.batch.state import TASK_ID, Stage, State
from sluicegate.client.connection import reaching_temporal
from sluicegate.client.erasing import erase
from sluicegate.client.pressure import BackPressure
from sluicegate.client.starting import start
from sluicegate.model.errors import MayPayTwice, TaskNotFound
from sluicegate.model.files import files_in
from sluicegate.model.logs import log
from sluicegate.model.records import ErrorCode, Record, Status
from sluicegate.store.jobs import find_job
from sluicegate.store.missing import unless_missing
from sluicegate.store.tasks import describe_task, read_request, step_ended

T = TypeVar("T")

TASKS_WINDOW = 500
MOST_TASKS = 1000

_CALLS_AT_ONCE = 4
_UNSENT = (Status.PENDING_SUBMIT, Status.SUBMITTING)
# Their outcome may have changed since: the last three by `resolve` or `retry`.
_UNSETTLED = (
    Stage.STARTING,
    Stage.STARTED,
    Stage.UNKNOWN,
    Status.SUBMIT_UNKNOWN,
    Status.CANCELED,
    Status.TRACKING_TIMED_OUT,
)


class Runner:
    """Call `catch_up` and `take`, then `run` while a worker serves, then `hold`."""

    def __init__(
        self, server: Server, state: State, plan: Plan, spending: Spending, *, may_pay_twice: bool
    ) -> None:
        self._may_pay_twice = may_pay_twice
        self._server = server
        self._client = server.client
        self._state = state
        self._plan = plan
        self._spending = spending
        self._open: dict[str, Status] = {}
        """The tasks that may be at work, oldest first, with the status that they were seen in."""
        self.tasks = state.tasks()
        self._paid: list[str] = []
        self._unpaid: list[Step] = []
        self._left_alone: set[str] = set()
        """The ids of failed tasks that a retry would only fail again, and that cannot be erased."""

    async def catch_up(self) -> tuple[list[str], list[str]]:
        """Learn what became of started rows. Return those that still wait, and the others."""
        unsettled = [key for key, task in self.tasks.items() if task.status in _UNSETTLED]
        await _each(unsettled, self._look_up)
        if self._spending.maximum:
            # Each must get its turn under the maximum, and a worker may have sent it just now.
            unsent = self._unsent()
            await _each(unsent, self._hold)
            await _each(unsent, self._look_up_held)
        self.tasks = self._state.tasks()
        started = {*self._open, *(key for key in self._plan.unfinished() if key in self.tasks)}
        return self._unsent(), list(started.difference(self._unsent()))

    async def take(self, only: Container[str] | None, lacking_files: list[str]) -> int:
        """Take the chosen rows, or `only` some of them, and hold back the others that wait.

        Return how many more rows, paid for already, `run` will end.
        """
        plan, waiting = self._plan, set(self._unsent())
        chosen = plan.chosen(in_turn=True) if only is None or only else ()
        self._unpaid = [step for step in chosen if only is None or step.key in only]
        paid = (key for key in (*self._open, *lacking_files) if key not in waiting)
        self._paid = [key for key in paid if plan.step(key)]
        await _each(waiting - {step.key for step in self._unpaid}, self._hold)
        await _each([key for key in waiting if not plan.step(key)], self._withdraw)
        return len(self._paid)

    def take_over(self, steps: list[Step]) -> None:
        """Have the next `run` make tasks of these rows alone."""
        self._paid, self._unpaid = [], steps

    async def hold_other_batches(self) -> int:
        """Keep a worker from paying for what other batches left waiting when they were killed.

        Return the number of waiting tasks that belong to no batch.
        """
        own = self._state.task_id("")
        ids = [task.id async for task in self._client.list(status=_UNSENT)]
        of_batches = [id for id in ids if TASK_ID.match(id)]
        others = [id for id in of_batches if not id.startswith(own)]
        await _each(others, self._pause)
        return len(ids) - len(of_batches)

    async def run(
        self,
        window: int,
        ended: Callable[[Status], None],
        download: Callable[[str], Awaitable[None]],
    ) -> None:
        await self._erase_outdated()
        began = time.monotonic()
        room, pressure = asyncio.Semaphore(window), BackPressure(self._client.deployment)

        async def finish(key: str) -> None:
            status = await self._wait(key) if key in self._open else Status.SUCCEEDED
            if status is Status.SUCCEEDED:
                await download(key)
            room.release()
            ended(status)

        async with task_group() as group:
            for key in self._paid:
                await room.acquire()
                if key in self._open:
                    self._spending.expect(key)
                group.create_task(finish(key))
            async for step in feed(self._unpaid, self._waiting):
                await room.acquire()
                counted = self._open.get(step.key) is Status.SUBMITTING
                if not await self._spending.reserve(step, counted=counted):
                    break
                await self._start(step, began)
                group.create_task(finish(step.key))
                await pressure.after(self._state.task_id(step.key))

    async def hold(self) -> None:
        """Keep the tasks that are still waiting from being paid for until the next run."""
        await _each(list(self._open), self._hold)

    def oldest_open(self) -> str | None:
        """The id of the task that has been at work for longest."""
        return next(map(self._state.task_id, self._open), None)

    def next_in_line(self) -> str | None:
        """The id of the latest task, which is the likeliest to be still waiting."""
        return next(map(self._state.task_id, reversed(self._open)), None)

    def _unsent(self) -> list[str]:
        return [key for key, status in self._open.items() if status in _UNSENT]

    async def _look_up(self, key: str) -> None:
        if (record := await self._get(key)) is None:
            self._missing(key)
        elif record.status.final:
            self._end(key, record)
        else:
            self._state.mark(key, Stage.STARTED)
            self._open[key] = record.status
            if record.status is Status.PENDING_SUBMIT:
                self._spending.settle(key, record)
            else:
                self._spending.count_sent(key)

    async def _look_up_held(self, key: str) -> None:
        await self._step_ended(key)
        await self._look_up(key)

    def _end(self, key: str, record: Record) -> None:
        self._spending.settle(key, record)
        self._state.end(key, record)

    def _missing(self, key: str) -> None:
        task = self.tasks[key]
        # Temporal cannot yet have forgotten a task this young, so it was never created.
        young = 0 <= time.time() - task.intended_at < self._server.retention
        if task.status is Stage.STARTING and young:
            self._spending.forget(key)
            self._state.forget(key)
        elif isinstance(task.status, Stage):
            self._state.mark(key, Stage.UNKNOWN)

    async def _hold(self, key: str) -> None:
        await self._pause(self._state.task_id(key))
        del self._open[key]

    async def _pause(self, id: str) -> None:
        """Unlike `Task.pause`, this does not wait, since the next task may be sent meanwhile."""
        with reaching_temporal(), unless_missing():
            await self._client.deployment.task(id).signal("pause")

    async def _step_ended(self, key: str) -> None:
        with reaching_temporal():
            await step_ended(self._client.deployment, self._state.task_id(key))

    async def _withdraw(self, key: str) -> None:
        await self._step_ended(key)
        # Now that it is held, a task that still waits cannot start between these two calls.
        record = await self._get(key)
        if record and record.status is Status.PENDING_SUBMIT:
            self._state.mark(key, Stage.WITHDRAWN)
            await self._client.cancel(record.id)

    async def _waiting(self) -> set[str]:
        prefix = self._state.task_id("")
        tasks = self._client.list(status=Status.PENDING_SUBMIT, id_prefix=prefix)
        return {task.id.removeprefix(prefix) async for task in tasks}

    async def _wait(self, key: str) -> Status:
        try:
            record = await self._client.task(self._state.task_id(key)).wait()
        except TaskNotFound:
            self._state.mark(key, Stage.UNKNOWN)
            self._spending.settle(key, None)
            del self._open[key]
            return Status.SUBMIT_UNKNOWN
        self._end(key, record)
        del self._open[key]
        return record.status

    async def _start(self, step: Step, began: float) -> None:
        key, id = step.key, self._state.task_id(step.key)
        if key in self._open:
            await self._client.task(id).resume()
            return
        self._open[key] = Status.PENDING_SUBMIT
        if key in self.tasks and (record := await self._get(key)):
            await self._restart(key, record)
            return
        self._spending.set_aside(step)
        spec = self._plan.spool[step.place].spec
        spec.id, spec.overlay = id, self._client.catalog.handler(spec.handler).overlay
        spec.batch_rows = self._plan.size
        if spec.delay:
            # A delay counts from the start of the run, however late the window reaches its row.
            spec.delay = max(0, spec.delay - (time.monotonic() - began))
        self._state.intend(step.names)
        await start(self._client.deployment, spec)
        self._state.mark(key, Stage.STARTED)

    async def _erase_outdated(self) -> None:
        """Make way for new tasks where a retry would keep a file's old path or old `max_tokens`."""
        outdated: dict[str, None] = {}

        async def look(step: Step) -> None:
            if (record := await self._get(step.key)) and await self._is_outdated(step, record):
                outdated[record.id] = None

        failed = {key for key, task in self.tasks.items() if task.status is Status.FAILED}
        await _each([step for step in self._unpaid if step.key in failed], look)
        if outdated:
            erased = erase(self._client.deployment, outdated, set(), keep_uploads=True)
            async for id, refusal in erased:
                if refusal:
                    log.warning("left alone, since it needs a new task: %s", refusal)
                    self._left_alone.add(id)

    async def _is_outdated(self, step: Step, record: Record) -> bool:
        deployment, code = self._client.deployment, record.error and record.error.code
        task = self._plan.spool[step.place].task
        with reaching_temporal():
            if code == ErrorCode.TRUNCATED:
                overlay = self._client.catalog.handler(task["handler"]).overlay
                return (await read_request(deployment, record.id)).overlay != overlay
            moved = files_in(record.params) != files_in(task["params"])
            if not (moved and code == ErrorCode.INVALID_REQUEST):
                return False
            # A retried task can fail its check while it holds the job of its earlier life.
            job = await find_job(deployment, await describe_task(deployment, record.id))
        return not job or bool(job.ending and job.ending.failed_for_good)

    async def _restart(self, key: str, record: Record) -> None:
        """Run a failed or withdrawn task again, unless somebody already has."""
        again = retried(may_pay_twice=self._may_pay_twice)
        if self.tasks[key].status is Stage.WITHDRAWN:
            # The run that withdrew it may have died before the task had ended.
            await self._client.cancel(record.id)
            record, again = await self._client.task(record.id).wait(), (Status.CANCELED,)
        self._state.mark(key, Stage.STARTED)
        if record.status in again and record.id not in self._left_alone:
            try:
                await self._client.retry(record.id, may_pay_twice=self._may_pay_twice)
            except MayPayTwice as error:
                log.warning("left alone: %s", error)

    async def _get(self, key: str) -> Record | None:
        try:
            return await self._client.get(self._state.task_id(key))
        except TaskNotFound:
            return None


async def _each(items: Iterable[T], action: Callable[[T], Awaitable[object]]) -> None:
    """Apply `action` to the items in order, a few at once. The first error stops the rest."""
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            await action(item)

    async with task_group() as group:
        for _ in range(_CALLS_AT_ONCE):
            group.create_task(work())


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that raises its first error as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
