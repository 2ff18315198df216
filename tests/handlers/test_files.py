"""Local files: how a task names them, where they may lie, and how each handler sends them."""

import base64
import hashlib
import json
import os
import tracemalloc
import unicodedata
from dataclasses import make_dataclass, replace
from pathlib import Path

import pytest
from pydantic import BaseModel

from sluicegate import (
    BadInput,
    Config,
    ConfigError,
    File,
    Handler,
    InvalidTask,
    NotSent,
    OcrRequest,
    Status,
    Succeeded,
    TaskSpec,
)
from sluicegate.batch.input.taskfile import TaskFile
from sluicegate.handlers.catalog import Catalog
from sluicegate.handlers.contract import Job
from sluicegate.handlers.folder import _open_below
from sluicegate.handlers.presets import PRESETS
from tests.handlers.presets.peer import Peer
from tests.handlers.presets.protocols.common import TEXT
from tests.handlers.stub import KEY, Answer, acme, submit

PNG = b"\x89PNG" + bytes(range(256)) * 1000
BASE64 = base64.b64encode(PNG).decode()
DATA_URL = f"data:image/png;base64,{BASE64}"
UPLOAD = {"encoding": "multipart", "upload": {"doc": "{file}"}}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "scans").mkdir()
    (folder / "é.png").write_bytes(PNG)
    return folder


@pytest.fixture
def check(folder):
    def check(table, params, handlers=()):
        tables = {"handlers": {"x": table} if table else {}, "allow_private_urls": True}
        catalog = Catalog(Config.parse(tables | {"files": folder}), handlers)
        spec = catalog.check(catalog.attach(TaskSpec(handler="x", params=params)))
        check.handler = catalog.handlers["x"]
        return spec.params

    return check


@pytest.fixture
def send(check, ctx):
    async def send(table, params):
        stored = check(table, params)
        return await submit(check.handler, stored, ctx)

    return send


def test_a_task_stores_the_path_and_the_digest_however_the_file_was_named(check, folder):
    stored = {"$file": "é.png", "sha256": hashlib.sha256(PNG).hexdigest(), "size": len(PNG)}
    decomposed = unicodedata.normalize("NFD", "é.png")
    for name in ("é.png", "./é.png", decomposed, folder / "é.png", {"$file": "é.png"}, stored):
        assert check(acme(submit=UPLOAD), {"file": name}) == {"file": stored}


def test_nothing_outside_the_folder_and_nothing_odd_within_it_is_read(check, folder, tmp_path):
    (secret := tmp_path / "secret.png").write_text("secret")
    (folder / "link.png").symlink_to(secret)
    (folder / "up").symlink_to(tmp_path)
    (folder / ".env").write_text("KEY=1")
    (folder / "env.png").symlink_to(".env")
    (folder / "empty.png").touch()
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    outside = ["../secret.png", "..\\secret.png", str(secret), "link.png", "up/secret.png", "../no"]
    for name, cause in [
        *((name, "outside the folder") for name in outside),
        ({"$file": "../secret.png", "sha256": "0" * 64, "size": 6}, "outside the folder"),
        (".env", "hidden"),
        ("env.png", "hidden"),
        ("empty.png", "is empty"),
        ("pipe", "not a regular file"),
        (".", "not a regular file"),
        ("loop", "cannot read"),
        ("x" * 999, "cannot read"),
        ("missing.png", "there is no file 'missing.png'"),
        ("a\0", "not a path"),
        ({"$file": 3}, "not a file's path"),
    ]:
        with pytest.raises(InvalidTask, match=cause):
            check(acme(submit=UPLOAD), {"file": name})
    # As if the links had been made after the path was checked.
    for parts in (("link.png",), ("up", "secret.png")):
        with pytest.raises(OSError, match="symbolic links"):
            _open_below(folder, parts)


async def test_a_worker_checks_for_itself_where_a_stored_path_leads(check, ctx, tmp_path):
    (tmp_path / "secret.png").write_bytes(PNG)
    stored = check(acme(submit=UPLOAD), {"file": "é.png"})
    for path in ("../secret.png", str(tmp_path / "secret.png")):
        with pytest.raises(InvalidTask, match="outside the folder"):
            await submit(check.handler, {"file": stored["file"] | {"$file": path}}, ctx)


async def test_a_worker_without_the_folder_keeps_its_tasks_waiting(check, ctx, folder):
    stored = check(acme(submit=UPLOAD), {"file": "é.png"})
    folder.rename(folder.with_name("unmounted"))
    with pytest.raises(ConfigError, match="no folder"):
        await submit(check.handler, stored, ctx)


