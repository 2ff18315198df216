import subprocess
import sys

import boto3
import httpx
import pytest

from sluicegate.testing import until


@pytest.fixture
async def bucket(unused_tcp_port, monkeypatch):
    """The address of a bucket on moto's server, which the `AWS_*` variables name."""
    url = f"http://127.0.0.1:{unused_tcp_port}"
    variables = {"ENDPOINT_URL": url, "ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b"}
    for name, value in (variables | {"REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(unused_tcp_port)]

    def answers():
        try:
            return httpx.get(url, trust_env=False).is_success
        except httpx.TransportError:
            return False

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:  # noqa: ASYNC220
        try:
            await until(answers, interval=0.2)
            boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="kept")
            yield "s3://kept/sluicegate"
        finally:
            server.kill()
