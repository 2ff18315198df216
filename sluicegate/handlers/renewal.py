"""Keys that a `credential` function issues: kept until the provider refuses them."""

import asyncio
import contextvars
import inspect
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from sluicegate.handlers.contract import Context, NotSent, describe_error
from sluicegate.handlers.credentials import Credentials

_TIMEOUT = 60.0
_HOOK_THREADS = ThreadPoolExecutor(32, "sluicegate-hook")
"""Not the loop's own, or hooks that block would hold up the DNS look-ups of every request."""


@dataclass
class IssuedKey:
    text: str = field(repr=False)
    has_worked: bool = False


async def call_hook(
    function: Callable[..., Any], *arguments: object, threads: Executor = _HOOK_THREADS
) -> Any:
    """Call a user's function, async or plain. A plain one may block, as a cloud SDK does."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments)
    result = await asyncio.get_running_loop().run_in_executor(
        threads, contextvars.copy_context().run, function, *arguments
    )
    return await result if inspect.isawaitable(result) else result


class KeySource:
    """One handler's `credential` function, with the key that it last gave for each account."""

    def __init__(self, function: Callable[..., Any], credentials: Credentials) -> None:
        self._function = function
        self._takes_context = needs_more_than(function, 0)
        self._credentials = credentials
        self._keys: dict[str | None, IssuedKey] = {}
        self._locks: defaultdict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def get(self, ctx: Context) -> IssuedKey:
        async with self._locks[ctx.account]:
            if ctx.account not in self._keys:
                # In an empty context, the function's requests are not taken for a task's submit.
                text = await asyncio.create_task(self._ask(ctx), context=contextvars.Context())
                self._credentials.learn((self, ctx.account), text)
                self._keys[ctx.account] = IssuedKey(text)
            return self._keys[ctx.account]

    def refused(self, ctx: Context, key: IssuedKey) -> None:
        """Forget `key`, unless another call has already replaced it."""
        if self._keys.get(ctx.account) is key:
            del self._keys[ctx.account]

    async def _ask(self, ctx: Context) -> str:
        try:
            async with asyncio.timeout(_TIMEOUT):
                key = await call_hook(self._function, *[ctx] * self._takes_context)
        except Exception as error:
            raise NotSent(f"the credential function failed: {describe_error(error)}") from error
        if not (isinstance(key, str) and key.strip()):
            kind = "empty text" if isinstance(key, str) else type(key).__name__
            raise NotSent(f"the credential function must return the key as text, not {kind}")
        return key.strip()


def needs_more_than(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return True
    return False
