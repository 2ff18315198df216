"""What Sluicegate raises. Every message names the cause and is fit to show to a user."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Any, Protocol

_MOST_CHOICES = 20


class SluicegateError(Exception):
    """The base of every error below."""

    done: Sequence[Any] = ()
    """What a `*_many` method of the blocking client had done before this, as it would return it."""


class BadInput(SluicegateError, ValueError):
    """The caller asked for something that cannot be done. Nothing was changed."""


class ConfigError(BadInput):
    """The configuration, or the environment that it refers to, is wrong."""


class InvalidTask(BadInput):
    """The task cannot be run as described."""


class InvalidInput(InvalidTask):
    """The fault is in the task's own parameters or options.

    The message says nothing of providers, accounts or limits, so a tenant may be shown it.
    """


class WorkersDiffer(InvalidTask):
    """The workers cannot run a command's tasks as the command's own file describes them."""


class TaskConflict(BadInput):
    """The id belongs to a task with another handler, tenant or parameters."""


class MayPayTwice(BadInput):
    """Running the task again might buy a second job, and the caller has not allowed that."""


class TaskNotFound(BadInput):
    """No task has this id, or Temporal's retention has removed it."""


class Unchanged(BadInput):
    """An action has left a task as it was, and nobody made a mistake."""


class MovedOn(Unchanged):
    """The task is no longer in the state in which it was to be changed."""

    def __init__(self, id: str, status: str) -> None:
        super().__init__(f"task {id!r} has moved on, and is {status} by now")


class Unavailable(SluicegateError):
    """Temporal cannot be reached or started, or no worker answers."""


class StorageError(Unavailable):
    """The folder or the bucket that `storage` names cannot be used just now."""


class Unconfirmed(Unavailable):
    """An order was sent and got no answer. It may still be carried out."""


class UnconfirmedSubmit(Unconfirmed):
    """A task may have been created under an id that its caller has not chosen."""

    doubt: str
    """The part of the message that names the id, which a tenant may be shown."""


class WaitTimeout(SluicegateError, TimeoutError):
    """The task did not end in the time that `wait` was given. It goes on."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """Word the complaint about a name: with the one it may be a typo of, or with the choices."""
    choices = sorted(known)
    if nearest := get_close_matches(name, choices, n=1):
        hint = f"the nearest known {kind} is {nearest[0]!r}"
    elif choices:
        more = f" and {len(choices) - _MOST_CHOICES:,} more" * (len(choices) > _MOST_CHOICES)
        hint = f"the choices are {', '.join(map(repr, choices[:_MOST_CHOICES]))}{more}"
    else:
        hint = "none is configured"
    return f"unknown {kind} {name!r}; {hint}"


class Invalid(Protocol):
    """Pydantic's `ValidationError`, or FastAPI's."""

    def errors(self) -> Sequence[Any]: ...


def describe_invalid(error: Invalid, *prefix: str) -> str:
    """List the faulty fields without their values, which may be secret or huge."""
    problems = []
    for problem in error.errors()[:5]:
        path = ".".join(map(str, (*prefix, *problem["loc"])))
        unknown = problem["type"] == "extra_forbidden"
        message = "unknown key" if unknown else problem["msg"].removeprefix("Value error, ")
        problems.append(f"{path}: {message}" if path else message)
    return "; ".join(problems)
