"""Each release, installed from this repository's history and run in processes of its own.

A test that takes the fixture `release` runs once for each, unless it names some.
"""

import asyncio
import fcntl
import json
import os
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack, suppress
from functools import cache, partial
from pathlib import Path

import pytest

from sluicegate.embedded import HOST, claim_port
from sluicegate.testing import until
from tests.support import WorkerProcess, write_config
from tests.upgrade.releases import COMMITS

_LONGEST_ANSWER = 2**24


@pytest.fixture(scope="session")
def install(tmp_path_factory):
    return cache(partial(_install, tmp_path_factory))


def _install(tmp_path_factory, version):
    """Return the variables under which Python imports the release. It shares our dependencies."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    target = shared / f"release-{version}"
    with (shared / f"release-{version}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # The first process of a run installs it for all.
        if not target.exists():
            _build(version, target)
    # Without the second variable, `python -m` would find today's code in the working directory.
    variables = {"PYTHONPATH": str(target), "PYTHONSAFEPATH": "1"}
    ask = [sys.executable, "-c", "import sluicegate; print(sluicegate.__file__)"]
    imported = subprocess.check_output(ask, env=os.environ | variables, text=True)
    assert Path(imported.strip()).is_relative_to(target)
    return variables


def _build(version, target):
    source, commit = f"{target}.tar.gz", COMMITS[version]
    archive = ["git", "archive", "--prefix=sluicegate/", "-o", source, commit]
    if not shutil.which("git") or subprocess.call(archive, cwd=Path(__file__).parents[2]):
        pytest.fail(
            f"The upgrade tests install release {version} from commit {commit[:7]}, which git"
            " cannot find here. Run them in a full clone, or after `git fetch --unshallow`.",
            pytrace=False,
        )
    offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"
    subprocess.run([*pip, *offline, "--target", target, source], check=True)


class ReleasedClient:
    def __init__(self, process):
        self._process = process
        self._turn = asyncio.Lock()

    async def call(self, method, *args, **options):
        """Call a method of `Client`, or `task.pause` and the like with a task's id."""
        async with self._turn:
            self._process.stdin.write(json.dumps([method, args, options]).encode() + b"\n")
            answer = await self._process.stdout.readline()
        assert answer, f"the released client failed in {method}{args}"
        return json.loads(answer)

    async def submit(self, handler, params, **options):
        return await self.call("submit", handler, params, **options)

    async def reaches(self, id, status):
        async def reached():
            return (await self.call("get", id))["status"] == status

        await until(reached, interval=0.1)


class Release:
    """Starts the release's programs on the test's server and task queue, until the test ends."""

    def __init__(self, version, variables, folder, address, task_queue, stack):
        self.version = version
        self._variables = variables | {"TEMPORAL_ADDRESS": address}
        self._folder, self._task_queue, self._stack = folder, task_queue, stack
        self._files = 0

    async def worker(self, config, env=None):
        variables = self._variables | (env or {})
        worker = WorkerProcess(self._file(config), variables["TEMPORAL_ADDRESS"], env=variables)
        return await self._stack.enter_async_context(worker)

    async def dev(self, config, data):
        """Run the release's embedded server and a worker. Its other programs then use that one."""
        port, ui_port = claim_port(None, "Temporal"), claim_port(None, "its UI")
        ports = f"--port={port}", f"--ui-port={ui_port}", "--web-port=0"
        self._variables["TEMPORAL_ADDRESS"] = f"{HOST}:{port}"
        log = self._folder / "dev.log"
        self._stack.callback(lambda: print(log.read_text()))  # pytest shows it if the test failed.
        with log.open("wb") as output:
            dev = await self.command(
                config, "dev", "--data", data, *ports, stdout=output, stderr=output
            )
        await until(lambda: dev.returncode is not None or "ready" in log.read_text())
        assert dev.returncode is None
        return dev

    async def client(self, config):
        script = Path(__file__).with_name("remote_client.py")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "limit": _LONGEST_ANSWER}
        return ReleasedClient(await self._python(script, self._file(config), **pipes))

    async def command(self, config, *args, **options):
        arguments = "-m", "sluicegate", *args, "-c", self._file(config)
        return await self._python(*arguments, stdin=subprocess.DEVNULL, **options)

    def _file(self, config):
        self._files += 1
        return write_config(self._folder / f"released-{self._files}.toml", config, self._task_queue)

    async def _python(self, *args, **options):
        process = await asyncio.create_subprocess_exec(
            sys.executable, *args, env=os.environ | self._variables, **options
        )

        async def kill():
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

        self._stack.push_async_callback(kill)
        return process


@pytest.fixture(params=COMMITS)
async def release(request, install, tmp_path, temporal_server, task_queue):
    version, address = request.param, temporal_server.address
    async with AsyncExitStack() as stack:
        yield Release(version, install(version), tmp_path, address, task_queue, stack)
