"""A file in storage is whole or absent, in a folder and in S3 alike."""

import asyncio
import hashlib
import random
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from sluicegate import Config, ConfigError
from sluicegate.handlers.result_files import is_for_links, links_in
from sluicegate.model.errors import StorageError
from sluicegate.model.links import inputs_in
from sluicegate.model.records import TaskSummary
from sluicegate.store.encryption import Encryption, new_key
from sluicegate.store.files import Manifest, read_manifest, write_manifest
from sluicegate.store.places import PIECE
from sluicegate.store.storage import _ENCODED, Storage
from sluicegate.testing import until

SECRET = b"the patient's name"


async def in_pieces(data, then=None):
    for start in range(0, len(data), 300_001):
        yield data[start : start + 300_001]
    if then:
        raise then


async def behaves(where):
    codec = Encryption(new_key(), "KEYS")
    plain, encrypted = Storage(where, "q"), Storage(where, "q", codec)
    large = SECRET + random.Random(1).randbytes(9 * PIECE)
    for storage in (plain, encrypted):
        for data in (b"", SECRET, _ENCODED + b"\0\0\0\1x", large[:PIECE], large):
            digest = hashlib.sha256(data).hexdigest()
            assert await storage.put("a/b", in_pieces(data)) == (len(data), digest)
            with await encrypted.copy("a/b", digest) as copy:
                assert copy.read() == data
    with pytest.raises(ConfigError, match="encrypted"):
        await plain.get("a/b")
    with pytest.raises(StorageError, match="not the one that was stored"):
        await encrypted.copy("a/b", "0" * 64)

    for size in (10, len(large)):
        with pytest.raises(ConnectionResetError):
            await plain.put("a/cut", in_pieces(large[:size], ConnectionResetError()))
    await plain.put("ab/c", b"x")
    assert (await plain.names("a"), await plain.exists("a/cut")) == (["b"], False)
    assert (await plain.size("ab"), await plain.size("never")) == (1, 0)

    await plain.delete("a")
    await plain.delete("never")
    assert (await plain.names("a"), await plain.get("ab/c")) == ([], b"x")
    with pytest.raises(FileNotFoundError):
        await plain.get("a/b")
    await encrypted.put("secret", SECRET)


async def test_a_folder(tmp_path):
    await behaves(tmp_path)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.name for path in files} == {"c", "secret"}
    assert not any(SECRET in path.read_bytes() or path.stat().st_mode & 0o077 for path in files)


async def test_a_bucket(bucket):
    await behaves(bucket)
    with pytest.raises(StorageError, match="cannot write to s3://other"):
        await Storage("s3://other").put("a", b"x")


async def test_a_kill_leaves_no_half_file(tmp_path):
    script = f"""
import asyncio, pathlib
from sluicegate.store.storage import Storage
async def endless():
    yield bytes({3 * PIECE})
    await asyncio.Future()
asyncio.run(Storage(pathlib.Path({str(tmp_path)!r})).put("video", endless()))
"""
    with subprocess.Popen([sys.executable, "-c", script]) as writer:  # noqa: ASYNC220
        await until(lambda: any(path.stat().st_size for path in tmp_path.iterdir()))
        writer.kill()
    assert not await Storage(tmp_path).exists("video")


async def test_a_write_that_is_cancelled_leaves_nothing(tmp_path):
    async def endless():
        yield bytes(3 * PIECE)
        await asyncio.Future()

    writing = asyncio.create_task(Storage(tmp_path).put("video", endless()))
    await until(lambda: list(tmp_path.iterdir()))
    writing.cancel()
    await asyncio.wait([writing])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("given", ["gs://bucket", "s3://", "s3://a/b?c", "", 3])
def test_storage_is_a_folder_or_a_bucket(given):
    with pytest.raises(ConfigError, match="storage: must be a folder"):
        Config.parse({"storage": given})


A, PAGE = "https://a.example/v.mp4?sig=1", "https://a.example/about"


@pytest.mark.parametrize(
    ("result", "params", "links"),
    [
        ({"files": [PAGE], "raw": {"self": A}}, {"url": PAGE}, [(PAGE, "files", True)]),
        ({"out": [{"url": A}, A], "in": PAGE}, {"url": PAGE}, [(A, "out.url", True)]),
        ({"video": {"url": PAGE, "type": "mp4"}}, {}, [(PAGE, "video.url", True)]),
        (PAGE, {}, [(PAGE, "", True)]),
        ({"name": "Acme", "site": PAGE}, {}, [(PAGE, "site", False)]),
        ({"text": f"see {A}", "files": []}, {}, []),
        ([f"{PAGE}/{n}" for n in range(101)], {}, []),
        ([A, *(f"{PAGE}/{n}" for n in range(101))], {}, [(A, "", True)]),
    ],
)
def test_which_urls_of_a_result_are_files(result, params, links):
    assert [(k.url, k.field, k.required) for k in links_in(result, inputs_in(params))] == links


def test_only_a_fields_last_word_says_that_it_holds_links():
    for field in ("files", "files.thumb", "data.url", "resultUrl", "output.video", "audio_file"):
        assert is_for_links(field), field
    for field in ("", "text", "output", "image_caption", "video.transcript", "profile"):
        assert not is_for_links(field), field


async def test_every_folder_that_is_made_for_it_is_private(tmp_path):
    await Storage(tmp_path / ".sluicegate" / "files", "queue").put("a", b"a")
    assert (tmp_path / ".sluicegate").stat().st_mode & 0o777 == 0o700


async def test_a_manifest_under_a_dropped_key_gives_way_to_a_new_one(tmp_path):
    old, new = (Storage(tmp_path, "q", Encryption(new_key(), "KEYS")) for _ in range(2))
    task = TaskSummary(id="x", handler="ocr", created_at=datetime.now(UTC))
    await write_manifest(old, Manifest(task=task, uploads={"uploads/old"}))
    with pytest.raises(ConfigError, match="key"):
        await read_manifest(new, "x")

    await write_manifest(new, Manifest(task=task, uploads={"uploads/new"}))

    assert (await read_manifest(new, "x")).uploads == {"uploads/new"}
