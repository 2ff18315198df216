"""Anthropic's batch API: one request holds all the calls, and a batch has no label.

So a batch whose reply was lost is known only by its results. Until then, the job's state has the
candidates: the batches of as many requests that were created at about that time.
"""

import asyncio
import time
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, Any

import httpx
from pydantic import BaseModel

from sluicegate.handlers.batches.api import Api, Listed, NotFound
from sluicegate.handlers.batches.handler import CLOCK_MARGIN, BatchHandler, BatchParams, End
from sluicegate.handlers.batches.sheet import Result, Seen, Sheet, in_turns
from sluicegate.handlers.contract import Context, Job, Running, Submitted
from sluicegate.handlers.http.inline import FileStream
from sluicegate.handlers.http.replies import UnexpectedReply
from sluicegate.model.units import parse_duration

_BATCH = "/messages/batches/{id}"
_RESULTS = f"{_BATCH}/results"
_SEARCHING = "searching"
_FIRST_LOOK = 30.0
"""How long a look-up may read the results of candidates. Polls read the rest."""
_MOST_CANDIDATES = 700
"""A job's state has room for their ids."""
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}
"""A line has only the type of its error. Any other is the server's."""


class _Counts(BaseModel):
    processing: int = 0
    succeeded: int = 0
    errored: int = 0
    canceled: int = 0
    expired: int = 0

    @property
    def total(self) -> int:
        return sum(count for _, count in self)


class _Batch(Listed):
    processing_status: str
    request_counts: _Counts


class _Search(BaseModel):
    requests: int
    since: float
    until: float
    """By this time our batch is listed, if it exists."""
    candidates: list[str] = []
    others: list[str] = []
    """Candidates whose results do not show that they are ours."""
    doubt: bool = False
    """The results of one of those do not show whose it is."""
    ours: str | None = None


class AnthropicBatches(BatchHandler):
    path = "/messages/batches"
    most_calls = 100_000
    submit_timeout = "10m"

    async def find(self, params: BatchParams, ctx: Context) -> Submitted | None:
        sheet, api = self._sheet(params.file), Api(self._chat, ctx)
        last = ctx.not_after.timestamp() if ctx.not_after else time.time()
        search = _Search(
            requests=await sheet.count_sent(),
            since=ctx.not_before.timestamp() - CLOCK_MARGIN if ctx.not_before else 0,
            until=last + parse_duration(self.find_wait),
        )
        listed = await self._list_candidates(search, api)
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_LOOK):
                await self._sift(search, listed, sheet, api)
        if search.ours:
            return Submitted(search.ours, {"file": sheet.name})
        if not (search.candidates or search.doubt):
            return None
        # The job's id must not be that of a batch which may be another task's.
        return Submitted(f"lost-{sheet.name}", _state(sheet, search), _SEARCHING)

    async def cancel(self, job: Job, ctx: Context) -> None:
        if "search" not in job.state:  # A candidate is proven ours only once it has ended.
            await super().cancel(job, ctx)

    def _line(self, custom_id: str, body: bytes, *, first: bool) -> bytes:
        before = b'{"requests":[' if first else b","
        return b'%b{"custom_id":"%b","params":%b}' % (before, custom_id.encode(), body)

    async def _create_request(self, name: str, file: IO[bytes], api: Api) -> httpx.Request:
        file.write(b"]}")
        empty = api.request("POST", self.path, body={})
        empty.headers["Content-Length"] = str(file.tell())
        return httpx.Request("POST", empty.url, headers=empty.headers, stream=FileStream(file))

    async def _ask(self, job: Job, sheet: Sheet, api: Api) -> Running | End:
        if not (id := _proven_id(job)):
            return await self._search(_Search.model_validate(job.state["search"]), sheet, api)
        batch = await api.get(_Batch, "the poll", _BATCH, id)
        counts = batch.request_counts
        if batch.processing_status != "ended":
            done = counts.total - counts.processing
            progress = done / counts.total if done else None
            return Running(progress=progress, provider_status=batch.processing_status)
        status = "canceled" if counts.canceled else "expired" if counts.expired else "ended"
        finished = Seen(counts.succeeded, counts.succeeded + counts.errored)
        # Its `results_url` would lead past a gateway that `base_url` names.
        return End(status, [(_RESULTS, id)], status == "ended", finished)

    def _result(self, line: Any) -> Result:
        result = line["result"]
        if result["type"] in ("canceled", "expired"):
            return Result(line["custom_id"])
        if result["type"] == "succeeded":
            return Result(line["custom_id"], 200, result["message"])
        error = result["error"].get("error", result["error"])
        return Result(line["custom_id"], _STATUSES.get(error.get("type"), 500), {"error": error})

    async def _delete(self, job: Job | None, name: str, api: Api) -> None:
        if job and (id := _proven_id(job)):
            await api.delete(_BATCH, id)

    async def _search(self, search: _Search, sheet: Sheet, api: Api) -> Running | End:
        settled = time.time() >= search.until  # Until then, ours may be listed late.
        await self._sift(search, await self._list_candidates(search, api), sheet, api)
        if settled and not (search.ours or search.candidates):
            return End("not found", finished=None if search.doubt else Seen(0, 0))
        return Running(_state(sheet, search), provider_status=_SEARCHING)

    async def _list_candidates(self, search: _Search, api: Api) -> dict[str, _Batch]:
        """Add those that are new, and return all that are listed now."""
        listed = {
            batch.id: batch
            async for batch in api.listing(_Batch, self.path, "after_id", search.since)
            if batch.request_counts.total == search.requests
            and batch.created_at.timestamp() <= search.until + CLOCK_MARGIN
        }
        search.candidates = sorted({*listed, *search.candidates}.difference(search.others))
        if len(search.candidates + search.others) > _MOST_CANDIDATES:
            raise UnexpectedReply(f"more than {_MOST_CANDIDATES} batches may be this task's")
        return listed

    async def _sift(
        self, search: _Search, listed: dict[str, _Batch], sheet: Sheet, api: Api
    ) -> None:
        """Read the results of the candidates that have ended, until ours is among them."""
        for id in search.candidates.copy():
            try:
                batch = listed.get(id) or await api.get(_Batch, "the poll", _BATCH, id)
                if batch.processing_status != "ended":
                    continue
                ours = await self._is_ours(id, sheet, api)
            except NotFound:
                if id not in listed:  # Its owner has deleted it.
                    search.candidates.remove(id)
                continue
            if ours:
                search.ours = id
                return
            search.candidates.remove(id)
            search.others.append(id)
            search.doubt |= ours is None

    async def _is_ours(self, id: str, sheet: Sheet, api: Api) -> bool | None:
        """None if the results have no readable line."""
        verdict = None
        with TemporaryFile() as file:
            await api.download(_RESULTS, id, file)
            async for result in in_turns(self._results(file)):
                if result and sheet.place_of(result.custom_id) is not None:
                    return True
                verdict = False if result else verdict
        return verdict


def _state(sheet: Sheet, search: _Search) -> dict[str, Any]:
    return {"file": sheet.name, "search": search.model_dump()}


def _proven_id(job: Job) -> str | None:
    id: str | None = job.state["search"]["ours"] if "search" in job.state else job.id
    return id
