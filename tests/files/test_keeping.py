"""A task succeeds only once its files are saved, and they stay until it is erased."""

import asyncio
import hashlib
import subprocess
import sys
import threading

import pytest
from pydantic import BaseModel

from sluicegate import BadInput, File, Handler, InvalidTask, Status, Succeeded, TaskNotFound
from sluicegate.store.encryption import new_key
from sluicegate.store.jobs import shown_job
from sluicegate.store.queries import with_prefix
from sluicegate.testing import Fault, until
from tests.faults.test_outliving_jobs import job_workflow
from tests.handlers.stub import Answer, Stub, in_turn
from tests.tasks import acme, alerts, all_succeed, charted, delete, status_of, submit

VIDEO = Answer(b"moving pictures", headers={"Content-Type": "video/mp4; x=1"})
GONE = Answer(status=403)


@pytest.fixture
def cdn():
    with Stub({"GET /v": VIDEO}) as server:
        yield server


@pytest.fixture
def keeping(deploy, provider, cdn, tmp_path):
    provider.result_of = lambda job: {"files": [f"{cdn.url}/v"]}

    def keeping(handler=None, handlers=(), **top):
        top = {"storage": tmp_path / "kept", "allow_private_urls": True} | top
        return deploy(acme(provider, handler) | top, handlers)

    return keeping


def stored(tmp_path):
    return [path for path in (tmp_path / "kept").rglob("*") if path.is_file()]


async def content(task, file=0):
    with await task.open(file) as copy:
        return copy.read()


async def test_a_file_outlasts_its_link_and_its_record_until_it_is_erased(
    keeping, cdn, tmp_path, monkeypatch
):
    monkeypatch.setenv("KEYS", new_key())
    client = await keeping(encryption_keys_env="KEYS")
    acme_view, other = client.for_tenant("acme"), client.for_tenant("other")
    tasks = [await acme_view.submit("ocr", id=id) for id in "abc"]
    others = await other.submit("ocr", id="a")
    [file], *_ = [(await task.wait()).files for task in (*tasks, others)]
    cdn.routes["GET /v"] = GONE
    await charted(client, succeeded=4)

    assert (file.name, file.size, file.media_type) == ("acme-a-1.mp4", 15, "video/mp4")
    assert file.sha256 == hashlib.sha256(await content(tasks[0], file)).hexdigest()
    assert not any(
        b"moving" in p.read_bytes() or b"acme" in p.read_bytes() for p in stored(tmp_path)
    )

    await delete(client, *map(client.deployment.task, ["acme/b", "acme/c"]))  # as retention does
    [saved] = await tasks[1].save(tmp_path / "out")
    assert saved.read_bytes() == await content(client.task("acme/b")) == VIDEO.body
    with pytest.raises(TaskNotFound):
        await other.erase("b")

    await acme_view.erase("b")
    assert sorted([id async for id in acme_view.erase_many()]) == ["a", "c"]
    with pytest.raises(TaskNotFound):
        await tasks[2].files()
    assert (len(stored(tmp_path)), await content(others)) == (2, VIDEO.body)


@pytest.mark.parametrize("direct", [False, True])
async def test_a_file_that_cannot_be_had_is_a_missing_result_and_retry_is_free(
    keeping, provider, cdn, direct
):
    provider.direct, cdn.routes["GET /v"] = direct, GONE
    client = await keeping({"result_wait": 0})

    record = await (await submit(client, "x")).wait()
    assert (record.status, record.error.code) == (Status.FAILED, "no_result")
    assert ("HTTP 403" in record.error.message, record.result) == (
        True,
        {"files": [f"{cdn.url}/v"]},
    )
    await alerts(client, "missing_result")
    await charted(client, no_result=1)

    cdn.routes["GET /v"] = VIDEO
    record = await (task := await client.retry("x")).wait()
    assert (record.status, await content(task)) == (Status.SUCCEEDED, VIDEO.body)
    assert len(provider.log.submits) == record.usage["tasks"] == 1
    await alerts(client)


