"""No reply can exhaust a worker, whichever handler reads it."""

import asyncio
import gzip
import json
import struct
import tracemalloc
import zlib
from io import BytesIO
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZipFile

import httpx
import pytest
from pydantic import BaseModel

from sluicegate import Config, Handler, Job, Succeeded, Throttled
from sluicegate.handlers.bodies import TooLarge, Unusable, unzip
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.documents import memory_needed
from sluicegate.testing import Fault, SimulatedProvider
from tests.handlers.stub import Answer, acme, load, submit

MIB = 2**20


class Plain(Handler[BaseModel]):
    key = "plain"

    async def submit(self, params, ctx):
        raise NotImplementedError

    async def poll(self, job, ctx):
        return Succeeded((await ctx.http.get(job.id)).json())


@pytest.fixture
def peak_memory():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize("fault", [Fault.endless, Fault.gzip_bomb])
async def test_an_endless_or_inflating_reply_ends_its_job_and_takes_no_memory(
    fault, ctx, peak_memory
):
    with SimulatedProvider() as provider:
        provider.on_poll.always(fault())
        handlers = Catalog(
            Config.parse({"handlers": {"x": provider.handler()}}), [Plain()]
        ).handlers
        for key, id in (("x", "j1"), ("plain", f"{provider.url}/jobs/j1")):
            failed = await handlers[key].poll(Job(id), ctx)
            assert failed.code == "result_too_large"
            assert "limit of 134,217,728 bytes" in failed.message
    assert peak_memory() < 20 * MIB


async def test_a_reply_that_announces_its_size_is_refused_unread(serve, ctx):
    api = serve({"GET /jobs/j": Answer(headers={"Content-Length": 500 * MIB})})
    assert "max_reply_bytes" in (await load(acme(api.url)).poll(Job("j"), ctx)).message


async def test_a_small_reply_of_very_many_values_is_not_parsed(serve, ctx, peak_memory):
    api = serve({"GET /jobs/j": Answer(b"[" + b"{}," * 3_000_000 + b"0]")})
    assert (await load(acme(api.url)).poll(Job("j"), ctx)).code == "result_too_large"
    assert peak_memory() < 50 * MIB


@pytest.mark.parametrize("padding", range(4))
def test_marks_within_text_are_not_counted_as_values(padding):
    content = json.dumps([" " * padding + '\\"{[,' * 10**6, 1]).encode()
    assert memory_needed(content) < 2.01 * len(content)


@pytest.mark.parametrize("escaped", [True, False])
def test_one_emoji_makes_a_long_text_four_times_as_large(escaped):
    content = json.dumps(["\N{GRINNING FACE}" + "x" * 5 * MIB], ensure_ascii=escaped).encode()
    assert memory_needed(content) > 4.9 * len(content)


async def test_a_huge_error_page_keeps_its_status(serve, ctx):
    api = serve({"POST /jobs": Answer(b"[" * 3 * MIB, 429)})
    with pytest.raises(Throttled):
        await submit(load(acme(api.url, max_reply_bytes=100)), {}, ctx)


@pytest.mark.parametrize(
    ("coding", "pack"),
    [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
        ("utf-8", bytes),
    ],
)
@pytest.mark.parametrize("size", [0, MIB, 3 * MIB + 1])
async def test_a_compressed_reply_is_read_whole(coding, pack, size, serve, ctx):
    api = serve({"GET /": Answer(pack(b"x" * size), headers={"Content-Encoding": coding})})
    assert (await ctx.http.get(api.url)).content == b"x" * size


async def test_a_reply_that_never_ends_is_given_up(ctx):
    async def stall(reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n{")
        await reader.read()
        writer.close()

    async with await asyncio.start_server(stall, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with pytest.raises(httpx.ReadTimeout, match=r"limit of 0.1 s"):
            await ctx.http.get(url, timeout=None, extensions={"max_seconds": 0.1})


def zipped(data, method=ZIP_DEFLATED):
    file = BytesIO()
    with ZipFile(file, "w", method) as archive:
        archive.writestr("out/full.md", data)
    return file.getvalue()


def test_a_zip_is_read_under_a_cap():
    assert unzip(zipped(b"text"), "full.md") == b"text"
    assert unzip(zipped(b"text"), "other.md") is None
    with pytest.raises(TooLarge):
        unzip(zipped(b"text"), "full.md", max_bytes=3)
    with pytest.raises(Unusable):
        unzip(zipped(b"text", ZIP_BZIP2), "full.md")


def test_a_zip_that_understates_its_size_is_not_inflated(peak_memory):
    lying = zipped(bytes(30 * MIB)).replace(struct.pack("<I", 30 * MIB), struct.pack("<I", 10))
    tracemalloc.reset_peak()
    with pytest.raises(TooLarge, match="that its zip states"):
        unzip(lying, "full.md")
    assert peak_memory() < 5 * MIB
