"""Routes for uploads, and for the files of results."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Annotated
from urllib.parse import quote

from fastapi import Path, Query, Request
from fastapi.responses import StreamingResponse
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from sluicegate.model.errors import BadInput
from sluicegate.model.files import MAX_TOTAL_BYTES, File
from sluicegate.model.records import Name, StoredFile
from sluicegate.store.files import Manifest, uploaded_bytes
from sluicegate.store.storage import pieces_of
from sluicegate.web import caps
from sluicegate.web.api import shapes
from sluicegate.web.api.common import View, WholeClient, new_router
from sluicegate.web.auth import OperatorOrTenant, identify
from sluicegate.web.hiding import Viewer
from sluicegate.web.sizes import leave_unchecked

router = new_router("files")

_BYTES = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_AROUND_A_PART = 2**12


@router.post("/files", status_code=201, openapi_extra={"requestBody": {"content": _BYTES}})
async def upload(
    request: Request,
    client: WholeClient,
    view: View,
    caller: OperatorOrTenant,
    name: Annotated[str, Query(description="Its extension gives the file's type.")] = "",
    tenant: Name | None = None,
) -> File:
    """Store the body, or a form's one file. The reply goes where a task takes a file."""
    leave_unchecked(request)
    most = caps.upload_bytes(request) or MAX_TOTAL_BYTES
    too_large = HTTPException(413, f"an upload may have at most {most:,} bytes")
    is_form = request.headers.get("content-type", "").startswith("multipart/form-data")
    largest_body = most + _AROUND_A_PART * is_form
    if int(request.headers.get("content-length", 0)) > largest_body:
        raise too_large
    await caps.refuse_if_full(
        request, lambda: uploaded_bytes(client.deployment.storage, caller.name)
    )

    async def body() -> AsyncGenerator[bytes, None]:
        size = 0
        async for piece in request.stream():
            if (size := size + len(piece)) > largest_body:
                raise too_large
            await caps.pace_upload(request, len(piece))
            yield piece

    try:
        if not is_form:
            if not name:
                raise BadInput("name the file in the address, as in ?name=scan.pdf")
            return await view.upload(body(), name, tenant=tenant)
        form = await MultiPartParser(request.headers, body(), max_files=1, max_fields=10).parse()
        try:
            for _, part in form.multi_items():
                if isinstance(part, UploadFile):
                    if (part.size or 0) > most:
                        raise too_large
                    name = name or part.filename or ""
                    return await view.upload(pieces_of(part.file), name, tenant=tenant)
        finally:
            await form.close()
        raise BadInput("the form has no file")
    except MultiPartException as error:
        raise BadInput(f"the form cannot be read: {error.message}") from None
    except ClientDisconnect:
        raise BadInput("the body was cut short") from None


@router.delete("/files")
async def delete_uploads(
    view: View, caller: OperatorOrTenant, older_than: str, tenant: Name | None = None
) -> shapes.Counted:
    """Delete the uploads of a certain age, such as `7d`. `0s` takes them all."""
    return shapes.Counted(count=await view.delete_uploads(older_than, tenant=tenant))


@router.get("/tasks/{id:segment}/files")
async def files(
    id: str, request: Request, view: View, caller: OperatorOrTenant
) -> list[StoredFile]:
    """The files of the task's result, also once its record is gone."""
    return await _visible(request, await view.task(id)._manifest())


@router.get(
    "/tasks/{id:segment}/files/{n}",
    response_class=StreamingResponse,
    responses={200: {"content": _BYTES}},
)
async def open(
    id: str, n: Annotated[int, Path(ge=0)], request: Request, view: View, caller: OperatorOrTenant
) -> StreamingResponse:
    """One of those files. The first is 0."""
    manifest = await (task := view.task(id))._manifest()
    if n >= len(listed := await _visible(request, manifest)):
        raise HTTPException(404, f"task {id[:200]!r} has no file {n}; it has {len(listed)}")
    file = listed[n]
    pieces = task._read(manifest, file)
    first = await anext(pieces)  # A fault that is known by now still gets its status.

    async def body() -> AsyncIterator[bytes]:
        async with aclosing(pieces):
            yield first
            async for piece in pieces:
                await caps.pace_download(request)
                yield piece

    headers = {
        "Content-Length": str(file.size),
        "Content-Type": file.media_type,
        # It may be a page with a script, which must not run as one of ours.
        "Content-Disposition": f'attachment; filename="{quote(file.name)}"',
        "Content-Security-Policy": "sandbox; default-src 'none'",
        "ETag": f'"{file.sha256}"',
    }
    return StreamingResponse(body(), headers=headers)


async def _visible(request: Request, manifest: Manifest) -> list[StoredFile]:
    return Viewer(request, await identify(request)).files(manifest.task.handler, manifest.files)
