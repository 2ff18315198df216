"""Fetching the files that a result links to. Workers and `run` both do it here."""

import asyncio
import mimetypes
import re
import time
import uuid
from collections.abc import AsyncIterator, Callable, Container
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_jsonable_python

from sluicegate.handlers.configured import Configured
from sluicegate.handlers.contract import CALL_TIMEOUT, Context, Job, NotSent, Succeeded
from sluicegate.handlers.credentials import Credentials, mask, unmask
from sluicegate.handlers.fetch import FetchFailed, FileMissing
from sluicegate.handlers.result_files import is_for_links, links_in, type_by_name
from sluicegate.model import under_test
from sluicegate.model.errors import SluicegateError, StorageError
from sluicegate.model.links import Link
from sluicegate.model.logs import log
from sluicegate.model.records import StoredFile
from sluicegate.model.units import parse_duration
from sluicegate.store.storage import Storage

MAX_FILE_BYTES = 4 * 2**30
PASSING = (FetchFailed, NotSent)
"""After these errors, a link may work again however long it has failed."""

_MEDIA_TYPE = re.compile(r"[a-z]+/[\w.+-]{1,100}")
_ANY_TYPE = "application/octet-stream"


def links_of(result: Any, inputs: list[str], ctx: Context, credentials: Credentials) -> list[Link]:
    """Those of what a handler has answered, in a form that may be stored."""
    links = links_in(to_jsonable_python(result, bytes_mode="base64", fallback=str), inputs)
    for link in links:
        link.url = credentials.scrub(mask(link.url, ctx.api_key).encode(errors="replace")).decode()
    return [
        link
        for link in links
        if not (ctx.callback_url and link.url.startswith(ctx.callback_url))
        and under_test.may_reach(link.url)
    ]


@dataclass
class Download:
    """Of the files of one result."""

    handler: Configured
    ctx: Context
    credentials: Credentials
    job: Job | None
    inputs: list[str]
    allow_private: bool
    storage: Storage
    turns: asyncio.Semaphore
    name: str
    """What the files' names begin with."""
    key: Callable[[str, str], str]
    """Gives a file's key in the storage, from its id and its name."""

    async def fetch(
        self, links: list[Link], had: Container[int] = ()
    ) -> list[tuple[Link, Exception]]:
        """Give each link its `file`, and return those that have none. Raises `StorageError`.

        `had` are the places of those that are not wanted.

        A file may be late and a link may have expired, so for the handler's `result_wait` a missing
        one is asked for again, by the link that a new poll of its job gives.
        """
        errors: dict[int, Exception] = {}
        wanted = [place for place, link in enumerate(links) if not (link.file or place in had)]
        deadline, pause = None, 0.0
        while True:
            for place in wanted:
                errors.pop(place, None)
                try:
                    async with self.turns:
                        links[place].file = await self._fetch(links[place], place)
                except StorageError:
                    raise
                except (SluicegateError, NotSent) as error:
                    errors[place] = error
            wanted = [place for place, error in errors.items() if _may_come(links[place], error)]
            if not wanted or (deadline is not None and time.monotonic() >= deadline):
                return [(links[place], error) for place, error in sorted(errors.items())]
            deadline = deadline or time.monotonic() + parse_duration(self.handler.result_wait)
            await asyncio.sleep(min(pause, deadline - time.monotonic()))
            pause = pause * 2 or 1
            # A file is known by its place in the result, which only an equally long list keeps.
            if len(fresh := await self._new_links()) == len(links):
                for link, new in zip(links, fresh, strict=True):
                    link.url = new.url

    async def _new_links(self) -> list[Link]:
        if self.job is None or self.handler.direct:
            return []
        try:
            async with asyncio.timeout(CALL_TIMEOUT):
                answer = await self.handler.poll(self.job, self.ctx)
            if isinstance(answer, Succeeded):
                return links_of(answer.result, self.inputs, self.ctx, self.credentials)
        except Exception as error:  # A handler may raise anything, and the old links may yet work.
            cause = self.credentials.scrub_message(error)
            log.debug("task %s: no new links to its files: %r", self.ctx.task_id, cause)
        return []

    async def _fetch(self, link: Link, place: int) -> StoredFile:
        url = unmask(link.url, self.ctx.api_key)

        async def store(content_type: str, pieces: AsyncIterator[bytes]) -> StoredFile:
            kind, extension = _type_and_extension(content_type, url)
            id, name = uuid.uuid4().hex[:16], f"{self.name}-{place + 1}{extension}"
            size, sha256 = await self.storage.put(self.key(id, name), pieces)
            return StoredFile(
                name=name, size=size, media_type=kind, sha256=sha256, field=link.field, id=id
            )

        return await self.handler.download(
            url,
            store,
            self.ctx,
            may_be_text=not is_for_links(link.field),
            max_bytes=MAX_FILE_BYTES,
            allow_private=self.allow_private,
        )


def _may_come(link: Link, error: Exception) -> bool:
    return isinstance(error, PASSING) or (link.required and isinstance(error, FileMissing))


def _type_and_extension(content_type: str, url: str) -> tuple[str, str]:
    """The extension is from Python's table of types, so no text of the reply gets into a name."""
    said = content_type.partition(";")[0].strip().lower()
    for kind in (said, type_by_name(url) or ""):
        if (extension := mimetypes.guess_extension(kind, strict=False)) not in (None, ".bin"):
            return kind, str(extension)
    return said if _MEDIA_TYPE.fullmatch(said) else _ANY_TYPE, ".bin"
