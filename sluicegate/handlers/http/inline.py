"""Files inside a request's body, as base64, with no file ever in memory whole.

The request is built with a short mark in each file's place. Its body is then written to disk with
the files filled in, and is sent from there.
"""

import base64
import re
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from tempfile import TemporaryFile
from typing import IO, Any

import httpx

from sluicegate.model.files import File

_MARK = secrets.token_hex(16)
"""No encoding alters it, and no parameter can hold it by chance."""
_MARKED = re.compile(f"{_MARK}([0-9a-f]{{64}})".encode())
_PIECE = 3 * 2**16
"""A multiple of three, so that the pieces' base64 can be joined."""

_SIGNATURES = {
    "image/png": (re.compile(rb"\x89PNG"), "png"),
    "image/jpeg": (re.compile(rb"\xff\xd8\xff"), "jpg"),
    "image/gif": (re.compile(rb"GIF8[79]a"), "gif"),
    "image/webp": (re.compile(rb"RIFF....WEBP", re.DOTALL), "webp"),
    "application/pdf": (re.compile(rb"%PDF-"), "pdf"),
}
"""How each type begins, and its extension."""


def named_by_content(given: Any, copies: Mapping[str, IO[bytes]]) -> Any:
    """Give a picture or PDF that is named as another of them its true extension, and so type."""
    file = File.of(given)
    if file.media_type not in _SIGNATURES or not (copy := copies.get(str(file.sha256))):
        return given
    start = next(_pieces(copy), b"")
    copy.seek(0)
    for media_type, (signature, extension) in _SIGNATURES.items():
        if media_type != file.media_type and signature.match(start):
            file = file.model_copy(update={"path": f"{file.path.rpartition('.')[0]}.{extension}"})
            return file if isinstance(given, File) else file.model_dump()
    return given


def as_base64(file: File) -> str:
    return f"{_MARK}{file.sha256}"


def as_data_url(file: File) -> str:
    return f"data:{file.media_type};base64,{as_base64(file)}"


FORMS: dict[str, Callable[[File], str]] = {
    "base64": as_base64,
    "data_url": as_data_url,
    "name": lambda file: file.name,
    "media_type": lambda file: file.media_type,
}
"""What `{name:form}` makes of a file."""


class FileStream(httpx.AsyncByteStream):
    """A body that is read from an open file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in _pieces(self._file):
            yield piece


def fill_in(
    request: httpx.Request, copies: Mapping[str, IO[bytes]]
) -> tuple[httpx.Request, IO[bytes]]:
    """Return the request with its files, and the temporary file of its body, to close later."""
    assert isinstance(request.stream, httpx.SyncByteStream)
    in_a_form = "urlencoded" in request.headers.get("content-type", "")
    body = TemporaryFile()  # noqa: SIM115
    for chunk in request.stream:
        text, *rest = _MARKED.split(chunk)
        body.write(text)
        for digest, text in zip(rest[::2], rest[1::2], strict=True):
            for piece in map(base64.b64encode, _pieces(copies[digest.decode()])):
                body.write(_for_a_form(piece) if in_a_form else piece)
            body.write(text)
    request.headers["Content-Length"] = str(body.tell())
    stream = FileStream(body)
    return httpx.Request(request.method, request.url, headers=request.headers, stream=stream), body


def _for_a_form(encoded: bytes) -> bytes:
    return encoded.replace(b"+", b"%2B").replace(b"/", b"%2F").replace(b"=", b"%3D")


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    while piece := file.read(_PIECE):
        yield piece
