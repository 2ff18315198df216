"""The deployment's files, in a folder or a bucket: streamed, whole or absent, and encrypted."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from temporalio.api.common.v1 import Payload, Payloads
from temporalio.converter import PayloadCodec

from sluicegate.model.errors import ConfigError, StorageError
from sluicegate.store.places import PIECE, Bucket, Directory

_ENCODED = b"\x89sluicegate\r\n\x00\x01\x02"
"""An encoded file begins so. Each piece follows as its length and what the codec made of it."""
_LENGTH_BYTES = 4
_LONGEST_FRAME = 16 * PIECE


class Content(NamedTuple):
    size: int
    sha256: str


class Storage:
    """Keys are paths that the code makes. A missing one raises `FileNotFoundError`."""

    def __init__(self, where: Path | str, prefix: str = "", codec: PayloadCodec | None = None):
        self.where = where if isinstance(where, str) else where.absolute()
        self._prefix = prefix
        self._codec = codec

    async def put(self, key: str, source: bytes | AsyncIterable[bytes]) -> Content:
        """An error from `source` passes through, and leaves nothing under the key."""
        digest, size, failure = hashlib.sha256(), 0, list[Exception]()

        async def pieces() -> AsyncIterator[bytes]:
            nonlocal size
            encoded = False
            try:
                async for piece in _evened(source):
                    # A plain file that happens to begin like an encoded one is framed too.
                    if not size and (self._codec or piece.startswith(_ENCODED)):
                        encoded, start = True, _ENCODED
                    else:
                        start = b""
                    digest.update(piece)
                    size += len(piece)
                    yield start + await self._frame(piece) if encoded else piece
            except Exception as error:
                failure.append(error)
                raise

        try:
            with self._reaching("write to"):
                await self._place.write(key, pieces())
        except Exception as error:
            raise (failure or [error])[0] from None
        return Content(size, digest.hexdigest())

    async def read(self, key: str, sha256: str | None = None) -> AsyncGenerator[bytes, None]:
        """With a digest, the last piece comes only if the whole matches it."""
        digest, held = hashlib.sha256(), b""
        with self._reaching("read from"):
            async with aclosing(self._place.read(key)) as stored:
                async for piece in self._decoded(_Reader(stored)):
                    if held:
                        yield held
                    digest.update(held := piece)
        if sha256 not in (None, digest.hexdigest()):
            raise StorageError(f"the file {key} in {self.where} is not the one that was stored")
        yield held

    async def get(self, key: str) -> bytes:
        return b"".join([piece async for piece in self.read(key)])

    async def copy(self, key: str, sha256: str | None = None) -> IO[bytes]:
        """A temporary file with the content, ready to be read."""
        return await spooled(self.read(key, sha256))

    async def exists(self, key: str) -> bool:
        with self._reaching("read from"):
            return await self._place.exists(key)

    async def names(self, folder: str) -> list[str]:
        """Of the files and folders directly within."""
        with self._reaching("read from"):
            return await self._place.names(folder)

    async def size(self, folder: str) -> int:
        """The bytes of the files directly within."""
        with self._reaching("read from"):
            return await self._place.size(folder)

    async def delete(self, key: str) -> None:
        """A file, or a folder with all that is in it. A missing one is no error."""
        with self._reaching("delete from"):
            await self._place.delete(key)

    @property
    def is_absent(self) -> bool:
        """Whether it is a folder in which this deployment has never stored anything."""
        return isinstance(self.where, Path) and not (self.where / self._prefix).is_dir()

    def check(self) -> None:
        """Raises `ConfigError` if this process could never use it."""
        _ = self._place

    @cached_property
    def _place(self) -> Directory | Bucket:
        if isinstance(self.where, Path):
            return Directory(self.where / self._prefix)
        return Bucket(f"{self.where}/{self._prefix}")

    @contextmanager
    def _reaching(self, verb: str) -> Iterator[None]:
        faults = self._place.faults
        try:
            yield
        except faults as error:
            if isinstance(error, FileNotFoundError) and verb == "read from":
                raise
            cause = getattr(error, "strerror", None) or str(error).partition("\n")[0][:300]
            raise StorageError(f"cannot {verb} {self.where}: {cause}") from None

    async def _frame(self, piece: bytes) -> bytes:
        payloads = [Payload(metadata={"encoding": b"binary/plain"}, data=piece)]
        payloads = await self._codec.encode(payloads) if self._codec else payloads
        frame: bytes = Payloads(payloads=payloads).SerializeToString()
        return len(frame).to_bytes(_LENGTH_BYTES) + frame

    async def _decoded(self, stored: "_Reader") -> AsyncIterator[bytes]:
        if (start := await stored.take(len(_ENCODED))) != _ENCODED:
            yield start + await stored.take(PIECE - len(start))
            while piece := await stored.take(PIECE):
                yield piece
            return
        while length := int.from_bytes(await stored.take(_LENGTH_BYTES)):
            if length > _LONGEST_FRAME or len(frame := await stored.take(length)) < length:
                raise StorageError(f"a file in {self.where} has been damaged")
            payloads = list(Payloads.FromString(frame).payloads)
            for payload in await self._codec.decode(payloads) if self._codec else payloads:
                if payload.metadata["encoding"] != b"binary/plain":
                    raise ConfigError(
                        "the file is encrypted, and this process cannot read it; give it the "
                        "workers' encryption_keys_env or data_converter"
                    )
                yield payload.data


async def spooled(source: bytes | AsyncIterable[bytes]) -> IO[bytes]:
    """A temporary file with these bytes, ready to be read."""
    with ExitStack() as on_failure:
        file = on_failure.enter_context(TemporaryFile())
        async for piece in _evened(source):
            await asyncio.to_thread(file.write, piece)
        file.seek(0)
        on_failure.pop_all()
    return file


async def pieces_of(file: IO[bytes]) -> AsyncIterator[bytes]:
    while piece := await asyncio.to_thread(file.read, PIECE):
        yield piece


class _Reader:
    """Cuts a stream into pieces of any wanted size."""

    def __init__(self, stream: AsyncIterable[bytes]) -> None:
        self._stream, self._buffer = aiter(stream), bytearray()

    async def take(self, size: int) -> bytes:
        """Fewer bytes only at the end."""
        while len(self._buffer) < size and (more := await anext(self._stream, None)) is not None:
            self._buffer += more
        taken = bytes(self._buffer[:size])
        del self._buffer[:size]
        return taken


async def _evened(source: bytes | AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    if isinstance(source, bytes):
        for start in range(0, len(source), PIECE):
            yield source[start : start + PIECE]
        return
    reader = _Reader(source)
    while piece := await reader.take(PIECE):
        yield piece