@pytest.mark.parametrize("encoding", ["json", "form", "multipart"])
async def test_placeholders_send_the_content_in_any_encoding(serve, send, encoding):
    api = serve({"POST /jobs": {"id": "j1"}})
    body = {"a": "{f:base64}", "b": "{f:data_url}", "c": "{f:name} is {f:media_type}", "d": "{d}"}
    table = acme(api.url, {"body": body, "encoding": encoding})
    await send(table, {"f": "é.png", "d": "{f:base64}"})
    expected = {"a": BASE64, "b": DATA_URL, "c": "é.png is image/png", "d": "{f:base64}"}
    assert api.requests[0].body == expected


async def test_what_is_uploaded_is_what_was_checked(serve, check, ctx, folder):
    api = serve({"POST /jobs": {"id": "j1"}})
    stored = check(acme(api.url, UPLOAD), {"file": "é.png", "lang": "fr"})
    prepared = await check.handler.prepare(check.handler.params_model(**stored), ctx)
    (folder / "é.png").write_text("replaced at the last moment")
    await check.handler.submit(prepared, ctx)
    assert api.requests[0].body == {"lang": "fr", "doc": ("é.png", PNG)}


@pytest.mark.parametrize("call", [UPLOAD, {"body": {"data": "{file:base64}"}}])
async def test_a_file_is_never_in_memory_whole(check, ctx, folder, call):
    size = 24 * 2**20
    os.truncate(folder / "é.png", size)
    tracemalloc.start()
    try:
        stored = check(acme(submit=call), {"file": "é.png"})
        prepared = await check.handler.prepare(check.handler.params_model(**stored), ctx)
        sent = sum([len(piece) async for piece in prepared.request.stream])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size < sent == int(prepared.request.headers["Content-Length"])
    assert peak < size / 4


@pytest.mark.parametrize(
    ("table", "params", "cause"),
    [
        (acme(), {"doc": {"$file": "é.png"}}, "takes no local file"),
        (
            acme(submit={"query": {"q": "{doc}"}, "body": {}}),
            {"doc": File(path="é.png")},
            "no local",
        ),
        (acme(submit={"path": "/{doc}", "body": {}}), {"doc": {"$file": "é.png"}}, "a local file"),
        (acme(submit={"body": {"u": "{url}"}}, request="ocr"), {"file": "é.png"}, "no local file"),
        (
            acme(submit={"body": {"a": "{f:base64}"}}),
            {"f": "https://f.example/"},
            "must be a local",
        ),
        (acme(submit=UPLOAD | {"max_upload_bytes": 9}), {"file": "é.png"}, "at most 9"),
    ],
)
def test_a_file_that_cannot_be_sent_is_refused_before_a_task_exists(check, table, params, cause):
    with pytest.raises(InvalidTask, match=cause):
        check(table, params)


def test_a_file_over_the_limit_is_refused_unread(check, folder, monkeypatch):
    monkeypatch.delattr(hashlib, "file_digest")
    table = acme(submit=UPLOAD | {"max_upload_bytes": 9})
    with pytest.raises(InvalidTask, match="at most 9"):
        check(table, {"file": "é.png"})
    catalog = Catalog(Config.parse({"handlers": {"x": table}, "files": folder}))
    with pytest.raises(BadInput, match="at most 9"):
        list(TaskFile(None, "x", catalog, print, dir=folder))


def test_content_can_only_be_in_the_body_of_a_submit(check):
    with pytest.raises(ConfigError, match="only be in the body"):
        check(acme(submit={"headers": {"X-File": "{f:base64}"}}), {})


def test_a_request_without_a_file_is_stored_as_release_0_1_stored_it():
    fields = {"model", "options", "url", "key", "file_name", "pages", "language"}
    assert OcrRequest(url="https://f.example/a").model_dump().keys() == fields


