"""Putting the files of rows' results beside the output."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from sluicegate.batch.state import Stored
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.connections import http_client
from sluicegate.handlers.contract import Job
from sluicegate.handlers.credentials import unmask
from sluicegate.handlers.downloads import Download, links_of
from sluicegate.handlers.result_files import links_in
from sluicegate.model.errors import SluicegateError, StorageError
from sluicegate.model.links import inputs_in
from sluicegate.model.records import Status, StoredFile, TaskSpec
from sluicegate.store.files import read_manifest, result_key
from sluicegate.store.storage import Storage

_AT_ONCE = 4

Saved = tuple[list[str | None], str | None]
"""A path or None for each file, and the last error."""


class Downloads:
    """Use it with `async with`."""

    def __init__(self, directory: Path, catalog: Catalog, named: str = "") -> None:
        """`named` is the folder as paths show it. By default they start beside it."""
        self._folder = named or directory.name
        self._target = Storage(directory)
        self._catalog = catalog
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._http = http_client(timeout=30)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def save(self, storage: Storage, key: str, id: str, row: Stored, spec: TaskSpec) -> Saved:
        """Copy the files that a worker has kept under the row's own `id`, or else fetch them."""
        outcome, kept = row.outcome, [StoredFile(**each) for each in row.kept]
        try:
            with suppress(StorageError):
                if id != row.task_id and (bundled := await read_manifest(storage, id)):
                    kept = bundled.files if bundled.task.status is Status.SUCCEEDED else []
            if kept:
                with suppress(FileNotFoundError):
                    async with self._turns:
                        return await self._copy(storage, key, id, spec, kept), None
            return await self._fetch(key, row.task_id, spec, outcome)
        except SluicegateError as error:
            return outcome["files"], str(error)

    async def _copy(
        self, storage: Storage, key: str, task_id: str, spec: TaskSpec, kept: list[StoredFile]
    ) -> list[str | None]:
        paths: list[str | None] = []
        for place, file in enumerate(kept, 1):
            name = f"{key}-{place}{Path(file.name).suffix}"
            source = storage.read(result_key(spec.tenant, task_id, file.id), file.sha256)
            await self._target.put(name, source)
            paths.append(f"{self._folder}/{name}")
        return paths

    async def _fetch(
        self, key: str, task_id: str, spec: TaskSpec, outcome: dict[str, Any]
    ) -> Saved:
        catalog, inputs = self._catalog, inputs_in(spec.params)
        if not links_in(outcome["result"], inputs):
            return [], None
        # The task may have moved to a handler or an account that only the workers know.
        handler = catalog.handler(spec.handler)
        if not handler.keep_files:
            return [], None
        ctx = catalog.direct_context(task_id, spec, self._http)
        links = links_of(outcome["result"], inputs, ctx, catalog.credentials)
        paths: list[str | None] = outcome["files"]
        paths = paths if len(paths) == len(links) else [None] * len(links)
        had = [place for place, path in enumerate(paths) if path]
        download = Download(
            handler,
            ctx,
            catalog.credentials,
            Job(unmask(outcome["job_id"], ctx.api_key)) if outcome["job_id"] else None,
            inputs,
            catalog.config.allow_private_urls,
            self._target,
            self._turns,
            name=key,
            key=lambda _, name: name,
        )
        errors = [error for link, error in await download.fetch(links, had) if link.required]
        for place, link in enumerate(links):
            if link.file:
                paths[place] = f"{self._folder}/{link.file.name}"
        return paths, catalog.credentials.scrub_message(errors[-1]) if errors else None
