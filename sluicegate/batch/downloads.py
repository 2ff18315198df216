"""Saving the files that results link to."""

import asyncio
import mimetypes
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from pydantic_core import to_jsonable_python

from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.configured import Configured
from sluicegate.handlers.connections import http_client
from sluicegate.handlers.contract import Context, Job, NotSent, Succeeded
from sluicegate.handlers.credentials import unmask
from sluicegate.handlers.fetch import FetchFailed, FileMissing
from sluicegate.model.errors import InvalidTask, SluicegateError
from sluicegate.model.logs import log
from sluicegate.model.params import strings_in
from sluicegate.model.records import TaskSpec
from sluicegate.model.units import parse_duration

MAX_FILE_BYTES = 4 * 2**30

_AT_ONCE = 4
_POLL_TIMEOUT = 600.0
_URL = re.compile(r"https?://\S+", re.IGNORECASE)


def result_urls(result: Any, params: Any) -> list[str]:
    """Return the URLs in a result's `files`, or else anywhere in it, but for the task's inputs."""
    if isinstance(result, dict) and isinstance(result.get("files"), list):
        return list(dict.fromkeys(_urls(result["files"])))
    inputs = set(_urls(params))
    return [url for url in dict.fromkeys(_urls(result)) if url not in inputs]


def _urls(value: Any) -> Iterator[str]:
    return filter(_URL.fullmatch, strings_in(value))


class Downloads:
    """Use it with `async with`."""

    def __init__(self, directory: Path, catalog: Catalog) -> None:
        self._directory = directory
        self._catalog = catalog
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._http = http_client(timeout=30)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def save(
        self, key: str, task_id: str, spec: TaskSpec, outcome: dict[str, Any]
    ) -> tuple[list[str | None], str | None]:
        """Fetch the files that `outcome` lacks. Return a path or None for each, and the last error.

        A file may be late and a link may have expired, so for the handler's `result_wait` a missing
        one is asked for again, by the link that a new poll of its job gives.
        """
        urls = result_urls(outcome["result"], spec.params)
        paths: list[str | None] = outcome["files"] or [None] * len(urls)
        wanted = [index for index, path in enumerate(paths) if not path]
        if not wanted:
            return paths, None
        try:  # The task may have moved to a handler or an account that only the workers know.
            handler = self._catalog.handler(spec.handler)
            ctx = self._catalog.direct_context(task_id, spec, self._http)
        except InvalidTask as error:
            return paths, str(error)
        problems: dict[int, str] = {}
        deadline, pause = None, 0.0
        while True:
            for index in wanted.copy():
                try:
                    paths[index] = await self._fetch(
                        handler, ctx, urls[index], f"{key}-{index + 1}"
                    )
                    problems.pop(index, None)
                except (FileMissing, FetchFailed, NotSent) as error:
                    problems[index] = str(error)
                    continue
                except SluicegateError as error:
                    problems[index] = str(error)
                except OSError as error:
                    problems[index] = f"cannot write to {self._directory}: {error.strerror}"
                wanted.remove(index)
            if not wanted or (deadline is not None and time.monotonic() >= deadline):
                break
            deadline = deadline or time.monotonic() + parse_duration(handler.result_wait)
            await asyncio.sleep(min(pause, deadline - time.monotonic()))
            pause = pause * 2 or 1
            fresh = await self._new_links(handler, ctx, outcome["job_id"], spec)
            # A file is known by its place in the result, which only an equally long list keeps.
            urls = fresh if len(fresh) == len(urls) else urls
        if not problems:
            return paths, None
        return paths, self._catalog.credentials.scrub_message(problems[max(problems)])

    async def _new_links(
        self, handler: Configured, ctx: Context, job_id: str | None, spec: TaskSpec
    ) -> list[str]:
        if job_id is None:
            return []
        try:
            async with self._slots, asyncio.timeout(_POLL_TIMEOUT):
                answer = await handler.poll(Job(unmask(job_id, ctx.api_key)), ctx)
            if isinstance(answer, Succeeded):
                return result_urls(to_jsonable_python(answer.result), spec.params)
        except Exception as error:  # A handler may raise anything, and the old links may yet work.
            cause = self._catalog.credentials.scrub_message(error)
            log.debug("task %s: no new links to its files: %r", ctx.task_id, cause)
        return []

    async def _fetch(self, handler: Configured, ctx: Context, url: str, name: str) -> str:
        allow_private = self._catalog.config.allow_private_urls
        async with self._slots:
            self._directory.mkdir(exist_ok=True)
            draft = self._directory / f"{name}.part"
            try:
                with draft.open("wb") as file:
                    kind = await handler.download(
                        url, file, ctx, max_bytes=MAX_FILE_BYTES, allow_private=allow_private
                    )
                    await asyncio.to_thread(os.fsync, file.fileno())
                name += _extension(kind, url)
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
