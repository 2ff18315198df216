"""A document is two tasks: its text is read, and then summarised."""

import asyncio

from pydantic import BaseModel

from sluicegate import Client, Record, Status, TaskNotFound, TenantClient

READING = "read/"
SUMMARY = "summary/"

_LONGEST_PROMPT = 6000
"""Characters. The estimate in sluicegate.toml allows for this many."""
_clients: dict[asyncio.AbstractEventLoop, Client] = {}


class Document(BaseModel):
    """What customers see: nothing of our providers, keys or prices."""

    id: str
    status: Status
    error: str | None = None
    text: str | None = None
    summary: str | None = None


async def start(tasks: TenantClient, id: str, url: str, pages: int) -> None:
    await tasks.submit(
        "ocr", {"url": url, "pages": pages}, id=READING + id, metadata={"document": id}
    )


async def summarise(record: Record) -> None:
    """The worker's `on_final`. It may get a record twice, and the id makes that harmless."""
    if record.status is Status.SUCCEEDED and record.tenant and "document" in record.metadata:
        tasks = (await _shared_client()).for_tenant(record.tenant)
        prompt = f"Summarise this document.\n\n{record.result['text'][:_LONGEST_PROMPT]}"
        await tasks.submit("summary", {"prompt": prompt}, id=SUMMARY + record.metadata["document"])


async def get(tasks: TenantClient, id: str) -> Document:
    reading = await tasks.get(READING + id)
    if reading.status is not Status.SUCCEEDED:
        return _at_step(id, reading)
    text = reading.result["text"]
    try:
        summary = await tasks.get(SUMMARY + id)
    except TaskNotFound:  # `summarise` is about to create it.
        return Document(id=id, status=Status.RUNNING, text=text)
    return _at_step(id, summary, text=text, summary=(summary.result or {}).get("text"))


async def _shared_client() -> Client:
    """One for each event loop: a worker has one, and each test has its own deployment and loop."""
    if (loop := asyncio.get_running_loop()) not in _clients:
        _clients[loop] = await Client.connect()
    return _clients[loop]


def _at_step(id: str, step: Record, **texts: str | None) -> Document:
    error = step.error.code if step.error and step.status.final else None
    return Document(id=id, status=step.status, error=error, **texts)
