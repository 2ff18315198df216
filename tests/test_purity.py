"""Admission and the task's machine do no I/O and read no clock, not even through their imports."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PURE = {
    *("bisect", "collections", "contextlib", "dataclasses", "datetime", "difflib", "enum"),
    *("heapq", "itertools", "math", "operator", "pydantic", "re", "typing", "zlib"),
    *("base64", "copy", "decimal", "functools", "hashlib", "pydantic_core"),
    "zoneinfo",  # it reads only the rules of time zones, which are as fixed as code
}
CLOCKS = {"now", "utcnow", "today"}


def impurities(root, pattern="admission/*.py"):
    """What these files use beyond the modules known to be pure, however indirectly."""
    found, seen, files = set(), set(), list(root.glob(f"sluicegate/{pattern}"))
    assert files
    while files:
        if (file := files.pop()) in seen:
            continue
        seen.add(file)
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in CLOCKS:
                found.add(f"{file.name} reads a clock")
            for module in _imported(node, ".".join(file.relative_to(root).parent.parts)):
                if module.startswith("sluicegate"):
                    path = root.joinpath(*module.split("."))
                    files += filter(Path.exists, (path.with_suffix(".py"), path / "__init__.py"))
                elif (top := module.partition(".")[0]) not in PURE:
                    found.add(f"{file.name} imports {top}")
    return found


def _imported(node, package):
    if isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        return [module, *(f"{module}.{alias.name}" for alias in node.names)]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_admission_is_pure():
    assert impurities(ROOT) == set()


def test_the_tasks_machine_is_pure():
    # It only names the type of the generator that its driver hands it.
    assert impurities(ROOT, "workflows/task/machine.py") == {
        "machine.py imports random",
        "life.py imports random",
    }


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("import asyncio", "rules.py imports asyncio"),
        ("def later():\n from random import random", "rules.py imports random"),
        ("from temporalio.client import Client", "rules.py imports temporalio"),
        ("from sluicegate.helper import get", "helper.py imports httpx"),
        ("from .. import helper", "helper.py imports httpx"),
        ("from datetime import datetime\ndatetime.now()", "rules.py reads a clock"),
    ],
)
def test_an_impurity_is_found(tmp_path, source, complaint):
    (tmp_path / "sluicegate/admission").mkdir(parents=True)
    (tmp_path / "sluicegate/admission/rules.py").write_text(source)
    (tmp_path / "sluicegate/helper.py").write_text("import httpx")

    assert impurities(tmp_path) == {complaint}
