"""The sizes that a request may have, checked before any route parses or validates it.

Parsing and validation take time and memory for each value, and hold up every other request
meanwhile. So the bytes are counted first, then the values, and only then is the body parsed.
"""

import json
from codecs import BOM_UTF8
from dataclasses import dataclass

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sluicegate.model.errors import BadInput, SluicegateError
from sluicegate.web import caps, errors
from sluicegate.web.auth import identify

LARGEST_BODY = 4 * 2**20
MOST_FIELDS = 100
"""Of a query or a form."""
_LARGEST_STRANGERS_BODY = 64 * 2**10
_LONGEST_ADDRESS = 32 * 2**10
_LONGEST_TEXT = 32 * 2**10
_LARGEST_NUMBER = 10**30
_MOST_VALUES = 350_000
"""In a JSON body with its keys, or escapes in a form. Any 256 KiB of parameters fits."""
_MOST_CHECKED_VALUES = 100_000
"""Outside the opaque fields. It is enough for 10,000 plans that set every field."""
_LONGEST_LIST, _LONGEST_INNER_LIST, _LARGEST_TABLE = 1000, 100, 10_000
_DEEPEST = 100
_OPAQUE = ("params", "metadata", "confirmation", "data")
"""Fields of a body, or of an item in its lists, that no model looks into value by value.

`data` is a payload's, for the codec."""
_BYTES_PER_REQUEST, _VALUES_PER_REQUEST = 64 * 2**10, 1000
"""So much of a body counts as one more request of its tenant."""
_PLAIN = bytes(byte for byte in range(128) if byte != ord("%"))

_Path = tuple[str | int, ...]


@dataclass
class SizeLimits:
    """Middleware that checks the address at once, and the body when a route asks for it."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request, begun = Request(scope, receive), False
        state = request.state
        try:
            _check_address(scope)
        except BadInput as error:
            return await (await errors.reply(request, error))(scope, receive, send)

        async def checked() -> Message:
            nonlocal begun
            if begun or getattr(state, "sluicegate_own_limit", False):
                return await receive()
            begun = True
            try:
                body = await _read(request)
                _check_body(request, body)
            except SluicegateError as error:
                raise errors.RefusedBody(error) from None
            return {"type": "http.request", "body": body}

        return await self.app(scope, checked, send)


def leave_unchecked(request: Request) -> None:
    """For a route that takes any body, and stops reading it at a limit of its own."""
    request.state.sluicegate_own_limit = True


def _check_address(scope: Scope) -> None:
    query = scope["query_string"]
    if len(scope["path"]) + len(query) > _LONGEST_ADDRESS:
        raise BadInput(f"the address is longer than {_LONGEST_ADDRESS // 2**10} KiB")
    if query.count(b"&") >= MOST_FIELDS:
        raise BadInput(f"the query has more than {MOST_FIELDS} fields")


async def _read(request: Request) -> bytes:
    announced, body = int(request.headers.get("content-length", 0)), bytearray()
    while announced <= LARGEST_BODY and len(body) <= LARGEST_BODY:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise BadInput("the body was cut short")
        body += (piece := message.get("body", b""))
        if len(body) > _LARGEST_STRANGERS_BODY:
            await identify(request)  # A form is read before its route asks who calls.
            caps.charge(request, len(piece) / _BYTES_PER_REQUEST)
        if not message.get("more_body") and len(body) <= LARGEST_BODY:
            return bytes(body)
    raise HTTPException(413, f"the body is larger than {LARGEST_BODY // 2**20} MiB")


def _check_body(request: Request, body: bytes) -> None:
    kind = request.headers.get("content-type", "").lower()
    if "multipart/" in kind:
        raise BadInput("the body cannot be multipart; send JSON, or a form that is URL-encoded")
    if not json.detect_encoding(body).startswith("utf-8"):
        raise BadInput("the body must be UTF-8")
    if "urlencoded" in kind:
        _check_form(request, body)
    # Whatever else its type is said to be, since the codec's routes do not look at that.
    elif body.removeprefix(BOM_UTF8).lstrip().startswith((b"{", b"[")):
        _check_json(request, body)


def _charge_values(request: Request, values: int, what: str) -> None:
    if values > _MOST_VALUES:
        raise BadInput(f"the body has more than {_MOST_VALUES:,} {what}")
    if values > _VALUES_PER_REQUEST:
        caps.charge(request, values / _VALUES_PER_REQUEST)


def _check_form(request: Request, body: bytes) -> None:
    if body.count(b"&") >= MOST_FIELDS:
        raise BadInput(f"the form has more than {MOST_FIELDS} fields")
    _charge_values(request, len(body.translate(None, _PLAIN)), "escaped characters")
    for field in body.split(b"&"):
        if len(field) > _LONGEST_TEXT and not field.startswith(b"confirmation="):
            raise BadInput(f"a field of the form is longer than {_LONGEST_TEXT // 2**10} KiB")


def _check_json(request: Request, body: bytes) -> None:
    _charge_values(request, _count_values(body), "keys and values")
    try:
        document = json.loads(body)
    except RecursionError:
        raise _too_deep() from None
    except ValueError:
        return  # The route says where the fault is.
    _Walk().check(document, (), in_table=False)


def _count_values(body: bytes) -> int:
    """About how many keys and values some JSON has, by its punctuation outside strings."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (strings := unescaped.count(b'"') // 2) > _MOST_VALUES:
        return strings
    outside = b"".join(unescaped.split(b'"')[::2])
    return sum(map(outside.count, (b",", b":", b"[", b"{")))


