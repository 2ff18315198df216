"""A document `17` is three tasks: `17` reads it, then `17.summary`, then `17.summary.video`."""

from contextlib import suppress

from pydantic import BaseModel

from sluicegate import FinalContext, Record, Status, TaskConflict, TaskNotFound, TenantClient


class Document(BaseModel):
    status: str = "EXPIRED"
    """It stays so if the document stopped halfway, and Temporal has since forgotten why."""
    error: str | None = None
    summary: str | None = None
    text_url: str | None = None
    video_url: str | None = None


async def next_step(record: Record, ctx: FinalContext) -> None:
    """The worker's `on_final`. It may get a record twice, and the id makes that harmless."""
    if record.status is not Status.SUCCEEDED or record.handler == "video":
        return
    if record.handler == "ocr":
        with await ctx.client.task(record.id).open() as file:
            handler, params = "summary", {"text": file.read(6000).decode(errors="ignore")}
    else:
        handler, params = "video", {"script": record.result["text"]}
    with suppress(TaskConflict):  # The customer has given the id to another task.
        await ctx.client.submit(handler, params, id=f"{record.id}.{handler}", tenant=record.tenant)


async def get(tasks: TenantClient, id: str) -> Document:
    """Records last for Temporal's retention, and files until they are erased."""
    document, video = Document(), f"{id}.summary.video"
    if await tasks.task(id).files():  # Raises `TaskNotFound` if there is neither.
        document.text_url = f"/gate/v1/tasks/{id}/files/0"
    for step in (id, f"{id}.summary", video):
        with suppress(TaskNotFound):
            record = await tasks.get(step)
            succeeded = record.status is Status.SUCCEEDED
            document.status = Status.RUNNING if succeeded else record.status
            document.error = record.error.code if record.error and record.status.final else None
            if succeeded and record.handler == "summary":
                document.summary = record.result["text"]
    with suppress(TaskNotFound):
        if await tasks.task(video).files():
            document.status = Status.SUCCEEDED
            document.video_url = f"/gate/v1/tasks/{video}/files/0"
    return document
