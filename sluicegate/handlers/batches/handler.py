"""What the vendors' batch APIs share: one billed request, and an answer for each call."""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from tempfile import TemporaryFile
from typing import IO, Annotated, Any, ClassVar

import httpx
from pydantic import BaseModel, ConfigDict, StringConstraints
from tenacity import AsyncRetrying, stop_after_attempt, wait_exponential

from sluicegate.admission.messages import Outcome
from sluicegate.handlers.batches.api import Api, Listed, NotFound
from sluicegate.handlers.batches.sheet import Absent, Result, Seen, Sheet
from sluicegate.handlers.bodies import Unusable
from sluicegate.handlers.configured import Configured
from sluicegate.handlers.contract import (
    AccountRejected,
    Context,
    Failed,
    Handler,
    Job,
    NoResult,
    Running,
    Submitted,
    Succeeded,
    Throttled,
    describe_error,
)
from sluicegate.handlers.credentials import Credentials
from sluicegate.handlers.documents import parse
from sluicegate.handlers.http.replies import Reply, UnexpectedReply
from sluicegate.handlers.presets.chat import Chat
from sluicegate.model.errors import BadInput, InvalidTask
from sluicegate.model.records import ErrorCode
from sluicegate.store.storage import Storage

MOST_BYTES = 100_000_000
"""The smallest of the vendors' caps on a batch."""
CLOCK_MARGIN = 600.0
"""How far the vendor's clock may be from ours."""

_AROUND_A_BODY = 200
"""The bytes that a line needs beside its request's body, at most."""
_INHERITED = (
    "key",
    "provider",
    "api_key_env",
    "poll_interval",
    "lost_after",
    "result_wait",
    "find_wait",
)
_DELETE_TRIES = 3
_DELETE_SECONDS = 30.0


class BatchParams(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9-]{1,40}$")]
    """Names the bundle's files in `storage`, and its batch at the vendor."""


@dataclass(frozen=True)
class Prepared:
    sheet: Sheet
    create: httpx.Request | None
    """None if no call can be sent."""


@dataclass(frozen=True)
class End:
    """How a batch has ended."""

    status: str
    results: list[tuple[str, str]] = field(default_factory=list)
    """The path and the id of each file of results."""
    completed: bool = False
    """Every request has been attempted."""
    finished: Seen | None = None
    """The vendor's count of the requests that it has attempted, if it has one."""
    absent: Absent | None = None
    """What the end means for the calls that were not attempted, if more than just that."""


