"""Turning what was typed into values, before anything is connected."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from pydantic_core import from_json

from sluicegate.model.errors import BadInput
from sluicegate.model.params import MAX_BYTES
from sluicegate.model.units import parse_duration

TaskArgument = Annotated[str, typer.Argument(metavar="ID", help="The task's id.")]


def given(**options: Any) -> dict[str, Any]:
    """Keep the options that the user gave."""
    return {name: value for name, value in options.items() if value is not None}


@contextmanager
def naming(option: str) -> Iterator[None]:
    """Put an option's name before any complaint about its value."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{option}: {error}") from None


def typed_duration(option: str, text: str) -> float:
    with naming(option):
        return parse_duration(text, typed=True)


def parse_json(name: str, text: str) -> Any:
    """Read JSON from an argument, or from standard input if the argument is "-"."""
    source = sys.stdin.buffer.read(MAX_BYTES + 1) if text == "-" else text.encode()
    if len(source) > MAX_BYTES:
        raise BadInput(f"{name}: over {MAX_BYTES // 1024} KiB; upload the data and pass its URL")
    try:
        return from_json(source, allow_inf_nan=False)
    except ValueError as error:
        raise BadInput(f"{name}: not valid JSON: {error}") from None
