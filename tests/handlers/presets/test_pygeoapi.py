"""A real service that we did not write: pygeoapi's asynchronous Echo process."""

from pathlib import Path

import httpx
import pytest

from tests.web.support import reachable

PYTHON = Path(__file__).parents[3] / ".venv-pygeoapi/bin/python"
SERVE = """
import sys
from pygeoapi.flask_app import APP
from werkzeug.serving import make_server
make_server("127.0.0.1", 0, APP, threaded=True, fd=int(sys.argv[1])).serve_forever()
"""

TOML_ALONE = """
[handlers.echo]
base_url = "URL"
poll_interval = "300ms"

[handlers.echo.submit]
path = "/processes/echo/execution"
headers = { Prefer = "respond-async" }
poll_url = "headers.location"

[handlers.echo.poll]
query = { f = "json" }
status = "body.status"
succeeded = ["successful"]
failed = ["failed", "dismissed"]
error = "body.message"
result_path = "/jobs/{job_id}/results"
"""

PRESET = """
[handlers.echo]
preset = "ogc-processes"
base_url = "URL"
poll_interval = "300ms"
defaults.process = "echo"
"""


@pytest.fixture
def pygeoapi(tmp_path, spawn_service):
    assert PYTHON.exists(), "pygeoapi is not installed; `make test` installs it"
    (tmp_path / "openapi.yml").write_text("{}")
    url = spawn_service(
        [PYTHON, "-c", SERVE],
        PYGEOAPI_CONFIG=str(Path(__file__).with_name("pygeoapi.yml")),
        PYGEOAPI_OPENAPI=str(tmp_path / "openapi.yml"),
        DATA=str(tmp_path),
    )
    assert job_list(url) == []
    return url


def job_list(url):
    return httpx.get(f"{url}/jobs?f=json", timeout=60).raise_for_status().json()["jobs"]


@pytest.mark.parametrize(
    ("config", "count"), [(TOML_ALONE, 30), (PRESET, 3)], ids=["toml", "preset"]
)
async def test_tasks_end_as_they_should_with_one_job_each(config, count, pygeoapi, deploy):
    client = await deploy(config.replace("URL", pygeoapi))
    inputs = [{"echoInput": f"hello {n}", "pause": 0.5} for n in range(count)]
    tasks = [await client.submit("echo", {"inputs": each}) for each in [*inputs, {"pause": 0.5}]]
    *echoed, failed = records = [await task.wait() for task in tasks]

    assert [record.status for record in echoed] == ["SUCCEEDED"] * count
    # The preset asks for a document, in which pygeoapi lists the outputs.
    outputs = [r.result["outputs"][0] if config == PRESET else r.result for r in echoed]
    assert [output["value"] for output in outputs] == [each["echoInput"] for each in inputs]
    assert (failed.status, failed.error.code) == ("FAILED", "job_failed")
    assert "without echo value" in failed.error.message
    ours = sorted(record.job_id.rpartition("/")[2] for record in records)
    assert sorted(job["jobID"] for job in job_list(pygeoapi)) == ours


async def test_its_callbacks_end_tasks_that_would_not_be_polled_for_an_hour(pygeoapi, deploy):
    table = {
        "preset": "ogc-processes",
        "base_url": pygeoapi,
        "poll_interval": "1h",
        "defaults": {"process": "echo"},
        "callback": {
            "body": {"subscriber": {"successUri": "{callback_url}", "failedUri": "{callback_url}"}}
        },
    }
    # The quickest job may call back before its submit is answered.
    inputs = [("quick", 0), ("slow", 1)]
    async with reachable(deploy, {"handlers": {"echo": table}}) as site:
        tasks = [
            await site.client.submit("echo", {"inputs": {"echoInput": text, "pause": pause}})
            for text, pause in inputs
        ]
        failing = await site.client.submit("echo", {"inputs": {"pause": 0.5}})
        records = [await task.wait() for task in tasks]
        assert (await failing.wait()).error.code == "job_failed"

    assert [r.result["outputs"][0]["value"] for r in records] == [text for text, _ in inputs]
    assert len(job_list(pygeoapi)) == 3
