"""Measure Sluicegate beside its targets and baselines. It needs Linux and a quiet machine."""

import argparse
import asyncio
import os
import platform
import signal
import sys
import traceback
from collections.abc import AsyncIterator, Callable, Mapping
from functools import partial
from itertools import chain

from benchmarks import actions, ceiling, checking, latency, limits, outage, polling, throughput
from benchmarks import rows as many
from benchmarks.backlog import backlog
from benchmarks.bulk import bulk
from benchmarks.commands import commands
from benchmarks.crowd import crowd
from benchmarks.imports import imports
from benchmarks.interfaces import interfaces
from benchmarks.isolation import flood, hostile_requests
from benchmarks.models import model_bill, model_limits
from benchmarks.no_burst import no_burst
from benchmarks.plans import plans
from benchmarks.report import Row, note, table
from benchmarks.running import running
from benchmarks.systems import Setup

Scenario = Callable[[bool], AsyncIterator[Row]]

_SIDE_BY_SIDE = ("polling", "varied-polling", "idle")
"""They mostly wait, and their figures do not hang on milliseconds."""
_IN_THE_BACKGROUND = ("hour", "whole-hour")
"""They only count, and sleep meanwhile."""
_LEAST_BACKLOG = 1000


def usual(runs: int) -> dict[str, Scenario]:
    fast = Setup(rate=20, job_seconds=3)
    return {
        "hour": partial(actions.hour, parts=6),
        "polling": polling.alike,
        "varied-polling": polling.varied,
        "idle": actions.idle,
        "hand-off": latency.hand_off,
        "commands": partial(commands, runs=runs),
        "rate": partial(limits.rate, runs=runs, setup=Setup(rate=10), target=0.985),
        "bulk": bulk,
        "throughput": partial(throughput.quick_jobs, runs=runs),
        "longer-jobs": partial(throughput.longer_jobs, runs=runs, seconds=3),
        "few-rows": partial(many.few_rows, runs=runs),
        "rows": many.beside_peers,
        "rows-cost": many.cost,
        "rows-limits": many.limits,
        "rows-tenant": many.other_tenant,
        "rows-peers": many.limited_and_killed,
        "batch-api": many.batch_api,
        # Last, when `hour` is over: it needs the whole machine, and has no baseline to share with.
        "fast-rate": partial(limits.rate, runs=runs, setup=fast, target=0.95, baselines=False),
    }


MORE: dict[str, Scenario] = {
    "slow-replies": partial(
        limits.rate, runs=1, setup=Setup(rate=10, reply_seconds=2), target=0.93
    ),
    # These outlast a submit's own polls, so each takes a second activity.
    "tracked-jobs": partial(throughput.longer_jobs, runs=1, seconds=5),
    "no-burst": no_burst,
    "tokens": limits.tokens,
    "model-limits": model_limits,
    "model-bill": model_bill,
    "slots": limits.slots,
    "outage": partial(outage.outage, only_submits=False),
    "failing-submits": partial(outage.outage, only_submits=True),
    "submit": latency.submit,
    "callbacks": latency.callbacks,
    "in-flight": latency.in_flight,
    "imports": imports,
    "ceiling": ceiling.one_workflow,
    "core": ceiling.pure_core,
    "plans": plans,
    "check": checking.check,
    "flood": flood,
    "hostile": hostile_requests,
}


def _by_name(runs: int) -> dict[str, Scenario]:
    return {
        "interfaces": interfaces,
        "million-rows": many.million_rows,
        "running": running,
        "webhook-and-file": partial(throughput.webhook_and_file, runs=runs),
        "whole-hour": partial(actions.hour, parts=1),
    }


async def run(scenarios: Mapping[str, Scenario], quick: bool) -> bool:
    """Return whether every scenario gave its figures. A missed target is a figure too."""
    machine = f"{os.cpu_count()} cores ({platform.machine()}), load {os.getloadavg()[0]:.1f}"
    rows: dict[str, list[Row]] = {name: [] for name in scenarios}
    failed = []

    async def measure(name: str) -> None:
        note(f"== {name}")
        try:
            async for row in scenarios[name](quick):
                note(row)
                rows[name].append(row)
        except Exception as error:
            traceback.print_exc()
            rows[name].append(Row(name, f"FAILED: {error!r}"))
            failed.append(name)

    async with asyncio.TaskGroup() as background:
        for name in scenarios.keys() & _IN_THE_BACKGROUND:
            background.create_task(measure(name))
        await asyncio.gather(*map(measure, scenarios.keys() & _SIDE_BY_SIDE))
        for name in scenarios:
            if name not in _SIDE_BY_SIDE + _IN_THE_BACKGROUND:
                await measure(name)
    print(f"\n{machine} at the start, Python {platform.python_version()}")
    if quick:
        print("These sizes only show that the benchmark works: do not quote the figures.")
    print(f"\n{table(chain(*rows.values()))}")
    return not failed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = [*usual(1), *MORE, *_by_name(1)]
    parser.add_argument(
        "--only", nargs="+", action="extend", choices=names, metavar="NAME", help="%(choices)s"
    )
    parser.add_argument("--more", action="store_true", help=f"run {', '.join(MORE)}")
    parser.add_argument("--runs", type=int, default=3, metavar="N", help="for each ratio; 3")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it works")
    parser.add_argument("--backlog", type=int, metavar="N", help="load N tasks behind a 5/s limit")
    parser.add_argument("--tenants", type=int, metavar="N", help="load 3 tasks each for N tenants")
    parser.add_argument("--rows", type=int, metavar="N", help="check a task file of N rows")
    parser.add_argument("--running", type=int, metavar="N", help="run N jobs at once")
    args = parser.parse_args()
    if args.backlog is not None and args.backlog < _LEAST_BACKLOG:
        parser.error(f"--backlog must be at least {_LEAST_BACKLOG}")
    if args.running is not None and args.running < 1:
        parser.error("--running must be at least 1")
    if args.runs < 1:
        parser.error("--runs must be at least 1")

    known = usual(args.runs) | MORE | _by_name(args.runs)
    chosen = {name: known[name] for name in args.only or ()} | (MORE if args.more else {})
    if args.backlog:
        chosen["backlog"] = partial(backlog, size=args.backlog)
    if args.tenants:
        chosen["crowd"] = partial(crowd, tenants=args.tenants)
    if args.running:
        chosen["running"] = partial(running, jobs=args.running)
    if args.rows:
        chosen["check"] = partial(checking.check, rows=args.rows)
    # As Ctrl-C, so that the servers and workers are stopped.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        return 0 if asyncio.run(run(chosen or usual(args.runs), args.quick)) else 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
