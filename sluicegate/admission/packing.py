"""The stored form of carried state and of pages: compressed JSON."""

import zlib
from functools import cached_property
from typing import Generic, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")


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
