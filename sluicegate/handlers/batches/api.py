"""Requests to a vendor's batch API, with the address, headers and key of the direct calls."""

from collections.abc import AsyncIterator, Mapping
from datetime import datetime
from typing import IO, Any, Generic, Literal, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from sluicegate.handlers.contract import Context
from sluicegate.handlers.fetch import FileMissing, download
from sluicegate.handlers.http.endpoint import Files
from sluicegate.handlers.http.jobs import with_built_ins
from sluicegate.handlers.http.replies import Reply, UnexpectedReply
from sluicegate.handlers.http.tables import Call
from sluicegate.handlers.presets.chat import Chat
from sluicegate.model.errors import describe_invalid

_LARGEST_RESULTS = 2**33


class Listed(BaseModel):
    """A batch or a file."""

    id: str
    created_at: datetime


M = TypeVar("M", bound=BaseModel)
L = TypeVar("L", bound=Listed)


class _Page(BaseModel, Generic[L]):
    data: list[L]
    has_more: bool = False


class NotFound(UnexpectedReply):
    """The vendor does not know the batch or the file."""


class Api:
    def __init__(self, chat: Chat, ctx: Context) -> None:
        self.ctx = ctx
        self._endpoint = chat.endpoint
        self._table = chat.table

    def request(
        self,
        method: Literal["GET", "POST", "DELETE"],
        path: str,
        id: str = "",
        *,
        query: Mapping[str, Any] | None = None,
        body: Mapping[str, Any] | None = None,
        files: Files | None = None,
    ) -> httpx.Request:
        """`id` fills the path's `{id}`."""
        call = Call(
            method=method,
            path=path,
            headers=self._table.call.headers,
            query={**self._table.call.query, **(query or {})},
            encoding="multipart" if files else "json",
        )
        values = with_built_ins(self._table.defaults | {"id": id}, self.ctx)
        return self._endpoint.build(call, values, body=body, files=files)

    async def send(self, request: httpx.Request) -> Reply:
        """Only a GET is sent again after a redirect."""
        send = self._endpoint.follow if request.method == "GET" else self._endpoint.send
        return await send(request, self.ctx)

    def check(self, reply: Reply, what: str) -> None:
        if reply.refusal(self._table.errors) == "lost":
            raise NotFound(f"{what} failed: {reply}")
        if not reply.response.is_success:
            raise reply.error(f"{what} failed", self._table.errors)

    def read(self, reply: Reply, model: type[M], what: str) -> M:
        self.check(reply, what)
        try:
            return model.model_validate(reply.document.get("body"))
        except ValidationError as error:
            problem = describe_invalid(error, "body")
            raise UnexpectedReply(
                f"the reply to {what} is of no use ({problem}): {reply}"
            ) from None

    async def get(self, model: type[M], what: str, path: str, id: str = "", **query: Any) -> M:
        return self.read(await self.send(self.request("GET", path, id, query=query)), model, what)

    async def listing(
        self, model: type[L], path: str, cursor: str, since: float, **query: Any
    ) -> AsyncIterator[L]:
        """Yield what has been created since a time. A list of the newest first is cut short."""
        kind: type[_Page[L]] = _Page[model]  # type: ignore[valid-type]
        while True:
            page = await self.get(kind, "the look-up", path, limit=100, **query)
            for item in page.data:
                if item.created_at.timestamp() >= since:
                    yield item
            times = [item.created_at.timestamp() for item in page.data]
            if not page.has_more or (times and times[-1] < min(since, times[0])):
                return
            if not page.data or query.get(cursor) == page.data[-1].id:
                raise UnexpectedReply(f"the list at {path} has more, but gives no next page")
            query[cursor] = page.data[-1].id

    async def download(self, path: str, id: str, file: IO[bytes]) -> None:
        """Add a file of lines to `file`."""
        request = self.request("GET", path, id)
        wanted = {"user-agent", *map(str.lower, self._table.call.headers)}
        headers = {name: value for name, value in request.headers.items() if name in wanted}
        headers |= self._endpoint.key_header(self.ctx)
        try:
            await download(
                str(request.url),
                file,
                max_bytes=_LARGEST_RESULTS,
                allow_private=self._endpoint.may_be_private,
                trusted=lambda url: headers if self._endpoint.trusts(url) else None,
            )
        except FileMissing as error:
            if error.status == httpx.codes.NOT_FOUND:
                raise NotFound(f"the batch's results are not to be had: {error}") from None
            raise
        file.write(b"\n")

    async def delete(self, path: str, id: str) -> None:
        reply = await self.send(self.request("DELETE", path, id))
        if reply.refusal(self._table.errors) != "lost":
            self.check(reply, "the deletion")