class _Walk:
    """Checks the values that a route's model will validate one by one."""

    def __init__(self) -> None:
        self._left = _MOST_CHECKED_VALUES

    def check(self, value: object, path: _Path, *, in_table: bool) -> None:
        self._left -= 1
        if self._left < 0:
            most = f"{_MOST_CHECKED_VALUES:,}"
            raise BadInput(f"the body has more than {most} values outside params and metadata")
        if len(path) > _DEEPEST:
            raise _too_deep()
        if isinstance(value, str):
            _check_text(value, path)
        elif isinstance(value, int) and abs(value) > _LARGEST_NUMBER:
            raise _fault(path, "the number is too large")
        elif isinstance(value, list):
            if len(value) > (most_items := _LONGEST_INNER_LIST if path[1:] else _LONGEST_LIST):
                raise _fault(path, f"a list may have at most {most_items:,} items")
            for index, item in enumerate(value):
                self.check(item, (*path, index), in_table=False)
        elif isinstance(value, dict):
            if len(value) > _LARGEST_TABLE:
                raise _fault(path, f"a table may have at most {_LARGEST_TABLE:,} keys")
            for key, item in value.items():
                _check_text(key, path)
                if key in _OPAQUE and not in_table:  # In a table it may be a tenant's name.
                    _check_opaque(item, (*path, key))
                else:
                    self.check(item, (*path, key), in_table=True)


def _check_opaque(value: object, path: _Path) -> None:
    """Only its depth and its Unicode. It goes level by level, which is the fastest in Python."""
    level = [value]
    for _ in range(_DEEPEST):
        texts, inner = [], []
        for item in level:
            if isinstance(item, str):
                texts.append(item)
            elif isinstance(item, list):
                inner += item
            elif isinstance(item, dict):
                texts += item
                inner += item.values()
        _check_unicode("".join(texts), path)
        if not (level := inner):
            return
    raise _too_deep()


def _check_text(text: str, path: _Path) -> None:
    if len(text) > _LONGEST_TEXT:
        raise _fault(path, f"a text may have at most {_LONGEST_TEXT:,} characters")
    _check_unicode(text, path)


def _check_unicode(text: str, path: _Path) -> None:
    """JSON can hold half of a surrogate pair, which nothing can store or print."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _fault(path, "has text that is not valid Unicode") from None


def _too_deep() -> BadInput:
    return BadInput(f"the body is nested more than {_DEEPEST} levels deep")


def _fault(path: _Path, problem: str) -> BadInput:
    return BadInput(f"{'.'.join(str(part)[:60] for part in ('body', *path))}: {problem}")
