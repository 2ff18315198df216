"""Actions on all the tasks that some filters match."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, cast

from sluicegate.client import actions, changing, erasing, listing, resolving, restarting
from sluicegate.client.changing import Changes
from sluicegate.client.logbook import author
from sluicegate.client.pressure import BackPressure
from sluicegate.client.task import Task
from sluicegate.model.errors import BadInput, ConfigError
from sluicegate.model.filters import Filters
from sluicegate.model.logs import log
from sluicegate.model.records import Status
from sluicegate.store.deployment import Deployment

if TYPE_CHECKING:
    from sluicegate.handlers.catalog import Catalog

_AT_ONCE = 8
"""Tasks that are changed together. More would slow the tasks that are running."""


async def cancel(deployment: Deployment, filters: Filters) -> AsyncIterator[str]:
    only = filters["status"] = actions.CANCEL.statuses(
        cast(list[Status], filters.get("status", []))
    )

    began, tried = datetime.now(UTC), set[str]()

    async def cancel_one(id: str, _: str) -> bool:
        if id in tried:
            return False
        tried.add(id)
        return await Task(deployment, id).cancel(only=only)  # spares one that has just started

    # The index lacks a task for a moment as it begins a run, and a miss here would be paid for.
    again = filters.copy()
    again["until"] = min(began, cast(datetime, filters.get("until", began)))
    for each in (filters, again):
        async for id in _each(deployment, each, cancel_one):
            yield id


async def change(
    deployment: Deployment, filters: Filters, to: Changes, catalog: Callable[[], Catalog]
) -> AsyncIterator[str]:
    filters["status"] = actions.CHANGE.statuses(cast(list[Status], filters.get("status", [])))

    async def change_one(id: str, _: str) -> bool:
        await changing.change(deployment, id, to, catalog)
        return True

    async for id in _each(deployment, filters, change_one):
        yield id


async def retry(
    deployment: Deployment, filters: Filters, *, may_pay_twice: bool
) -> AsyncIterator[Task]:
    wanted = cast(list[Status], filters.get("status", []))
    filters["status"] = actions.RETRY.statuses(wanted, may_pay_twice=may_pay_twice)

    async def retry_one(id: str, run_id: str) -> bool:
        task = await restarting.retry(deployment, id, may_pay_twice=may_pay_twice, after=run_id)
        return task.created

    async for id in _each(deployment, filters, retry_one):
        yield Task(deployment, id, created=True)


async def resolve(deployment: Deployment, filters: Filters, by: str | None) -> AsyncIterator[Task]:
    filters["status"] = actions.RESOLVE.statuses(cast(list[Status], filters.get("status", [])))
    count = 0

    async def resolve_one(id: str, run_id: str) -> bool:
        nonlocal count
        if not await listing.is_latest(deployment, id, run_id):
            return False
        await resolving.resolve(deployment, id, job_id=None, correct=False)
        count += 1
        return True

    try:
        async for id in _each(deployment, filters, resolve_one):
            yield Task(deployment, id, created=True)
    finally:
        if count:
            await resolving.log_resolved(
                deployment,
                author(by),
                before=f"{count:,} {Status.SUBMIT_UNKNOWN}",
                after="no job",
                **{name: filters.get(name) for name in ("provider", "account", "tenant")},
            )


async def erase(deployment: Deployment, filters: Filters) -> AsyncIterator[str]:
    filters["status"] = actions.ERASE.statuses(cast(list[Status], filters.get("status", [])))
    ids = [task.id async for task in listing.list_tasks(deployment, filters)]
    async for id, refusal in erasing.erase(deployment, ids):
        if refusal:
            log.warning("left alone: %s", refusal)
        else:
            yield id


async def _each(
    deployment: Deployment, filters: Filters, act: Callable[[str, str], Awaitable[bool]]
) -> AsyncIterator[str]:
    """Yield the ids of the tasks that `act` has changed. It is given a task's id and a run's.

    Oldest first, as those are next to be billed. A task that cannot be changed is logged, and holds
    up no other.
    """

    async def attempt(id: str, run_id: str) -> bool:
        try:
            return await act(id, run_id)
        except ConfigError:  # it would be the same for every task
            raise
        except BadInput as error:
            log.warning("left alone: %s", error)
            return False

    pressure = BackPressure(deployment)
    runs = list(reversed(await listing.all_runs(deployment, filters)))
    for start in range(0, len(runs), _AT_ONCE):
        group = runs[start : start + _AT_ONCE]
        results = await asyncio.gather(*(attempt(*run) for run in group), return_exceptions=True)
        changed = [id for (id, _), result in zip(group, results, strict=True) if result is True]
        for id in changed:  # before any error, so that the caller hears of them
            yield id
        for result in results:
            if isinstance(result, BaseException):
                raise result
        for id in changed:
            await pressure.after(id)
