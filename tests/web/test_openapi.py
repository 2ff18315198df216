"""Requests made up from the OpenAPI document get the replies that it describes."""

import asyncio
import json
import sys

import pytest

from sluicegate import Status
from tests.tasks import acme, submit
from tests.web.support import FOR_TENANTS, by_role, ok, open_to_tenants

# Not `positive_data_acceptance`: a schema cannot say which handlers exist, or what a rate is.
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "negative_data_rejection",
]
# Known names for the parameters, so that requests get past the first check.
SETTINGS = """
[parameters]
"path.id" = "known"
"path.provider" = "acme"
"body.provider" = "acme"
"body.handler" = "ocr"
"query.older_than" = "1h"
"""


@pytest.mark.parametrize("role", ["operator", "tenant"])
async def test_schemathesis_finds_no_fault(web, deploy, provider, tmp_path, role):
    client = await deploy(acme(provider, open_to_tenants("name")))
    site = await web(client, authenticate=by_role)
    tasks = client.for_tenant("t1") if role == "tenant" else client
    task = await submit(tasks, "known", tenant="t1", metadata={"a": 1})
    assert (await task.wait()).status is Status.SUCCEEDED
    document = ok(await site.http(f"{role}:t1").get("/openapi.json"))
    if role == "tenant":  # Other tests show that the rest refuse it.
        document["paths"] = {
            path: operations
            for path, operations in document["paths"].items()
            if any(each["operationId"] in FOR_TENANTS for each in operations.values())
        }
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    (tmp_path / "schemathesis.toml").write_text(SETTINGS)

    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", f"--url={site.url}"),
        f"--header=Authorization: Bearer {role}:t1",
        f"--checks={','.join(CHECKS)}",
        *("--phases=fuzzing", "--max-examples=12", "--seed=1", "--generation-database=none"),
        *("--suppress-health-check=all", "--request-timeout=60", "--no-color"),
        cwd=tmp_path,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        report = (await process.communicate())[0].decode()
    finally:
        if process.returncode is None:
            process.kill()

    assert process.returncode == 0, report
    assert f"Tested: {sum(map(len, document['paths'].values()))}" in report, report
