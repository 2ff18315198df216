"""How soon submits resume after a deploy, with a backlog that the last release has left.

    python -m benchmarks.upgrade --tasks 20000

It needs a clone that has the release's commit.
"""

import argparse
import asyncio
import subprocess
import tempfile
import time
from pathlib import Path

from sluicegate import Client, TaskSpec
from sluicegate.client.connection import connect_local
from sluicegate.embedded import embedded_server
from sluicegate.model.config import Config
from sluicegate.testing import SimulatedProvider, until
from tests.support import WorkerProcess, write_config
from tests.upgrade.releases import COMMITS


def unpack_release(folder: Path) -> dict[str, str]:
    """The variables under which Python imports the last release."""
    archive = subprocess.check_output(["git", "archive", [*COMMITS.values()][-1], "sluicegate"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": str(folder), "PYTHONSAFEPATH": "1"}


async def measure(tasks: int, folder: Path, provider: SimulatedProvider) -> None:
    tables = {"handlers": {"ocr": provider.handler("acme")}, "providers": {"acme": {"rate": "1/s"}}}
    file, release = write_config(folder / "file.toml", tables, "upgrade"), unpack_release(folder)
    async with (
        embedded_server(folder / "server", ui=False) as server,
        WorkerProcess(file, server.address, env=release) as old,
    ):
        client = Client(await connect_local(server.address), config=Config.load(file))
        async for _ in client.submit_many(TaskSpec(handler="ocr") for _ in range(tasks)):
            pass
        async with WorkerProcess(file, server.address):
            await old.stop()
            stopped, sent = time.monotonic(), len(provider.log.submits)
            await until(lambda: len(provider.log.submits) > sent, timeout=600)
            print(f"Submits resumed after {time.monotonic() - stopped:.1f} s", flush=True)
            upgrade = client.temporal.get_workflow_handle(client.deployment.names.upgrade)
            await upgrade.result()
            print(f"{tasks - sent:,} tasks were in line after {time.monotonic() - stopped:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description="How soon submits resume after an upgrade.")
    parser.add_argument("--tasks", type=int, default=20_000)
    with tempfile.TemporaryDirectory() as folder, SimulatedProvider() as provider:
        asyncio.run(measure(parser.parse_args().tasks, Path(folder), provider))


if __name__ == "__main__":
    main()
