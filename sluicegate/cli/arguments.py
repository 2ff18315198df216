"""Turning what was typed into values, before anything is connected."""

import sys
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer
from pydantic_core import from_json

from sluicegate.model.errors import BadInput, unknown_name
from sluicegate.model.params import MAX_BYTES
from sluicegate.model.records import Status
from sluicegate.model.units import parse_duration


def _filter(name: str, help: str) -> Any:
    return typer.Option(f"--{name}", metavar=name.upper(), help=help, rich_help_panel="Filters")


TaskArgument = Annotated[str, typer.Argument(metavar="ID", help="The task's id.")]
MayPayTwiceFlag = Annotated[
    bool,
    typer.Option(
        "--may-pay-twice",
        help="Also replace a job that was lost, gave no result, or may or may not exist.",
    ),
]
StatusFilter = Annotated[
    list[str] | None, _filter("status", "Such as FAILED. Repeat it, or separate with commas.")
]
TenantFilter = Annotated[str | None, _filter("tenant", "Tasks of this tenant.")]
ProviderFilter = Annotated[str | None, _filter("provider", "Tasks at this provider.")]
HandlerFilter = Annotated[str | None, _filter("handler", "Tasks of this handler.")]
SinceFilter = Annotated[
    str | None, _filter("since", "Tasks created in the last 2h, or since an ISO 8601 time.")
]


def given(**options: Any) -> dict[str, Any]:
    """Keep the options that the user gave."""
    return {name: value for name, value in options.items() if value is not None}


def parse_filters(
    status: list[str] | None,
    tenant: str | None,
    provider: str | None,
    handler: str | None,
    since: str | None,
) -> dict[str, Any]:
    """Return the filters as the client takes them."""
    for name, value in {"tenant": tenant, "provider": provider, "handler": handler}.items():
        # An unset shell variable must not widen a change to every task.
        if value == "":
            raise BadInput(f"--{name} is empty")
    return given(
        status=[_parse_status(name) for name in ",".join(status).split(",")] if status else None,
        tenant=tenant,
        provider=provider,
        handler=handler,
        since=None if since is None else _parse_since(since),
    )


def _parse_status(name: str) -> Status:
    name = name.strip().upper()
    if name not in Status.__members__:
        raise BadInput(unknown_name("status", name, Status.__members__))
    return Status(name)


def _parse_since(text: str) -> datetime:
    if "-" in text:
        return parse_time("--since", text)
    return datetime.now(UTC) - timedelta(seconds=parse_duration(text))


def parse_time(option: str, text: str) -> datetime:
    """Read an ISO 8601 time. Without a zone, it is local time."""
    try:
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        raise BadInput(f"{option}: {text!r} is not a time; write 2030-01-31T09:00Z") from None


def parse_json(name: str, text: str) -> Any:
    """Read JSON from an argument, or from standard input if the argument is "-"."""
    source = sys.stdin.buffer.read(MAX_BYTES + 1) if text == "-" else text.encode()
    if len(source) > MAX_BYTES:
        raise BadInput(f"{name}: over {MAX_BYTES // 1024} KiB; upload the data and pass its URL")
    try:
        return from_json(source, allow_inf_nan=False)
    except ValueError as error:
        raise BadInput(f"{name}: not valid JSON: {error}") from None
