"""Requests and replies that are not the client's own models. Their fields are its arguments."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, PlainValidator, create_model
from pydantic_core import CoreSchema

from sluicegate.client.actions.arguments import Priority
from sluicegate.model.records import TaskFields
from sluicegate.model.times import parse_time


def _time(value: object) -> object:
    """Once checked, a time stays as text, for the client to read in the file's time zone."""
    parse_time(value, None)
    return value


Time = Annotated[datetime, PlainValidator(_time, json_schema_input_type=datetime)]


def _without_defaults(schema: dict[str, Any]) -> None:
    """Generators of types take a field with a default to be always present."""
    for field in schema["properties"].values():
        field.pop("default", None)


def _fail_fast(schema: object) -> None:
    """Stop each list and table at its first faulty item. Wording thousands takes seconds."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for key in ("schema", "items_schema", "values_schema"):
            _fail_fast(schema.get(key))
        for field in schema.get("fields", {}).values():
            _fail_fast(field)


class Given(BaseModel):
    """A misspelt key is an error, since a filter without it would match more."""

    model_config = ConfigDict(
        extra="forbid", json_schema_extra=_without_defaults, use_attribute_docstrings=True
    )

    @classmethod
    def __get_pydantic_core_schema__(
        cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /
    ) -> CoreSchema:
        _fail_fast(handler.resolve_ref_schema(schema := handler(source)))
        return schema

    def arguments(self, *without: str) -> dict[str, Any]:
        return {name: value for name, value in self if name not in without}


def derived(name: str, /, **fields: Any) -> type[Given]:
    """It has no source, and pydantic would search long for the docstrings there."""
    config = {"use_attribute_docstrings": False}
    return create_model(name, __base__=Given, __cls_kwargs__=config, **fields)


class NewTask(TaskFields, Given):
    """A handler's key, its parameters, and the options of `submit`."""

    priority: Priority = 0
    at: Time | None = None


class Counted(BaseModel):
    count: int