SCAN, FRAME = {"file": "é.png"}, {"prompt": "a fox", "image_file": "é.png"}
MARKED, ASK = {"$file": "é.png"}, {"model": "m", "prompt": "Read it"} | SCAN
FILE = ("é.png", PNG)
# For each preset: the parameters, the path if it is another, and what the vendor's body must hold.
SENT = {
    "gitee-ocr": (SCAN, None, lambda body: body["file"] == FILE),
    "datalab": (SCAN, None, lambda body: body == {"file": FILE, "output_format": "markdown"}),
    "baidu-ocr": (SCAN, None, lambda body: body == {"file_data": BASE64, "file_name": "é.png"}),
    "azure-ocr": (SCAN, None, lambda body: body == {"base64Source": BASE64}),
    "llamaparse": (
        SCAN | {"model": "fast"},
        "/parse/upload",
        lambda body: (body["file"], json.loads(body["configuration"])["tier"]) == (FILE, "fast"),
    ),
    "docling": (
        SCAN,
        None,
        lambda b: b["sources"] == [{"kind": "file", "base64_string": BASE64, "filename": "é.png"}],
    ),
    "mineru-server": (
        SCAN,
        None,
        lambda body: (
            [file["source"] for file in body["files"]]
            == [{"type": "inline", "name": "é.png", "data": BASE64}]
        ),
    ),
    "gitee-video": (
        FRAME,
        "/async/videos/image-to-video",
        lambda body: body == {"model": "Wan2_2-I2V-A14B", "prompt": "a fox", "image": FILE},
    ),
    "dashscope-video": (FRAME, None, lambda body: body["input"]["img_url"] == DATA_URL),
    "ark-video": (
        FRAME | {"model": "m"},
        None,
        lambda body: body["content"][1]["image_url"] == {"url": DATA_URL},
    ),
    "runway": (
        FRAME | {"model": "m"},
        "/image_to_video",
        lambda body: body["promptImage"] == [{"uri": DATA_URL, "position": "first"}],
    ),
    "replicate": ({"input": {"image": MARKED}}, None, lambda b: b["input"] == {"image": DATA_URL}),
    "fal": (
        {"model": "fal-ai/flux/dev", "input": {"image_url": MARKED}},
        None,
        lambda body: body == {"image_url": DATA_URL},
    ),
    "openai-chat": (
        ASK,
        None,
        lambda body: body["messages"][0]["content"][0]["image_url"] == {"url": DATA_URL},
    ),
    "anthropic-messages": (
        ASK,
        None,
        lambda body: (
            body["messages"][0]["content"][0]
            == {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": BASE64},
            }
        ),
    ),
}


@pytest.mark.parametrize(
    "preset", sorted(PRESETS.keys() - {"mineru", "assemblyai", "ogc-processes"})
)
async def test_a_preset_sends_a_file_as_its_vendor_takes_it(serve, send, preset):
    peer, (params, path, is_right) = Peer(preset, serve), SENT[preset]
    if path:
        peer.on(f"POST {path}", peer.speaks.accepted)
    assert (await send(peer.table, params)).job_id == peer.job.id
    [request] = peer.api.requests
    assert request.route == (f"POST {path}" if path else peer.speaks.submit.partition("?")[0])
    assert is_right(request.body)


async def test_llamaparse_is_asked_for_a_callback_within_its_one_field(serve, check, ctx):
    peer = Peer("llamaparse", serve)
    peer.on("POST /parse/upload", peer.speaks.accepted)
    stored = check(peer.table, SCAN | {"model": "fast"})
    await submit(check.handler, stored, replace(ctx, callback_url="https://us.example/1"))
    [webhook] = json.loads(peer.api.requests[0].body["configuration"])["webhook_configurations"]
    assert webhook["webhook_url"] == "https://us.example/1"


def test_a_preset_that_takes_no_file_says_so(serve, check):
    with pytest.raises(InvalidTask, match="takes no local file"):
        check(Peer("ogc-processes", serve).table, {"process": "p", "inputs": {"doc": MARKED}})


async def test_assemblyai_gets_the_file_before_the_billed_call(serve, send):
    peer = Peer("assemblyai", serve)
    peer.on("POST /upload", {"upload_url": "https://cdn.example/1"})
    await send(peer.table, SCAN | {"speech_models": ["u"]})
    upload, billed = peer.api.requests
    assert upload.content == PNG
    assert billed.body == {"audio_url": "https://cdn.example/1", "speech_models": ["u"]}


async def test_mineru_takes_a_file_as_a_batch_of_one(serve, send, check, ctx):
    peer = Peer("mineru", serve)

    def polls_say(state, **rest):
        result = {"extract_result": [{"state": state, **rest}]}
        peer.on("GET /extract-results/batch/b1", {"code": 0, "data": result})

    asked = {"batch_id": "b1", "file_urls": [f"{peer.store.url}/put?sig=1"]}
    peer.on("POST /file-urls/batch", {"code": 0, "data": asked})
    peer.store.routes["PUT /put"] = Answer()
    job = await send(peer.table, SCAN | {"pages": "1-2"})
    files = [{"name": "é.png", "page_ranges": "1-2"}]
    assert peer.api.requests[0].body == {"model_version": "vlm", "files": files}
    [put] = peer.store.requests
    assert (put.target, put.content, put.headers["Content-Type"]) == ("/put?sig=1", PNG, None)
    assert KEY not in str(put.headers)
    polls_say("done", full_zip_url=f"{peer.store.url}/out.zip")
    assert (await check.handler.poll(Job(job.job_id), ctx)).result.text == TEXT

    peer.store.routes["PUT /put"] = Answer(status=403)
    with pytest.raises(NotSent, match="403"):
        await send(peer.table, SCAN)
    # The store may have kept the file, so the job is followed and not bought again.
    peer.store.routes["PUT /put"] = Answer(status=500)
    job = await send(peer.table, SCAN)
    polls_say("waiting-file")
    assert (await check.handler.poll(Job(job.job_id, job.state), ctx)).code == "job_lost"


