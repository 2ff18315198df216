"""Uploads, and the files of results, over HTTP."""

import asyncio
import base64
import hashlib
import html
import random
import re
from contextlib import closing

import httpx
import pytest

from sluicegate import Status
from sluicegate.testing.http import Listener, Reply
from sluicegate.web import TenantCaps, create_app
from sluicegate.web.server import listen, serving
from tests.tasks import acme, delete
from tests.web.support import by_role, ok, open_to_tenants, refusal

MIB = 2**20
FORM = {"Content-Type": "multipart/form-data; boundary=cut"}
PART = b'--cut\r\nContent-Disposition: form-data; name="file"; filename="a.bin"\r\n\r\n'
END = b"\r\n--cut--\r\n"
FILES = {
    "/log.txt": Reply(200, b"the provider's log", {"Content-Type": "text/plain"}),
    "/film.mp4": Reply(200, b"a film", {"Content-Type": "video/mp4"}),
    "/long.mp4": Reply(200, bytes(32 * MIB), {"Content-Type": "video/mp4"}),
    "/page.svg": Reply(200, b"<svg onload='alert(1)'/>", {"Content-Type": "image/svg+xml"}),
}


@pytest.fixture
def link():
    """`link(name)` is the address of one of `FILES`, which a simulated job gives back."""
    with closing(Listener(lambda request: FILES[request.path])) as server:
        server.serve()
        yield lambda name: f"http://127.0.0.1:{server.port}/{name}"


@pytest.fixture
def storage(tmp_path):
    return tmp_path / "storage"


@pytest.fixture
def config(provider, storage):
    """Tenants may send a `scan`, and see the result's `video`. `closed` is not open to them."""
    config = acme(provider, open_to_tenants("scan", file_params=["scan"]))
    config["handlers"]["ocr"]["tenants"]["results"] = ["video"]
    config["handlers"]["ocr"]["submit"]["inline_files"] = "base64"
    config["handlers"]["closed"] = provider.handler()
    return config | {"storage": str(storage), "allow_private_urls": True}


def stored(storage):
    return [path for path in storage.rglob("*") if path.is_file()]


async def in_pieces(content, size, pause=0.0):
    for start in range(0, len(content), size):
        yield content[start : start + size]
        await asyncio.sleep(pause)


async def test_a_tenant_reads_only_the_files_that_it_may_see_also_after_retention(
    web, deploy, provider, config, link, storage
):
    result = {"log": link("log.txt"), "video": [link("film.mp4"), link("page.svg")]}
    provider.result_of = lambda job: result
    site = await web(client := await deploy(config))
    t1, t2 = await site.tenant("t1"), await site.tenant("t2")
    tasks = [
        await client.submit("ocr", {}, id="t1/a", tenant="t1"),
        await client.submit("closed", {}, id="t1/closed", tenant="t1"),
        await client.submit("ocr", {}, id='t2/"é;<b>', tenant="t1"),  # It only looks like t2's.
    ]
    assert [len((await task.wait()).files) for task in tasks] == [3, 3, 3]
    shown = ok(await t1.get("/v1/tasks/a"))["files"]
    assert [file["media_type"] for file in shown] == ["video/mp4", "image/svg+xml"]
    assert ok(await site.reader.get("/v1/tasks/t1%2Fa"))["files"] == []
    on_page = re.findall(r'href="([^"]*/files/\d)"', (await t1.get("/tasks/a")).text)
    assert [(await t1.get(url)).content[:4] for url in on_page] == [b"a fi", b"<svg"]

    async def check():
        assert ok(await t1.get("/v1/tasks/a/files")) == shown
        film, page = [await t1.get(f"/v1/tasks/a/files/{n}") for n in (0, 1)]
        assert (film.content, film.headers["content-type"]) == (b"a film", "video/mp4")
        assert page.headers["content-security-policy"].startswith("sandbox")
        assert ok(await t1.get("/v1/tasks/closed/files")) == []
        for path in ("a/files/2", "closed/files/0"):
            assert refusal(await t1.get(f"/v1/tasks/{path}")) == (404, "not_found")
        for route in ("files", "files/0"):
            for id in ("a", "t1%2Fa", "..%2Ft1%2Fa", '"é;<b>'):
                assert refusal(await t2.get(f"/v1/tasks/{id}/{route}")) == (404, "task_not_found")
            assert (await site.reader.get(f"/v1/tasks/t1%2Fa/{route}")).status_code == 403
        log = await site.operator.get('/v1/tasks/t2%2F"é;<b>/files/0')
        assert log.content == b"the provider's log"
        assert log.headers["content-disposition"] == 'attachment; filename="t2-b-1.txt"'

    await check()
    await delete(client, *(client.deployment.task(task.id) for task in tasks))  # as retention does
    assert refusal(await t1.get("/v1/tasks/a")) == (404, "task_not_found")
    await check()

    before = len(stored(storage))
    assert refusal(await t2.post('/v1/tasks/"é;<b>/erase')) == (404, "task_not_found")
    ok(await t1.post("/v1/tasks/a/erase"), 204)
    assert refusal(await t1.get("/v1/tasks/a/files/0")) == (404, "task_not_found")
    assert len(stored(storage)) == before * 2 / 3


