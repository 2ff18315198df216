"""The actions on tasks."""

import time
from collections.abc import AsyncGenerator, Collection
from typing import Annotated, Any, Self

from pydantic import Field, StrictBool, model_validator

from sluicegate import handlers
from sluicegate.client import erasing, resolving, restarting, steering
from sluicegate.client.actions.applying import Outcome, Target
from sluicegate.client.actions.arguments import Priority
from sluicegate.client.actions.base import Actor, TaskAction
from sluicegate.client.actions.preview import Preview
from sluicegate.client.connection import awaiting_worker, require_worker
from sluicegate.client.logbook import NOT_CONFIRMED, new_entry, record
from sluicegate.model.errors import (
    BadInput,
    MayPayTwice,
    Unavailable,
    Unchanged,
    Unconfirmed,
    unknown_name,
)
from sluicegate.model.records import LONGEST_JOB_ID, Name, Status, TaskSummary
from sluicegate.model.units import counted
from sluicegate.store.changes import with_ids
from sluicegate.store.changing import change_task
from sluicegate.store.shapes import Change
from sluicegate.store.tasks import read_life, read_request

_WAITING = (Status.PENDING_SUBMIT,)
_ENDED = tuple(status for status in Status if status.final)
_UNFINISHED = tuple(status for status in Status if not status.final)


class Resolve(TaskAction):
    """Settle a `SUBMIT_UNKNOWN` with what the provider's own records show."""

    name, done = "resolve", "resolved"
    takes = usual = (Status.SUBMIT_UNKNOWN,)
    warning = "If a task that is declared to have no job does have one, a retry pays twice."
    logs_each = True
    single = ("job_id",)

    job_id: Annotated[str, Field(max_length=LONGEST_JOB_ID)] | None = None
    """The job that the submit created. It is polled first, and then tracked."""
    no_job: StrictBool = False
    """The submit created no job. The task fails, its slot is freed, and it can be retried."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_no_job(cls, given: Any) -> Any:
        is_null = isinstance(given, dict) and given.get("job_id", "") is None
        return {"no_job": True} | given if is_null else given

    @model_validator(mode="after")
    def _one_answer(self) -> Self:
        if self.no_job == bool(self.job_id) or self.job_id == "":
            raise BadInput(
                "give either the id of the job (--job-id), or say that there is none (--no-job)"
            )
        return self

    def check(self, task: TaskSummary) -> None:
        """By id it also corrects an earlier resolve, whatever the task's status is by now."""

    def describe(self) -> str:
        return f"job {self.job_id[:200]}" if self.job_id else "no job"

    async def change(self, actor: Actor, target: Target) -> str:
        # A change by filter has one entry in the log for all its tasks.
        task, by = target.task, None if target.by_filter else actor.name
        if not await resolving.resolve(actor.client.deployment, target.run, self.job_id, by=by):
            raise Unchanged(f"{task.id} was resolved so already")
        if self.job_id:
            return f"{task.id} now tracks job {self.job_id}"
        return f"{task.id} has failed with no job, and its slot is free; a retry runs it again"


class Retry(TaskAction):
    """Run an unsuccessful task again. It buys a job only if its last has failed for good."""

    name, done = "retry", "retried"
    roles = ("operator", "tenant")
    takes = (Status.FAILED, Status.CANCELED, Status.TRACKING_TIMED_OUT, Status.SUBMIT_UNKNOWN)
    usual = (Status.FAILED,)
    warning = "A task asks about its old job first, and buys another if that has failed for good."
    buys = True

    may_pay_twice: StrictBool = False
    """Also replace a job that was lost, gave no result, or may or may not exist."""

    def check_many(self, statuses: Collection[Status]) -> None:
        if Status.SUBMIT_UNKNOWN in statuses and not self.may_pay_twice:
            raise MayPayTwice(
                "SUBMIT_UNKNOWN tasks may have jobs; resolve them, or retry with --may-pay-twice"
            )

    def caution(self) -> str:
        return "Each may be paid for twice." if self.may_pay_twice else self.warning

    async def change(self, actor: Actor, target: Target) -> str:
        deployment = actor.client.deployment
        await restarting.retry(deployment, target.run, may_pay_twice=self.may_pay_twice)
        return f"Retried {target.task.id}"