async def test_a_large_result_lasts_as_long_as_the_life_that_takes_it_over(keeping, provider, cdn):
    result = {"files": [f"{cdn.url}/v"], "text": "x" * 1_500_000}
    provider.direct, provider.result_of, cdn.routes["GET /v"] = True, lambda job: result, GONE
    client = await keeping({"result_wait": 0})
    await (await submit(client, "x")).wait()
    pages = with_prefix(client.deployment.names.page(client.deployment.names.result_prefix("x")))

    async def listed():
        return [run async for run in client.temporal.list_workflows(pages)]

    older = await until(listed)
    cdn.routes["GET /v"] = VIDEO
    await (task := await client.retry("x")).wait()

    await delete(client, *map(client.deployment.handle, older))  # as retention would
    assert (await task.get()).result == result


async def test_the_files_of_a_task_that_had_the_id_before_do_not_escape_erase(keeping, tmp_path):
    client = await keeping()
    await (await submit(client, "x", tenant="earlier")).wait()
    await delete(client, client.deployment.task("x"))
    await (await submit(client, "x", tenant="later")).wait()

    await client.erase("x")

    assert stored(tmp_path) == []


async def test_a_task_that_lacks_a_file_is_still_failed_past_retention(keeping, provider, cdn):
    provider.result_of = lambda job: {"files": [f"{cdn.url}/v", f"{cdn.url}/gone"]}
    cdn.routes["GET /gone"] = GONE
    client = await keeping({"result_wait": 0})
    await (await submit(client, "x")).wait()
    await delete(client, client.deployment.task("x"))  # as retention does

    assert [id async for id in client.erase_many(status=Status.FAILED)] == ["x"]


async def test_a_task_does_not_succeed_with_more_files_than_it_can_keep(keeping, provider, cdn):
    links = [f"{cdn.url}/v?{n}={'x' * 30_000}" for n in range(8)]
    provider.result_of = lambda job: {"files": links}
    client = await keeping()

    record = await (await submit(client, "x")).wait()

    assert (record.error.code, len(record.files), record.result) == (
        "no_result",
        6,
        {"files": links},
    )
    assert "fetch the other 2" in record.error.message


async def test_a_file_whose_host_stays_down_is_a_missing_result(keeping, provider, cdn):
    cdn.routes["GET /v"] = Answer(status=503)
    client = await keeping({"job_timeout": "2s", "result_wait": 0})

    record = await (await submit(client, "x")).wait()
    assert (record.status, record.error.code) == (Status.FAILED, "no_result")
    assert record.result == {"files": [f"{cdn.url}/v"]}
    await alerts(client, "missing_result")

    cdn.routes["GET /v"] = VIDEO
    await (task := await client.retry("x")).wait()
    assert (await content(task), len(provider.log.submits)) == (VIDEO.body, 1)


@pytest.mark.parametrize(
    ("field", "tenant", "is_listed", "is_sent"),
    [
        ("text", "t", False, False),
        ("video", "t", False, True),
        ("text", None, False, True),
        ("text", "t", True, True),
    ],
)
async def test_what_a_tenant_has_a_model_say_is_not_fetched_with_the_key(
    deploy, cdn, monkeypatch, tmp_path, field, tenant, is_listed, is_sent
):
    monkeypatch.setenv("KEY", "the-operators-key")
    cdn.routes["POST /ask"] = {field: f"{cdn.url}/v"}
    table = {"base_url": cdn.url, "api_key_env": "KEY", "call": {"path": "/ask"}}
    table["trusted_origins"] = [cdn.url] * is_listed
    top = {"storage": tmp_path / "kept", "allow_private_urls": True}
    client = await deploy({"handlers": {"ocr": table}} | top)

    await (await client.submit("ocr", tenant=tenant)).wait()

    has_key = {r.route: "the-operators-key" in str(dict(r.headers)) for r in cdn.requests}
    assert has_key == {"POST /ask": True, "GET /v": is_sent}