async def test_an_upload_is_its_tenants_alone_and_its_name_stays_text(
    web, deploy, provider, config, storage
):
    site = await web(await deploy(config))
    t1, t2 = await site.tenant("t1"), await site.tenant("t2")

    def upload(name, http=t1, content=b"a scan", **query):
        return http.post("/v1/files", params={"name": name, **query}, content=content)

    def submit(http, file):
        return http.post("/v1/tasks", json={"handler": "ocr", "id": "a", "params": {"scan": file}})

    name = "<img src=x onerror=alert(1)>\"é'.png"
    file = ok(await upload(f"../..\\{name}"), 201)
    assert file["$file"].endswith(f"/{name}")
    for wrong in ("", "a/", "a\r\nSet-Cookie: b", "a\0", "a" * 256):
        assert (await upload(wrong)).status_code == 400, wrong
    assert (await upload("a.png", content=b"")).status_code == 400
    assert (await upload("a.png", t2, tenant="t1")).status_code == 400
    assert len(stored(storage)) == 1

    theirs = ok(await t2.post("/v1/files", files={"any": ("../b.png", b"theirs")}), 201)
    own_folder = theirs["$file"].partition("/")[0]
    around = f"{own_folder}/../{file['$file'].removeprefix('upload:')}"
    for stolen in (file, file["$file"], file | {"$file": around}):
        assert refusal(await submit(t2, stolen)) == (400, "invalid_task")
    assert (await t2.delete("/v1/files?older_than=0s&tenant=t1")).status_code == 400
    assert ok(await t2.delete("/v1/files?older_than=1h")) == {"count": 0}
    assert ok(await t2.delete("/v1/files?older_than=0s")) == {"count": 1}
    assert refusal(await submit(t2, theirs)) == (400, "invalid_task")

    ok(await submit(t1, file), 201)
    assert ok(await t1.get("/v1/tasks/a/wait"))["status"] == Status.SUCCEEDED
    assert [base64.b64decode(job.params["scan"]) for job in provider.log.jobs] == [b"a scan"]
    page = (await site.operator.get("/tasks/t1%2Fa")).text
    assert ("<img src=x" in page, "<img src=x" in html.unescape(page)) == (False, True)


