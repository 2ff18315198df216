"""examples/testing as a user runs it: with none of this project's pytest settings."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "testing"


def test_the_example_tests_pass(tmp_path, loopback_only):
    shutil.copytree(EXAMPLE, tmp_path / "app", ignore=shutil.ignore_patterns("__pycache__"))
    command = [sys.executable, "-m", "pytest", f"--basetemp={tmp_path / 'scratch'}"]
    run = subprocess.run(command, cwd=tmp_path / "app", capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert "3 passed" in run.stdout


def test_the_docs_quote_the_example():
    page = (ROOT / "docs" / "testing.md").read_text()
    conftest, test, *_ = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert conftest == (EXAMPLE / "conftest.py").read_text()
    assert test in (EXAMPLE / "test_documents.py").read_text()
