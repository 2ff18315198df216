"""Record what this version leaves in Temporal and on disk, for later versions to read."""

import argparse
import asyncio
import gzip
import json
import logging
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import tomllib
import traceback
from pathlib import Path
from unittest.mock import patch

from temporalio.client import WorkflowHistory
from temporalio.runtime import Runtime, TelemetryConfig

from sluicegate import Client
from sluicegate.embedded import embedded_server
from sluicegate.testing import SimulatedProvider, until
from tests.replay.scenarios import SCENARIOS, WITH_SINGLETONS
from tests.replay.stage import PATIENCE, Stage
from tests.support import WorkerProcess, write_config
from tests.tasks import acme

ROOT = Path(__file__).parents[2]
HISTORIES = Path(__file__).with_name("histories")
STORED = Path(__file__).with_name("stored")

_HOST = socket.gethostname()
_AT_ONCE = 16
_BATCH = "batch"
_SINGLETONS = ("SluicegateAdmission", "SluicegateLedger")
_ROWS = "id,name,fail,seconds,account\n1,a,,,\n,b,,,\n3,c,true,,\n4,d,,3600,\n5,e,,,closed\n"


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.replay.record", description=__doc__)
    parser.add_argument("--into", type=Path, default=HISTORIES.parent, help="instead of the tests")
    parser.add_argument("only", nargs="*", metavar="SCENARIO", help="all, unless some are named")
    args = parser.parse_args(arguments)
    if unknown := set(args.only) - {*SCENARIOS, _BATCH}:
        parser.error(f"there is no scenario {min(unknown)}")
    histories, stored = (args.into / f.name / version() for f in (HISTORIES, STORED))
    for folder in (histories, stored):
        if folder.exists():
            sys.exit(
                f"{folder} exists, and a release's recordings are never replaced. Raise the"
                " version in pyproject.toml, or record --into another folder."
            )

    # The scenarios cause setbacks on purpose, and their warnings would bury a real failure.
    logging.disable(logging.WARNING)
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)))
    with (
        tempfile.TemporaryDirectory() as name,
        # The log of changes names the user and the host of each client.
        patch("getpass.getuser", return_value="recorder"),
        patch("socket.gethostname", return_value="nowhere"),
    ):
        scratch = Path(name)
        failed = asyncio.run(_record(args.only or [*SCENARIOS, _BATCH], scratch))
        if failed and args.into == HISTORIES.parent:
            sys.exit(f"Nothing was kept, since these failed: {' '.join(failed)}")
        for folder in (histories, stored):
            shutil.copytree(scratch / folder.parent.name, folder)
            print(f"{len(list(folder.iterdir()))} files in {folder}")
    if failed:
        sys.exit(f"These failed: {' '.join(failed)}")


def version():
    """From the source, since an editable install goes on reporting the version that it began as."""
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


async def _record(names, scratch):
    """Fill two folders in `scratch`, and return the scenarios that failed."""
    histories, stored = scratch / HISTORIES.name, scratch / STORED.name
    histories.mkdir()
    stored.mkdir()
    turns, failed, memos = asyncio.Semaphore(_AT_ONCE), [], {}

    async def play(name):
        async with Stage(server.address, name) as stage:
            async with asyncio.timeout(PATIENCE):
                await SCENARIOS[name](stage)
            runs = [run async for run in stage.recording()]
        for label, history, memo in runs:
            if name in WITH_SINGLETONS or started(history).workflow_type.name not in _SINGLETONS:
                (histories / f"{label}.json.gz").write_bytes(_packed(_anonymous(history)))
                if data := _packed_input(history):
                    (stored / f"{label}.zlib").write_bytes(data)
                if memo:
                    memos[label] = memo

    async def attempt(name):
        async with turns:
            try:
                await (_batch(server.address, scratch, stored) if name == _BATCH else play(name))
            except Exception:
                failed.append(name)
                print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)

    async with embedded_server(scratch / "server", ui=False) as server:
        await asyncio.gather(*map(attempt, names))
    (stored / "memos.json.gz").write_bytes(_packed(json.dumps(memos, indent=1, sort_keys=True)))
    return failed


async def _batch(address, scratch, stored):
    """Interrupt a real batch, with rows that have succeeded, failed, started and not started."""
    folder = scratch / _BATCH
    folder.mkdir()
    (folder / "rows.csv").write_text(_ROWS)
    with SimulatedProvider() as provider:
        tables = acme(provider, accounts={"closed": {"concurrency": 0}})
        config = write_config(folder / "sluicegate.toml", tables, _BATCH)
        async with WorkerProcess(config, address, "--log-level", "error"):
            command = "-m", "sluicegate", "run", "ocr", "--file", "rows.csv", "--out", "out.jsonl"
            environment = os.environ | {"TEMPORAL_ADDRESS": address}
            batch = await asyncio.create_subprocess_exec(
                sys.executable, *command, "-c", config, cwd=folder, env=environment
            )
            client = await Client.connect(address, config=config)

            async def under_way():
                statuses = sorted([task.status async for task in client.list()])
                return statuses == ["FAILED", "PENDING_SUBMIT", "RUNNING", *["SUCCEEDED"] * 2]

            try:
                await until(under_way, timeout=PATIENCE, interval=0.5)
                await asyncio.sleep(5)  # The batch does not show when it has noted an ending.
            finally:
                batch.send_signal(signal.SIGINT)
                await batch.wait()
    for name in ("rows.csv", "out.batch", "out.jsonl"):
        shutil.copy(folder / name, stored / f"batch.{name}")


def load(folder, pattern="*"):
    for file in sorted(folder.glob(f"{pattern}.json.gz")):
        history = json.loads(gzip.decompress(file.read_bytes()))
        id = history["events"][0]["workflowExecutionStartedEventAttributes"]["workflowId"]
        yield WorkflowHistory.from_json(id, history)


def started(history):
    return history.events[0].workflow_execution_started_event_attributes


def _packed_input(history):
    """The state of admission or the ledger, or a page of a backlog or of a result."""
    if started(history).workflow_type.name in (*_SINGLETONS, "SluicegatePage"):
        return started(history).input.payloads[0].data
    return None


def _anonymous(history):
    # Stack traces name the paths of whoever records, and play no part in a replay.
    text = re.sub(r'"stackTrace": "(?:[^"\\]|\\.)*"', '"stackTrace": ""', history.to_json())
    events = WorkflowHistory.from_json(history.workflow_id, text).events
    data = b"".join(event.SerializeToString() for event in events)
    for private in (f"@{_HOST}", f"{sys.prefix}/", f"{ROOT}/"):
        if private.encode() in data:
            raise ValueError(f"the history of {history.workflow_id} contains {private}")
    return text


def _packed(text):
    return gzip.compress(text.encode(), mtime=0)


if __name__ == "__main__":
    main()