class ChangeTask(TaskAction):
    """Give a waiting task another priority, account or handler. It keeps its id and its age."""

    name, done = "change", "changed"
    takes = usual = _WAITING
    warning = "A changed task keeps its id and its age."

    priority: Priority | None = None
    """The new priority. A higher one goes first."""
    account: Name | None = None
    """The new account."""
    handler: Name | None = None
    """The new handler."""
    now: StrictBool = False
    """End the delay of a task that is not due yet, so that it joins the line."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if not self.describe():
            raise BadInput("give a new priority, account or handler, or start it now")
        return self

    def describe(self) -> str:
        new = [f"{name} {value}" for name, value in self if name != "now" and value is not None]
        return ", ".join(new + ["no delay"] * self.now)

    async def prepare(self, actor: Actor) -> None:
        """An update that waits for a worker cannot be taken back, so none is sent without one."""
        await require_worker(actor.client.deployment)

    async def change(self, actor: Actor, target: Target) -> str:
        client, deployment, task = actor.client, actor.client.deployment, target.task
        new = old = await read_request(deployment, task.id)
        began = (await read_life(deployment, target.run)).created_at
        # A new priority needs no catalog, so it works while a handler fails to import.
        if self.handler or self.account:
            new = handlers.moved(client.catalog, old, began, self.handler, self.account)
        if self.priority is not None:
            new = new.model_copy(update={"priority": self.priority})
        change = Change.between(old, new)
        words = [
            f"{name} {_or_none(getattr(old, name))} → {_or_none(value)}"
            for name, value in change.fields.items()
        ]
        if self.now and (due := old.again(began).at) and due.timestamp() > time.time():
            # With no delay at all, it would go ahead of the tasks that have been due for longer.
            change.fields |= {"at": None, "delay": max(0, time.time() - began.timestamp())}
            words.append("due now")
        if not change.fields:
            raise Unchanged(f"{task.id} had {self.describe()} already")
        async with awaiting_worker(deployment):
            if not await change_task(deployment, task.id, change):
                raise BadInput(f"task {task.id!r} has a job or has moved on, so it was not changed")
        return f"{task.id}: {', '.join(words)}"


class _Steering(TaskAction):
    """An action that a task which has ended has no need of."""

    roles = ("operator", "tenant")

    def check(self, task: TaskSummary) -> None:
        if task.status.final:
            raise Unchanged(f"{task.id} had ended already")


class PauseTask(_Steering):
    """Hold a task before its submit. One that is past that goes on."""

    name, done = "pause", "paused"
    takes = _WAITING
    warning = "It keeps its place in line, and is not sent until it is resumed."

    async def change(self, actor: Actor, target: Target) -> str:
        await steering.pause(actor.client.deployment, target.task.id, by_tenant=actor.is_tenant)
        return f"Paused {target.task.id}, unless it had been sent"


class ResumeTask(_Steering):
    """Let a paused task go on. A tenant ends only the pauses that it made."""

    name, done = "resume", "resumed"
    takes = _WAITING
    warning = "If it is paused, it goes back to its place in line."

    async def change(self, actor: Actor, target: Target) -> str:
        await steering.resume(actor.client.deployment, target.task.id, by_tenant=actor.is_tenant)
        return f"Resumed {target.task.id}, if it was paused"


class Cancel(_Steering):
    """Ask a task to end."""

    name, done = "cancel", "canceled"
    takes, usual = _UNFINISHED, _WAITING
    follows_changes = True
    warning = "A waiting task ends unsent. A job that runs is canceled, if its provider allows."
    single = ("only",)

    only: Annotated[list[Status] | None, Field(repr=False)] = None
    """Leave the task alone unless it has one of these statuses."""

    async def change(self, actor: Actor, target: Target) -> str:
        task, only = target.task, self.takes if self.only is None else self.only
        if target.confirmed:
            only = [task.status]
        if not await steering.cancel(
            actor.client.deployment, target.run, task, only, by_tenant=actor.is_tenant
        ):
            raise Unchanged(f"{task.id} has moved on, and was not canceled")
        return f"Canceled {task.id}"


class Erase(TaskAction):
    """Delete an ended task for good, which takes some seconds. Its id can then buy a new job."""

    name, done = "erase", "erased"
    roles = ("operator", "tenant")
    takes = usual = _ENDED
    forgets = True
    warning = (
        "This cannot be undone. Budgets still count what was spent, "
        "and submitting an erased id again buys a new job."
    )

    async def change_all(self, actor: Actor, preview: Preview) -> AsyncGenerator[Outcome, None]:
        deployment, deleting = actor.client.deployment, set[str]()
        runs = {task.id: task.run_id for task in preview.tasks}
        try:
            async for id, refusal in erasing.erase(deployment, runs, deleting):
                yield Outcome.refused(id, refusal) if refusal else Outcome(id, True, f"Erased {id}")
        except Unavailable as error:
            if not deleting:
                raise
            more = counted(len(deleting), "more task")
            raise Unconfirmed(
                f"{error}; {more} may be erased or half erased, so repeat this"
            ) from error
        finally:
            if deleting:
                before, after = counted(len(deleting), "task"), f"{self.done} {NOT_CONFIRMED}"
                entry = new_entry(actor.name, self.name, before=before, after=after)
                await record(deployment, with_ids([entry]))


TASK_ACTIONS: dict[str, type[TaskAction]] = {
    action.name: action
    for action in (Resolve, Retry, ChangeTask, PauseTask, ResumeTask, Cancel, Erase)
}


def task_action(name: str) -> type[TaskAction]:
    if name not in TASK_ACTIONS:
        raise BadInput(unknown_name("action", name[:40], TASK_ACTIONS))
    return TASK_ACTIONS[name]


def _or_none(value: object) -> object:
    return "none" if value is None else value
