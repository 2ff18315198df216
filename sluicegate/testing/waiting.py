"""Waiting for a condition instead of sleeping."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar, overload

T = TypeVar("T")

_MOST_SLACK = 0.5


@overload
async def until(
    condition: Callable[[], Awaitable[T]], *, timeout: float = ..., interval: float = ...
) -> T: ...
@overload
async def until(
    condition: Callable[[], T], *, timeout: float = ..., interval: float = ...
) -> T: ...
async def until(
    condition: Callable[[], object], *, timeout: float = 60, interval: float = 0.05
) -> object:
    """Call `condition`, plain or async, until it returns something true, and return that.

    An async one asks a server, so the longer it has been false, the less often it is called.
    """
    __tracebackhide__ = True  # pytest then points at the line that waited.
    value: object = "nothing"
    began = time.monotonic()
    try:
        async with asyncio.timeout(timeout) as limit:
            while True:
                answer = condition()
                value = await answer if inspect.isawaitable(answer) else answer
                if value:
                    return value
                slack = (time.monotonic() - began) / 5 if inspect.isawaitable(answer) else 0
                await asyncio.sleep(interval + min(slack, _MOST_SLACK))
    except TimeoutError:
        if not limit.expired():
            raise
    name = getattr(condition, "__qualname__", condition)
    raise AssertionError(f"{name} was not true within {timeout:g} s; it last returned {value}")
