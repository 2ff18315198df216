"""Where `storage` keeps results' files and uploads. No key gives a name away.

tasks/TASK               the task's manifest, which outlasts its record
results/TENANT/TASK/ID   a file of its result, or an empty mark that it has uploads
uploads/TENANT/ID        an upload, whose id begins with its time; a PDF's is ID-PAGES
"""

import asyncio
import time
import uuid
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress

from pydantic import BaseModel

from sluicegate.model.errors import ConfigError, InvalidInput
from sluicegate.model.files import UPLOAD, File, files_in
from sluicegate.model.groups import batched
from sluicegate.model.pdf import count_pages
from sluicegate.model.records import StoredFile, TaskSummary, check_printable, check_text
from sluicegate.store.names import short
from sluicegate.store.storage import Storage, pieces_of, spooled

_AT_ONCE = 16
_TIME_DIGITS = 12


class Manifest(BaseModel):
    task: TaskSummary
    """It is not final if the task has uploads and has kept no file."""
    files: list[StoredFile] = []
    uploads: set[str] = set()
    """The keys of those that go when the task is erased."""


def result_key(tenant: str | None, task_id: str, file_id: str = "") -> str:
    """Without a file's id, the folder of all the task's files."""
    return f"results/{short(tenant)}/{short(task_id)}/{file_id}".removesuffix("/")


async def write_manifest(storage: Storage, manifest: Manifest) -> None:
    """Add to what is listed under the task's id."""
    task, earlier = manifest.task, None
    with suppress(ConfigError):  # The key that wrote it has been dropped.
        earlier = await read_manifest(storage, task.id)
    if earlier and earlier.task.tenant != task.tenant:  # Nothing could find its files any more.
        await storage.delete(result_key(earlier.task.tenant, task.id))
    elif earlier:
        uploads = manifest.uploads | earlier.uploads
        manifest = (manifest if manifest.files else earlier).model_copy(update={"uploads": uploads})
    if not manifest.files:  # A tenant's manifests are found by their folders.
        await storage.put(result_key(task.tenant, task.id, "uploads"), b"")
    await storage.put(f"tasks/{short(task.id)}", manifest.model_dump_json().encode())


async def read_manifest(storage: Storage, task_id: str) -> Manifest | None:
    return await _read(storage, short(task_id))


async def _read(storage: Storage, name: str) -> Manifest | None:
    with suppress(FileNotFoundError):
        return Manifest.model_validate_json(await storage.get(f"tasks/{name}"))
    return None


async def manifests(storage: Storage, tenant: str | None) -> AsyncIterator[Manifest]:
    """Those of one tenant's tasks, or with None of all."""
    names = await storage.names(f"results/{short(tenant)}" if tenant else "tasks")
    for group in batched(names, _AT_ONCE):
        some = (_read(storage, name) for name in group)
        for manifest in filter(None, await asyncio.gather(*some)):
            yield manifest


async def delete_files(
    storage: Storage, task_id: str, *tenants: str | None, keep_uploads: bool = False
) -> bool:
    """The manifest goes last, so that this can be repeated. False if there was none."""
    manifest = await read_manifest(storage, task_id)
    for key in manifest.uploads if manifest and not keep_uploads else ():
        await storage.delete(key)
    for tenant in {*tenants, *([manifest.task.tenant] if manifest else [])}:
        await storage.delete(result_key(tenant, task_id))
    if manifest:
        await storage.delete(f"tasks/{short(task_id)}")
    return manifest is not None


# Uploads.


async def write_upload(
    storage: Storage, tenant: str | None, name: str, content: bytes | AsyncIterable[bytes]
) -> File:
    try:
        name = check_printable(name.replace("\\", "/").rpartition("/")[2].strip(), 255)
    except ValueError as error:
        raise InvalidInput(f"the file's name {error}") from None
    id = f"{int(time.time() * 1000):0{_TIME_DIGITS}x}{uuid.uuid4().hex[_TIME_DIGITS:]}"
    with await spooled(content) as copy:
        if not copy.read(1):
            raise InvalidInput(f"the file {name!r} is empty")
        pages = await asyncio.to_thread(count_pages, copy)
        file = File(path=f"{UPLOAD}{short(tenant)}/{id}/{name}", pages=pages)
        copy.seek(0)
        stored = await storage.put(upload_key(file), pieces_of(copy))
    return file.model_copy(update=stored._asdict())


def upload_key(file: File) -> str:
    """It has the pages, so a task that claims fewer than it will be billed for finds no upload."""
    key = f"uploads/{file.path.removeprefix(UPLOAD).rpartition('/')[0]}"
    return f"{key}-{file.pages}" if file.pages else key


def own_uploads(params: object, tenant: str | None) -> set[str]:
    """The keys of a task's uploads, but for those that it only borrows from another owner."""
    return {upload_key(f) for f in files_in(params) if f.is_upload and _belongs_to(tenant, f)}


def _belongs_to(tenant: str | None, upload: File) -> bool:
    return upload.path.startswith(UPLOAD + short(tenant))


async def uploaded_bytes(storage: Storage, tenant: str) -> int:
    return await storage.size(f"uploads/{short(tenant)}")


async def check_upload(storage: Storage, file: File, tenant: str | None) -> None:
    """With a tenant, any other's upload is as good as missing."""
    is_own = tenant is None or _belongs_to(tenant, file)
    if not (is_own and await storage.exists(upload_key(file))):
        raise InvalidInput(
            f"there is no such upload as {file.name!r}; give the upload's reply unchanged, or "
            "upload it again"
        )


async def delete_uploads(storage: Storage, tenant: str | None, before: float) -> int:
    """Those of one tenant, or with None of all. Returns how many there were."""
    count = 0
    named = [] if tenant is None else [short(check_text("tenant", tenant))]
    for owner in named or await storage.names("uploads"):
        for id in await storage.names(f"uploads/{owner}"):
            if id[:_TIME_DIGITS] <= f"{int(before * 1000):0{_TIME_DIGITS}x}":
                await storage.delete(f"uploads/{owner}/{id}")
                count += 1
    return count
