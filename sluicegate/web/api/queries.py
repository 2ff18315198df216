"""Filters of tasks and of usage, as a request gives them."""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import Annotated

from pydantic import BeforeValidator, Field

from sluicegate.client.listing import LARGEST_PAGE
from sluicegate.model.errors import BadInput
from sluicegate.model.records import Name, Status
from sluicegate.model.reports import UsageKey
from sluicegate.model.units import parse_duration
from sluicegate.web.api.shapes import Given, _time


def _moment(value: object) -> datetime | timedelta:
    with suppress(BadInput):
        return timedelta(seconds=parse_duration(value))
    try:
        return _time(value)
    except BadInput as error:
        raise BadInput(f'for how long ago, write a duration such as "2h"; or {error}') from None


def _printable(text: object) -> object:
    if isinstance(text, str) and not text.isprintable():
        raise BadInput("must be printable text")
    return text


Moment = Annotated[
    datetime | timedelta, BeforeValidator(_moment, json_schema_input_type=str | float)
]


class Filter(Given):
    """Which tasks. What is left out matches all."""

    status: list[Status] = []
    tenant: Name | None = None
    provider: Name | None = None
    handler: Name | None = None
    account: Name | None = None
    id_prefix: Annotated[str, Field(max_length=200), BeforeValidator(_printable)] | None = None
    since: Moment | None = None
    """Created at or after this time, or within this long."""
    until: Moment | None = None
    """Created before this time, or longer ago than this."""


class PageQuery(Filter):
    limit: Annotated[int, Field(ge=1, le=LARGEST_PAGE)] = 100
    cursor: str | None = None
    """The `next_cursor` of the page before."""


class UsageQuery(Given):
    by: list[UsageKey] = []
    since: Moment | None = None
    """30 days unless given."""
    until: Moment | None = None
    tenant: Name | None = None
    provider: Name | None = None
    handler: Name | None = None
