"""Builds and sends a table's requests. Only the origins that it trusts ever see the key."""

from collections.abc import Sequence
from typing import IO, Any, NamedTuple
from urllib.parse import urlencode

import httpx

from sluicegate.handlers.bodies import TooLarge, read_whole
from sluicegate.handlers.connections import ACCEPT_ENCODING
from sluicegate.handlers.contract import AccountRejected, Context
from sluicegate.handlers.credentials import redact
from sluicegate.handlers.fetch import MAX_REDIRECTS, open_url
from sluicegate.handlers.http.inline import FORMS
from sluicegate.handlers.http.replies import Reply, UnexpectedReply, describe
from sluicegate.handlers.http.tables import BilledCall, Call, EndpointTable, origin_of
from sluicegate.handlers.http.templates import Values, as_text, fill, fill_path, header_value
from sluicegate.handlers.watching import watcher
from sluicegate.model.files import File, replace_files

Files = Sequence[tuple[str, tuple[str, IO[bytes], str]]]
"""Each upload's field, with the name, content and media type of its file."""

_LONGEST_URL = 65_536
"""httpx refuses a longer one."""


class Filled(NamedTuple):
    """A call with its values, ready to be encoded."""

    url: str
    query: dict[str, list[str]]
    headers: dict[str, bytes]
    body: Values | None


class Endpoint:
    def __init__(self, table: EndpointTable, allow_private: bool):
        self._table = table
        self._base = httpx.URL(table.base_url)
        self._origins = {origin_of(self._base), *table.trusted_origins}
        self._allow_private = allow_private

    def fill(
        self, call: Call, values: Values, *, url: str | None = None, body: Values | None = None
    ) -> Filled:
        """Fill in a call. `url` replaces its path, and `body` serves if it has none of its own.

        Whatever is wrong with the values raises `ValueError` here, so this also checks a task.
        """
        url = url or self._table.base_url + fill_path(call.path or "", values)
        query = _fields(replace_files(fill(call.query, values), _refuse_file)) if call.query else {}
        if len(url) + (len(urlencode(query, doseq=True)) + 1 if query else 0) > _LONGEST_URL:
            raise ValueError("the URL would be too long")
        headers = replace_files(fill(call.headers, values), _refuse_file) if call.headers else {}
        form = call.inline_files if isinstance(call, BilledCall) else None
        body = replace_files(
            body if call.body is None else fill(call.body, values),
            (lambda file: FORMS[form](File.of(file))) if form else _refuse_file,
        )
        return Filled(url, query, {k: header_value(k, v) for k, v in headers.items()}, body)

    def build(
        self,
        call: Call,
        values: Values,
        *,
        url: str | None = None,
        body: Values | None = None,
        files: Files | None = None,
    ) -> httpx.Request:
        url, query, own_headers, body = self.fill(call, values, url=url, body=body)
        if not self.trusts(target := httpx.URL(url)):
            return httpx.Request("GET", target)
        # What a reply's URL has in its query stays byte for byte, since it may be signed.
        if added := str(httpx.QueryParams({k: query[k] for k in query if k not in target.params})):
            target = target.copy_with(query=b"&".join(filter(None, [target.query, added.encode()])))
        headers = httpx.Headers({"Accept": "application/json", "User-Agent": "sluicegate"})
        headers.update(ACCEPT_ENCODING)
        headers.update([(name.encode(), value) for name, value in own_headers.items()])
        content = _encode(call, body, files or ())
        return httpx.Request(call.method, target, headers=headers, **content)

    def trusts(self, url: httpx.URL) -> bool:
        return origin_of(url) in self._origins

    def is_api(self, url: httpx.URL) -> bool:
        """Whether a URL is trusted only for being where the table's requests go."""
        return self.trusts(url) and origin_of(url) not in self._table.trusted_origins

    def key_header(self, ctx: Context) -> dict[str, str]:
        if not ctx.api_key:
            return {}
        if not (ctx.api_key.isascii() and ctx.api_key.strip().isprintable()):
            raise AccountRejected("the API key holds characters that a header cannot carry")
        name, prefix = self._table.auth_header, self._table.auth_prefix
        if prefix is None:
            prefix = "Bearer" if name.lower() == "authorization" else ""
        return {name: f"{prefix.strip()} {ctx.api_key.strip()}".strip()}

    async def send(self, request: httpx.Request, ctx: Context) -> Reply:
        """Send exactly one request to a trusted origin, or fetch a URL from any other."""
        trusted, cap = self.trusts(request.url), self._table.max_reply_bytes
        try:
            if trusted:
                request.headers.update(self.key_header(ctx))
                request.extensions["max_bytes"] = cap
                response = await ctx.http.send(request, follow_redirects=False)
            else:
                response = await self._fetch(request.url)
        except (httpx.HTTPError, TooLarge) as error:
            # The error keeps its type, which tells whether the request can have left.
            cause = str(error) or type(error).__name__
            cause += ", which max_reply_bytes sets" * isinstance(error, TooLarge)
            error.args = (f"{cause} ({redact(describe(request), ctx.api_key)})",)
            raise
        return Reply(response, ctx.api_key, trusted, cap)

    async def follow(self, request: httpx.Request, ctx: Context) -> Reply:
        """Send a request that creates nothing, and follow its redirects."""
        for _ in range(MAX_REDIRECTS + 1):
            reply = await self.send(request, ctx)
            if not reply.response.next_request:
                return reply
            request = reply.response.next_request
        raise UnexpectedReply(f"more than {MAX_REDIRECTS} redirects: {reply}")

    async def _fetch(self, url: httpx.URL) -> httpx.Response:
        """GET from another origin, with nothing from the table, which may hold secrets too."""
        caps = {"max_bytes": self._table.max_reply_bytes}
        async with open_url(str(url), caps, self.may_be_private) as response:
            await read_whole(response)
        watcher.get().reply(response)
        return response

    def may_be_private(self, url: httpx.URL) -> bool:
        return self._allow_private or url.host == self._base.host


def _refuse_file(file: object) -> None:
    raise ValueError(
        "it takes no local file in that parameter; upload the file and pass its URL, or "
        "send it with `upload`, `inline_files` or a {name:base64} placeholder"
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
    return {"files": [*parts, *files]}
