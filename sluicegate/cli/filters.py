"""The options that pick tasks, for every command that takes them."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from datetime import datetime
from typing import Annotated, Any, TypeVar

import typer

from sluicegate.cli.arguments import parse_time
from sluicegate.cli.common import set_parameters
from sluicegate.client.listing import ago, statuses
from sluicegate.model.errors import BadInput

T = TypeVar("T")

_HELP = {
    "status": "Such as FAILED. Repeat it, or separate with commas.",
    "tenant": "Tasks of this tenant.",
    "provider": "Tasks at this provider.",
    "handler": "Tasks of this handler.",
    "account": "Tasks of this account.",
    "since": "Tasks created in the last 2h, or since an ISO 8601 time.",
    "until": "Tasks created more than 2h ago, or before an ISO 8601 time.",
}


def with_filters(function: Callable[..., Awaitable[T]]) -> Callable[..., Coroutine[Any, Any, T]]:
    """Put the options in place of the parameter `filters`, which gets them parsed.

    Where the command has an option of its own by a filter's name, the filter is `--from-NAME`.
    """
    own = inspect.signature(function).parameters
    options = {f"from_{name}" if name in own else name: name for name in _HELP}

    @functools.wraps(function)
    async def run(**arguments: Any) -> T:
        typed = {name: arguments.pop(option) for option, name in options.items()}
        filters = {name: _parse(name, value) for name, value in typed.items() if value is not None}
        return await function(filters=filters, **arguments)

    parameters = [each for each in own.values() if each.name != "filters"]
    parameters += [_option(option, name) for option, name in options.items()]
    set_parameters(run, parameters)
    return run


def _option(option: str, name: str) -> inspect.Parameter:
    flag = "--" + option.replace("_", "-")
    about = typer.Option(flag, metavar=name.upper(), help=_HELP[name], rich_help_panel="Filters")
    kind = list[str] | None if name == "status" else str | None
    return inspect.Parameter(
        option, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, about]
    )


def _parse(name: str, value: Any) -> object:
    if name == "status":
        return statuses({"status": map(str.strip, ",".join(value).upper().split(","))})
    if value == "":  # An unset shell variable must not widen a change to every task.
        raise BadInput(f"--{name} is empty")
    return parse_moment(f"--{name}", value) if name in ("since", "until") else value


def parse_moment(option: str, text: str) -> datetime:
    """Read an ISO 8601 time, or a duration that lies in the past."""
    if "-" in text:
        return parse_time(option, text)
    return ago(text)
