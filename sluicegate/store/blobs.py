"""Data too large for one payload, kept as the input of small page workflows."""

import asyncio
import json
import uuid
import zlib
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from io import BytesIO
from tempfile import TemporaryFile
from typing import IO, Any
from weakref import WeakValueDictionary

from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.store.deployment import Deployment
from sluicegate.store.retries import persistently

PIECE = 1024 * 1024
"""Half of Temporal's payload limit, which leaves room for a codec."""
MAX_RESULT = 64 * PIECE
_READ_AT_ONCE = 2
"""Reading a result takes several times its size in memory, so a tenant's results take turns."""

_turns: WeakValueDictionary[tuple[Deployment, str | None], asyncio.Semaphore] = (
    WeakValueDictionary()
)


async def write_page(
    deployment: Deployment, name: str, data: bytes, *, keep: bool, summary: str = ""
) -> None:
    """As `Deployment.start_page`, but it tries until the page is there."""
    summary = summary or ("Part of a provider's backlog" if keep else "Part of a large result")
    start = partial(deployment.start_page, deployment.names.page(name), summary, data, keep=keep)
    with suppress(WorkflowAlreadyStartedError):
        await persistently("store a page", start)


async def read_page(deployment: Deployment, name: str) -> bytes:
    data: bytes = (await deployment.input(deployment.page(name)))[0]
    return data


def write_result(deployment: Deployment, task_id: str, result: bytes) -> Awaitable[list[str]]:
    """Gives the pages that hold `result`, which is JSON. They are this task's alone.

    It lies on disk while they are written, so that many large results take little memory.
    """
    file: IO[bytes]
    try:
        file = TemporaryFile(buffering=0)  # noqa: SIM115
        if file.write(result) < len(result):
            raise OSError
        file.seek(0)
    except OSError:  # A full disk must not cost a paid result.
        file = BytesIO(result)
    return _write_pages(deployment, deployment.names.result_prefix(task_id), file)


async def _write_pages(deployment: Deployment, prefix: str, file: IO[bytes]) -> list[str]:
    packer, packed, names = zlib.compressobj(1), b"", []
    with file:
        while not file.closed:
            if piece := file.read(PIECE):
                packed += await asyncio.to_thread(packer.compress, piece)
            else:
                packed += packer.flush()
                file.close()
            while len(packed) >= PIECE or (packed and file.closed):
                names.append(prefix + uuid.uuid4().hex)
                await write_page(deployment, names[-1], packed[:PIECE], keep=False)
                packed = packed[PIECE:]
    return names


async def copy_result(deployment: Deployment, task_id: str, pages: list[str]) -> list[str]:
    """Retention counts from when a page was written, so a task's new life needs new ones."""
    names = [deployment.names.result_prefix(task_id) + uuid.uuid4().hex for _ in pages]
    for old, new in zip(pages, names, strict=True):
        await write_page(deployment, new, await read_page(deployment, old), keep=False)
    return names


async def read_result(deployment: Deployment, pages: list[str], tenant: str | None = None) -> Any:
    async with _turns.setdefault((deployment, tenant), asyncio.Semaphore(_READ_AT_ONCE)):
        packed = b"".join([await read_page(deployment, name) for name in pages])
        return json.loads(await asyncio.to_thread(zlib.decompress, packed))
