"""The two places that `storage` can name. Each takes and gives bytes by key, and nothing else."""

import asyncio
import math
import os
import shutil
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import IO

from sluicegate.model.errors import ConfigError

PIECE = 2**20

_ABANDONED_AFTER = 3600.0
"""A draft that nobody has written to for so long was left by a process that was killed."""
_DRAFT = ".sluicegate-draft-"
_PART = 8 * PIECE


class Directory:
    """A file is on the disk before it has its name, so it is whole after a power cut too.

    `obstore` can use a folder, but does not wait for the disk.
    """

    faults: tuple[type[Exception], ...] = (OSError,)

    def __init__(self, root: Path) -> None:
        self._root = root
        self._swept_at = -math.inf

    async def write(self, key: str, pieces: AsyncIterator[bytes]) -> None:
        last, draft = await anext(pieces, b""), self._root / f"{_DRAFT}{uuid.uuid4().hex}"
        # `parents=True` would leave those above open to all, and one may come to hold the database.
        for folder in () if self._root.is_dir() else (*reversed(self._root.parents), self._root):
            folder.mkdir(mode=0o700, exist_ok=True)
        try:
            with open(draft, "xb", opener=_only_for_its_owner) as file:  # noqa: ASYNC230
                async for piece in pieces:
                    await asyncio.to_thread(file.write, last)
                    last = piece
                await asyncio.to_thread(self._finish, file, last, draft, self._root / key)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    def _finish(self, file: IO[bytes], last: bytes, draft: Path, path: Path) -> None:
        file.write(last)
        file.flush()
        os.fsync(file.fileno())
        file.close()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.replace(path)
        if os.name == "posix":
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        if time.monotonic() > self._swept_at + _ABANDONED_AFTER:
            self._swept_at = time.monotonic()
            for left in self._root.glob(f"{_DRAFT}*"):
                with suppress(FileNotFoundError):
                    if left.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                        left.unlink()

    async def read(self, key: str) -> AsyncGenerator[bytes, None]:
        with (self._root / key).open("rb") as file:
            while piece := await asyncio.to_thread(file.read, PIECE):
                yield piece

    async def exists(self, key: str) -> bool:
        return (self._root / key).is_file()

    async def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError):
            names = await asyncio.to_thread(os.listdir, self._root / folder)
            return [name for name in names if not name.startswith(".")]  # such as .DS_Store
        return []

    async def size(self, folder: str) -> int:
        def size_of(name: str) -> int:
            with suppress(FileNotFoundError):
                return (self._root / folder / name).stat().st_size
            return 0

        return await asyncio.to_thread(sum, map(size_of, await self.names(folder)))

    async def delete(self, key: str) -> None:
        path = self._root / key
        with suppress(FileNotFoundError):
            await asyncio.to_thread(shutil.rmtree if path.is_dir() else os.unlink, path)


def _only_for_its_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class Bucket:
    """S3, or a server like it. The standard `AWS_*` variables say where it is, and give the key."""

    def __init__(self, url: str) -> None:
        try:
            from obstore.exceptions import BaseError
            from obstore.store import S3Store
        except ImportError:
            raise ConfigError(
                "storage in S3 needs an extra package: pip install 'sluicegate[s3]'"
            ) from None
        self.faults: tuple[type[Exception], ...] = (OSError, BaseError)
        endpoint = os.environ.get("AWS_ENDPOINT_URL", "")
        try:
            self._store = S3Store.from_url(
                url,
                # The library's own limit of 30 s would cover the whole of a download.
                client_options={"allow_http": endpoint.startswith("http:"), "timeout": "1h"},
                # Callers try again themselves, once they have said that it fails.
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
            )
        except (BaseError, ValueError) as error:
            raise ConfigError(f"storage: {str(error).splitlines()[0]}") from None

    async def write(self, key: str, pieces: AsyncIterator[bytes]) -> None:
        first, second = await anext(pieces, b""), await anext(pieces, None)

        async def all_pieces() -> AsyncIterator[bytes]:
            yield first + (second or b"")
            async for piece in pieces:
                yield piece

        content = first if second is None else all_pieces()  # in one request, or in parts
        await self._store.put_async(key, content, chunk_size=_PART, max_concurrency=2)

    async def read(self, key: str) -> AsyncGenerator[bytes, None]:
        async for piece in (await self._store.get_async(key)).stream(min_chunk_size=PIECE):
            yield bytes(piece)

    async def exists(self, key: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(await self._store.head_async(key))
        return False

    async def names(self, folder: str) -> list[str]:
        found = await self._store.list_with_delimiter_async(folder)
        paths = [*found["common_prefixes"], *(each["path"] for each in found["objects"])]
        return [path.rpartition("/")[2] for path in paths]

    async def size(self, folder: str) -> int:
        found = await self._store.list_with_delimiter_async(folder)
        return sum(each["size"] for each in found["objects"])

    async def delete(self, key: str) -> None:
        async for within in self._store.list_async(key):
            await self._store.delete_async([each["path"] for each in within])
        await self._store.delete_async(key)
