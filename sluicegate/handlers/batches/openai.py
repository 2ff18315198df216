"""OpenAI's batch API, which other servers have too: a file is uploaded, and a batch names it."""

import asyncio
import hashlib
import re
import time
from contextlib import suppress
from typing import IO, Any

import httpx
from pydantic import BaseModel

from sluicegate.admission.messages import Outcome
from sluicegate.handlers.batches.api import Api, Listed
from sluicegate.handlers.batches.handler import CLOCK_MARGIN, BatchHandler, BatchParams, End
from sluicegate.handlers.batches.sheet import Absent, Result, Seen, Sheet
from sluicegate.handlers.contract import Context, Failed, Job, Running, Submitted, Throttled
from sluicegate.handlers.http.replies import Reply, UnexpectedReply
from sluicegate.model.records import ErrorCode

_CHAT = "/v1/chat/completions"
_LABEL = "sluicegate"
"""The key of a batch's metadata that holds its name."""
_FULL_QUEUE = "token_limit_exceeded"
_UNDER_WAY = ("validating", "in_progress", "finalizing", "cancelling")
_ENDED = ("completed", "failed", "expired", "cancelled")
_NOT_ATTEMPTED = ("batch_expired", "batch_cancelled")
_QUOTED_STATUS = re.compile(r"Error code: ([45][0-9][0-9])\b")
"""A server in front of another may give that one's status only in its words."""
_DAY = 86400
_EXPIRY = {"expires_after[anchor]": "created_at", "expires_after[seconds]": 14 * _DAY}
"""For an upload that we never get to delete."""
_LOOK_BACK = 3 * _DAY
"""How old an upload may be that an earlier attempt has left."""


class _File(Listed):
    filename: str | None = None


class _Labelled(Listed):
    metadata: dict[str, Any] | None = None


class _Counts(BaseModel):
    total: int = 0
    completed: int = 0
    failed: int = 0

    @property
    def done(self) -> int:
        return self.completed + self.failed


class _Error(BaseModel):
    code: str | None = None
    message: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.message} ({self.code})"


class _Errors(BaseModel):
    data: list[_Error] | None = None


class _Batch(Listed):
    status: str
    request_counts: _Counts | None = None
    errors: _Errors | None = None
    input_file_id: str | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None

    @property
    def result_files(self) -> list[str]:
        return list(filter(None, (self.output_file_id, self.error_file_id)))


