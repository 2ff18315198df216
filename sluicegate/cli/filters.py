"""The options that pick tasks, for every command that takes them."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Annotated, Any, TypeVar

import typer

from sluicegate.cli.arguments import naming
from sluicegate.cli.common import set_parameters
from sluicegate.model.config import Config
from sluicegate.model.errors import BadInput
from sluicegate.model.filters import FILTERS

T = TypeVar("T")


def with_filters(function: Callable[..., Awaitable[T]]) -> Callable[..., Coroutine[Any, Any, T]]:
    """Put the options in place of the parameter `filters`, which gets them checked.

    Where the command has an option of its own by a filter's name, the filter is `--from-NAME`.
    """
    own = inspect.signature(function).parameters
    options = {name: f"from_{name}" if name in own else name for name in FILTERS}

    @functools.wraps(function)
    async def run(**arguments: Any) -> T:
        filters = {}
        for name, option in options.items():
            if texts := arguments.pop(option):
                is_time = FILTERS[name].kind == "time"
                timezone = Config.load(arguments.get("config")).timezone if is_time else None
                with naming(_flag(option)):
                    filters[name] = _check(name, texts, timezone)
        return await function(filters=filters, **arguments)

    parameters = [each for each in own.values() if each.name != "filters"]
    parameters += [_parameter(option, name) for name, option in options.items()]
    set_parameters(run, parameters)
    return run


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _parameter(option: str, name: str) -> inspect.Parameter:
    """Every option is a list, since typer would keep only the last of a repeated one."""
    definition = FILTERS[name]
    metavar = "CODE" if name == "error" else definition.kind.upper()
    about = typer.Option(
        _flag(option), metavar=metavar, help=definition.help, rich_help_panel="Filters"
    )
    annotation = Annotated[list[str] | None, about]
    return inspect.Parameter(
        option, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _check(name: str, texts: list[str], timezone: str | None) -> object:
    if len(texts) > 1 and FILTERS[name].kind != "status":
        raise BadInput("give it only once")
    return FILTERS[name].check(",".join(texts), timezone, typed=True)
