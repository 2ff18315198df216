"""examples/testing as a user runs it: with none of this project's pytest settings."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sluicegate import TaskNotFound
from tests.tasks import acme

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "testing"


@pytest.mark.usefixtures("_on_linux")
@pytest.mark.slow
def test_the_example_tests_pass(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path / "app", ignore=shutil.ignore_patterns("__pycache__"))
    command = [sys.executable, "-m", "pytest", f"--basetemp={tmp_path / 'scratch'}"]
    run = subprocess.run(command, cwd=tmp_path / "app", capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert "3 passed" in run.stdout


@pytest.mark.usefixtures("_on_linux")
async def test_an_applications_own_clients_reach_only_the_tests_deployment(
    tmp_path, temporal_server, task_queue, deploy, provider, config_file
):
    """Here the outer test's deployment plays the real one."""
    real = await deploy(acme(provider), worker=False)
    config_file(acme(provider))
    shutil.copy(EXAMPLE / "conftest.py", tmp_path)
    shutil.copy(Path(__file__).with_name("own_clients.py"), tmp_path / "test_own_clients.py")

    run = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-m", "pytest", f"--basetemp={tmp_path / 'scratch'}"],
        cwd=tmp_path,
        env=os.environ | {"TEMPORAL_ADDRESS": temporal_server.address},
        capture_output=True,
        text=True,
    )

    assert "6 passed" in run.stdout, run.stdout
    for id in ("on-final", "by-address", "subprocess"):
        with pytest.raises(TaskNotFound):
            await real.get(id)


def test_the_docs_quote_the_example():
    page = (ROOT / "docs" / "testing.md").read_text()
    conftest, test, *_ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert conftest == (EXAMPLE / "conftest.py").read_text()
    assert test in (EXAMPLE / "test_documents.py").read_text()
