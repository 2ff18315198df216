import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from sluicegate import Config, Status, TaskSpec
from sluicegate.batch.downloads import Downloads
from sluicegate.batch.state import Stored
from sluicegate.handlers.catalog import Catalog
from sluicegate.testing import until
from tests.handlers.stub import KEY, Answer, Stub, acme, in_turn, redirect


@pytest.fixture
def storage():
    """Serves each path's own name, under a file name that must not be used."""

    class Reply(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            self.send_response(404 if self.path in server.missing else 200)
            self.send_header("Content-Type", "application/pdf")
            self.send_header("Content-Disposition", 'attachment; filename="../chosen.pdf"')
            self.end_headers()
            self.wfile.write(self.path.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Reply) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.missing = [], set()
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


async def test_files_are_saved_as_each_row_ends_and_missing_ones_later(
    batch, serve, provider, storage
):
    await serve(
        provider, allow_private_urls=True, handlers={"ocr": provider.handler(result_wait=0)}
    )
    provider.result_of = lambda job: {"files": [f"{storage.url}/{job.name}/{n}" for n in (1, 2)]}
    storage.missing.add("/slow/2")
    batch.write("id,name,seconds", "../up,quick,", "2,slow,3600")
    process = batch.spawn()
    await until(lambda: len(list(Path().glob("out.files/*.pdf"))) == 2 and provider.log.running)
    provider.finish()
    await until(process.poll)
    assert "HTTP 404" in batch.lines()[1]["error"]["message"]

    storage.missing.clear()
    storage.requests.clear()
    await batch.run("--retry-failed")
    paths = [Path(path) for line in batch.lines() for path in line["files"]]
    assert [path.read_text() for path in paths] == ["/quick/1", "/quick/2", "/slow/1", "/slow/2"]
    assert set(paths) == set(Path().rglob("*.pdf")) == set(Path("out.files").iterdir())
    assert storage.requests == ["/slow/2"]
    assert len(provider.log.jobs) == 2


async def test_map_saves_the_files_of_a_bundles_rows(batch, serve, provider, storage):
    provider.direct, provider.result_of = True, lambda job: f"{storage.url}/{job.name}"
    client = await serve(provider, allow_private_urls=True)

    rows = await client.map("ocr", [{"name": "a"}, {"name": "b"}])

    assert [Path(row["files"]).read_text() for row in rows] == ["/a", "/b"]
    assert sorted(storage.requests) == ["/a", "/b"]


@pytest.fixture
async def abandoned(batch, serve, make_provider, storage):
    """A client whose worker has ended two bundled rows after their command was killed."""
    provider = make_provider(direct=True, job_seconds=None)
    provider.result_of = lambda job: f"{storage.url}/{job.name}"
    client = await serve(provider, allow_private_urls=True)
    batch.write("name", "a", "b")
    process = batch.spawn()
    await until(lambda: len(provider.log.jobs) == 2)
    await batch.stop(process, signal.SIGKILL)
    provider.finish()

    async def all_ended():
        return await client.count(status=Status.SUCCEEDED) == await client.count() > 0

    await until(all_ended)
    storage.missing |= {"/a", "/b"}
    return client


def stored_files(client):
    return [path for path in client.deployment.storage.where.rglob("*") if path.is_file()]


async def test_erasing_a_bundle_deletes_the_files_that_nobody_has_collected(abandoned):
    assert stored_files(abandoned)

    async for bundle in abandoned.list():
        await abandoned.erase(bundle.id)

    assert stored_files(abandoned) == []


async def test_a_bundles_files_outlast_their_links_and_a_failed_copy(batch, abandoned):
    Path("out.files").write_text("in the way of the folder")
    result = await batch.run(status=1)
    assert "are missing, and the next run tries again" in result.stdout
    Path("out.files").unlink()

    await batch.run()

    assert [Path(line["files"][0]).read_text() for line in batch.lines()] == ["/a", "/b"]
    assert stored_files(abandoned) == []


async def test_files_that_the_command_leaves_are_kept_by_workers(batch, serve, provider, storage):
    provider.direct, provider.result_of = True, lambda job: f"{storage.url}/{job.name}"
    client = await serve(provider, allow_private_urls=True)
    batch.write("name", "a", "b")

    await batch.run("--no-download")

    kept = [await client.task(line["task_id"]).files() for line in batch.lines()]
    assert [[file.size for file in files] for files in kept] == [[2], [2]]


async def test_a_private_address_is_not_fetched(batch, serve, provider, storage):
    await serve(provider)
    provider.result_of = lambda job: f"{storage.url}/secret"
    batch.write("name", "a")
    assert "allow_private_urls" in (await batch.run(status=1)).stdout
    assert "allow_private_urls" in batch.lines()[0]["error"]["message"]
    assert not storage.requests


def row(outcome):
    """One whose files no worker has kept."""
    return Stored("SUCCEEDED", "t1", outcome, None, [])


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Saves one file of the job "j", without a server, and gives its content and the error."""
    monkeypatch.setenv("ACME_KEY", KEY)

    async def save(api, url, **keys):
        table = acme(api.url, api_key_env="ACME_KEY", **keys)
        catalog = Catalog(Config.parse({"handlers": {"x": table}, "allow_private_urls": True}))
        outcome = {"job_id": "j", "result": {"files": [url]}, "files": []}
        async with Downloads(tmp_path / "files", catalog) as downloads:
            spec = TaskSpec(handler="x")
            [path], error = await downloads.save(None, "row", "t1", row(outcome), spec)
        return path and (tmp_path / path).read_bytes(), error

    return save


def guarded(request):
    return Answer(b"file", 200 if request.headers["Authorization"] == f"Bearer {KEY}" else 401)


async def test_only_a_trusted_origin_gets_the_key_for_a_file(save):
    with Stub({"GET /f": guarded}) as other, Stub({"GET /f": guarded}) as api:
        api.routes["GET /away"] = redirect(f"{other.url}/f")
        other.routes["GET /back"] = redirect(f"{api.url}/f")
        assert await save(api, f"{api.url}/f") == (b"file", None)
        assert await save(api, f"{api.url}/away", trusted_origins=[other.url]) == (b"file", None)
        assert "trusted_origins" in (await save(api, f"{api.url}/away", result_wait=0))[1]
        assert (await save(api, f"{other.url}/back", result_wait=0))[0] is None


async def test_an_expired_link_is_replaced_by_a_new_poll(save):
    with Stub({"GET /old": Answer(status=403), "GET /new": Answer(b"file")}) as api:
        api.routes["GET /jobs/j"] = {"state": "done", "output": {"files": [f"{api.url}/new"]}}
        assert await save(api, f"{api.url}/old") == (b"file", None)
        assert [r.route for r in api.requests] == ["GET /old", "GET /jobs/j", "GET /new"]


async def test_a_late_file_is_waited_for(save):
    missing = Answer(status=404)
    with Stub({"GET /f": in_turn(missing, missing, Answer(b"file"))}) as api:
        assert await save(api, f"{api.url}/f") == (b"file", None)


async def test_a_file_is_fetched_with_the_key_that_the_pool_chose(
    batch, serve, provider, monkeypatch
):
    accounts = {name: {"api_key_env": name} for name in ("FIRST", "SECOND")}
    for name in accounts:
        monkeypatch.setenv(name, f"key-of-{name}")

    def key_as_content(request):
        return Answer(request.headers["Authorization"].encode())

    with Stub({"GET /f": key_as_content}) as api:
        handlers = {"ocr": provider.handler(trusted_origins=[api.url])}
        limits = {"accounts": accounts, "pool": list(accounts)}
        tables = {"handlers": handlers, "providers": {"acme": limits}}
        await serve(provider, allow_private_urls=True, **tables)
        provider.result_of = lambda job: {"files": [f"{api.url}/f"]}
        batch.write("name", "a", "b")
        await batch.run()

    keys = {submit.job_id: f"Bearer {submit.api_key}" for submit in provider.log.submits}
    assert len(set(keys.values())) == 2
    assert [Path(line["files"][0]).read_bytes().decode() for line in batch.lines()] == [
        keys[line["job_id"]] for line in batch.lines()
    ]


async def test_a_file_is_fetched_by_the_handler_that_its_task_fell_back_to(
    batch, serve, provider, make_provider, monkeypatch
):
    monkeypatch.setenv("SPARE_KEY", KEY)
    spare = make_provider()
    with Stub({"GET /f": guarded}) as api:
        handlers = {
            "ocr": provider.handler(fallback=["ocr2"], fallback_after=0, result_wait=0),
            "ocr2": spare.handler("spare", api_key_env="SPARE_KEY", trusted_origins=[api.url]),
        }
        tables = {"handlers": handlers, "providers": {"acme": {"accounts": {"main": {}}}}}
        client = await serve(provider, allow_private_urls=True, **tables)
        await client.pause("acme")
        spare.result_of = lambda job: {"files": [f"{api.url}/f"]}
        batch.write("name,account", "a,main")
        await batch.run()

    assert Path(batch.lines()[0]["files"][0]).read_bytes() == b"file"
    assert not provider.log.jobs


async def test_a_handler_that_only_the_workers_have_costs_a_row_no_more_than_its_files(tmp_path):
    outcome = {"job_id": "j", "result": {"files": ["http://127.0.0.1:9/f"]}, "files": []}
    async with Downloads(tmp_path, Catalog(Config.parse({}))) as downloads:
        spec = TaskSpec(handler="theirs")
        paths, error = await downloads.save(None, "row", "t1", row(outcome), spec)
    assert (paths, "unknown handler 'theirs'" in error) == ([], True)
