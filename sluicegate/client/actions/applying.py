"""Applying an action to a preview: to those tasks only, and only as they were seen."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from temporalio.client import WorkflowExecutionDescription

from sluicegate.client.actions.preview import Preview, Seen
from sluicegate.client.connection import reaching_temporal
from sluicegate.client.logbook import new_entry, record, sending
from sluicegate.client.pressure import BackPressure
from sluicegate.model.errors import BadInput, ConfigError, MovedOn, Unchanged
from sluicegate.model.filters import describes
from sluicegate.model.groups import batched
from sluicegate.model.records import TaskSummary
from sluicegate.store.changes import with_ids
from sluicegate.store.deployment import Deployment
from sluicegate.store.tasks import describe_task, read_summary

if TYPE_CHECKING:
    from sluicegate.client.actions.base import Actor, TaskAction

_AT_ONCE = 8
"""Tasks that are changed together. More would slow the tasks that are running."""


class Outcome(NamedTuple):
    """What an action did to one task."""

    id: str
    changed: bool
    message: str
    error: BadInput | None = None
    """Why the task was refused. One that has only moved on has none."""

    @classmethod
    def refused(cls, id: str, error: BadInput) -> Self:
        return cls(id, False, str(error), None if isinstance(error, Unchanged) else error)


class Target(NamedTuple):
    """A task that is about to be changed, as it has just been read."""

    run: WorkflowExecutionDescription
    task: TaskSummary
    confirmed: bool
    """It was confirmed in this state, so the change must not be made in another."""
    by_filter: bool


async def apply(
    actor: Actor, action: TaskAction, preview: Preview
) -> AsyncGenerator[Outcome, None]:
    """Yield an outcome for each task. One that cannot be changed holds up no other."""
    if preview.filters is not None:
        action.check_many(preview.counts)
    if not preview.tasks:
        return
    await action.prepare(actor)
    statuses = {task.id: task.status or "named" for task in preview.tasks}
    changed = Counter[str]()
    logged = preview.filters is not None or (len(statuses) > 1 and not action.logs_each)
    try:
        async with aclosing(action.change_all(actor, preview)) as outcomes:
            async for outcome in outcomes:
                changed[str(statuses[outcome.id])] += outcome.changed
                yield outcome
    finally:
        if logged and (changed := +changed):
            await _log(actor, action, preview.filters or {}, changed)


async def _log(
    actor: Actor, action: TaskAction, filters: Mapping[str, Any], changed: Counter[str]
) -> None:
    names = () if action.forgets else ("provider", "account", "tenant")
    before = ", ".join(f"{count:,} {status}" for status, count in changed.items())
    whose = {name: filters.get(name) for name in names}
    entry = new_entry(actor.name, action.name, before=before, after=action.describe(), **whose)
    await record(actor.client.deployment, with_ids([entry]))


async def apply_to_one(actor: Actor, action: TaskAction, preview: Preview) -> Outcome:
    """For a preview of one task. Raises if the action is refused."""
    [outcome] = [each async for each in apply(actor, action, preview)]
    if outcome.error:
        raise outcome.error
    return outcome


async def one_by_one(
    actor: Actor, action: TaskAction, preview: Preview
) -> AsyncGenerator[Outcome, None]:
    pressure = BackPressure(actor.client.deployment)
    for tasks in batched(preview.tasks, _AT_ONCE):
        group = (_attempt(actor, action, preview, task) for task in tasks)
        results = await asyncio.gather(*group, return_exceptions=True)
        outcomes = [result for result in results if isinstance(result, Outcome)]
        for outcome in outcomes:  # before any error, so that the caller hears of them
            yield outcome
        for result in results:
            if isinstance(result, BaseException):
                raise result
        for outcome in outcomes:
            if outcome.changed:
                await pressure.after(outcome.id)


async def _attempt(actor: Actor, action: TaskAction, preview: Preview, seen: Seen) -> Outcome:
    deployment, id = actor.client.deployment, seen.id
    try:
        with reaching_temporal():
            run = await describe_task(deployment, id)
            task = await read_summary(deployment, run)
            # The index may have been behind, so the filters are checked again.
            wanted = describes((preview.filters or {}) | {"status": [task.status]}, task)
            if not (wanted and await _is_as_seen(deployment, action, seen, run, task)):
                raise MovedOn(id, task.status)
        action.check(task)
        target = Target(run, task, seen.run_id is not None, preview.filters is not None)
        entry = new_entry(actor.name, action.name, task=id, after=action.describe())
        async with sending(deployment, with_ids([entry])):
            return Outcome(id, True, await action.change(actor, target))
    except ConfigError:  # It would be the same for every task.
        raise
    except BadInput as error:
        return Outcome.refused(id, error)


async def _is_as_seen(
    deployment: Deployment,
    action: TaskAction,
    seen: Seen,
    run: WorkflowExecutionDescription,
    task: TaskSummary,
) -> bool:
    if seen.status is None:
        return True
    if run.raw_description.workflow_extended_info.cancel_requested and not task.status.final:
        return False
    return await Seen(seen.id, run.run_id, task.status).is_among({seen.digest}, deployment, action)
