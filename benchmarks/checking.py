"""What it takes to check a task file, in a process of its own."""

import asyncio
import json
import resource
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

from benchmarks.report import Row
from sluicegate import Config
from sluicegate.batch.input.taskfile import TaskFile
from sluicegate.batch.run import Options, Run
from sluicegate.batch.spool import spooled
from sluicegate.handlers.catalog import Catalog

_TARGET_MS = 0.057
_HANDLER = {
    "base_url": "http://127.0.0.1:9",
    "submit": {"path": "/jobs", "job_id": "body.id"},
    "poll": {"path": "/jobs/{job_id}", "status": "body.state", "succeeded": ["done"]},
}


async def check(quick: bool, rows: int = 100_000) -> AsyncIterator[Row]:
    rows = 1000 if quick else rows
    command = sys.executable, "-m", __name__, str(rows)
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    checking, planning, idle, peak = json.loads((await process.communicate())[0])
    yield Row(
        f"Checking a CSV of {rows:,} rows: CPU a row (and to plan it); peak memory (before)",
        f"{checking:.3f} ms ({planning:.3f} ms); {peak} MiB ({idle} MiB)",
        f"{_TARGET_MS} ms",
        checking <= _TARGET_MS,
    )


def measure(rows: int) -> tuple[float, float, int, int]:
    """Do what `run --dry-run` does. Return milliseconds a row, and MiB before and after."""
    catalog, idle = Catalog(Config.parse({"handlers": {"ocr": _HANDLER}})), _peak()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        with path.open("w") as file:
            file.write("id,tenant,url,pages\n")
            for n in range(rows):
                file.write(f"{n},t{n % 50},https://files.example/scans/{n}.pdf,1-3\n")
        started = time.process_time()
        with spooled(TaskFile(path, "ocr", catalog, print)) as spool:
            checked = time.process_time()
            assert Run(catalog, "ocr", spool, None, Options()).forecast().within == rows
            planned = time.process_time()
    return (checked - started) / rows * 1000, (planned - checked) / rows * 1000, idle, _peak()


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]))))
