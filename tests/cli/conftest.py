import asyncio
import json
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass

import pytest
from typer.testing import CliRunner

from sluicegate.cli.app import app
from sluicegate.embedded import claim_port
from sluicegate.testing import until


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def lines(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, tmp_path):
    """Runs a command in this process, in an empty directory. A traceback fails the test."""
    monkeypatch.chdir(tmp_path)

    async def run(*args, input=None):
        result = await asyncio.to_thread(
            CliRunner().invoke, app, list(map(str, args)), input=input, catch_exceptions=False
        )
        return Outcome(result.exit_code, result.stdout, result.stderr)

    return run


@pytest.fixture
def serve(deploy, config_file, temporal_server, monkeypatch):
    """`await serve(config)` starts a worker, and points commands at it."""
    monkeypatch.setenv("TEMPORAL_ADDRESS", temporal_server.address)

    async def start(config, **options):
        config_file(config)
        return await deploy(config, **options)

    return start


@pytest.fixture
def free_port():
    return lambda: claim_port(None, "a test")


@pytest.fixture
def no_server(monkeypatch):
    """Points commands at a port of ours on which nothing listens."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("TEMPORAL_ADDRESS", address)
        yield address


class Process:
    def __init__(self, args, directory, name):
        self._out, self._err = directory / f"{name}.out", directory / f"{name}.err"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            self.popen = subprocess.Popen(
                [sys.executable, "-m", "sluicegate", *map(str, args)],
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    @property
    def out(self):
        return self._out.read_text()

    @property
    def err(self):
        return self._err.read_text()

    async def prints(self, text):
        await until(lambda: text in self.out or self.popen.poll() is not None)
        assert text in self.out, self.err

    async def ended(self):
        await until(lambda: self.popen.poll() is not None, timeout=170)
        return self.popen.returncode

    async def stop(self, number=signal.SIGTERM):
        self.popen.send_signal(number)
        return await self.ended()


@pytest.fixture
def spawn(tmp_path):
    """Starts a command as a process of its own, which ends with the test."""
    processes = []

    def start(*args):
        processes.append(Process(args, tmp_path, f"command-{len(processes)}"))
        return processes[-1]

    yield start
    for process in processes:
        process.popen.kill()
        process.popen.wait()