async def test_an_expired_link_is_replaced_and_a_mere_link_fails_nothing(keeping, provider, cdn):
    cdn.routes |= {"GET /old.mp4": GONE, "GET /about": GONE}
    links = in_turn(f"{cdn.url}/old.mp4", f"{cdn.url}/v")
    site = {"by": "Acme", "site": f"{cdn.url}/about"}
    provider.result_of = lambda job: {"video": links(job), **site, "from": job.params["url"]}
    client = await keeping()

    task = await submit(client, "x", params={"url": f"{cdn.url}/input.png"})
    record = await task.wait()

    assert ([file.field for file in record.files], await content(task)) == (["video"], VIDEO.body)
    assert "the file in site" in record.warning
    assert "GET /input.png" not in [request.route for request in cdn.requests]


async def test_a_store_that_fails_needs_attention_and_loses_nothing(keeping, provider, tmp_path):
    (tmp_path / "kept").write_text("in the way")
    client = await keeping()
    task = await submit(client, "x")

    [alert] = await alerts(client, "polls")
    assert f"cannot write to {tmp_path / 'kept'}" in alert.detail
    assert ((await task.get()).status.final, (await status_of(client)).running) == (False, 0)

    (tmp_path / "kept").unlink()
    assert (await task.wait()).status is Status.SUCCEEDED
    assert (await content(task), len(provider.log.jobs)) == (VIDEO.body, 1)
    await alerts(client)


