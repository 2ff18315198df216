"""The form that a model's answer must have: a handler's `output`, and the check against it."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic_core import from_json

from sluicegate.handlers.schemas import Schema, check_references, schema_of_table
from sluicegate.model.errors import describe_invalid

_WRAPPED = re.compile(r"(?:<think>.*?</think>\s*)?(?:```(?:json)?(.*)```|(.*))", re.DOTALL)
"""A server that enforces no format lets a model think aloud first, and put its JSON in a fence."""
_IMPORTED = re.compile(r"[\w.]+:[\w.]+")


def json_in(text: str) -> Any:
    """Return the JSON that an answer consists of. Raises ValueError."""
    match = _WRAPPED.fullmatch(text.strip())
    assert match
    try:
        return from_json(match[1] or match[2] or "", allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise ValueError(f"it is not JSON ({error})") from None


class Output(ABC):
    schema: Schema

    @abstractmethod
    def checked(self, data: Any) -> Any:
        """Return an answer's JSON as the result keeps it. Raises ValueError if it does not fit."""


class BySchema(Output):
    def __init__(self, schema: Schema) -> None:
        # It is slow to import, and most deployments never need it.
        from jsonschema import Draft202012Validator, SchemaError, validators

        kind = validators.validator_for(schema, Draft202012Validator)
        try:
            kind.check_schema(schema)
        except SchemaError as error:
            raise ValueError(f"not a JSON Schema: {error.json_path}: {error.message}") from None
        check_references(schema)
        self.schema = schema
        self._validator = kind(schema, format_checker=kind.FORMAT_CHECKER)

    def checked(self, data: Any) -> Any:
        if errors := list(islice(self._validator.iter_errors(data), 3)):
            raise ValueError("; ".join(f"{e.json_path}: {e.message[:200]}" for e in errors))
        return data


class _ByModel(Output):
    def __init__(self, model: object) -> None:
        if not (isinstance(model, type) and issubclass(model, BaseModel)):
            raise ValueError("must name a pydantic model")
        try:
            self.schema = model.model_json_schema()
        except PydanticUserError as error:
            raise ValueError(f"the model has no JSON Schema: {error.message}") from None
        self._model = model

    def checked(self, data: Any) -> Any:
        try:
            answer = self._model.model_validate_json(json.dumps(data))
            return answer.model_dump(mode="json", by_alias=True)
        except ValidationError as error:
            raise ValueError(describe_invalid(error)) from None
        except Exception as error:  # A validator may raise anything, and the answer is paid for.
            raise ValueError(f"{type(error).__name__}: {error}") from None


def read_output(given: object, folder: Path, load: Callable[[str], object]) -> Output:
    """Take a table of fields, a model or its name, or the path of a JSON Schema in `folder`."""
    if isinstance(given, dict):
        return BySchema(schema_of_table(given))
    if isinstance(given, type):
        return _ByModel(given)
    if not isinstance(given, str):
        raise ValueError('must be a table of fields, the path of a JSON Schema, or "module:Model"')
    if _IMPORTED.fullmatch(given):
        return _ByModel(load(given))
    try:
        schema = json.loads((folder / given).read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {folder / given}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{given} is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise ValueError(f"{given} must hold a JSON object")
    return BySchema(schema)
