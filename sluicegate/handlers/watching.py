"""Lets `sluicegate try` see what a handler sends, gets and picks."""

from contextvars import ContextVar

import httpx


class Watcher:
    """The default watcher ignores everything."""

    def request(self, request: httpx.Request) -> None:
        """A request is about to be sent."""

    def reply(self, response: httpx.Response) -> None:
        """A reply has been read."""

    def picked(self, expression: str, value: object) -> None:
        """An expression has searched the last reply."""


watcher: ContextVar[Watcher] = ContextVar("watcher", default=Watcher())  # noqa: B039
