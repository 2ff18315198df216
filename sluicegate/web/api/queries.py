"""Filters of tasks and of usage, as a request gives them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field

from sluicegate.client.listing import LARGEST_PAGE
from sluicegate.model.errors import BadInput
from sluicegate.model.filters import FILTERS, USAGE_FILTERS, Definition
from sluicegate.model.records import Status
from sluicegate.model.reports import UsageKey
from sluicegate.web.api.shapes import Given, derived


def _field(definition: Definition, description: str) -> Any:
    def check(value: object) -> object:
        """A time stays as it was given, for the client to read in the file's time zone."""
        try:
            checked = None if value is None else definition.check(value, None)
        except BadInput as error:
            if definition.kind == "time" and " " in str(value):
                raise BadInput(f"{error}; in a URL, + is %2B") from None
            raise
        return value if definition.kind == "time" else checked

    if definition.kind == "status":
        kind: Any = list[Status] | None
    else:
        kind = str | float | None if definition.kind == "time" else str | None
    return Annotated[kind, BeforeValidator(check)], Field(None, description=description)


def _model(descriptions: Mapping[str, str]) -> type[Given]:
    fields = {name: _field(FILTERS[name], text) for name, text in descriptions.items()}
    return derived("Filters", **fields)


if TYPE_CHECKING:  # mypy takes no base class that is made at run time
    _OfTasks = Given
    _OfUsage = Given
else:
    _OfTasks = _model({name: definition.help for name, definition in FILTERS.items()})
    _OfUsage = _model(USAGE_FILTERS)


class Filter(_OfTasks):
    """Which tasks. What is left out matches all."""


class PageQuery(Filter):
    limit: Annotated[int, Field(ge=1, le=LARGEST_PAGE)] = 100
    cursor: Annotated[str | None, Field(description="The `next_cursor` of the page before.")] = None


class UsageQuery(_OfUsage):
    by: Annotated[list[UsageKey], Field(max_length=20)] = []
