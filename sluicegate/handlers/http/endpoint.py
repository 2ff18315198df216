"""Builds and sends a table's requests. Only the origin of `base_url` ever sees the credential."""

from collections.abc import Mapping
from io import BytesIO
from typing import IO, Any

import httpx

from sluicegate.handlers.contract import AccountRejected, Context
from sluicegate.handlers.fetch import MAX_REDIRECTS, copy_body, open_url
from sluicegate.handlers.http.replies import Reply, UnexpectedReply
from sluicegate.handlers.http.tables import Call, HttpTable
from sluicegate.handlers.http.templates import (
    Values,
    as_text,
    fill,
    fill_headers,
    fill_path,
)

Files = Mapping[str, tuple[str, IO[bytes], str]]

MAX_DOWNLOAD_BYTES = 256 * 2**20


class Endpoint:
    def __init__(self, table: HttpTable, allow_private: bool):
        self._table = table
        self._base = httpx.URL(table.base_url)
        self._allow_private = allow_private

    def build(
        self,
        call: Call,
        values: Values,
        *,
        url: str | None = None,
        body: Values | None = None,
        files: Files | None = None,
    ) -> httpx.Request:
        """Fill in a call. `url` replaces its path, and `body` serves if it has none of its own."""
        target = httpx.URL(url or self._table.base_url + fill_path(call.path or "", values))
        if self._is_foreign(target):
            return httpx.Request("GET", target)
        # What a reply's URL has in its query stays byte for byte, since it may be signed.
        query = _fields(fill(call.query, values))
        if added := str(httpx.QueryParams({k: query[k] for k in query if k not in target.params})):
            target = target.copy_with(query=b"&".join(filter(None, [target.query, added.encode()])))
        headers = httpx.Headers({"Accept": "application/json", "User-Agent": "sluicegate"})
        headers.update([(k.encode(), v) for k, v in fill_headers(call.headers, values).items()])
        content = body if call.body is None else fill(call.body, values)
        return httpx.Request(
            call.method, target, headers=headers, **_encode(call, content, files or {})
        )

    async def send(self, request: httpx.Request, ctx: Context) -> Reply:
        """Send exactly one request."""
        if self._is_foreign(request.url):
            return Reply(await self._fetch(request.url), ctx.api_key)
        if ctx.api_key:
            if not (ctx.api_key.isascii() and ctx.api_key.strip().isprintable()):
                raise AccountRejected("the API key holds characters that a header cannot carry")
            name, prefix = self._table.auth_header, self._table.auth_prefix
            if prefix is None:
                prefix = "Bearer" if name.lower() == "authorization" else ""
            value = f"{prefix.strip()} {ctx.api_key.strip()}"
            request.headers[name] = value.strip()
        return Reply(await ctx.http.send(request, follow_redirects=False), ctx.api_key)

    async def follow(self, request: httpx.Request, ctx: Context) -> Reply:
        """Send a request that creates nothing, and follow its redirects."""
        for _ in range(MAX_REDIRECTS + 1):
            reply = await self.send(request, ctx)
            if not reply.response.next_request:
                return reply
            request = reply.response.next_request
        raise UnexpectedReply(f"more than {MAX_REDIRECTS} redirects")

    def _is_foreign(self, url: httpx.URL) -> bool:
        return (url.scheme, url.netloc) != (self._base.scheme, self._base.netloc)

    async def _fetch(self, url: httpx.URL) -> httpx.Response:
        """GET from another origin, with nothing from the table, which may hold secrets too."""
        allow_private = self._allow_private or url.host == self._base.host
        content = BytesIO()
        async with open_url(str(url), allow_private=allow_private) as response:
            await copy_body(response, content, MAX_DOWNLOAD_BYTES)
        response.headers.pop("content-encoding", None)
        return httpx.Response(
            response.status_code,
            headers=response.headers,
            content=content.getvalue(),
            request=httpx.Request("GET", url),
        )


def _fields(values: Values) -> dict[str, list[str]]:
    """In a form or query a list repeats its field, a table is JSON and null is left out."""
    return {
        name: [as_text(item) for item in (value if isinstance(value, list) else [value])]
        for name, value in values.items()
        if value is not None
    }


def _encode(call: Call, body: Values | None, files: Files) -> dict[str, Any]:
    if body is None or call.encoding == "json":
        return {"json": body}
    fields = _fields(body)
    if call.encoding == "form":
        return {"data": fields}
    # As nameless files, since httpx would send a plain form if there were no file at all.
    parts = [(name, (None, item.encode())) for name, items in fields.items() for item in items]
    return {"files": [*parts, *files.items()]}
