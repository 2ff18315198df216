"""Record what this version leaves in Temporal and on disk, for later versions to read."""

import argparse
import asyncio
import copy
import gzip
import json
import logging
import os
import shutil
import sys
import tempfile
import tomllib
import traceback
from collections.abc import Mapping
from pathlib import Path
from unittest.mock import patch

from google.protobuf.message import Message
from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowHistory
from temporalio.runtime import Runtime, TelemetryConfig

from sluicegate.embedded import embedded_server
from sluicegate.store.encryption import Encryption
from tests.replay import anonymous, keys
from tests.replay import folder as working_folder
from tests.replay.scenarios import SCENARIOS, WITH_SINGLETONS
from tests.replay.stage import PATIENCE, Stage

ROOT = Path(__file__).parents[2]
HISTORIES = Path(__file__).with_name("histories")
STORED = Path(__file__).with_name("stored")

_AT_ONCE = 16
_FOLDER = "folder"
_CARRYING = ("SluicegateAdmission", "SluicegateLedger")
_SINGLETONS = (*_CARRYING, "SluicegateControls", "SluicegateChanges", "SluicegateJournal")


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.replay.record", description=__doc__)
    parser.add_argument("--into", type=Path, default=HISTORIES.parent, help="instead of the tests")
    parser.add_argument("only", nargs="*", metavar="SCENARIO", help="all, unless some are named")
    args = parser.parse_args(arguments)
    if unknown := set(args.only) - {*SCENARIOS, _FOLDER}:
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
        anonymous.anonymously(),
        patch.dict(os.environ, keys.VARIABLES),
    ):
        scratch = Path(name)
        failed = asyncio.run(_record(args.only or [_FOLDER, *SCENARIOS], scratch))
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
            if _is_kept(name, history):
                events = (await decrypted(history)).events
                anonymous.check(label, b"".join(event.SerializeToString() for event in events))
                (histories / f"{label}.json.gz").write_bytes(_packed(history.to_json()))
                if data := _packed_input(history):
                    (stored / f"{label}.zlib").write_bytes(data)
                if memo:
                    memos[label] = memo

    async def attempt(name):
        async with turns:
            try:
                await (
                    working_folder.record(scratch / name, stored) if name == _FOLDER else play(name)
                )
            except Exception:
                failed.append(name)
                print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)

    async with embedded_server(scratch / "server", ui=False) as server:
        await asyncio.gather(*map(attempt, names))
    (stored / "memos.json.gz").write_bytes(_packed(json.dumps(memos, indent=1, sort_keys=True)))
    return failed


def load(folder, pattern="*", kind=None):
    for file in sorted(folder.glob(f"{pattern}.json.gz")):
        history = json.loads(gzip.decompress(file.read_bytes()))
        start = history["events"][0]["workflowExecutionStartedEventAttributes"]
        if kind in (None, start["workflowType"]["name"]):
            yield WorkflowHistory.from_json(start["workflowId"], history)


def started(history):
    return history.events[0].workflow_execution_started_event_attributes


def id_after_reset(history):
    """The run's own id if a reset made it, and else None."""
    ids = (each.workflow_task_failed_event_attributes.new_run_id for each in history.events[::-1])
    return next(filter(None, ids), None)


def _is_kept(scenario, history):
    kind = started(history).workflow_type.name
    if kind in _CARRYING and id_after_reset(history):
        return False  # It fails itself at the first event that is not a replay, so none repeats it.
    return scenario in WITH_SINGLETONS or kind not in _SINGLETONS


async def decrypted(history):
    """A copy in which every payload of the history is in plain text."""
    codec = Encryption(keys.VARIABLES[keys.ROTATED], keys.ROTATED)

    async def visit(message):
        if isinstance(message, Payload):
            message.CopyFrom(*await codec.decode([message]))
            return
        for field, value in message.ListFields():
            if field.message_type:
                parts = value.values() if isinstance(value, Mapping) else value
                for part in [value] if isinstance(value, Message) else parts:
                    if isinstance(part, Message):
                        await visit(part)

    events = copy.deepcopy(history.events)
    for event in events:
        await visit(event)
    return WorkflowHistory(history.workflow_id, events)


def _packed_input(history):
    """The state of admission or the ledger, or a page of a backlog or of a result."""
    if started(history).workflow_type.name in (*_CARRYING, "SluicegatePage"):
        payload = started(history).input.payloads[0]
        return payload.metadata["encoding"] == b"binary/plain" and payload.data
    return None


def _packed(text):
    return gzip.compress(text.encode(), mtime=0)


if __name__ == "__main__":
    main()
