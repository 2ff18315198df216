"""How long the command line takes to start, and to say that no worker runs."""

import os
import signal
import sys
from collections.abc import AsyncIterator
from functools import partial
from statistics import median

from benchmarks.figures import spread, timed
from benchmarks.processes import run
from benchmarks.report import Row
from benchmarks.systems import Setup, Sluicegate

_IMPORT = "import temporalio.client"


async def commands(quick: bool, runs: int) -> AsyncIterator[Row]:
    system = Sluicegate(Setup(workers=1))
    async with system.running():
        task = await system.client.submit("job", {"name": "one"})
        await task.wait()
        calls = {
            _IMPORT: partial(run, sys.executable, "-c", _IMPORT),
            "--help": partial(system.command, "--help"),
            "get": partial(system.command, "get", task.id),
        }
        # The first round compiles whatever has no bytecode yet.
        _, *rounds = [
            {name: await timed(call()) for name, call in calls.items()} for _ in range(runs + 1)
        ]
        baselines = {_IMPORT: f"{median(each[_IMPORT] for each in rounds):.2f} s"}
        for name, target in ("--help", 1.0), ("get", 1.8):
            ratios = [each[name] / each[_IMPORT] for each in rounds]
            figure = f"{spread(ratios, '.2f')}, in {median(each[name] for each in rounds):.2f} s"
            title = f"`{name}` against importing Temporal's client"
            yield Row(title, figure, f"{target}", median(ratios) <= target, baselines)

        os.kill(*system.worker_pids, signal.SIGKILL)
        seconds = await timed(system.command("status", status=1))
        yield Row("`status`, its only worker just killed", f"{seconds:.1f} s", "3 s", seconds <= 3)
