"""Reads the bodies of replies under caps, so that no provider can exhaust a worker."""

import asyncio
import math
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from io import BytesIO
from tempfile import SpooledTemporaryFile
from zipfile import ZIP_DEFLATED, ZIP_STORED, ZipFile

import httpx

from sluicegate.model.errors import SluicegateError
from sluicegate.model.records import ErrorCode

MAX_REPLY_BYTES = 128 * 2**20
"""After decompression. It is twice the largest result, since a result is often part of a reply."""
reply_seconds = ContextVar("reply_seconds", default=300.0)
"""How long a reply's body may take. A submit lifts this, since `submit_timeout` bounds it."""

_PIECE = 2**20
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class Unusable(SluicegateError):
    """The reply or the result can never be used, so asking for it again would not help."""

    code = ErrorCode.NO_RESULT


class TooLarge(Unusable):
    """The reply or the file is over a cap."""

    code = ErrorCode.RESULT_TOO_LARGE


class CappedBody(httpx.AsyncByteStream):
    """Takes over a reply's decompression, since httpx inflates each chunk whatever its size."""

    def __init__(self, response: httpx.Response, max_bytes: int, max_seconds: float) -> None:
        assert isinstance(response.stream, httpx.AsyncByteStream)
        self._stream = response.stream
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        self._is_success = response.is_success
        self._codings = response.headers.pop("content-encoding", "").lower()
        length = response.headers.get("content-length", "")
        self._announced = int(length) if length.isdecimal() else 0

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for piece in self._decoded():
            size += len(piece)
            if not self._is_success and size > _PIECE:
                return  # The status of an error still counts, however long its page is.
            if self._is_success and size > self._max_bytes:
                raise self._too_large()
            yield piece

    async def aclose(self) -> None:
        await self._stream.aclose()

    def check_announced_size(self) -> None:
        if self._is_success and self._announced > self._max_bytes:
            raise self._too_large()

    def _too_large(self) -> TooLarge:
        return TooLarge(f"the reply is larger than the limit of {self._max_bytes:,} bytes")

    async def _decoded(self) -> AsyncIterator[bytes]:
        decode = _decoder(self._codings)
        end = asyncio.get_running_loop().time() + self._max_seconds
        deadline = end if end < math.inf else None
        chunks = aiter(self._stream)
        while True:
            try:
                async with asyncio.timeout_at(deadline):
                    chunk = await anext(chunks, None)
            except TimeoutError:
                message = f"the reply did not end within the limit of {self._max_seconds:g} s"
                raise httpx.ReadTimeout(message) from None
            if chunk is None:
                return
            for piece in decode(chunk):
                yield piece
                if len(piece) == _PIECE:
                    await asyncio.sleep(0)  # Other tasks go on while a large reply inflates.


def _decoder(header: str) -> Callable[[bytes], Iterator[bytes]]:
    names = [name.strip() for name in header.split(",")]
    codings = [name for name in names if name in ("gzip", "x-gzip", "deflate", "br", "zstd")]
    if not codings:
        return lambda chunk: iter([chunk])
    if len(codings) > 1 or codings[0] in ("br", "zstd"):
        raise httpx.DecodingError(
            f"the reply is encoded as {header[:50]!r}, not as gzip or deflate"
        )
    inflater, started = zlib.decompressobj(_GZIP_OR_ZLIB), False

    def inflate(chunk: bytes) -> Iterator[bytes]:
        nonlocal inflater, started
        while not inflater.eof:
            try:
                piece = inflater.decompress(chunk, _PIECE)
            except zlib.error as error:
                if started or codings != ["deflate"]:
                    raise httpx.DecodingError(f"cannot decompress the reply: {error}") from None
                # Some servers send deflate without its header.
                inflater, started = zlib.decompressobj(-zlib.MAX_WBITS), True
                continue
            started, chunk = True, inflater.unconsumed_tail
            yield piece
            if not chunk and len(piece) < _PIECE:
                return

    return inflate


class _Spooled(httpx.AsyncByteStream):
    """Gathers a body on disk, so that replies which turn out to be endless take no memory."""

    def __init__(self, stream: httpx.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with SpooledTemporaryFile(_PIECE) as spool:
            async for piece in self._stream:
                spool.write(piece)
            await self._stream.aclose()
            spool.seek(0)
            yield spool.read()

    async def aclose(self) -> None:
        await self._stream.aclose()


async def read_whole(response: httpx.Response) -> None:
    """Read a streamed reply into its `content`, and close it."""
    assert isinstance(response.stream, httpx.AsyncByteStream)
    response.stream = _Spooled(response.stream)
    try:
        # httpx's own stream refers back to the reply, which would then wait for the collector.
        response.stream = httpx.ByteStream(await response.aread())
    finally:
        await response.aclose()


def unzip(content: bytes, name: str, max_bytes: int = MAX_REPLY_BYTES // 2) -> bytes | None:
    """Return the first file of this name in any folder of a zip, whatever size it claims."""
    with ZipFile(BytesIO(content)) as archive:
        for member in archive.infolist():
            if member.filename.rpartition("/")[2] != name:
                continue
            if member.file_size > max_bytes:
                raise TooLarge(f"{name} is larger than the limit of {max_bytes:,} bytes")
            # zipfile bounds the output of these two methods only, and only if given a size.
            if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
                raise Unusable(f"{name} is compressed in another way than with deflate")
            claimed, member.file_size = member.file_size, member.file_size + 2**16
            with archive.open(member) as file:
                data = file.read(claimed + 1)
            if len(data) > claimed:
                raise TooLarge(f"{name} is larger than the {claimed:,} bytes that its zip states")
            return data
    return None
