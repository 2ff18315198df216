"""Saving the files that results link to."""

import asyncio
import mimetypes
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sluicegate.handlers.fetch import FetchFailed, download
from sluicegate.model.errors import SluicegateError

MAX_FILE_BYTES = 4 * 2**30

_AT_ONCE = 4
_RETRY_SECONDS = (1, 3)
_URL = re.compile(r"https?://\S+", re.IGNORECASE)


def result_urls(result: Any, params: Any) -> list[str]:
    """Return the URLs in a result's `files`, or else anywhere in it, but for the task's inputs."""
    if isinstance(result, dict) and isinstance(result.get("files"), list):
        return list(dict.fromkeys(_urls(result["files"])))
    inputs = set(_urls(params))
    return [url for url in dict.fromkeys(_urls(result)) if url not in inputs]


def _urls(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _urls(item)
    elif isinstance(value, str) and _URL.fullmatch(value):
        yield value


class Downloads:
    def __init__(self, directory: Path, *, allow_private: bool) -> None:
        self._directory = directory
        self._allow_private = allow_private
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def save(
        self, key: str, urls: list[str], saved: list[str | None]
    ) -> tuple[list[str | None], str | None]:
        """Fetch those not yet `saved`. Return a path or None for each, and the last error."""
        paths = saved or [None] * len(urls)
        problem = None
        for index, url in enumerate(urls):
            try:
                paths[index] = paths[index] or await self._persist(url, f"{key}-{index + 1}")
            except SluicegateError as error:
                problem = str(error)
            except OSError as error:
                problem = f"cannot write to {self._directory}: {error.strerror}"
        return paths, problem

    async def _persist(self, url: str, name: str) -> str:
        for seconds in _RETRY_SECONDS:
            try:
                return await self._fetch(url, name)
            except FetchFailed:
                await asyncio.sleep(seconds)
        return await self._fetch(url, name)

    async def _fetch(self, url: str, name: str) -> str:
        async with self._slots:
            self._directory.mkdir(exist_ok=True)
            draft = self._directory / f"{name}.part"
            try:
                with draft.open("wb") as file:
                    reply = await download(
                        url, file, max_bytes=MAX_FILE_BYTES, allow_private=self._allow_private
                    )
                    file.flush()
                    await asyncio.to_thread(os.fsync, file.fileno())
                name += _extension(reply.content_type, url)
                draft.replace(self._directory / name)
            finally:
                draft.unlink(missing_ok=True)
        return f"{self._directory.name}/{name}"


def _extension(content_type: str, url: str) -> str:
    """Take it from Python's table of types, so that no text of the reply gets into the name."""
    for kind in (content_type.partition(";")[0], mimetypes.guess_type(url.partition("?")[0])[0]):
        extension = mimetypes.guess_extension((kind or "").strip())
        if extension and extension != ".bin":
            return extension
    return ".bin"
