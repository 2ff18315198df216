"""A command starts quickly because of what it leaves unimported."""

import ast
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

WEB_AND_SHEETS = {"fastapi", "jinja2", "openpyxl"}
RUNNING = {"sluicegate.worker", "temporalio.worker", *WEB_AND_SHEETS}
HANDLERS = {"httpx", "jmespath", "sluicegate.handlers.presets", *RUNNING}


@pytest.mark.parametrize(
    ("arguments", "used", "unused"),
    [
        ("--help", "sluicegate.cli.app", {"temporalio", "sluicegate.cli.common", *HANDLERS}),
        ("get a", "sluicegate.client.client", {"sluicegate.client.actions.base", *HANDLERS}),
        ("submit --help", "sluicegate.handlers.catalog", RUNNING),
        ("worker --help", "sluicegate.worker", {"sluicegate.testing", *WEB_AND_SHEETS}),
    ],
)
def test_a_command_imports_only_what_it_uses(arguments, used, unused, no_server, tmp_path):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    script += "from sluicegate.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments.split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )

    imported = set(done.stdout.splitlines()[-1].split())
    assert used in imported, done.stderr
    assert imported & unused == set()


@pytest.mark.parametrize("name", ["sluicegate", "sluicegate.client", "sluicegate.handlers"])
def test_a_package_exports_what_type_checkers_are_told(name):
    package = import_module(name)
    [block] = (n for n in ast.parse(Path(package.__file__).read_text()).body if type(n) is ast.If)
    told = {
        alias.asname: getattr(import_module(line.module), alias.name)
        for line in block.body
        for alias in line.names
    }

    assert told == {each: getattr(package, each) for each in package.__all__}
    assert not hasattr(package, "Misspelt")
