"""Filters of tasks, as they stand in a page's address."""

from typing import Annotated, cast

from fastapi import Depends, Request

from sluicegate.model.errors import BadInput
from sluicegate.model.filters import FILTERS, Filters, check_filters


def typed_filters(request: Request) -> dict[str, str]:
    """The filters that are filled in. A form sends its empty fields too."""
    typed = {}
    for name, definition in FILTERS.items():
        texts = [text.strip() for text in request.query_params.getlist(name) if text.strip()]
        if len(texts) > 1 and definition.kind != "status":
            raise BadInput(f"{name}: give it only once")
        if texts:
            typed[name] = ",".join(texts)
    return typed


Typed = Annotated[dict[str, str], Depends(typed_filters)]


def parse(typed: dict[str, str]) -> Filters:
    """Check the filters. Times stay as text, for the client to read in the file's time zone."""
    times = {name: text for name, text in typed.items() if FILTERS[name].kind == "time"}
    return cast(Filters, {**check_filters(typed, None, typed=True), **times})
