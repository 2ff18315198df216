"""The stored form of carried state and of pages: compressed JSON."""

import zlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter, WrapSerializer

T = TypeVar("T")


def in_order_of(key: Callable[[Any], Any]) -> WrapSerializer:
    """Store a dictionary sorted by a key of its values. Equal names then compress to nothing."""
    return WrapSerializer(
        lambda items, serialize: serialize(dict(sorted(items.items(), key=lambda kv: key(kv[1]))))
    )


class Packer(Generic[T]):
    def __init__(self, kind: type[T]) -> None:
        self._kind = kind

    @cached_property
    def _adapter(self) -> TypeAdapter[T]:
        """Building one is slow, and most commands unpack nothing."""
        return TypeAdapter(self._kind)

    def pack(self, value: T) -> bytes:
        return zlib.compress(self._adapter.dump_json(value), level=3)

    def unpack(self, data: bytes) -> T:
        return self._adapter.validate_json(zlib.decompress(data))
