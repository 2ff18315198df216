"""The client: a method for each command."""

from __future__ import annotations

import asyncio
import builtins
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import temporalio.client
from pydantic import BaseModel
from temporalio.runtime import Runtime
from temporalio.service import RPCError

import sluicegate.handlers
from sluicegate.client import actions, connection, counting, explaining, listing, paging, starting
from sluicegate.client.attention import read_status, shortened
from sluicegate.client.callbacks import Callbacks
from sluicegate.client.converters import configured_converter, with_converter
from sluicegate.client.logbook import author
from sluicegate.client.pressure import BackPressure
from sluicegate.client.selection import Chooser, matching
from sluicegate.client.selectors import Selector
from sluicegate.client.task import Task
from sluicegate.client.tenant import TenantClient
from sluicegate.client.usage import usage
from sluicegate.model import under_test
from sluicegate.model.config import Config
from sluicegate.model.errors import (
    InvalidTask,
    Unavailable,
)
from sluicegate.model.files import File, files_in
from sluicegate.model.filters import Filters, check_filters
from sluicegate.model.logs import log
from sluicegate.model.records import Record, TaskPage, TaskSpec, TaskSummary
from sluicegate.model.reports import Change, DeploymentStatus, Explanation, UsageKey, UsageReport
from sluicegate.model.times import Moment, parse_time
from sluicegate.model.timings import Timings
from sluicegate.model.units import DurationLike, parse_duration
from sluicegate.model.usage import UsageLike
from sluicegate.store import files, traces
from sluicegate.store.changes import read_entries
from sluicegate.store.deployment import Deployment
from sluicegate.store.storage import pieces_of

if TYPE_CHECKING:
    from sluicegate.client.actions.applying import Outcome
    from sluicegate.client.actions.base import Actor, Control, TaskAction
    from sluicegate.client.actions.preview import Preview
    from sluicegate.handlers.catalog import Catalog
    from sluicegate.handlers.contract import Handler
    from sluicegate.mapping import MapOptions


class Changes(TypedDict, total=False):
    priority: int | None
    account: str | None
    handler: str | None
    now: bool


