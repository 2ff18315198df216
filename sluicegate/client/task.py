"""A handle on one task."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from temporalio.client import WorkflowExecutionDescription, WorkflowFailureError

from sluicegate.client.connection import reaching_temporal
from sluicegate.model.errors import TaskNotFound
from sluicegate.model.records import Record, Status
from sluicegate.store.deployment import Deployment, unless_missing
from sluicegate.store.tasks import describe_task, read_record, read_request, read_summary


@dataclass(frozen=True)
class Scope:
    """A tenant's view: ids of its own, and no sight of others' tasks."""

    tenant: str
    prefix: str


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
            record = await read_record(self._deployment, await self._describe())
        record.id = self.id
        return record

    async def wait(self) -> Record:
        """The record once the task has ended, whatever its final status."""
        with reaching_temporal():
            await self._describe()
            with suppress(WorkflowFailureError):
                await self._deployment.task(self._global_id).result()
        record = await self.get()
        return record if record.status.final else await self.wait()  # retried meanwhile

    async def cancel(self, *, only: Collection[Status] = tuple(Status)) -> bool:
        """Ask the task to end. False if it had ended already, or its status is not in `only`."""
        with reaching_temporal():
            run = await self._describe()
            if not run.close_time and (await read_summary(self._deployment, run)).status in only:
                with unless_missing():
                    await self._deployment.task(self._global_id).cancel()
                    return True
        return False

    async def pause(self) -> None:
        """Hold the task before its submit. One that is past that goes on."""
        await self._signal("pause")

    async def resume(self) -> None:
        await self._signal("resume")

    async def _signal(self, name: str) -> None:
        with reaching_temporal():
            await self._describe()
            with unless_missing():
                await self._deployment.task(self._global_id).signal(name)

    async def _describe(self) -> WorkflowExecutionDescription:
        deployment, scope, id = self._deployment, self._scope, self._global_id
        with suppress(TaskNotFound):
            run = await describe_task(deployment, id)
            if scope is None or (await read_request(deployment, id)).tenant == scope.tenant:
                return run
        raise TaskNotFound(f"no task has the id {self.id[:200]!r}")
