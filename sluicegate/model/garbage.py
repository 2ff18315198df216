"""Keeps Python's garbage collector from walking thousands of open calls again and again."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 50_000
"""Between two collections. Python's own 700 costs a batch about a seventh of its CPU."""
_BETWEEN_OLDER = 1
"""Collections between two of the next generation, where ended bundles would pile up."""


@contextmanager
def rare_collections() -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(max(before[0], _YOUNG_OBJECTS), _BETWEEN_OLDER, _BETWEEN_OLDER)
    try:
        yield
    finally:
        gc.set_threshold(*before)
