"""Watches one billed request leave, so that it keeps to its grant and its arrival is known."""

import asyncio
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import httpx

from sluicegate.activities.guard import GrantUnusable, Guard

current_wire: ContextVar["Wire | None"] = ContextVar("wire", default=None)


class Wire:
    def __init__(
        self, guard: Guard, arrived: Callable[[float | None], None], *, traced: bool, call: int = 0
    ) -> None:
        """`arrived` is told when the request had arrived by, if its reply is slow.

        Only a handler that is `traced` lets us stop its request, or infer that none has left.
        """
        self.headers: list[httpx.Headers] = []
        """Of the replies so far."""
        self.refused = False
        """The grant could not be used any more."""
        self.requested = False
        """The handler has given `ctx.http` a request."""
        self.began = False
        """Some of a request may be on the wire."""
        self.guard = guard
        self._arrived = arrived
        self._traced = traced
        self._call = call
        self._written_at: float | None = None
        self._unanswered = 0
        self._answered_at: float | None = None
        self._early_report: asyncio.TimerHandle | None = None

    def close(self) -> float | None:
        """Return when the request had arrived by, which it has once its reply begins."""
        if self._early_report:
            self._early_report.cancel()
        if self._written_at is not None:
            self.guard.route.replies.append(time.monotonic() - self._written_at)
        return self._answered_at if self.began and not self._unanswered else self.guard.time()

    def watch(self, request: httpx.Request) -> None:
        if self._traced:
            self.requested = True
            request.extensions["trace"] = self._trace

    async def _trace(self, event: str, info: dict[str, Any]) -> None:
        guard = self.guard
        if event.endswith("send_request_headers.started"):
            self._unanswered += 1
            if not self.began:
                try:
                    await guard.wait_to_write(self._call)
                except GrantUnusable:
                    self.refused = True
                    raise
                self.began = True
        elif event.endswith("send_request_body.complete") and self.began and not self._written_at:
            self._written_at = time.monotonic()
            self._early_report = asyncio.get_running_loop().call_later(
                guard.route.patience, self._arrived, guard.time(guard.route.margin)
            )
        elif event.endswith("receive_response_headers.complete"):
            self._unanswered -= 1
            self._answered_at = guard.time()


async def watch_request(request: httpx.Request) -> None:
    """An event hook for the client that submits use."""
    if wire := current_wire.get():
        wire.watch(request)


async def note_headers(response: httpx.Response) -> None:
    """An event hook for the client that submits use."""
    if wire := current_wire.get():
        wire.headers.append(response.headers)
