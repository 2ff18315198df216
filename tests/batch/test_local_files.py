"""Folders and columns of paths, through `run` and `submit`."""

import asyncio
import base64
import errno
import sqlite3
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest

from sluicegate import InvalidTask
from sluicegate.handlers.catalog import Catalog
from sluicegate.testing import until


@pytest.fixture
def scans(batch):
    Path("scans/sub").mkdir(parents=True)
    for name in ("a.pdf", "a.png", "b.PDF", "sub/c.pdf", ".DS_Store", "Thumbs.db"):
        Path("scans", name).write_text(f"content of {name}")
    return Path("scans")


@pytest.fixture
def serve_files(deploy, config_file, temporal_server, monkeypatch, provider, scans):
    """The provider gives back what it is sent, so a result's text is its file as base64."""

    async def serve(**tables):
        handler = provider.handler()
        handler["submit"] |= {"body": {"name": "{file:name}", "text": "{file:base64}"}}
        config = {"handlers": {"ocr": handler}, "files": str(scans.absolute())} | tables
        config = {key: value for key, value in config.items() if value}
        config_file(config)
        monkeypatch.setenv("TEMPORAL_ADDRESS", temporal_server.address)
        return await deploy(config)

    return serve


def texts(folder="scans/texts"):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): base64.b64decode(p.read_text()).decode() for p in files}


async def test_a_folder_is_paid_for_once_and_again_only_where_a_file_was_replaced(
    batch, serve_files, provider, scans
):
    await serve_files()
    # The outputs lie among the inputs, and must not become rows.
    command = "run", "ocr", "--dir", "scans", "--glob", "**/*", "--out", "scans/out.jsonl"
    command += "--text-dir", "scans/texts"
    Path("scans/texts").mkdir()
    Path("scans/texts/b.txt").write_bytes(base64.b64encode(b"the user's own"))

    assert (await batch.invoke(*command)).exit_code == 0
    assert texts() == {
        "a.txt": "content of a.pdf",
        "a.png.txt": "content of a.png",
        "b.txt": "the user's own",
        "b.PDF.txt": "content of b.PDF",
        "sub/c.txt": "content of sub/c.pdf",
    }
    assert batch.lines("scans/out.jsonl")[3]["input"] == {"file": "sub/c.pdf"}

    (scans / "a.pdf").write_text("a better scan")
    Path("scans/texts/sub/c.txt").write_bytes(base64.b64encode(b"corrected"))
    refused = await batch.invoke(*command)
    assert (refused.exit_code, len(provider.log.jobs)) == (2, 4)
    assert "4 rows: 3 done, 0 new, 1 changed" in refused.stderr
    await batch.invoke(*command, "--yes")
    assert (texts()["a.txt"], texts()["sub/c.txt"], len(texts())) == (
        "a better scan",
        "corrected",
        5,
    )
    assert provider.log.jobs_per_name() == {"a.pdf": 2, "a.png": 1, "b.PDF": 1, "c.pdf": 1}


async def test_a_text_that_could_not_be_replaced_is_written_by_the_next_run(
    batch, serve, provider, monkeypatch
):
    await serve(provider)
    batch.write("id,text", "a,first")
    await batch.run("--text-dir", "texts")
    batch.write("id,text", "a,second")

    with monkeypatch.context() as full_disk:
        full_disk.setattr(Path, "write_bytes", Mock(side_effect=OSError(errno.ENOSPC, "No room")))
        failed = await batch.invoke(*batch.arguments("--text-dir", "texts", "--yes"))
    assert "the same command writes the texts out" in failed.stderr

    await batch.run("--text-dir", "texts")
    assert {path.name: path.read_text() for path in Path("texts").iterdir()} == {"a.txt": "second"}


async def test_a_file_that_is_gone_or_changed_by_its_turn_fails_its_row_unbilled(
    batch, serve_files, provider, scans
):
    client = await serve_files(tenants={"t": {"quota": 0}})
    batch.write("Fichier", "a.pdf", "a.png", "b.PDF", "sub\\c.pdf")
    running = asyncio.create_task(batch.run("--map", "file=fichier", "--tenant", "t", status=1))
    try:

        async def all_wait():
            return running.done() or await client.count() == 4

        await until(all_wait)
        (scans / "a.pdf").unlink()
        (scans / "a.png").write_text("CONTENT OF A.PNG")
        (scans / "b.PDF").rename("outside.pdf")
        (scans / "b.PDF").symlink_to("../outside.pdf")
    finally:
        await client.limit_tenant("t", 9)
        await running

    *failed, good = batch.lines()
    causes = ["no file 'a.pdf'", "'a.png' has changed", "'b.PDF' is outside"]
    for line, cause in zip(failed, causes, strict=True):
        assert (line["status"], cause in line["error"]["message"]) == ("FAILED", True)
    assert [request.name for request in provider.log.submits] == ["c.pdf"]
    assert (await client.get(good["task_id"])).params["file"].keys() == {"$file", "sha256", "size"}