class BatchHandler(Handler[BatchParams]):
    single_request = True
    keep_files = False
    job_timeout = "30h"

    path: ClassVar[str]
    """Where batches are created and listed."""
    most_calls: ClassVar[int]

    def __init__(self, direct: Configured, storage: Storage, credentials: Credentials) -> None:
        assert isinstance(direct.inner, Chat)
        self._direct = direct
        self._chat = direct.inner
        self._storage = storage
        self._credentials = credentials
        for name in _INHERITED:
            setattr(self, name, getattr(direct, name))

    @abstractmethod
    def _line(self, custom_id: str, body: bytes, *, first: bool) -> bytes:
        """What a call adds to the file that is sent."""

    @abstractmethod
    async def _create_request(self, name: str, file: IO[bytes], api: Api) -> httpx.Request | Failed:
        """Return the request that creates a batch from the file of its lines."""

    @abstractmethod
    async def _ask(self, job: Job, sheet: Sheet, api: Api) -> Running | End:
        """Raises `NotFound` if the vendor does not know the batch."""

    @abstractmethod
    def _result(self, line: Any) -> Result:
        """Read a line of results. Any error says that it is unreadable."""

    @abstractmethod
    async def _delete(self, job: Job | None, name: str, api: Api) -> None:
        """Delete all that the vendor keeps for a task, whose batch has ended or never began."""

    async def prepare(self, params: BatchParams, ctx: Context) -> Any:
        """Return `Prepared`, or a `Failed` that ends the task with nothing sent."""
        sheet = self._sheet(params.file)
        if await sheet.is_answered():
            raise InvalidTask(f"the calls of {sheet.name} have been answered already")
        file = ctx.copies[f"batch {len(ctx.copies)}"] = TemporaryFile()  # noqa: SIM115
        count, room = 0, MOST_BYTES - _AROUND_A_BODY
        async with aclosing(sheet.requests(ctx, room - _AROUND_A_BODY)) as requests:
            async for custom_id, body in requests:
                room -= file.write(self._line(custom_id, body, first=not count))
                count += 1
                if room < 0 or count > self.most_calls:
                    most = f"{self.most_calls:,} calls and {MOST_BYTES:,} bytes"
                    return Failed(f"a batch holds at most {most}", ErrorCode.TOO_MANY_CALLS)
        if not count:
            return Prepared(sheet, None)
        create = await self._create_request(sheet.name, file, Api(self._chat, ctx))
        return create if isinstance(create, Failed) else Prepared(sheet, create)

    async def submit(self, params: Any, ctx: Context) -> Submitted | Succeeded | Failed:
        assert isinstance(params, Prepared)
        sheet, api = params.sheet, Api(self._chat, ctx)
        if params.create is None:
            await self._collect(End("empty"), sheet, api)
            return await sheet.tally()
        reply = await api.send(params.create)
        if refused := self._refused(reply, "the batch"):
            return replace(refused, warning=await self.delete_upload(sheet.name, ctx))
        return Submitted(api.read(reply, Listed, "the submit").id, {"file": sheet.name})

    async def poll(self, job: Job, ctx: Context) -> Running | Succeeded | Failed | NoResult:
        if "file" not in job.state:
            raise BadInput("a batch can be followed only by the task that has sent or found it")
        sheet, api = self._sheet(job.state["file"]), Api(self._chat, ctx)
        status, warnings = None, []
        if not await sheet.is_answered():
            try:
                end = await self._ask(job, sheet, api)
            except NotFound as error:
                return Failed(str(error), ErrorCode.JOB_LOST)
            if isinstance(end, Running):
                return end
            status = end.status
            try:
                ignored = await self._collect(end, sheet, api)
            except NotFound as error:
                return NoResult(str(error), status)
            if ignored:
                warnings.append(f"{ignored:,} lines of the results are unreadable or not ours")
        if warning := await _try_to(lambda: self._delete(job, sheet.name, api)):
            warnings.append(warning)
        tally = await sheet.tally()
        return replace(tally, provider_status=status, warning="; ".join(warnings) or None)

    async def cancel(self, job: Job, ctx: Context) -> None:
        api = Api(self._chat, ctx)
        reply = await api.send(api.request("POST", f"{self.path}/{{id}}/cancel", job.id))
        # A batch that has ended cannot be cancelled, and one that is not known may only be late.
        if reply.refusal(self._chat.table.errors) != "rejected":
            api.check(reply, "the cancel")

    async def delete_upload(self, name: str, ctx: Context) -> str | None:
        """For a task that has created no batch. Return a warning if that fails."""
        return await _try_to(lambda: self._delete(None, name, Api(self._chat, ctx)))

    async def probe(self, ctx: Context) -> None:
        await self._chat.probe(ctx)

    def _sheet(self, name: str) -> Sheet:
        return Sheet(name, self._storage, self._direct, self._credentials)

    def _refused(self, reply: Reply, what: str) -> Failed | None:
        """Return or raise what a refusal means. After most 5xx a batch may exist all the same."""
        errors = self._chat.table.errors
        if reply.response.is_success:
            return None
        if reply.response.is_server_error and reply.listed(errors) != "throttled":
            raise UnexpectedReply(f"the reply does not say whether {what} was taken: {reply}")
        if reply.status == httpx.codes.REQUEST_ENTITY_TOO_LARGE:
            return Failed(f"{what} is too large: {reply}", ErrorCode.TOO_MANY_CALLS)
        match reply.refusal_of_submit(errors, ""):
            case "throttled":
                raise Throttled(str(reply), retry_after=reply.retry_after)
            case "account_rejected":
                why = "" if reply.key_sent else f"{reply.why_no_key}: "
                raise AccountRejected(f"{why}{reply}")
            case "rejected" | "lost" if reply.status in (404, 405):
                return Failed(f"the server at base_url seems to have no batch API: {reply}")
            case "rejected" | "lost":
                return Failed(f"{what} was refused: {reply}")
        raise UnexpectedReply(f"the reply does not say whether {what} was taken: {reply}")

    async def _collect(self, end: End, sheet: Sheet, api: Api) -> int:
        """Write the answers, and return how many lines of the results were of no use."""

        def absent(seen: Seen) -> Absent:
            told = end.finished
            if told and told.succeeded and not seen.succeeded and seen.attempted < told.lines:
                # Answers are written for good, and the vendor's files are then deleted.
                raise NotFound(f"the batch has ended ({end.status}), but no result can be read")
            counted = told and all(n <= m for n, m in zip(told, seen, strict=True))
            if end.completed or not counted:
                reason = f"the batch has ended ({end.status}), and its results lack this call"
                unknown = sheet.unanswered(Outcome.UNKNOWN, reason)
                return lambda _: unknown
            unused = sheet.unanswered(Outcome.UNUSED, f"it was never attempted ({end.status})")
            return end.absent or (lambda _: unused)

        with TemporaryFile() as file:
            for path, id in end.results:
                await api.download(path, id, file)
            request = httpx.Request("POST", self._chat.table.base_url + self.path)
            return await sheet.write_answers(self._results(file), absent, request, api.ctx)

    def _results(self, file: IO[bytes]) -> Iterator[Result | None]:
        file.seek(0)
        for line in filter(bytes.strip, file):
            try:
                result = self._result(parse(line))
            except (ValueError, LookupError, TypeError, AttributeError, Unusable):
                yield None
            else:
                yield result if isinstance(result.custom_id, str) else None


async def _try_to(delete: Callable[[], Awaitable[None]]) -> str | None:
    """Return a warning if the deletion keeps failing."""
    tries = AsyncRetrying(
        stop=stop_after_attempt(_DELETE_TRIES), wait=wait_exponential(0.2), reraise=True
    )
    try:
        async with asyncio.timeout(_DELETE_SECONDS):
            async for attempt in tries:
                with attempt:
                    await delete()
    except Exception as error:
        return f"the vendor still has the batch's data: {describe_error(error)}"
    return None