async def test_a_direct_calls_file_is_kept_through_a_kill(
    deploy, spawn_worker, provider, cdn, tmp_path, temporal_server, config_file
):
    killed = threading.Event()
    cdn.routes["GET /v"] = lambda _: killed.wait(60) and VIDEO
    provider.direct, provider.result_of = True, lambda job: f"{cdn.url}/v"
    config = acme(provider) | {"storage": str(tmp_path / "kept"), "allow_private_urls": True}
    worker = await spawn_worker(config)
    task = await submit(await deploy(config, worker=False), "x")
    await until(lambda: cdn.requests)

    worker.kill()
    killed.set()
    await deploy(config)

    assert (await task.wait()).status is Status.SUCCEEDED
    command = [sys.executable, "-m", "sluicegate", "get", "x", "--save", tmp_path / "out"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEMPORAL_ADDRESS", temporal_server.address)
        await asyncio.to_thread(subprocess.run, [*command, "-c", config_file(config)], check=True)
    assert (tmp_path / "out/x-1.mp4").read_bytes() == VIDEO.body
    assert len(provider.log.submits) == 1


async def test_a_job_that_a_person_names_has_its_files_kept_too(keeping, provider, cdn):
    long = {"files": [f"{cdn.url}/v"], "text": "word " * 100_000}
    provider.result_of = lambda job: long
    provider.on_submit.inject(Fault.dropped())
    client = await keeping()
    assert (await (await submit(client, "x")).wait()).status is Status.SUBMIT_UNKNOWN

    task = await client.resolve("x", job_id=provider.log.jobs[0].id)

    assert ((await task.wait()).result, await content(task)) == (long, VIDEO.body)
    assert (await client.deployment.task("x").result())["result"] == long  # as `run_task` reads it


async def test_files_may_be_left_at_the_provider(keeping, cdn):
    record = await (await submit(await keeping({"keep_files": False}), "x")).wait()
    assert (record.status, record.files, cdn.requests) == (Status.SUCCEEDED, [], [])


class Scan(BaseModel):
    file: File


class Read(Handler[Scan]):
    key = "read"

    async def submit(self, params, ctx):
        with ctx.open(params.file) as file:
            return Succeeded(f"{params.file.name}: {file.read().decode()}")


async def test_erase_finds_uploads_past_retention_and_leaves_an_operators(keeping, tmp_path):
    client = await keeping(handlers=[Read()])
    view, shared = client.for_tenant("acme"), await client.upload(b"a form", "form.txt")
    tasks = [await client.submit("read", {"file": shared}, id="borrows", tenant="acme")]
    for id in ("one", "other"):
        tasks.append(await view.submit("read", {"file": await view.upload(b"own", "a")}, id=id))
    await all_succeed(tasks)
    await delete(client, *map(client.deployment.task, ["acme/one", "acme/other"]))
    (tmp_path / "kept" / client.config.task_queue / "tasks" / ".DS_Store").write_bytes(b"\0")

    await view.erase("one")
    assert [id async for id in client.erase_many(status="FAILED")] == []
    assert sorted([id async for id in client.erase_many(tenant="acme")]) == [
        "acme/other",
        "borrows",
    ]

    assert sorted(path.read_bytes() for path in stored(tmp_path)) == [b"\0", b"a form"]


async def test_an_erase_away_from_the_storage_keeps_the_way_to_an_upload(keeping, tmp_path):
    client = await keeping(handlers=[Read()])
    await all_succeed(
        [await client.submit("read", {"file": await client.upload(b"a", "a")}, id="x")]
    )
    (tmp_path / "kept").rename(tmp_path / "elsewhere")

    with pytest.raises(BadInput, match="erase it where the workers' `storage` is"):
        await client.erase("x")


async def test_uploads_and_results_in_a_bucket(keeping, bucket):
    client = await keeping(handlers=[Read()], storage=bucket)
    view = client.for_tenant("acme")
    file = await view.upload(b"page one", "C:\\scans\\a.pdf")

    assert (
        await (await view.submit("read", {"file": file}, id="r")).wait()
    ).result == "a.pdf: page one"
    lying = await view.submit("read", {"file": file.model_copy(update={"size": 1})})
    assert (await lying.wait()).error.code == "invalid_request"
    with pytest.raises(BadInput, match="no such upload"):
        await client.for_tenant("other").submit("read", {"file": file})
    await (task := await view.submit("ocr")).wait()
    assert await content(task) == VIDEO.body

    await view.upload(b"unused", "b.pdf")
    await view.erase("r")
    assert [await view.delete_uploads(age) for age in ("1h", "0s", "0s")] == [0, 1, 0]


async def test_a_file_is_uploaded_by_its_path(keeping, tmp_path):
    client = await keeping(handlers=[Read()])
    (scan := tmp_path / "a.txt").write_text("page one")

    task = await client.submit("read", {"file": await client.upload(scan)})

    assert (await task.wait()).result == "a.txt: page one"
    with pytest.raises(InvalidTask, match=r"cannot read .*b\.txt: No such file"):
        await client.upload(str(tmp_path / "b.txt"))


async def test_retry_finds_a_direct_calls_answer_that_came_after_its_task_was_terminated(
    deploy, make_provider, cdn, tmp_path
):
    provider = make_provider(direct=True, job_seconds=None)
    provider.result_of = lambda job: {"files": [f"{cdn.url}/v"]}
    cdn.routes["GET /v"] = Answer(status=503)
    top = {"storage": tmp_path / "kept", "allow_private_urls": True}
    client = await deploy(acme(provider, unknown_hold="1h") | top)
    await submit(client, "x")
    await until(lambda: provider.log.running)
    await client.deployment.task("x").terminate()
    watcher = await job_workflow(client)
    provider.finish()

    async def has_learnt():
        job = await shown_job(await watcher.describe())
        return job and job.tracking

    await until(has_learnt)
    task = await client.retry("x")
    cdn.routes["GET /v"] = VIDEO

    await all_succeed([task])
    assert (await content(task), len(provider.log.submits)) == (VIDEO.body, 1)