async def test_submit_reads_the_same_rows(batch, serve_files, provider):
    await serve_files()
    command = "submit", "ocr", "--dir", "scans", "--glob", "*.pdf", "--wait"
    assert "2 created" in (await batch.invoke(*command)).stderr
    batch.write("x;a.pdf", "y;sub/c.pdf")
    command = "submit", "ocr", "--file", "rows.csv", "--no-header", "--columns", ",file", "--wait"
    assert "1 created, 1 there already" in (await batch.invoke(*command)).stderr
    Path("scans/sub").rename("scans/moved")
    moved = await batch.invoke("submit", "ocr", "--dir", "scans/moved")
    assert "0 created, 1 there already" in moved.stderr
    assert provider.log.jobs_per_name() == {"a.pdf": 1, "b.PDF": 1, "c.pdf": 1}


async def test_submit_takes_the_configuration_for_no_row_of_its_folder(batch, serve_files):
    await serve_files(files=str(Path.cwd()))
    Path("a.pdf").write_text("a scan")
    assert "1 created" in (await batch.invoke("submit", "ocr", "--dir", ".")).stderr


async def test_texts_are_named_after_ids_and_urls_and_stay_in_their_folder(batch, serve, provider):
    await serve(provider)
    urls = "https://f.example/r%C3%A9.pdf?x=/y", "https://f.example/..%2F..%2Fup.pdf"
    batch.write("id,url,text", "../1.5,u,a", f",{urls[0]},b", f",{urls[1]},c")
    await batch.run("--text-dir", "texts")
    saved = {path.name: path.read_text() for path in Path("texts").iterdir()}
    assert saved == {"_._1.5.txt": "a", "ré.txt": "b", "_._.._up.txt": "c"}


async def test_shared_workers_need_the_folder_in_their_configuration(batch, serve_files):
    client = await serve_files(files=None)
    batch.write("Fichier", "scans/a.pdf")
    assert "use --map file=COLUMN" in (await batch.run(status=2)).stderr
    batch.write("file", "scans/a.pdf")
    assert "set files = " in (await batch.run(status=2)).stderr
    assert await client.count() == 0


async def test_a_batch_of_release_0_1_keeps_its_ids_under_columns(batch, serve, provider):
    await serve(provider, worker=False)
    with closing(sqlite3.connect("out.batch")) as database:
        database.executescript(Path(__file__).with_name("format_1.sql").read_text())
    batch.write("id,name,note", "1,a,x", ",b,y")
    assert "2 done, 0 new" in (await batch.run("--dry-run", "--columns", "name")).stdout


async def test_files_that_have_moved_are_not_paid_for_again(batch, serve_files, provider, scans):
    client = await serve_files(tenants={"t": {"quota": 0}})
    Path("rows.csv").write_text("tenant,file\n,a.pdf\nt,a.png\n")
    running = asyncio.create_task(batch.run(status=1))
    try:

        async def one_waits():
            return running.done() or (await client.count() == 2 and provider.log.jobs)

        await until(one_waits)
        for name in ("a.pdf", "a.png"):
            (scans / name).rename(scans / "sub" / name)
    finally:
        await client.limit_tenant("t", 9)
        await running
    assert batch.statuses() == ["SUCCEEDED", "FAILED"]

    await batch.run("--dir", "scans/sub", "--retry-failed", "--yes")

    assert provider.log.jobs_per_name() == {"a.pdf": 1, "a.png": 1}


async def test_a_moved_files_task_is_not_replaced_while_it_holds_a_job(
    batch, serve_files, provider, scans, monkeypatch
):
    client = await serve_files()
    provider.job_seconds = None
    batch.write("file", "a.pdf")
    running = asyncio.create_task(batch.run(status=1))
    await until(lambda: client.count(status="RUNNING"))
    [id] = [task.id async for task in client.list()]
    await client.deployment.task(id).terminate()
    await running
    with monkeypatch.context() as stricter:
        stricter.setattr(Catalog, "plan", Mock(side_effect=InvalidTask("not on this worker")))
        assert (await (await client.retry(id)).wait()).error.code == "invalid_request"
    provider.job_seconds = 0
    provider.finish()
    (scans / "a.pdf").rename(scans / "sub/a.pdf")

    await batch.run("--dir", "scans/sub", status=1)
    await batch.run("--dir", "scans/sub", "--retry-failed", "--yes")

    assert provider.log.jobs_per_name() == {"a.pdf": 1}
