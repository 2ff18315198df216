"""A bundle's calls on their way to a vendor's batch, and their answers on the way back.

The direct handler's own code builds each request and judges each reply. Everything goes through
files, and no step keeps the event loop for long.
"""

import asyncio
import json
import os
import re
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from tempfile import TemporaryFile
from typing import IO, NamedTuple, TypeVar

import httpx
from pydantic import ValidationError
from pydantic_core import from_json

from sluicegate.admission.messages import Outcome
from sluicegate.handlers.batches.prices import discounting
from sluicegate.handlers.configured import Configured
from sluicegate.handlers.contract import (
    Context,
    Copies,
    Failed,
    Submitted,
    Succeeded,
    describe_error,
)
from sluicegate.handlers.credentials import Credentials
from sluicegate.handlers.endings import Tallied, ended, inline, outcome_of
from sluicegate.handlers.http.replies import Reply
from sluicegate.handlers.presets.chat import Chat
from sluicegate.model.errors import InvalidTask, describe_invalid
from sluicegate.model.params import from_stored
from sluicegate.model.records import ErrorCode, Status
from sluicegate.model.usage import BATCHES, TASKS, ZERO, Usage, parse_amount, total
from sluicegate.store.bundles import CALL, Answer, BatchFiles, BundledCall
from sluicegate.store.job_record import Ending
from sluicegate.store.storage import Storage, pieces_of

T = TypeVar("T")

_TURN = 0.003
"""The seconds of work after which other tasks get the event loop."""


class Result(NamedTuple):
    """A line of a vendor's results, as the reply that a direct call would have had."""

    custom_id: str
    status: int | None = None
    """None if the request was never attempted."""
    body: object = None


class Seen(NamedTuple):
    """How many of our calls the results speak of."""

    succeeded: int
    lines: int
    attempted: int = 0
    """Of those lines, the ones that do not say that their call was never made."""


Absent = Callable[[int], Answer]
"""The answer of a call that no result speaks of, given its line in the upload. The first is 1."""


