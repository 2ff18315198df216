"""A view of the client for the request handlers of a multi-tenant application."""

import builtins
import re
import uuid
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from pydantic import BaseModel

from sluicegate.client.connection import reaching_temporal
from sluicegate.client.explaining import ask_tenant
from sluicegate.client.starting import in_doubt
from sluicegate.client.task import Scope, Task
from sluicegate.model.errors import BadInput, TaskNotFound
from sluicegate.model.files import File
from sluicegate.model.filters import Filters
from sluicegate.model.records import Record, TaskPage, TaskSummary, check_text
from sluicegate.model.reports import Explanation, LimitUse, UsageKey, UsageReport
from sluicegate.model.times import Moment
from sluicegate.model.units import DurationLike

if TYPE_CHECKING:
    from sluicegate.client.client import Client, Options

_ESCAPES = {ord(character): f"%{ord(character):02X}" for character in '%/"\\'}
"""Keeps one tenant's ids from looking like another's, and keeps them searchable."""


class TenantClient:
    """Sets the tenant, gives it ids of its own, and treats other tenants' tasks as missing.

    Elsewhere its task `x` has the id `<tenant>/x`.
    """

    def __init__(self, client: "Client", tenant: str) -> None:
        self.tenant = check_text("tenant", tenant)
        self._client = client
        self._scope = Scope(tenant, f"{tenant.translate(_ESCAPES)}/")

    async def submit(
        self, handler: str | BaseModel, params: Any = None, **options: "Unpack[Options]"
    ) -> Task:
        self._refuse_other(options.get("tenant"))
        given = options.get("id")
        id = uuid.uuid4().hex if given is None else given
        # Any other id stays as it is, for the task's check to refuse.
        options["id"] = self._scope.prefix + id if id and isinstance(id, str) else id
        options["tenant"] = self.tenant
        # A tenant's files are those in the folder of its name, which "." must not make the whole.
        folder = re.sub(r"^\.", "%2E", self._scope.prefix)
        with in_doubt(id, given):
            task = await self._client._submit(handler, params, options, within=folder)
        return Task(self._client.deployment, id, created=task.created, scope=self._scope)

    async def upload(
        self,
        content: str | Path | bytes | AsyncIterable[bytes],
        name: str | None = None,
        *,
        tenant: str | None = None,
    ) -> File:
        self._refuse_other(tenant)
        return await self._client.upload(content, name, tenant=self.tenant)

    async def delete_uploads(self, older_than: DurationLike, *, tenant: str | None = None) -> int:
        self._refuse_other(tenant)
        return await self._client.delete_uploads(older_than, tenant=self.tenant)

    def task(self, id: str) -> Task:
        return Task(self._client.deployment, id, scope=self._scope)

    async def get(self, id: str) -> Record:
        return await self.task(id).get()

    async def cancel(self, id: str) -> bool:
        return await self.task(id).cancel()

    async def retry(self, id: str, *, may_pay_twice: bool = False) -> Task:
        task = await self._client.retry(await self._global_id(id), may_pay_twice=may_pay_twice)
        return Task(self._client.deployment, id, created=task.created, scope=self._scope)

    async def erase(self, id: str) -> None:
        await self._client.erase(await self._global_id(id, or_its_files=True))

    async def erase_many(self, **filters: Unpack[Filters]) -> AsyncIterator[str]:
        if filters.get("id_prefix") == "":
            raise BadInput("id_prefix: it is empty")
        async for id in self._client.erase_many(**self._own(filters)):
            yield id.removeprefix(self._scope.prefix)

    async def why(self, id: str) -> Explanation:
        explanation = await self._client.why(await self._global_id(id))
        # Those messages name operators, give their spending, or quote another tenant's request.
        if explanation.reason in ("stopped", "provider_paused", "budget"):
            explanation.message = "the provider is not taking submits just now"
        elif explanation.reason == "no_worker":  # That one may name the server's folders.
            explanation.message = "no worker can take the task just now"
        explanation.id = id
        return explanation

    async def list(
        self, *, limit: int | None = None, **filters: Unpack[Filters]
    ) -> AsyncIterator[TaskSummary]:
        async for task in self._client.list(limit=limit, **self._own(filters)):
            yield self._scope.task(task)

    async def page(
        self, *, limit: int = 100, cursor: str | None = None, **filters: Unpack[Filters]
    ) -> TaskPage:
        page = await self._client.page(limit=limit, cursor=cursor, **self._own(filters))
        page.tasks = [self._scope.task(task) for task in page.tasks]
        return page

    async def count(self, **filters: Unpack[Filters]) -> int:
        return await self._client.count(**self._own(filters))

    async def usage(
        self,
        *,
        by: UsageKey | Sequence[UsageKey] = (),
        since: Moment | None = "30d",
        until: Moment | None = None,
        tenant: str | None = None,
        provider: str | None = None,
        handler: str | None = None,
    ) -> UsageReport:
        self._refuse_other(tenant)
        return await self._client.usage(
            by=by, since=since, until=until, tenant=self.tenant, provider=provider, handler=handler
        )

    async def budgets(self) -> builtins.list[LimitUse]:
        """The tenant's budgets, and how much of each it has used in the present period."""
        with reaching_temporal():
            return (await ask_tenant(self._client.deployment, self.tenant)).limits

    async def _global_id(self, id: str, *, or_its_files: bool = False) -> str:
        """The id that a task has outside this view. Raises unless the task is the tenant's."""
        try:
            with reaching_temporal():
                await self.task(id)._describe()
        except TaskNotFound:
            if not or_its_files:
                raise
            await self.task(id).files()
        return self._scope.prefix + id

    def _own(self, filters: Filters) -> Filters:
        self._refuse_other(filters.get("tenant"))
        prefix = self._scope.prefix + (filters.get("id_prefix") or "")
        return {**filters, "tenant": self.tenant, "id_prefix": prefix}

    def _refuse_other(self, tenant: str | None) -> None:
        if tenant not in (None, self.tenant):
            raise BadInput(f"this view is for tenant {self.tenant!r} alone")
