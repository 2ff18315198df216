"""Real processes that tests may stop, freeze and kill."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import AsyncExitStack

import tomlkit

from sluicegate.embedded import RETENTION, embedded_server, find_program
from sluicegate.testing import until
from sluicegate.testing.deployment import Deploy


def write_config(path, config, task_queue):
    """Write tables or TOML text to `path`, whole at once since a worker may be reading it."""
    tables = tomlkit.parse(config).unwrap() if isinstance(config, str) else config
    draft = path.with_suffix(".draft")
    draft.write_text(tomlkit.dumps({**tables, "task_queue": task_queue}), encoding="utf-8")
    return draft.replace(path)


def build_library(source, directory):
    """Compile a C file for LD_PRELOAD. None without Linux and a C compiler."""
    if sys.platform != "linux" or not shutil.which("cc"):
        return None
    library = directory / f"{source.stem}.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return library


def change_server(monkeypatch, directory, *, add="", drop="''"):
    """Put a `temporal` first on PATH that starts servers with one more option, or without some."""
    (program := directory / "bin" / "temporal").parent.mkdir()
    program.write_text(
        "#!/bin/sh\n"
        'if [ "$1" = server ]; then\n'
        f'  for each; do shift; case $each in {drop}) ;; *) set -- "$@" "$each";; esac; done\n'
        f'  set -- "$@" {add}\n'
        "fi\n"
        f'exec {shlex.quote(find_program("temporal"))} "$@"\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)


class WorkerProcess:
    """`sluicegate worker`. Entering waits until it serves; leaving kills it."""

    def __init__(self, config_file, address, *args, env=None, module="sluicegate"):
        self._log = config_file.with_name(f"worker-{uuid.uuid4().hex[:8]}.log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, "worker", "-c", config_file, *args],
                env={**os.environ, "TEMPORAL_ADDRESS": address, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    async def __aenter__(self):
        try:
            await until(lambda: self._ended() or "ready" in self.output)
            assert not self._ended(), f"the worker exited with {self.process.returncode}"
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_):
        self.kill()
        print(self.output)  # pytest shows it if the test failed.

    @property
    def output(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    async def stop(self):
        """Send SIGTERM, wait for the worker to drain, and return its exit status."""
        self.process.terminate()
        await until(self._ended)
        return self.process.returncode

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def _ended(self):
        return self.process.poll() is not None


class PrivateServer:
    """An embedded server that comes back on the same port with the same data."""

    def __init__(self, directory, task_queue, retention=RETENTION):
        self.retention = retention
        self._directory = directory
        self._task_queue = task_queue
        self._port = None
        self._running = AsyncExitStack()
        self._workers = AsyncExitStack()

    async def __aenter__(self):
        await self.start()
        self.deploy = Deploy(self.address, self._task_queue, self._workers)
        return self

    async def __aexit__(self, *_):
        async with self._running:
            await self._workers.aclose()

    async def start(self):
        server = await self._running.enter_async_context(
            embedded_server(
                self._directory, port=self._port, ui=False, sync=False, retention=self.retention
            )
        )
        self.address, self.pid = server.address, server.pid
        self._port = int(server.address.rpartition(":")[2])

    async def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        await self._running.aclose()


def record_calls(monkeypatch, owner, name):
    """The list of the arguments of each call of an async function, from now on."""
    calls, call = [], getattr(owner, name)

    async def recording(*args, **options):
        calls.append(args)
        return await call(*args, **options)

    monkeypatch.setattr(owner, name, recording)
    return calls
