"""The real mineru-api, which is too large to install for every run.

It runs only if MINERU_API names the program; see docs/providers.md. The documents hold real text,
so the server needs no model.
"""

import os
import subprocess
import threading
from contextlib import suppress

import httpx
import pytest

from sluicegate.embedded import claim_port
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
def url(tmp_path):
    if not (program := os.environ.get("MINERU_API")):
        pytest.skip("MINERU_API does not name the program")
    port = claim_port(None, "a test")
    command = [program, "--host", "127.0.0.1", "--port", str(port), "--upload-dir", tmp_path]
    command += ["--tier", "flash", "--allow-http-source", "--api-key", KEY]
    offline = {"MINERU_HOME": str(tmp_path), "MINERU_MODEL_SOURCE": "local", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | offline) as process:
        yield f"http://127.0.0.1:{port}"
        process.kill()


async def parse(client, url, **fields):
    return await (await client.submit("ocr", OcrRequest(url=url, **fields))).wait()


async def test_documents_a_failure_a_refusal_and_a_cancel(url, files, deploy, monkeypatch):
    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/v1/health", trust_env=False).is_success

    await until(is_up, timeout=120)
    monkeypatch.setenv("PLANTED_KEY", KEY)
    table = {"preset": "mineru-server", "base_url": url, "api_key_env": "PLANTED_KEY"}
    client = await deploy({"handlers": {"ocr": table | {"poll_interval": "200ms"}}})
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
