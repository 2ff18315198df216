"""What an action is: its arguments, who may call it, the statuses that it takes, and the change."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from sluicegate.client.actions.applying import Outcome, Target, one_by_one
from sluicegate.client.actions.preview import Preview
from sluicegate.model.errors import BadInput, describe_invalid
from sluicegate.model.records import Status, TaskSummary
from sluicegate.model.reports import Change

if TYPE_CHECKING:
    from sluicegate.client.client import Client


Role = Literal["operator", "reader", "tenant"]


@dataclass(frozen=True)
class Actor:
    """Who carries an action out, and through which client."""

    client: Client
    name: str
    """For the log of changes."""
    is_tenant: bool = False


class Action(BaseModel):
    """Its fields are its arguments, and its docstring and theirs are what users read."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )

    name: ClassVar[str]
    roles: ClassVar[tuple[Role, ...]] = ("operator",)
    """Who may call it over HTTP."""

    @classmethod
    def parse(cls, arguments: Mapping[str, Any], *, typed: bool = False) -> Self:
        """With `typed`, the arguments are text that a person gave to a command or a form."""
        try:
            return cls.model_validate(arguments, context={"typed": typed})
        except ValidationError as error:
            raise BadInput(describe_invalid(error)) from None


class Control(Action):
    """An action on a provider or a limit."""

    path: ClassVar[str]
    """Its route in the API. A name in braces is one of its arguments."""

    async def apply(self, actor: Actor) -> list[Change]:
        """Make the change, and return its entries in the log."""
        raise NotImplementedError


class Argument(NamedTuple):
    """An argument as a command's option or a form's field."""

    name: str
    help: str
    is_flag: bool


class TaskAction(Action):
    """An action on tasks, by id or by filter."""

    done: ClassVar[str]
    """It completes "the task was"."""
    takes: ClassVar[tuple[Status, ...]]
    usual: ClassVar[tuple[Status, ...]] = ()
    """What a filter takes if it names no status. With none, the action takes no filter."""
    warning: ClassVar[str] = ""
    """What a person should know before confirming."""
    buys: ClassVar[bool] = False
    """Each task may then be paid for, so a preview has the price."""
    follows_changes: ClassVar[bool] = False
    """A waiting task that was changed since its preview, as by a fallback, is still meant."""
    forgets: ClassVar[bool] = False
    """The tasks are gone afterwards, so the log of changes must not name their owners."""
    logs_each: ClassVar[bool] = False
    """Each task that is named gets an entry in the log. Otherwise only a change of many has one."""
    single: ClassVar[tuple[str, ...]] = ()
    """The arguments that can only be given for one task."""

    @classmethod
    def arguments(cls) -> list[Argument]:
        """Those that a person can give. A field that is not `repr` is for programs only."""
        fields = cls.model_fields.items()
        return [Argument(n, f.description or "", f.annotation is bool) for n, f in fields if f.repr]

    @classmethod
    def statuses(cls, named: Sequence[Status]) -> list[Status]:
        """The statuses to filter by. Raises if the action cannot take one of those `named`."""
        if not cls.usual:
            raise BadInput(f"tasks are {cls.done} one at a time, by id")
        for status in named:
            if status not in cls.takes:
                raise BadInput(f"a {status} task cannot be {cls.done}")
        return list(named or cls.usual)

    def check_many(self, statuses: Collection[Status]) -> None:
        """Raises unless these arguments may be applied to several tasks, with these statuses."""
        for name in self.single:
            if getattr(self, name) is not None:
                raise BadInput(f"a {name.replace('_', ' ')} needs the id of one task")

    def check(self, task: TaskSummary) -> None:
        """Raises unless the action takes the task."""
        if task.status not in self.takes:
            raise BadInput(f"task {task.id!r} is {task.status}, so it cannot be {self.done}")

    def describe(self) -> str:
        """What the tasks become, for the log of changes."""
        return self.done

    def caution(self) -> str:
        """The warning, once the arguments are known."""
        return self.warning

    async def prepare(self, actor: Actor) -> None:
        """Called once, before any task is changed."""

    async def change(self, actor: Actor, target: Target) -> str:
        """Change one task, and say what was done. Raises `Unchanged` if nothing had to be."""
        raise NotImplementedError

    def change_all(self, actor: Actor, preview: Preview) -> AsyncGenerator[Outcome, None]:
        """For an action that is cheaper in batches to replace."""
        return one_by_one(actor, self, preview)
