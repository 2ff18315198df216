"""Checks that parameters and metadata can wait in Temporal for as long as their task does."""

import dataclasses
import io
import math
import os
from collections.abc import AsyncIterable, Iterator, Mapping

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import PydanticSerializationError, to_json

from sluicegate.model.errors import InvalidTask

MAX_BYTES = 256 * 1024
_MAX_DEPTH = 64

_UPLOAD = "upload it and pass a URL that outlives the wait"
_USE_ENV = "name its variable in api_key_env, and the handler gets it as ctx.api_key"
_REFUSED: tuple[tuple[tuple[type, ...], str, str], ...] = (
    ((bytes, bytearray, memoryview), "bytes", _UPLOAD),
    ((os.PathLike,), "a local path", f"pass it where the handler takes a file, or {_UPLOAD}"),
    ((io.IOBase, Iterator, AsyncIterable), "an open file or a stream", _UPLOAD),
    ((SecretStr, SecretBytes, Secret), "a secret", _USE_ENV),
)


def check_storable(value: object, path: str) -> None:
    """Raise `InvalidTask`, naming the field, for anything that is not plain, small data."""
    if not _is_plainly_small(value):
        _measure(value, path, 0)


def _is_plainly_small(value: object) -> bool:
    """A quick yes for the usual parameters, a few short texts, since a file may have millions."""
    if isinstance(value, BaseModel):
        value = value.__dict__ | (value.__pydantic_extra__ or {})
    if type(value) is not dict or len(value) > 30:
        return False
    for item in value.values():
        if type(item) is str:
            if len(item) > 1000 or not item.isprintable() or item[:7].lower() == "file://":
                return False
        elif item is not None and type(item) is not int and (type(item) is not dict or item):
            return False
    return True


def too_large(path: str) -> InvalidTask:
    return InvalidTask(f"{path} is larger than {MAX_BYTES // 1024} KiB; {_UPLOAD}")


def _measure(value: object, path: str, depth: int) -> int:
    """Return a lower bound of the size as JSON, stopping as soon as it is past the limit."""
    if depth > _MAX_DEPTH:
        raise InvalidTask(f"{path[:80]}... is nested more than {_MAX_DEPTH} levels deep")
    children = _children(value, path)
    size = _leaf_size(value, path) if children is None else 1
    for name, child in children or ():
        size += _measure(child, name, depth + 1) + 1
        if size > MAX_BYTES:
            break
    if size > MAX_BYTES:
        raise too_large(path)
    return size


def _children(value: object, path: str) -> Iterator[tuple[str, object]] | None:
    if isinstance(value, BaseModel):
        return ((f"{path}.{name}", child) for name, child in value)
    if isinstance(value, Mapping):
        return ((f"{path}.{str(key)[:60]}", child) for key, child in value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return ((f"{path}[{index}]", child) for index, child in enumerate(value))
    if dataclasses.is_dataclass(value):
        return ((f"{path}.{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value))
    return None


def _leaf_size(value: object, path: str) -> int:
    if not isinstance(value, str | int | float | None):
        for kinds, what, advice in _REFUSED:
            if isinstance(value, kinds):
                raise InvalidTask(f"{path} is {what}, which cannot be stored; {advice}")
    elif isinstance(value, float) and not math.isfinite(value):
        raise InvalidTask(f"{path} is {value}, which JSON cannot hold")
    elif isinstance(value, str) and value[:7].lower() == "file://":
        raise InvalidTask(f"{path} is a local path, which cannot be stored; {_UPLOAD}")
    try:
        return len(to_json(value))
    except PydanticSerializationError:
        what = "not valid Unicode" if isinstance(value, str) else f"a {type(value).__name__}"
        raise InvalidTask(
            f"{path} is {what}, which cannot be stored; pass plain data, or {_UPLOAD}"
        ) from None