class Sheet:
    def __init__(
        self, name: str, storage: Storage, direct: Configured, credentials: Credentials
    ) -> None:
        assert isinstance(direct.inner, Chat)
        self.name = name
        self._files, self._storage = BatchFiles.named(name), storage
        self._direct = direct
        self._chat = direct.inner
        self._credentials = credentials
        self._estimator = discounting(direct)
        self._ours = re.compile(rf"{name}_(0|[1-9][0-9]{{0,8}})")

    def place_of(self, custom_id: str) -> int | None:
        return int(match[1]) if (match := self._ours.fullmatch(custom_id)) else None

    async def is_answered(self) -> bool:
        return await self._storage.exists(self._files.answers)

    async def count_sent(self) -> int:
        with await self._open_calls() as calls:
            count = await asyncio.to_thread(sum, (1 for _ in calls))
        return count - len(await self._read_unsent())

    async def requests(
        self, ctx: Context, most_bytes: int
    ) -> AsyncGenerator[tuple[str, bytes], None]:
        """Yield the id and the body of each call that can be sent, and note the others."""
        unsent = []
        with await self._open_calls() as calls:
            async for place, line in in_turns(enumerate(calls)):
                try:
                    body = await self._body(CALL.validate_json(line), ctx, most_bytes)
                except InvalidTask as error:
                    answer = self.failed(ErrorCode.INVALID_REQUEST, str(error))
                    unsent.append(answer.model_copy(update={"call": place}).line())
                else:
                    yield f"{self.name}_{place}", body
        if unsent:
            await self._storage.put(self._files.unsent, b"\n".join(unsent))
        else:
            await self._storage.delete(self._files.unsent)

    async def write_answers(
        self,
        results: Iterable[Result | None],
        absent: Callable[[Seen], Absent],
        request: httpx.Request,
        ctx: Context,
    ) -> int:
        """Answer every call, and return how many results were unreadable or not ours.

        `request` stands for those of the calls in messages.
        """
        with ExitStack() as stack:
            calls = _Lines(stack.enter_context(await self._open_calls()))
            answers = _Lines(stack.enter_context(TemporaryFile()))
            await asyncio.to_thread(calls.index)
            unsent, ignored = await self._read_unsent(), 0
            ranks: dict[int, tuple[bool, ...]] = {}
            async for result in in_turns(results):
                place = self.place_of(result.custom_id) if result else None
                if not result or place is None or place not in calls.starts or place in unsent:
                    ignored += 1
                    continue
                answer = await self._judge(result, CALL.validate_json(calls[place]), request, ctx)
                answer.call = place
                # Of the results for one call, the first of the best kind counts.
                good = bool(answer.ending and not answer.ending.error)
                rank = result.status == httpx.codes.OK, good, result.status is not None
                if rank > ranks.get(place, ()):
                    ranks[place], answers[place] = rank, answer.line()
            succeeded, attempted = (sum(rank[n] for rank in ranks.values()) for n in (0, 2))
            answer_for = absent(Seen(succeeded, len(ranks), attempted))

            def in_order() -> Iterator[bytes]:
                number = 0
                for place in calls.starts:
                    number += place not in unsent
                    if place in unsent or place in ranks:
                        yield unsent.get(place) or answers[place]
                        continue
                    answer = answer_for(number).model_copy(update={"call": place})
                    if answer.outcome is Outcome.UNKNOWN:
                        answer.usage = _estimate(CALL.validate_json(calls[place]))
                    yield answer.line()

            whole = stack.enter_context(TemporaryFile())
            await asyncio.to_thread(whole.writelines, (line + b"\n" for line in in_order()))
            whole.seek(0)
            if not await self.is_answered():  # Another poll may have been quicker.
                await self._storage.put(self._files.answers, pieces_of(whole))
        return ignored

    async def tally(self) -> Succeeded:
        """The end of the job, from the answers alone."""
        kinds, outcomes = Counter[str](), Counter[str]()

        def usages(lines: IO[bytes]) -> Iterator[Usage]:
            yield {TASKS: ZERO, BATCHES: parse_amount(1)}
            for answer in map(Answer.model_validate_json, lines):
                kinds[answer.ending.status.lower() if answer.ending else answer.outcome.value] += 1
                outcomes.update([answer.ending.outcome] if answer.ending else ())
                yield answer.usage

        with await self._storage.copy(self._files.answers) as lines:
            usage = await asyncio.to_thread(total, usages(lines))
        return Tallied(dict(kinds), usage=usage, outcomes=dict(outcomes))

    def failed(self, code: ErrorCode, message: str) -> Answer:
        """The answer of a call that has ended at no cost. Its place is filled in later."""
        ending = Ending.because(Status.FAILED, code, self._credentials.scrub_message(message))
        return Answer(call=0, outcome=Outcome.ANSWERED, ending=ending)

    def unanswered(self, outcome: Outcome, reason: str) -> Answer:
        return Answer(call=0, outcome=outcome, reason=self._credentials.scrub_message(reason))

    async def _open_calls(self) -> IO[bytes]:
        try:
            return await self._storage.copy(self._files.calls)
        except FileNotFoundError:
            raise InvalidTask(
                f"the worker cannot find the calls of {self.name}; the command and the workers "
                "must share one `storage`"
            ) from None

    async def _read_unsent(self) -> dict[int, bytes]:
        with suppress(FileNotFoundError):
            lines = (await self._storage.get(self._files.unsent)).splitlines()
            return {from_json(line)["call"]: line for line in lines}
        return {}

    async def _body(self, call: BundledCall, ctx: Context, most_bytes: int) -> bytes:
        try:
            params = from_stored(self._direct.params_model, call.params)
        except ValidationError as error:
            raise InvalidTask(describe_invalid(error, "params")) from None
        own = replace(ctx, task_id=call.id, idempotency_key=call.idempotency_key, copies=Copies())
        request: httpx.Request = (await self._direct.prepare(params, own)).request
        if (size := int(request.headers["content-length"])) > most_bytes:
            raise InvalidTask(f"the request has {size:,} bytes, which is more than a batch holds")
        return await request.aread()

    async def _judge(
        self, result: Result, call: BundledCall, request: httpx.Request, ctx: Context
    ) -> Answer:
        if result.status is None:
            return self.unanswered(Outcome.UNUSED, "the batch ended before this call's turn")
        estimate = _estimate(call)
        try:
            # One server gives a body as text that holds JSON.
            text = result.body if isinstance(result.body, str) else json.dumps(result.body)
            response = httpx.Response(result.status, content=text.encode(), request=request)
            reply = Reply(response, ctx.api_key, max_bytes=self._chat.table.max_reply_bytes)
            params = from_stored(self._direct.params_model, call.params)
            judged = await self._chat.judge(reply, params, ctx)
            assert not isinstance(judged, Submitted)
            return self._answered(judged, estimate)
        except Exception as error:
            answer = self.unanswered(outcome_of(error), describe_error(error))
            answer.usage = estimate if answer.outcome is Outcome.UNKNOWN else {}
            return answer

    def _answered(self, judged: Succeeded | Failed, estimate: Usage) -> Answer:
        ending, data = ended(
            judged, ErrorCode.REJECTED, estimate, self._estimator, self._credentials
        )
        usage = ending.take_usage(estimate)
        if data is not None:
            try:
                ending.result = inline(data)
            except ValueError as error:  # It would make all the answers unreadable.
                message = f"the result cannot be stored: {error}"
                ending = Ending.because(Status.FAILED, ErrorCode.NO_RESULT, message)
        return Answer(call=0, outcome=Outcome.ANSWERED, ending=ending, usage=usage)


class _Lines:
    """The lines of an open file, by their calls' places."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.starts: dict[int, int] = {}

    def index(self) -> None:
        start = 0
        for place, line in enumerate(self._file):
            self.starts[place], start = start, start + len(line)

    def __getitem__(self, place: int) -> bytes:
        self._file.seek(self.starts[place])
        return self._file.readline().removesuffix(b"\n")

    def __setitem__(self, place: int, line: bytes) -> None:
        self.starts[place] = self._file.seek(0, os.SEEK_END)
        self._file.write(line + b"\n")


async def in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """Yield the items, and let other tasks run between them."""
    until = time.monotonic() + _TURN
    for item in items:
        yield item
        if time.monotonic() > until:
            await asyncio.sleep(0)
            until = time.monotonic() + _TURN


def _estimate(call: BundledCall) -> Usage:
    return call.estimate | {TASKS: parse_amount(1)}
