"""The real mineru-api and docling-serve, which are too large to install for every run.

Each runs only if a variable names its program; see docs/providers.md. The documents hold real text,
so neither server needs a model.
"""

import os
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress

import httpx
import pytest

from sluicegate.handlers import OcrRequest
from sluicegate.testing import until
from tests.handlers.stub import KEY, Answer

LINE = "Invoice 4217 is due in March"
HTML = f"<!DOCTYPE html><html><body><h1>Invoice</h1><p>{LINE}</p></body></html>".encode()


def pdf(*lines):
    """A PDF with one line of text on each page."""
    kids = " ".join(f"{4 + 2 * n} 0 R" for n in range(len(lines)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(lines)} /MediaBox [0 0 595 842] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for n, line in enumerate(lines):
        text = f"BT /F 14 Tf 72 500 Td ({line}) Tj ET"
        resources = "/Resources << /Font << /F 3 0 R >> >>"
        objects.append(f"<< /Type /Page /Parent 2 0 R {resources} /Contents {5 + 2 * n} 0 R >>")
        objects.append(f"<< /Length {len(text)} >>\nstream\n{text}\nendstream")
    body, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    trailer = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF"
    return (body + table + trailer).encode()


@pytest.fixture
def files(serve):
    return serve(
        {
            "GET /invoice.html": Answer(HTML, headers={"Content-Type": "text/html"}),
            "GET /invoice.pdf": Answer(pdf("The cover", LINE)),
            "GET /missing.pdf": Answer(status=404),
        }
    )


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs the program that a variable names, and gives its URL once it answers."""
    monkeypatch.setenv("PLANTED_KEY", KEY)
    with ExitStack() as stack:

        async def run(variable, arguments, health, **environment):
            if not (program := os.environ.get(variable)):
                pytest.skip(f"{variable} does not name the program")
            with socket.create_server(("127.0.0.1", 0)) as listener:
                port = listener.getsockname()[1]
            command = [program, *arguments, "--host", "127.0.0.1", "--port", str(port)]
            env = os.environ | environment | {"HF_HUB_OFFLINE": "1"}
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=env))  # noqa: ASYNC220
            stack.callback(process.kill)
            url = f"http://127.0.0.1:{port}"

            def answers():
                assert process.poll() is None, "the server has ended"
                with suppress(httpx.TransportError):
                    return httpx.get(url + health, trust_env=False).is_success

            await until(answers, timeout=120)
            return url

        yield run


def table(preset, url, **more):
    settings = {"api_key_env": "PLANTED_KEY", "poll_interval": "200ms", "result_wait": "1s"}
    return {"preset": preset, "base_url": url, **settings, **more}


async def parse(client, url, **fields):
    return await (await client.submit("ocr", OcrRequest(url=url, **fields))).wait()


async def test_mineru_api(start, files, deploy, tmp_path):
    url = await start(
        "MINERU_API",
        ["--tier", "flash", "--allow-http-source", "--api-key", KEY, "--upload-dir", tmp_path],
        "/v1/health",
        MINERU_HOME=str(tmp_path),
        MINERU_MODEL_SOURCE="local",
    )
    client = await deploy({"handlers": {"ocr": table("mineru-server", url)}})
    text_layer = {"model": "flash", "options": {"ocr_mode": "txt"}}

    page = await parse(client, f"{files.url}/invoice.pdf", pages="2", **text_layer)
    assert (page.error, page.result["text"].strip("# \n")) == (None, LINE)
    assert LINE in (await parse(client, f"{files.url}/invoice.html")).result["text"]
    missing = await parse(client, f"{files.url}/missing.pdf", **text_layer)
    assert (missing.error.code, "404" in missing.error.message) == ("job_failed", True)
    no_tier = await parse(client, f"{files.url}/invoice.pdf")
    assert (no_tier.error.code, "tier" in no_tier.error.message) == ("rejected", True)

    def jobs():
        headers = {"Authorization": f"Bearer {KEY}"}
        listed = httpx.get(f"{url}/v1/parse/jobs", headers=headers, trust_env=False).json()
        return sorted(job["status"] for job in listed["data"])

    release = threading.Event()
    files.routes["GET /slow.html"] = lambda _: release.wait(60) and Answer(HTML)
    slow = await client.submit("ocr", OcrRequest(url=f"{files.url}/slow.html"))
    await until(lambda: "running" in jobs())
    await slow.cancel()
    await until(lambda: "canceled" in jobs())
    release.set()
    assert jobs() == ["canceled", "completed", "completed", "failed"]


async def test_docling_serve(start, files, deploy):
    url = await start(
        "DOCLING_SERVE",
        ["run"],
        "/health",
        DOCLING_SERVE_API_KEY=KEY,
        DOCLING_SERVE_LOAD_MODELS_AT_BOOT="false",
        DOCLINGCORE_ALLOWED_PRIVATE_IPS='["127.0.0.1"]',  # where this test serves its files
    )
    client = await deploy({"handlers": {"ocr": table("docling", url)}})

    page = await parse(client, f"{files.url}/invoice.html", pages="1", language="en")
    assert (page.error, page.result["text"]) == (None, f"# Invoice\n\n{LINE}")
    missing = await parse(client, f"{files.url}/missing.pdf")
    assert missing.status == "FAILED"
