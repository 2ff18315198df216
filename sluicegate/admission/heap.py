"""A heap whose items change their own keys."""

from collections.abc import Callable, Hashable
from heapq import heappop, heappush, heapreplace
from typing import Any, Generic, TypeVar

T = TypeVar("T", bound=Hashable)
Key = tuple[Any, ...]


class KeyedHeap(Generic[T]):
    """Finds the item with the least key, looking only at those that might have it.

    A key ends with its item. It may grow unannounced, or become None, which drops the item. After
    anything that may shrink a key or bring an item back, `offer` the item.
    """

    def __init__(self, key: Callable[[T], Key | None]) -> None:
        self._key = key
        self._heap: list[Key] = []
        self._listed: dict[T, Key] = {}

    def offer(self, item: T) -> None:
        key, listed = self._key(item), self._listed.get(item)
        if key is not None and (listed is None or key < listed):
            self._listed[item] = key
            heappush(self._heap, key)

    def first(self) -> Key | None:
        heap = self._heap
        while heap:
            listed = heap[0]
            item = listed[-1]
            if self._listed.get(item) is not listed:
                heappop(heap)
            elif (key := self._key(item)) is None:
                heappop(heap)
                del self._listed[item]
            elif key == listed:
                return key
            else:
                self._listed[item] = key
                heapreplace(heap, key)
                if heap[0] is key:
                    return key
        return None
