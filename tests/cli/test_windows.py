"""Commands on a system without POSIX's modules, or asyncio's signal handlers, as Windows is."""

import os
import subprocess
import sys

import pytest

from tests.support import WorkerProcess
from tests.tasks import acme

AS_ON_WINDOWS = """
import asyncio, sys

def unsupported(*_):
    raise NotImplementedError

asyncio.SelectorEventLoop.add_signal_handler = unsupported
sys.modules.update(dict.fromkeys(["fcntl", "resource", "grp"]))

from sluicegate.cli import main

main()
"""


@pytest.fixture
def windows(tmp_path):
    (tmp_path / "as_on_windows.py").write_text(AS_ON_WINDOWS)
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}


@pytest.mark.parametrize(
    "command", [["dev"], ["run", "ocr", "--file", "rows.jsonl", "--out", "out.jsonl", "--yes"]]
)
@pytest.mark.slow
def test_only_the_embedded_server_needs_another_system(
    windows, config_file, provider, tmp_path, command
):
    config_file(acme(provider))
    (tmp_path / "rows.jsonl").write_text('{"name": "a"}\n')

    done = subprocess.run(
        [sys.executable, "-m", "as_on_windows", *command],
        cwd=tmp_path,
        env=os.environ | windows,
        capture_output=True,
        text=True,
    )

    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith(
        "error: the embedded Temporal server needs Linux"
    )
    assert "Traceback" not in done.stderr


async def test_a_worker_serves_and_drains(windows, config_file, provider, temporal_server):
    file, address = config_file(acme(provider)), temporal_server.address
    async with WorkerProcess(file, address, env=windows, module="as_on_windows") as worker:
        assert await worker.stop() == 0
        assert "Stopping once" in worker.output
