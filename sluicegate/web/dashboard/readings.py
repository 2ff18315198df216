"""Answers that all open pages share, so that more tabs do not mean more questions."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from temporalio.service import RPCError

from sluicegate.model.errors import BadInput, SluicegateError
from sluicegate.model.logs import log

T = TypeVar("T")
Key = tuple[str | None, Hashable]
"""The tenant that asks, if it is one, and what is asked."""

PATIENCE = 2.0
"""How long a page waits for an answer before it says that it is loading."""
_PATIENCE_WITH_RECENT = 0.2
_REST = 5
"""A slow question is not asked again for this many times as long as it took."""
_MOST_KEPT = 200
_MOST_ASKED = 10
"""A question outlives its page's request, so a tenant may have only so many under way."""


@dataclass(frozen=True)
class Reading(Generic[T]):
    """The last answer, if there has been one, and what has gone wrong since."""

    value: T | None = None
    at: float = 0
    error: Exception | None = None
    late: bool = False

    @property
    def current(self) -> bool:
        return self.value is not None and not (self.error or self.late)


@dataclass
class _Question:
    reading: Reading[Any]
    due: float = 0
    asking: asyncio.Task[None] | None = None
    asked_at: float = 0


class Readings:
    def __init__(self, late_after: float = 8.0) -> None:
        """An answer that was due for renewal `late_after` seconds ago is no longer current."""
        self._late = late_after
        self._questions: dict[Key, _Question] = {}
        self._asking: dict[asyncio.Task[None], str | None] = {}
        """The questions under way, each with its tenant."""

    async def read(
        self,
        key: Key,
        ask: Callable[[], Awaitable[T]],
        every: float,
        *,
        wait: bool = False,
        within: float = PATIENCE,
    ) -> Reading[T]:
        """Ask at most once in `every` seconds. Unless told to `wait`, return `within` a time."""
        # Putting it back last keeps the questions in the order of their use.
        question = self._questions[key] = self._questions.pop(key, _Question(Reading()))
        if len(self._questions) > _MOST_KEPT:
            # From whoever has the most, so that one tenant cannot push out the others' answers.
            [(most, _)] = Counter(tenant for tenant, _ in self._questions).most_common(1)
            del self._questions[next(each for each in self._questions if each[0] == most)]
        now = time.monotonic()
        if question.asking is None and now >= question.due and (wait or self._may_ask(key[0])):
            question.asked_at = now
            question.asking = asyncio.create_task(_renew(question, ask, every))
            self._asking[question.asking] = key[0]
            question.asking.add_done_callback(self._asking.pop)
        if question.asking:
            recent = question.reading.at and now < question.due + self._late
            left = question.asked_at + (_PATIENCE_WITH_RECENT if recent else PATIENCE) - now
            await asyncio.wait(
                [question.asking], timeout=None if wait else max(0, min(left, within))
            )
        late = question.reading.value is not None and time.monotonic() > question.due + self._late
        return replace(question.reading, late=late)

    def _may_ask(self, tenant: str | None) -> bool:
        return tenant is None or list(self._asking.values()).count(tenant) < _MOST_ASKED

    def forget(self, tenant: str | None = None) -> None:
        """After a change, so that the next page shows it. A tenant forgets only what it asked."""
        for key in [key for key in self._questions if tenant in (None, key[0])]:
            del self._questions[key]

    async def close(self) -> None:
        for task in self._asking:
            task.cancel()
        await asyncio.gather(*self._asking, return_exceptions=True)


async def _renew(question: _Question, ask: Callable[[], Awaitable[Any]], every: float) -> None:
    try:
        question.reading = Reading(await ask(), time.time())
        # The bound keeps one slow answer, as when a worker dies, from freezing the pages.
        every = min(max(every, _REST * (time.monotonic() - question.asked_at)), 8 * every)
    except BadInput as error:
        question.reading = Reading(error=error)
    except Exception as error:
        if not isinstance(error, SluicegateError | RPCError):
            log.exception("the dashboard could not read its figures")
        question.reading = replace(question.reading, error=error)
    question.asking, question.due = None, time.monotonic() + every
