"""A handle on one task."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from temporalio.client import WorkflowExecutionDescription, WorkflowFailureError

from sluicegate.client import steering
from sluicegate.client.connection import reaching_temporal
from sluicegate.model.errors import TaskNotFound, WaitTimeout
from sluicegate.model.records import Record, Status, TaskSummary
from sluicegate.model.units import DurationLike, format_duration, parse_duration
from sluicegate.store.deployment import Deployment
from sluicegate.store.tasks import (
    describe_task,
    read_record,
    read_request,
    read_summary,
)

T = TypeVar("T", bound=TaskSummary)

_WATCH_INTERVAL = 1.0


@dataclass(frozen=True)
class Scope:
    """A tenant's view: ids of its own, and no sight of others' tasks."""

    tenant: str
    prefix: str

    def task(self, task: T) -> T:
        """The task as its tenant sees it."""
        return task.model_copy(update={"id": task.id.removeprefix(self.prefix)})


class Task:
    def __init__(
        self, deployment: Deployment, id: str, *, created: bool = False, scope: Scope | None = None
    ) -> None:
        self.id = id
        self.created = created
        """Whether the call that returned this handle started the task."""
        self._deployment = deployment
        self._scope = scope
        self._global_id = scope.prefix + id if scope else id

    def __repr__(self) -> str:
        return f"Task({self.id!r})"

    async def get(self) -> Record:
        """The record as it is now."""
        with reaching_temporal():
            return await self._record(await self._describe())

    async def wait(self, timeout: DurationLike | None = None) -> Record:
        """The record once the task has ended, whatever its final status.

        After `timeout` this raises `WaitTimeout`, and the task goes on.
        """
        seconds = None if timeout is None else parse_duration(timeout)
        end = None if seconds is None else asyncio.get_running_loop().time() + seconds
        while True:  # again if the task was retried meanwhile
            with reaching_temporal(), suppress(WorkflowFailureError, TimeoutError):
                async with asyncio.timeout_at(end) as limit:
                    await self._describe()
                    await self._deployment.task(self._global_id).result()
            if (record := await self.get()).status.final:
                return record
            if limit.expired():
                waited = format_duration(seconds or 0)
                raise WaitTimeout(f"task {self.id!r} is still {record.status} after {waited}")

    async def watch(self) -> AsyncIterator[Record]:
        """The record now, and whenever its status, progress or error has changed, to the final one.

        It looks once a second, so it can miss a status that lasts less.
        """
        record = await self.get()
        while not record.status.final:
            shown = _news(record)
            yield record
            record = await self._changed_from(shown)
        yield record

    async def cancel(self, *, only: Collection[Status] = tuple(Status)) -> bool:
        """Ask the task to end. False if it had ended already, or its status is not in `only`."""
        with reaching_temporal():
            task = await read_summary(self._deployment, await self._describe())
            return await steering.cancel(self._deployment, task, only)

    async def pause(self) -> None:
        """Hold the task before its submit. One that is past that goes on, as `get` then shows."""
        with reaching_temporal():
            await self._describe()
            await steering.pause(self._deployment, self._global_id, by_tenant=bool(self._scope))

    async def resume(self) -> None:
        """Through a tenant's view, this ends only a pause that was made through it."""
        with reaching_temporal():
            await self._describe()
            await steering.resume(self._deployment, self._global_id, by_tenant=bool(self._scope))

    async def _changed_from(self, shown: tuple[object, ...]) -> Record:
        interval = _WATCH_INTERVAL / 16
        while True:
            await asyncio.sleep(interval := min(2 * interval, _WATCH_INTERVAL))
            with reaching_temporal():
                run = await describe_task(self._deployment, self._global_id)
                # Until a workflow has taken in an activity's end, it shows what was before it.
                if run.raw_description.HasField("pending_workflow_task") and not run.close_time:
                    continue
                if _news(await read_summary(self._deployment, run)) != shown:
                    await self._describe()  # The id may be another tenant's by now.
                    return await self._record(run)

    async def _record(self, run: WorkflowExecutionDescription) -> Record:
        record = await read_record(self._deployment, run)
        return self._scope.task(record) if self._scope else record

    async def _describe(self) -> WorkflowExecutionDescription:
        deployment, scope, id = self._deployment, self._scope, self._global_id
        with suppress(TaskNotFound):
            run = await describe_task(deployment, id)
            if scope is None or (await read_request(deployment, id)).tenant == scope.tenant:
                return run
        raise TaskNotFound(f"no task has the id {self.id[:200]!r}")


def _news(task: TaskSummary) -> tuple[object, ...]:
    return task.status, task.provider_status, task.progress, task.error