async def test_an_upload_past_its_cap_is_refused_before_it_is_read(web, deploy, config, storage):
    caps = TenantCaps(changes_per_second=100, upload_bytes=(most := 10_000))
    site = await web(await deploy(config, worker=False), authenticate=by_role, tenant_caps=caps)
    tenant = site.http("tenant:t1")

    async def answer_to_the_start(headers, start=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", tenant.base_url.port)
        headers = {"Host": "x", "Authorization": "Bearer tenant:t1"} | headers
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        with closing(writer):
            writer.write(f"POST /v1/files?name=a HTTP/1.1\r\n{head}\r\n".encode() + start)
            return int((await asyncio.wait_for(reader.readline(), 20)).split()[1])

    for form, before, after in (({}, b"", b""), (FORM, PART, END)):
        announced = {"Content-Length": 2 * most, "Expect": "100-continue"}
        assert await answer_to_the_start(form | announced) == 413
        endless = b"fffffff\r\n" + before + bytes(2 * most)
        assert await answer_to_the_start(form | {"Transfer-Encoding": "chunked"}, endless) == 413
        for size, status in ((most, 201), (most + 1, 413)):
            body = before + bytes(size) + after
            for content in (body, in_pieces(body, 999)):
                reply = await tenant.post("/v1/files?name=a", content=content, headers=form)
                assert reply.status_code == status, reply.text
    for broken in (b"no form", PART + b"cut short", END[2:], PART + b"a\r\n" + PART + b"b" + END):
        reply = await tenant.post("/v1/files", content=broken, headers=FORM)
        assert reply.status_code == 400, broken
    assert [path.stat().st_size for path in stored(storage)] == [most] * 4


async def test_a_tenant_stores_only_so_much_whichever_server_it_asks(web, deploy, config, storage):
    client, caps = await deploy(config, worker=False), TenantCaps(stored_bytes=100)
    one, other = [await web(client, authenticate=by_role, tenant_caps=caps) for _ in range(2)]

    async def upload(site, caller="tenant:t1"):
        return (await site.http(caller).post("/v1/files?name=a", content=bytes(60))).status_code

    assert [await upload(site) for site in (one, one, one, other)] == [201, 201, 413, 413]
    assert await upload(one, "tenant:t2") == 201
    await client.delete_uploads("0s", tenant="t1")
    assert await upload(one) == 201


async def test_a_slow_or_large_upload_arrives_and_a_stalled_one_leaves_nothing(
    deploy, config, storage, caplog
):
    app = create_app(await deploy(config, worker=False), authenticate=by_role)
    slow, large = random.randbytes(5 * MIB), random.randbytes(40 * MIB)
    async with (
        serving(app, listen("127.0.0.1", 0), patience=2) as url,
        httpx.AsyncClient(base_url=url, timeout=60, trust_env=False, verify=False) as http,
    ):

        async def send(content, form, size, pause=0.0):
            body = PART + content + END if form else content
            headers = {"Authorization": "Bearer tenant:t1", "Content-Length": str(len(body))}
            pieces = in_pieces(body, size, pause)
            reply = await http.post("/v1/files?name=a", content=pieces, headers=headers | form)
            assert ok(reply, 201)["sha256"] == hashlib.sha256(content).hexdigest()

        async def stall(form):
            with pytest.raises(httpx.TransportError):
                await send(slow, form, 3 * MIB, pause=4)

        for_each = [(send(slow, form, MIB // 2, pause=0.4), stall(form)) for form in ({}, FORM)]
        await asyncio.gather(*(step for steps in for_each for step in steps))
        for form in ({}, FORM):
            await send(large, form, MIB)
    assert sorted(path.stat().st_size // MIB for path in stored(storage)) == [5, 5, 40, 40]
    assert not [record for record in caplog.records if record.exc_info]


async def test_a_long_download_does_not_shut_its_tenant_out(web, deploy, provider, config, link):
    provider.result_of = lambda job: {"video": link("long.mp4")}
    client, caps = await deploy(config), TenantCaps(requests_per_second=5)
    tenant = (await web(client, authenticate=by_role, tenant_caps=caps)).http("tenant:t1")
    await (await client.for_tenant("t1").submit("ocr", {}, id="a")).wait()

    assert (await tenant.get("/v1/tasks/a/files/0")).content == FILES["/long.mp4"].body
    ok(await tenant.get("/v1/tasks/a"))
