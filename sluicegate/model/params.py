"""Checks that parameters and metadata can wait in Temporal for as long as their task does."""

import dataclasses
import io
import json
import math
import os
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from itertools import chain

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import PydanticSerializationError, to_json

from sluicegate.model.errors import InvalidInput
from sluicegate.model.records import plain

MAX_BYTES = 256 * 1024
_MAX_DEPTH = 64
_SCALARS = (str, int, float, type(None))

_UPLOAD = "upload it and pass a URL that outlives the wait"
_USE_ENV = "name its variable in api_key_env, and the handler gets it as ctx.api_key"
_REFUSED: tuple[tuple[tuple[type, ...], str, str], ...] = (
    ((bytes, bytearray, memoryview), "bytes", _UPLOAD),
    ((os.PathLike,), "a local path", f"pass it where the handler takes a file, or {_UPLOAD}"),
    ((io.IOBase, Iterator, AsyncIterable), "an open file or a stream", _UPLOAD),
    ((SecretStr, SecretBytes, Secret), "a secret", _USE_ENV),
)


_Place = str | tuple["_Place", object, bool]
"""A name, or a parent with a key and whether that is an index. It is worded only for an error."""


def check_storable(value: object, path: str) -> None:
    """Raise `InvalidInput`, naming the field, for anything that is not plain, small data."""
    _measure(value, path, 0)


def from_stored(model: type[BaseModel], stored: object) -> BaseModel:
    """Validate a task's parameters again, as the JSON that they were stored as."""
    return model.model_validate_json(json.dumps(stored), by_name=True)


def as_json(value: object) -> bytes:
    """Encode what `check_storable` has passed."""
    return to_json(value, fallback=plain)


def too_large(path: str) -> InvalidInput:
    return InvalidInput(f"{path} is larger than {MAX_BYTES // 1024} KiB; {_UPLOAD}")


def strings_in(value: object) -> Iterator[str]:
    """Every string in a JSON value, at any depth, but not the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def _measure(value: object, place: _Place, depth: int) -> int:
    """Return a lower bound of the size as JSON, stopping as soon as it is past the limit."""
    if depth > _MAX_DEPTH:
        raise InvalidInput(f"{_worded(place)[:80]}... is nested more than {_MAX_DEPTH} levels deep")
    if not isinstance(value, _SCALARS):
        value = plain(value)
    if isinstance(value, _SCALARS) or (children := _children(value)) is None:
        size = _leaf_size(value, place)
    else:
        size, indexed = 1, isinstance(children, enumerate)
        for key, child in children:
            if child is None and depth < _MAX_DEPTH:  # as are most fields of a model
                size += len("null,")
            else:
                size += _measure(child, (place, key, indexed), depth + 1) + 1
            if size > MAX_BYTES:
                break
    if size > MAX_BYTES:
        raise too_large(_worded(place))
    return size


def _children(value: object) -> Iterable[tuple[object, object]] | None:
    if isinstance(value, (dict, Mapping)):
        return value.items()
    if isinstance(value, BaseModel):
        return chain(value.__dict__.items(), (value.__pydantic_extra__ or {}).items())
    if isinstance(value, list | tuple | set | frozenset):
        return enumerate(value)
    if dataclasses.is_dataclass(value):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    return None


def _leaf_size(value: object, place: _Place) -> int:
    if isinstance(value, str):
        if value[:7].lower() == "file://":
            raise _cannot_store(place, "a local path", _UPLOAD)
    elif isinstance(value, float) and not math.isfinite(value):
        raise InvalidInput(f"{_worded(place)} is {value}, which JSON cannot hold")
    elif not isinstance(value, _SCALARS):
        for kinds, what, advice in _REFUSED:
            if isinstance(value, kinds):
                raise _cannot_store(place, what, advice)
    try:
        return len(to_json(value))
    except PydanticSerializationError:
        what = "not valid Unicode" if isinstance(value, str) else f"a {type(value).__name__}"
        raise _cannot_store(place, what, f"pass plain data, or {_UPLOAD}") from None


def _cannot_store(place: _Place, what: str, advice: str) -> InvalidInput:
    return InvalidInput(f"{_worded(place)} is {what}, which cannot be stored; {advice}")


def _worded(place: _Place) -> str:
    if isinstance(place, str):
        return place
    parent, key, indexed = place
    return _worded(parent) + (f"[{key}]" if indexed else f".{str(key)[:60]}")
