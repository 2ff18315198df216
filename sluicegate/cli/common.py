"""What all commands share: running, options, questions and safe printing."""

import asyncio
import functools
import gc
import inspect
import json
import logging
import re
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ParamSpec

import typer
from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from rich.console import Console, RenderableType
from rich.segment import Segments
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import RPCError

from sluicegate.client.connection import describe_failure
from sluicegate.model.errors import BadInput, SluicegateError
from sluicegate.model.garbage import rare_collections

P = ParamSpec("P")

# Reports go to `out`; questions, progress and errors to `err`. Neither interprets its text.
out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def command(function: Callable[P, Coroutine[Any, Any, int | None]]) -> Callable[P, None]:
    """Make a typer command of an async function that returns its exit status (None is 0).

    Ctrl-C and SIGTERM cancel the function.
    """

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        _prepare_process()
        try:
            _require_text(kwargs.values())
            with rare_collections():
                status = asyncio.run(function(*args, **kwargs))
        except (SluicegateError, RPCError) as error:
            status = complain(error)
        raise typer.Exit(status or 0)

    return run


@functools.cache
def _prepare_process() -> None:
    gc.freeze()  # What has been imported stays, so collections need not walk it.
    gc.enable()
    # The SDK's core would log to standard output, in the middle of reports.
    Runtime.set_default(
        Runtime(telemetry=TelemetryConfig(logging=None)), error_if_already_set=False
    )


def set_parameters(function: Any, parameters: Sequence[inspect.Parameter]) -> None:
    """Have typer take these for a wrapper's parameters, in place of those of what it wraps."""
    function.__signature__ = inspect.Signature(parameters)
    function.__annotations__ = {each.name: each.annotation for each in parameters}


def on_stop(action: Callable[[], object]) -> None:
    """From now on, Ctrl-C and SIGTERM call this. asyncio's own way to do so fails on Windows."""
    loop = asyncio.get_running_loop()

    def handle(*_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(action)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)


def _require_text(arguments: Iterable[object]) -> None:
    for argument in arguments:
        if isinstance(argument, list):
            _require_text(argument)
        # Python puts a surrogate in place of each byte that it could not decode.
        elif isinstance(argument, str) and re.search("[\ud800-\udfff]", argument):
            raise BadInput(f"the argument {argument[:100]!r} is not UTF-8")


def complain(error: SluicegateError | RPCError) -> int:
    """Print an error and return the exit status that it calls for."""
    message = describe_failure(error) if isinstance(error, RPCError) else str(error)
    note(f"error: {message}", style="red")
    return 2 if isinstance(error, BadInput) else 1


def safe(value: object) -> str:
    """Spell out control characters, so that users' text cannot drive a terminal or add a line."""
    if (text := str(value)).isprintable():
        return text
    controls = "".join(char for char in set(text) if not char.isprintable())
    return re.sub(f"[{controls}]", lambda control: ascii(control[0])[1:-1], text)


def say(line: str, style: str | None = None) -> None:
    """Print one line of a report."""
    if style:
        out.print(safe(line), style=style, soft_wrap=True)
    else:  # rich would measure every character, and would write across a progress bar.
        print(safe(line), flush=True)


def show(report: RenderableType) -> None:
    """Print tables without folding their cells, so that an id can be copied or searched for."""
    out.print(Segments(out.render(report, out.options.update_width(10_000))), crop=False)


def note(line: str, style: str | None = None) -> None:
    """Print one line that is not part of the report."""
    err.print(safe(line), style=style, soft_wrap=True)


def print_json(value: BaseModel | Mapping[str, Any]) -> None:
    print(json.dumps(to_jsonable_python(value)), flush=True)


def report(sentence: str, facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(facts)
    else:
        say(sentence)


def confirm(question: str, *, yes: bool) -> None:
    """Return if the user agrees, or has agreed with --yes. Otherwise end the command."""
    if yes:
        return
    err.print(f"{safe(question)} [y/N] ", end="", soft_wrap=True)
    answer = read_answer()
    if not answer:
        err.print()
        raise BadInput("nobody answered, so nothing was changed; pass --yes to go ahead")
    if answer.strip().lower() not in ("y", "yes"):
        note("Nothing was changed.")
        raise typer.Exit(1)


def read_answer() -> str:
    with interruptible():
        return sys.stdin.readline()


@contextmanager
def interruptible() -> Iterator[None]:
    """Around blocking work. asyncio's own handler would put off Ctrl-C until that has ended."""
    if threading.current_thread() is not threading.main_thread():  # Only that one gets signals.
        yield
        return
    deferring = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, deferring)


class _SafeFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return safe(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        # Only a traceback still has line breaks here.
        return "\n".join(map(safe, super().format(record).split("\n")))


def log_to_stderr(level: str) -> None:
    """Log from `level` up, but of other libraries nothing less than a warning."""
    least = logging.getLevelNamesMapping()[level.upper()]
    handler = logging.StreamHandler()
    handler.setFormatter(_SafeFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    # Routine here: a poll outlives its cancelled task, or a delivery its admission's run.
    handler.addFilter(lambda record: "Activity not found on completion" not in record.getMessage())
    warnings.filterwarnings("ignore", "Cannot find activity to cancel")  # one that has just ended
    logging.basicConfig(handlers=[handler], level=max(least, logging.WARNING))
    logging.getLogger("sluicegate").setLevel(least)