class OpenAiBatches(BatchHandler):
    path = "/batches"
    most_calls = 50_000
    submit_timeout = "2m"  # The upload is not part of it.

    _takes_expiry = True

    async def find(self, params: BatchParams, ctx: Context) -> Submitted | None:
        since = ctx.not_before.timestamp() - CLOCK_MARGIN if ctx.not_before else 0
        async for batch in Api(self._chat, ctx).listing(_Labelled, self.path, "after", since):
            if (batch.metadata or {}).get(_LABEL) == params.file:
                return Submitted(batch.id, {"file": params.file})
        return None

    def _line(self, custom_id: str, body: bytes, *, first: bool) -> bytes:
        head = f'{{"custom_id":"{custom_id}","method":"POST","url":"{_CHAT}","body":'
        return b"%b%b}\n" % (head.encode(), body)

    async def _create_request(self, name: str, file: IO[bytes], api: Api) -> httpx.Request | Failed:
        file.seek(0)
        digest = await asyncio.to_thread(hashlib.file_digest, file, "sha256")  # type: ignore[arg-type]
        filename = f"{name}.{digest.hexdigest()[:16]}.jsonl"
        # A lost reply, a refusal or an unused grant may have left the very same file.
        id = next((f.id for f in await _uploads(name, api) if f.filename == filename), None)
        if id is None:
            reply = await self._upload(filename, file, api)
            if refused := self._refused(reply, "the upload"):
                return refused
            id = api.read(reply, Listed, "the upload").id
        body = {"input_file_id": id, "endpoint": _CHAT, "completion_window": "24h"}
        return api.request("POST", self.path, body=body | {"metadata": {_LABEL: name}})

    async def _upload(self, filename: str, file: IO[bytes], api: Api) -> Reply:
        async def send(fields: dict[str, Any]) -> Reply:
            files = [("file", (filename, file, "application/jsonl"))]
            body = {"purpose": "batch", **fields}
            return await api.send(api.request("POST", "/files", body=body, files=files))

        if self._takes_expiry and (reply := await send(_EXPIRY)).status not in (400, 422):
            return reply
        reply = await send({})
        if reply.response.is_success:
            self._takes_expiry = False
        return reply

    def _refused(self, reply: Reply, what: str) -> Failed | None:
        if (
            reply.response.is_client_error
            and reply.word(self._chat.table.errors.code) == _FULL_QUEUE
        ):
            raise Throttled(str(reply), retry_after=reply.retry_after)
        return super()._refused(reply, what)

    async def _ask(self, job: Job, sheet: Sheet, api: Api) -> Running | End:
        batch = await api.get(_Batch, "the poll", "/batches/{id}", job.id)
        status, counts = batch.status, batch.request_counts
        finished = Seen(counts.completed, counts.done) if counts else None
        if status not in _ENDED:
            odd = f"the status {status[:50]!r} is not known, so the batch is taken to be running"
            warning = None if status in _UNDER_WAY else odd
            progress = counts.done / counts.total if counts and counts.total else None
            return Running(progress=progress, provider_status=status, warning=warning)
        files = [("/files/{id}/content", id) for id in batch.result_files]
        if status != "failed":
            return End(status, files, status == "completed", finished)
        errors = (batch.errors and batch.errors.data) or []
        # A batch that fails its validation has begun nothing, and may have no counts.
        return End(status, files, False, finished or Seen(0, 0), _of_failed(errors, sheet))

    def _result(self, line: Any) -> Result:
        if response := line.get("response"):
            body = response.get("body") or {"error": line.get("error")}
            return Result(line["custom_id"], int(response["status_code"]), body)
        error = line["error"]
        if (code := str(error.get("code"))) in _NOT_ATTEMPTED:
            return Result(line["custom_id"])
        quoted = _QUOTED_STATUS.match(str(error.get("message")))
        status = int(quoted[1]) if quoted else 400 if "invalid" in code else 500
        return Result(line["custom_id"], status, {"error": error})

    async def _delete(self, job: Job | None, name: str, api: Api) -> None:
        ids = [file.id for file in await _uploads(name, api)]
        if job:
            batch = await api.get(_Batch, "the poll", "/batches/{id}", job.id)
            ids += filter(None, [batch.input_file_id, *batch.result_files])
        for id in dict.fromkeys(ids):
            await api.delete("/files/{id}", id)


async def _uploads(name: str, api: Api) -> list[_File]:
    """A task's files at the vendor. A server that cannot list them is taken to have none."""
    with suppress(UnexpectedReply):
        files = api.listing(_File, "/files", "after", time.time() - _LOOK_BACK, purpose="batch")
        return [file async for file in files if (file.filename or "").startswith(f"{name}.")]
    return []


def _of_failed(errors: list[_Error], sheet: Sheet) -> Absent:
    """What a batch that has failed as a whole means for each of its lines."""
    failure = "the batch has failed"
    named = {e.line: sheet.failed(ErrorCode.REJECTED, f"{failure}: {e}") for e in errors if e.line}
    if full := [error for error in errors if error.code == _FULL_QUEUE]:
        named, rest = {}, sheet.unanswered(Outcome.THROTTLED, f"the queue is full: {full[0]}")
    elif named:
        rest = sheet.unanswered(Outcome.UNUSED, f"{failure} over another call")
    else:
        rest = sheet.failed(ErrorCode.REJECTED, ": ".join([failure, *map(str, errors[:3])]))
    return lambda number: named.get(number, rest)
