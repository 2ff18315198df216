"""The client: a method for each command."""

from __future__ import annotations

import asyncio
import builtins
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import temporalio.client
from pydantic import BaseModel, TypeAdapter, ValidationError
from temporalio.runtime import Runtime
from temporalio.service import RPCError

import sluicegate.handlers
from sluicegate.admission.limits import Rule
from sluicegate.admission.messages import Resume, SetAccount, SetBudget, SetRate
from sluicegate.client import (
    bulk,
    changing,
    connection,
    controls,
    counting,
    erasing,
    explaining,
    listing,
    paging,
    resolving,
    restarting,
    starting,
)
from sluicegate.client.callbacks import Callbacks
from sluicegate.client.changing import Changes
from sluicegate.client.converters import configured_converter, with_converter
from sluicegate.client.logbook import author
from sluicegate.client.pressure import BackPressure
from sluicegate.client.selection import Chooser, matching
from sluicegate.client.selectors import Selector
from sluicegate.client.task import Task
from sluicegate.client.tenant import TenantClient
from sluicegate.client.usage import usage
from sluicegate.model.budgets import parse_budget
from sluicegate.model.config import Config, Count
from sluicegate.model.errors import (
    BadInput,
    ConfigError,
    InvalidTask,
    Unavailable,
    describe_invalid,
)
from sluicegate.model.files import files_in
from sluicegate.model.filters import Filters, check_filters
from sluicegate.model.records import Name, Record, TaskPage, TaskSpec, TaskSummary
from sluicegate.model.reports import Change, DeploymentStatus, Explanation, UsageKey, UsageRow
from sluicegate.model.times import Moment
from sluicegate.model.units import DurationLike, parse_duration, parse_rate
from sluicegate.model.usage import TASKS, UsageLike
from sluicegate.store.changes import read_changes
from sluicegate.store.deployment import Deployment

if TYPE_CHECKING:
    from sluicegate.handlers.catalog import Catalog
    from sluicegate.handlers.contract import Handler

_ACCOUNT_LIMIT: TypeAdapter[tuple[str, int | None]] = TypeAdapter(tuple[Name, Count | None])


class Options(TypedDict, total=False):
    id: str | None
    tenant: str | None
    account: str | None
    provider: str | None
    priority: int | None
    delay: DurationLike | None
    at: datetime | None
    timeout: DurationLike | None
    metadata: Mapping[str, Any] | None
    usage: UsageLike | None


