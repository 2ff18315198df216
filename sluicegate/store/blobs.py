"""Data too large for one payload, kept as the input of small page workflows."""

import asyncio
import json
import uuid
import zlib
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.store.deployment import Deployment
from sluicegate.store.names import PAGE_WORKFLOW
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
    """Store `data` until it is discarded if `keep`, and else for the namespace's retention."""
    start = partial(
        deployment.temporal.start_workflow,
        PAGE_WORKFLOW,
        args=[data, keep],
        id=deployment.names.page(name),
        task_queue=deployment.names.task_queue,
        static_summary=summary
        or ("Part of a provider's backlog" if keep else "Part of a large result"),
    )
    with suppress(WorkflowAlreadyStartedError):
        await persistently("store a page", start)


async def read_page(deployment: Deployment, name: str) -> bytes:
    data: bytes = (await deployment.input(deployment.page(name)))[0]
    return data


async def write_result(deployment: Deployment, task_id: str, result: bytes) -> list[str]:
    """Return the pages that hold `result`, which is JSON. They are this task's alone."""
    packed = await asyncio.to_thread(zlib.compress, result, 1)
    names = []
    for start in range(0, len(packed), PIECE):
        piece = packed[start : start + PIECE]
        names.append(deployment.names.result_prefix(task_id) + uuid.uuid4().hex)
        await write_page(deployment, names[-1], piece, keep=False)
    return names


async def read_result(deployment: Deployment, pages: list[str], tenant: str | None = None) -> Any:
    async with _turns.setdefault((deployment, tenant), asyncio.Semaphore(_READ_AT_ONCE)):
        packed = b"".join([await read_page(deployment, name) for name in pages])
        return json.loads(await asyncio.to_thread(zlib.decompress, packed))