async def test_a_hook_can_turn_a_file_into_a_url(serve, send, monkeypatch):
    def store(request, ctx):
        with ctx.open(request.file) as content:
            url = f"https://store.example/{len(content.read())}"
        return request.model_copy(update={"file": None, "url": url})

    monkeypatch.setattr("tests.handlers.stub.store", store, raising=False)
    api = serve({"POST /jobs": {"id": "j1"}})
    table = acme(api.url, {"body": {"u": "{url}"}}, request="ocr")
    await send(table | {"prepare": "tests.handlers.stub:store"}, SCAN)
    assert api.requests[0].body == {"u": f"https://store.example/{len(PNG)}"}


class Scans(BaseModel):
    pages: list[File]
    anything: dict = {}


class Measure(Handler[Scans]):
    key = "x"

    async def submit(self, params, ctx):
        digests = []
        for page in params.pages:
            with ctx.open(page) as content:
                digests.append(hashlib.file_digest(content, "sha256").hexdigest())
        return Succeeded(digests)


async def test_a_python_handler_reads_files_that_never_enter_temporal(deploy, folder):
    client = await deploy({"files": str(folder)}, [Measure()])
    by_key = await client.submit("x", {"pages": ["é.png", Path("é.png")]})
    by_model = await client.submit(Scans(pages=["é.png", "é.png"]))
    for task in (by_key, by_model):
        assert (await task.wait()).result == [hashlib.sha256(PNG).hexdigest()] * 2
    handle = client.temporal.get_workflow_handle(client.deployment.names.task(by_key.id))
    events = (await handle.fetch_history()).events
    assert sum(event.ByteSize() for event in events) < len(PNG) / 5
    for misplaced in ({"anything": {"a": MARKED}}, {"no_such_field": MARKED}):
        with pytest.raises(InvalidTask, match="takes no local file in that parameter"):
            await client.submit("x", {"pages": []} | misplaced)


async def test_a_tasks_files_have_a_total_size(check, folder, serve, send, monkeypatch):
    monkeypatch.setattr("sluicegate.model.files.MAX_TOTAL_BYTES", len(PNG) - 1)
    [stored] = check(None, {"pages": ["é.png"]}, [Measure()])["pages"]
    # The missing file shows that the client stops reading.
    for pages in (["é.png", "é.png", "missing.png"], [stored, stored]):
        with pytest.raises(InvalidTask, match="GiB together"):
            check(None, {"pages": pages}, [Measure()])
    api = serve({"GET /a": Answer(PNG)})
    with pytest.raises(InvalidTask, match="GiB together"):
        await send(acme(api.url, UPLOAD), {"file": [f"{api.url}/a"] * 2})


async def test_a_tenants_view_reaches_only_the_folder_of_its_name(deploy, folder):
    (folder / "acme").mkdir()
    (folder / "acme/own.png").write_text("own")
    client = await deploy({"files": str(folder)}, [Measure()])
    others = client.catalog.attach(TaskSpec(handler="x", params={"pages": ["é.png"]})).params

    record = await (await client.for_tenant("acme").submit("x", {"pages": ["own.png"]})).wait()

    assert (record.status, record.params["pages"][0]["$file"]) == (Status.SUCCEEDED, "acme/own.png")
    for tenant, params in [("acme", {"pages": ["../é.png"]}), ("acme", others), (".", others)]:
        with pytest.raises(InvalidTask, match="outside the folder"):
            await client.for_tenant(tenant).submit("x", params)
    with pytest.raises(InvalidTask, match="must be in a dict"):
        await client.for_tenant("acme").submit("x", make_dataclass("Own", ["pages"])(**others))
    # A model also takes a file by the names of its fields.
    dumped = File.of(others["pages"][0]).model_dump(by_alias=False)
    for pages in ([dumped], ["own.png", dumped]):
        with pytest.raises(InvalidTask, match=r"write the file 'é.png' as \{\"\$file"):
            await client.for_tenant("acme").submit("x", {"pages": pages})


def test_the_folder_starts_at_the_configuration_file(tmp_path):
    (path := tmp_path / "sluicegate.toml").write_text('files = "./scans"')
    assert (Config.load(path).files, Config.load(path).path) == (tmp_path / "scans", path)