class Client:
    def __init__(
        self,
        temporal: temporalio.client.Client,
        config: Config | str | Path | None = None,
        *,
        handlers: Iterable[Handler[Any]] = (),
        selector: Selector | None = None,
    ) -> None:
        """Use a connection of your own, with its TLS, payload codec and interceptors.

        Interceptors do not see a worker's batched signals to admission.
        """
        self.config = config if isinstance(config, Config) else Config.load(config)
        self.temporal = with_converter(temporal, self.config)
        self.deployment = Deployment(self.temporal, self.config.task_queue)
        self._handlers = tuple(handlers)
        self._chooser = Chooser(self.deployment, selector)
        self.callbacks = Callbacks(self.deployment, lambda: self.catalog)

    @classmethod
    async def connect(
        cls,
        address: str | None = None,
        *,
        config: Config | str | Path | None = None,
        handlers: Iterable[Handler[Any]] = (),
        selector: Selector | None = None,
        runtime: Runtime | None = None,
    ) -> Self:
        """Connect by Temporal's conventions: its environment variables and profiles."""
        config = config if isinstance(config, Config) else Config.load(config)
        try:
            temporal = await connection.connect(address, runtime)
        except Unavailable:
            configured_converter(config)  # a missing key is reported even if Temporal is away
            raise
        client = cls(temporal, config=config, handlers=handlers, selector=selector)
        with suppress(RPCError):  # the first call that needs Temporal reports that
            await client.deployment.keys.can_read()
        return client

    @cached_property
    def catalog(self) -> Catalog:
        """Built on first use, so that an operator can pause while a handler fails to import."""
        return sluicegate.handlers.Catalog(self.config, self._handlers)

    def for_tenant(self, tenant: str) -> TenantClient:
        return TenantClient(self, tenant)

    # Tasks.

    async def submit(
        self, handler: str | BaseModel, params: Any = None, **options: Unpack[Options]
    ) -> Task:
        """Create a task for a handler's key and parameters, or for a request alone.

        The same id again returns the first task.
        """
        return await self._submit(handler, params, options)

    async def _submit(
        self, handler: str | BaseModel, params: Any, options: Options, within: str = ""
    ) -> Task:
        """`within` is the part of the shared folder that the task's files must lie in."""
        keys: Sequence[str] = ()
        if not isinstance(handler, BaseModel):
            spec = TaskSpec.parse(handler=handler, params=params, **options)
            spec = self.catalog.check(attached := await self._attach(spec, within))
        elif params is not None:
            raise InvalidTask("give a handler's key and its parameters, or a request alone")
        else:
            keys = matching(self.catalog, handler)
            spec = TaskSpec.parse(handler=keys[0], params=handler, **options)
            attached = await self._attach(spec, within)
            spec = await self._chooser.choose(self.catalog, attached, keys)
        # As JSON, the parameters also show the files that a dataclass or the like held.
        if within and not set(files_in(spec.params)) <= set(files_in(attached.params)):
            raise InvalidTask("a tenant's file must be in a dict, a list or a pydantic model")
        return await self._start(spec, alike=keys)

    async def submit_many(
        self, specs: Iterable[TaskSpec] | AsyncIterable[TaskSpec]
    ) -> AsyncIterator[Task]:
        """Create tasks in order, as they are iterated, and no faster than workers take them up."""
        pressure = BackPressure(self.deployment)
        async for spec in specs if isinstance(specs, AsyncIterable) else _streamed(specs):
            task = await self._start(self.catalog.check(await self._attach(spec)))
            yield task
            await pressure.after(task.id)

    def task(self, id: str) -> Task:
        return Task(self.deployment, id)

    async def get(self, id: str) -> Record:
        return await self.task(id).get()

    async def cancel(self, id: str) -> bool:
        return await self.task(id).cancel()

    async def why(self, id: str) -> Explanation:
        return await explaining.why(self.deployment, await self.get(id), id)

    async def change(self, id: str, **to: Unpack[Changes]) -> None:
        """Give a waiting task another priority, account or handler. It keeps its id and its age."""
        await changing.change(self.deployment, id, to, lambda: self.catalog)

    async def retry(self, id: str, *, may_pay_twice: bool = False) -> Task:
        """Run an unsuccessful task again. It buys a job only if its last has failed for good.

        `may_pay_twice` also replaces a job that was lost, gave no result, or may or may not exist.
        """
        return await restarting.retry(self.deployment, id, may_pay_twice=may_pay_twice)

    async def resolve(self, id: str, *, job_id: str | None, by: str | None = None) -> Task:
        """Settle a `SUBMIT_UNKNOWN`: track its job, or with None, fail it as having none.

        The job is polled first. Resolving the task again corrects a mistake.
        """
        return await resolving.resolve(self.deployment, id, job_id, by=author(by))

    async def erase(self, id: str) -> None:
        """Delete an ended task with all that holds its data, and return when that is gone.

        Budgets still count what it spent. Its id is free again, so a `submit` buys a new job.
        """
        async for _, refusal in erasing.erase(self.deployment, [id]):
            if refusal:
                raise refusal

    async def callback(
        self, token: str, body: bytes = b"", headers: Mapping[str, str] | None = None
    ) -> None:
        """Pass on a provider's request to `{public_url}/callbacks/{token}`: its job is polled now.

        Raises `TaskNotFound` for an address that no task was given.
        """
        await self.callbacks.receive(token, body, headers or {})

    # Many tasks.

    async def list(
        self, *, limit: int | None = None, **filters: Unpack[Filters]
    ) -> AsyncIterator[TaskSummary]:
        """Unfinished tasks first, then the latest to end."""
        checked = check_filters(filters, self.config.timezone)
        async for task in listing.list_tasks(self.deployment, checked, limit):
            yield task

    async def page(
        self, *, limit: int = 100, cursor: str | None = None, **filters: Unpack[Filters]
    ) -> TaskPage:
        """One page of `list`. For the next, pass its `next_cursor` with the same filters."""
        checked = check_filters(filters, self.config.timezone)
        return await paging.page(self.deployment, checked, limit, cursor)

    async def count(self, **filters: Unpack[Filters]) -> int:
        return await counting.count_tasks(
            self.deployment, check_filters(filters, self.config.timezone)
        )

    def cancel_many(self, **filters: Unpack[Filters]) -> AsyncIterator[str]:
        """Cancel by filter, by default only tasks that wait, and yield their ids."""
        return bulk.cancel(self.deployment, check_filters(filters, self.config.timezone))

    def change_many(self, to: Changes, **filters: Unpack[Filters]) -> AsyncIterator[str]:
        """Change the waiting tasks that the filters match, and yield their ids."""
        return bulk.change(
            self.deployment, check_filters(filters, self.config.timezone), to, lambda: self.catalog
        )

    def retry_many(
        self, *, may_pay_twice: bool = False, **filters: Unpack[Filters]
    ) -> AsyncIterator[Task]:
        """Retry by filter. A `SUBMIT_UNKNOWN` takes both its status and `may_pay_twice`."""
        return bulk.retry(
            self.deployment,
            check_filters(filters, self.config.timezone),
            may_pay_twice=may_pay_twice,
        )

    def resolve_many(
        self, *, by: str | None = None, **filters: Unpack[Filters]
    ) -> AsyncIterator[Task]:
        """Fail every `SUBMIT_UNKNOWN` that the filters match as having no job."""
        return bulk.resolve(self.deployment, check_filters(filters, self.config.timezone), by)

    def erase_many(self, **filters: Unpack[Filters]) -> AsyncIterator[str]:
        """Erase the ended tasks that the filters match, and yield their ids as they are gone."""
        return bulk.erase(self.deployment, check_filters(filters, self.config.timezone))

    # Providers and limits.

    async def status(self) -> DeploymentStatus:
        return await explaining.status(self.deployment, set(self.config.providers))

    async def usage(
        self,
        *,
        by: UsageKey | Sequence[UsageKey] = (),
        since: Moment | None = "30d",
        until: Moment | None = None,
        tenant: str | None = None,
        provider: str | None = None,
        handler: str | None = None,
    ) -> builtins.list[UsageRow]:
        """Add up the jobs submitted in a time, those of earlier tries too, with a row per group."""
        keys = [by] if isinstance(by, str) else by
        names = {"tenant": tenant, "provider": provider, "handler": handler}
        filters = check_filters({"since": since, "until": until, **names}, self.config.timezone)
        return await usage(self.deployment, keys, filters, self.config.timezone)

    async def changes(self) -> builtins.list[Change]:
        """The last 1,000 pauses, resumes, resolves and changes of limits, newest first."""
        with connection.reaching_temporal():
            return await read_changes(self.deployment)

    async def pause(
        self,
        provider: str,
        *,
        reason: str = "",
        duration: DurationLike | None = None,
        by: str | None = None,
    ) -> None:
        """Once this has returned, no submit starts until `resume` or the end of `duration`."""
        seconds = None if duration is None else parse_duration(duration)
        await controls.pause(self.deployment, provider, by, reason, seconds)
        self._chooser.forget(provider)

    async def resume(self, provider: str, *, reason: str = "", by: str | None = None) -> None:
        """End a pause, and reopen what the circuit breaker has stopped."""
        await controls.tell(self.deployment, provider, Resume(author(by), reason=reason[:1000]))
        self._chooser.forget(provider)

    async def limit_rate(
        self, provider: str, rate: str | Sequence[str] | None, *, by: str | None = None
    ) -> None:
        """Here and below, None returns to the file's value."""
        windows = None if rate is None else parse_rate(rate)
        self._check_units(f"provider {provider}", windows or (), provider)
        metered = any(window.unit != TASKS for window in windows or ())
        message = SetRate(windows, author(by))
        await controls.tell(self.deployment, provider, message, metered=metered)

    async def limit_account(
        self, provider: str, account: str, concurrency: int | None, *, by: str | None = None
    ) -> None:
        self._check_account(provider, account, concurrency)
        await controls.tell(self.deployment, provider, SetAccount(account, concurrency, author(by)))

    async def limit_tenant(self, tenant: str, quota: int | None, *, by: str | None = None) -> None:
        """This lies over the tenant's plan, and None returns to that."""
        changes = controls.tenant_changes({tenant: {"quota": quota}})
        await controls.set_tenants(self.deployment, changes, "operator", by)

    async def limit_budget(
        self,
        budget: str | Sequence[str] | None,
        *,
        tenant: str | None = None,
        provider: str | None = None,
        account: str | None = None,
        by: str | None = None,
    ) -> None:
        """Set the budgets of a tenant, a provider, or a provider's account. `[]` is no budget."""
        budgets = None if budget is None else parse_budget(budget)
        if tenant is not None and provider is None and account is None:
            self._check_units(f"tenant {tenant}", budgets or (), None)
            changes = controls.tenant_changes({tenant: {"budget": budgets}})
            await controls.set_tenants(self.deployment, changes, "operator", by)
        elif tenant is None and provider is not None:
            if account is not None:
                self._check_account(provider, account, None)
            self._check_units(f"provider {provider}", budgets or (), provider)
            message = SetBudget(account or "", budgets, author(by))
            await controls.tell(self.deployment, provider, message, metered=True)
        else:
            raise BadInput("give a tenant, a provider, or a provider and one of its accounts")

    async def set_tenants(
        self,
        tenants: Mapping[str, Mapping[str, Any] | None],
        *,
        replace: bool = False,
        by: str | None = None,
    ) -> None:
        """Set tenants' plans in one step: `quota`, `weight`, `budget`, `over_budget`, `timezone`.

        `replace` removes all other plans. What an operator has set with `limit` stays.
        """
        changes = controls.tenant_changes(tenants)
        budgets = {budget for plan in changes.values() for budget in plan.budget or ()}
        self._check_units("a tenant's plan", sorted(budgets), None)
        await controls.set_tenants(self.deployment, changes, "plan", by, replace=replace)

    def _check_account(self, provider: str, account: str, concurrency: int | None) -> None:
        try:
            _ACCOUNT_LIMIT.validate_python((account, concurrency))
        except ValidationError as error:
            raise BadInput(f"account and concurrency: {describe_invalid(error)}") from None
        if provider in self.config.providers and account != "*":
            self.catalog.check_account(provider, account)

    async def _attach(self, spec: TaskSpec, within: str = "") -> TaskSpec:
        if self.config.files:  # Reading a large file must not hold up the event loop.
            return await asyncio.to_thread(self.catalog.attach, spec, within)
        return self.catalog.attach(spec)

    async def _start(self, spec: TaskSpec, alike: Sequence[str] = ()) -> Task:
        metered = self.catalog.is_metered(spec)
        return await starting.start(self.deployment, spec, alike, metered=metered)

    def _check_units(self, where: str, rules: Iterable[Rule], provider: str | None) -> None:
        """An operator's file may have no handlers, or ones that do not import here."""
        if not (rules := [rule for rule in rules if rule.unit != TASKS]):
            return
        try:
            catalog = self.catalog
        except ConfigError:
            return
        try:
            catalog.check_units(where, rules, provider)
        except ConfigError as error:  # Here the mistake is the caller's, and not the file's.
            raise BadInput(str(error)) from None


async def _streamed(specs: Iterable[TaskSpec]) -> AsyncIterator[TaskSpec]:
    for spec in specs:
        yield spec
