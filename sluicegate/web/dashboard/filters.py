"""Filters of tasks, as they stand in a page's address."""

from datetime import UTC, datetime
from typing import Annotated, cast

from fastapi import Depends, Request

from sluicegate.client.listing import Filters, ago
from sluicegate.model.errors import BadInput

NAMES = ("status", "id_prefix", "tenant", "provider", "handler", "account", "since", "until")


def _typed(request: Request) -> dict[str, str]:
    """A form sends its empty fields too."""
    values = {name: ",".join(request.query_params.getlist(name)).strip() for name in NAMES}
    return {name: value for name, value in values.items() if value}


Typed = Annotated[dict[str, str], Depends(_typed)]


def parse(typed: dict[str, str]) -> Filters:
    filters: dict[str, object] = dict(typed)
    for name, text in typed.items():
        if len(text) > 200 or not text.isprintable():
            raise BadInput(f"the filter {name} must be at most 200 printable characters")
        if name == "status":
            filters[name] = text.split(",")
        elif name in ("since", "until"):
            filters[name] = moment(text)
    return cast(Filters, filters)


def moment(text: str) -> datetime:
    """A duration lies in the past. A time without an offset is in UTC, as pages show them."""
    try:
        if "-" not in text:
            return ago(text)
        given = datetime.fromisoformat(text.removesuffix(" UTC"))
        return given.replace(tzinfo=given.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise BadInput(f'{text!r} is not a time; write "2h" or "2027-01-31 14:00"') from None
