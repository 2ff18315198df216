"""A handle on one task."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

from temporalio.client import WorkflowExecutionDescription, WorkflowFailureError
from temporalio.service import RPCError

from sluicegate.client import steering
from sluicegate.client.connection import reaching_temporal
from sluicegate.model.errors import BadInput, StorageError, TaskNotFound, WaitTimeout
from sluicegate.model.records import Record, Status, StoredFile, TaskSummary, check_text
from sluicegate.model.units import DurationLike, format_duration, parse_duration
from sluicegate.store.deployment import Deployment
from sluicegate.store.files import Manifest, read_manifest, result_key
from sluicegate.store.missing import describe
from sluicegate.store.storage import Storage
from sluicegate.store.tasks import (
    describe_task,
    read_record,
    read_request,
    read_summary,
)

T = TypeVar("T", bound=TaskSummary)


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
        self.id = check_text("id", id)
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
            try:
                return await self._record(await self._describe())
            except RPCError:  # Retention may have removed the task between two of those calls.
                await self._describe()
                raise

    async def wait(self, timeout: DurationLike | None = None) -> Record:
        """The record once the task has ended, whatever its final status.

        After `timeout` this raises `WaitTimeout`, and the task goes on.
        """
        seconds = None if timeout is None else parse_duration(timeout)
        end = None if seconds is None else asyncio.get_running_loop().time() + seconds
        while True:  # again if the task was retried meanwhile
            with reaching_temporal(), suppress(WorkflowFailureError, TimeoutError):
                async with asyncio.timeout_at(end) as limit:
                    if not (await self._describe()).close_time:  # This takes a long poll.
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
            shown = news(record)
            yield record
            record = await self._changed_from(shown)
        yield record

    async def cancel(self, *, only: Collection[Status] = tuple(Status)) -> bool:
        """Ask the task to end. False if it had ended already, or its status is not in `only`."""
        with reaching_temporal():
            task = await read_summary(self._deployment, run := await self._describe())
            return await steering.cancel(
                self._deployment, run, task, only, by_tenant=bool(self._scope)
            )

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

    async def files(self) -> list[StoredFile]:
        """Those of the task's result. They last until it is erased, also past retention."""
        return (await self._manifest()).files

    async def open(self, file: StoredFile | int = 0) -> IO[bytes]:
        """A checked, temporary copy of one of those, by itself or by its place. Close it."""
        manifest = await self._manifest()
        if isinstance(file, int):
            if not 0 <= file < len(manifest.files):
                raise BadInput(f"task {self.id!r} has no file {file}; it has {len(manifest.files)}")
            file = manifest.files[file]
        with self._reading(file):
            return await self._deployment.storage.copy(_key(manifest, file), file.sha256)

    async def save(self, folder: str | Path) -> list[Path]:
        """Copy them all into a folder, under their names."""
        manifest = await self._manifest()
        for file in manifest.files:
            await Storage(Path(folder)).put(Path(file.name).name, self._read(manifest, file))
        return [Path(folder, Path(file.name).name) for file in manifest.files]

    async def _manifest(self) -> Manifest:
        """The record counts for as long as there is one, since its id may have had another task."""
        try:
            record = await self.get()
        except TaskNotFound:
            manifest = await read_manifest(self._deployment.storage, self._global_id)
            if manifest is None or (self._scope and manifest.task.tenant != self._scope.tenant):
                raise
            return manifest
        return Manifest(task=record.model_copy(update={"id": self._global_id}), files=record.files)

    async def _read(self, manifest: Manifest, file: StoredFile) -> AsyncGenerator[bytes, None]:
        with self._reading(file):
            async for piece in self._deployment.storage.read(_key(manifest, file), file.sha256):
                yield piece

    @contextmanager
    def _reading(self, file: StoredFile) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise StorageError(
                f"the file {file.name} is not in {self._deployment.storage.where}; "
                "give this process the workers' `storage`"
            ) from None

    async def _changed_from(self, shown: tuple[object, ...]) -> Record:
        run = await until_changed(self, shown, lambda: self._deployment.timings.watch_interval)
        with reaching_temporal():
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


def _key(manifest: Manifest, file: StoredFile) -> str:
    return result_key(manifest.task.tenant, manifest.task.id, file.id)


def news(task: TaskSummary) -> tuple[object, ...]:
    """What a watcher is told of when it changes."""
    return task.status, task.provider_status, task.progress, task.error


async def until_changed(
    task: Task, shown: tuple[object, ...], interval: Callable[[], float]
) -> WorkflowExecutionDescription:
    """Poll until the task's `news` is not `shown`: soon at first, and then at each `interval`."""
    pause = interval() / 16
    while True:
        await asyncio.sleep(pause := min(2 * pause, interval()))
        with reaching_temporal():
            run = await describe_task(task._deployment, task._global_id)
            # Until a workflow has taken in an activity's end, it shows what was before it.
            if not _awaits_worker(run) and news(await read_summary(task._deployment, run)) != shown:
                return run


async def is_taken(task: Task) -> bool:
    """Whether a worker has dealt with all that has happened to the task, or the task is gone."""
    with reaching_temporal():
        run = await describe(task._deployment.task(task._global_id))
    return run is None or not _awaits_worker(run)


def _awaits_worker(run: WorkflowExecutionDescription) -> bool:
    return run.raw_description.HasField("pending_workflow_task") and not run.close_time