class Options(TypedDict, total=False):
    id: str | None
    tenant: str | None
    account: str | None
    provider: str | None
    priority: int | None
    delay: DurationLike | None
    at: datetime | str | None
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
        timings: Timings | None = None,
    ) -> None:
        """Use a connection of your own, with its TLS, payload codec and interceptors.

        Interceptors do not see a worker's batched signals to admission.
        """
        self.config = config if isinstance(config, Config) else Config.load(config)
        self.temporal = with_converter(temporal, self.config)
        self.deployment = Deployment(
            self.temporal, self.config.task_queue, self.config.storage, timings
        )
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
        address, connect = address or connection.configured_address(), connection.connect
        if test := under_test.redirect(address):
            address, connect = test.address, connection.connect_local
            config = under_test.isolated(config, test.task_queue)
        try:
            temporal = await connect(address, runtime)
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
        return sluicegate.handlers.Catalog(self.config, self._handlers, self.deployment.storage)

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
        if isinstance(at := options.get("at"), str):
            options["at"] = parse_time(at, self.config.timezone)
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
        return await self._start(spec, alike=keys, own_uploads=bool(within))

    async def submit_many(
        self, specs: Iterable[TaskSpec] | AsyncIterable[TaskSpec]
    ) -> AsyncIterator[Task]:
        """Create tasks in order, as they are iterated, and no faster than workers take them up."""
        pressure = BackPressure(self.deployment)
        async for spec in specs if isinstance(specs, AsyncIterable) else _streamed(specs):
            task = await self._start(self.catalog.check(await self._attach(spec)))
            yield task
            await pressure.after(task.id)

    async def map(self, handler: str, rows: Any, **options: Unpack[MapOptions]) -> Any:
        """As `sluicegate.map`, on this client's server and with its workers."""
        from sluicegate.mapping import map_with  # It is built on the client.

        return await map_with(self, handler, rows, options)

    async def upload(
        self,
        content: str | Path | bytes | AsyncIterable[bytes],
        name: str | None = None,
        *,
        tenant: str | None = None,
    ) -> File:
        """Put a file into `storage`, by its path or its content, for tasks to take as a parameter.

        It stays until such a task of its `tenant` is erased, or `delete_uploads` removes it.
        """
        if not isinstance(content, str | Path):
            return await files.write_upload(self.deployment.storage, tenant, name or "", content)
        try:
            source = Path(content).open("rb")  # noqa: ASYNC230, SIM115
        except OSError as error:
            raise InvalidTask(f"cannot read {content}: {error.strerror}") from None
        with source:
            return await self.upload(pieces_of(source), name or str(content), tenant=tenant)

    async def delete_uploads(self, older_than: DurationLike, *, tenant: str | None = None) -> int:
        """Return how many there were. A task that still needs one fails, with nothing sent."""
        before = time.time() - parse_duration(older_than)
        return await files.delete_uploads(self.deployment.storage, tenant, before)

    def task(self, id: str) -> Task:
        return Task(self.deployment, id)

    async def get(self, id: str) -> Record:
        return await self.task(id).get()

    async def cancel(self, id: str) -> bool:
        return await self.task(id).cancel()

    async def why(self, id: str) -> Explanation:
        return await explaining.why(self.deployment, await self.get(id), id)

    async def change(self, id: str, **to: Unpack[Changes]) -> Outcome:
        """Give a waiting task another priority, account or handler. It keeps its id and its age."""
        return await self._one(actions.tasks.ChangeTask.parse(to), id)

    async def retry(self, id: str, *, may_pay_twice: bool = False) -> Task:
        """Run an unsuccessful task again. It buys a job only if its last has failed for good.

        `may_pay_twice` also replaces a job that was lost, gave no result, or may or may not exist.
        """
        outcome = await self._one(actions.tasks.Retry.parse({"may_pay_twice": may_pay_twice}), id)
        return Task(self.deployment, id, created=outcome.changed)

    async def resolve(self, id: str, *, job_id: str | None, by: str | None = None) -> Task:
        """Settle a `SUBMIT_UNKNOWN`: track its job, or with None, fail it as having none.

        The job is polled first. Resolving the task again corrects a mistake.
        """
        outcome = await self._one(actions.tasks.Resolve.parse({"job_id": job_id}), id, by)
        return Task(self.deployment, id, created=outcome.changed)

    async def erase(self, id: str) -> None:
        """Delete an ended task with all that holds its data, and return when that is gone.

        Budgets still count what it spent. Its id is free again, so a `submit` buys a new job.
        """
        await self._one(actions.tasks.Erase(), id)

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

    async def preview(self, action: str, **filters: Unpack[Filters]) -> Preview:
        """Fix the set of tasks that an action such as "retry" would change, for `apply`."""
        return await actions.preview.with_price(
            self, await actions.preview.by_filter(self, actions.tasks.task_action(action), filters)
        )

    def apply(
        self, preview: Preview, /, *, by: str | None = None, **arguments: Any
    ) -> AsyncIterator[Outcome]:
        """Change the previewed tasks that have not moved on, and yield an outcome for each."""
        return actions.applying.apply(self._actor(by), preview.action.parse(arguments), preview)

    def cancel_many(
        self, *, by: str | None = None, **filters: Unpack[Filters]
    ) -> AsyncIterator[str]:
        """Cancel by filter, by default only tasks that wait, and yield their ids."""
        return self._many(actions.tasks.Cancel(), filters, by)

    def change_many(
        self, to: Changes, *, by: str | None = None, **filters: Unpack[Filters]
    ) -> AsyncIterator[str]:
        """Change the waiting tasks that the filters match, and yield their ids."""
        return self._many(actions.tasks.ChangeTask.parse(to), filters, by)

    async def retry_many(
        self, *, may_pay_twice: bool = False, by: str | None = None, **filters: Unpack[Filters]
    ) -> AsyncIterator[Task]:
        """Retry by filter, by default only `FAILED` tasks.

        A `SUBMIT_UNKNOWN` takes both its status and `may_pay_twice`.
        """
        action = actions.tasks.Retry.parse({"may_pay_twice": may_pay_twice})
        async for id in self._many(action, filters, by):
            yield Task(self.deployment, id, created=True)

    async def resolve_many(
        self, *, by: str | None = None, **filters: Unpack[Filters]
    ) -> AsyncIterator[Task]:
        """Fail every `SUBMIT_UNKNOWN` that the filters match as having no job."""
        async for id in self._many(actions.tasks.Resolve(no_job=True), filters, by):
            yield Task(self.deployment, id, created=True)

    def erase_many(
        self, *, by: str | None = None, **filters: Unpack[Filters]
    ) -> AsyncIterator[str]:
        """Erase the ended tasks that the filters match, and yield their ids as they are gone."""
        return self._many(actions.tasks.Erase(), filters, by)

    # Providers and limits.

    async def status(self) -> DeploymentStatus:
        status = await read_status(self.deployment, set(self.config.providers))
        status.attention = list(shortened(status.attention))
        return status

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
        """Add up the jobs submitted in a time, those of earlier tries too, with a row per group."""
        keys = [by] if isinstance(by, str) else by
        names = {"tenant": tenant, "provider": provider, "handler": handler}
        filters = check_filters({"since": since, "until": until, **names}, self.config.timezone)
        return await usage(self.deployment, keys, filters, self.config.timezone)

    async def changes(self) -> builtins.list[Change]:
        """The last 1,000 entries in the log of changes, newest first."""
        with connection.reaching_temporal():
            return [*reversed((await read_entries(self.deployment)).values())]

    async def pause(
        self,
        provider: str,
        *,
        reason: str = "",
        duration: DurationLike | None = None,
        shorten: bool = False,
        by: str | None = None,
    ) -> Change:
        """Once this has returned, no submit starts until `resume` or the end of `duration`.

        A pause that would last longer stays in force, unless this one may `shorten` it.
        """
        given = {"provider": provider, "reason": reason, "duration": duration, "shorten": shorten}
        return (await self.control(actions.controls.Pause.parse(given), by))[0]

    async def resume(self, provider: str, *, reason: str = "", by: str | None = None) -> Change:
        """End a pause, and reopen what the circuit breaker has stopped."""
        given = {"provider": provider, "reason": reason}
        return (await self.control(actions.controls.Resume.parse(given), by))[0]

    async def limit_rate(
        self,
        provider: str,
        rate: str | Sequence[str] | None,
        *,
        account: str | None = None,
        replace: bool = False,
        by: str | None = None,
    ) -> Change:
        """Rates of other units or spans stay, unless `replace`.

        Here and below, None returns to the file's value.
        """
        given = {"provider": provider, "rate": rate, "account": account, "replace": replace}
        return (await self.control(actions.controls.LimitRate.parse(given), by))[0]

    async def limit_concurrency(
        self,
        provider: str,
        concurrency: int | str | Sequence[int | str] | None,
        *,
        account: str | None = None,
        replace: bool = False,
        by: str | None = None,
    ) -> Change:
        """Set what runs at once: 30 jobs, or "2000000 tokens"."""
        given = {"provider": provider, "concurrency": concurrency, "account": account}
        action = actions.controls.LimitConcurrency.parse(given | {"replace": replace})
        return (await self.control(action, by))[0]

    async def limit_account(
        self, provider: str, account: str, concurrency: int | None, *, by: str | None = None
    ) -> Change:
        given = {"provider": provider, "account": account, "concurrency": concurrency}
        return (await self.control(actions.controls.LimitAccount.parse(given), by))[0]

    async def limit_tenant(
        self, tenant: str, quota: int | None, *, by: str | None = None
    ) -> Change:
        """This lies over the tenant's plan, and None returns to that."""
        given = {"tenant": tenant, "quota": quota}
        return (await self.control(actions.controls.LimitTenant.parse(given), by))[0]

    async def limit_budget(
        self,
        budget: str | Sequence[str] | None,
        *,
        tenant: str | None = None,
        provider: str | None = None,
        account: str | None = None,
        replace: bool = False,
        by: str | None = None,
    ) -> Change:
        """Set the budgets of a tenant, a provider, or a provider's account. `[]` is no budget."""
        given = {"budget": budget, "tenant": tenant, "provider": provider, "account": account}
        return (
            await self.control(actions.controls.LimitBudget.parse(given | {"replace": replace}), by)
        )[0]

    async def set_tenants(
        self,
        tenants: Mapping[str, Mapping[str, Any] | None],
        *,
        replace: bool = False,
        by: str | None = None,
    ) -> builtins.list[Change]:
        """Set tenants' plans in one step: `quota`, `weight`, `budget`, `over_budget`, `timezone`.

        `replace` removes all other plans. What an operator has set with `limit` stays.
        """
        given = {"tenants": tenants, "replace": replace}
        return await self.control(actions.controls.SetTenants.parse(given), by)

    async def control(self, action: Control, by: str | None = None) -> builtins.list[Change]:
        """Carry out an action on a provider or a limit, and return what it has changed."""
        changes = await action.apply(self._actor(by))
        for change in changes:
            self._chooser.forget(change.provider or "")
        return changes

    def _actor(self, by: str | None) -> Actor:
        return actions.base.Actor(self, author(by))

    async def _one(self, action: TaskAction, id: str, by: str | None = None) -> Outcome:
        preview = actions.preview.Preview.of_ids(type(action), [id])
        return await actions.applying.apply_to_one(self._actor(by), action, preview)

    async def _many(
        self, action: TaskAction, filters: Filters, by: str | None
    ) -> AsyncIterator[str]:
        preview = await actions.preview.by_filter(self, type(action), filters)
        async with aclosing(actions.applying.apply(self._actor(by), action, preview)) as outcomes:
            async for outcome in outcomes:
                if outcome.changed:
                    yield outcome.id
                elif outcome.error:
                    log.warning("left alone: %s", outcome.error)

    async def _attach(self, spec: TaskSpec, within: str = "") -> TaskSpec:
        if self.config.files:  # Reading a large file must not hold up the event loop.
            return await asyncio.to_thread(self.catalog.attach, spec, within)
        return self.catalog.attach(spec)

    async def _start(
        self, spec: TaskSpec, alike: Sequence[str] = (), *, own_uploads: bool = False
    ) -> Task:
        for file in files_in(spec.params):
            if file.is_upload:
                owner = spec.tenant if own_uploads else None
                await files.check_upload(self.deployment.storage, file, owner)
        names = {"handler": spec.handler, "tenant": spec.tenant, "task_id": spec.id}
        with traces.creating(spec.handler, names) as spec.trace:
            return await starting.start(self.deployment, spec, alike)


async def _streamed(specs: Iterable[TaskSpec]) -> AsyncIterator[TaskSpec]:
    for spec in specs:
        yield spec
