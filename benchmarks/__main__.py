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

from benchmarks import ceiling, checking, latency, limits, outage, throughput
from benchmarks.api import api
from benchmarks.backlog import backlog
from benchmarks.crowd import crowd
from benchmarks.report import Row, note, table

Scenario = Callable[[bool], AsyncIterator[Row]]

SCENARIOS: dict[str, Scenario] = {
    "rate": partial(limits.rate, reply_seconds=0, target=0.97),
    "slow-replies": partial(limits.rate, reply_seconds=2, target=0.93),
    "tokens": limits.tokens,
    "slots": limits.slots,
    "outage": partial(outage.outage, only_submits=False),
    "failing-submits": partial(outage.outage, only_submits=True),
    "throughput": throughput.throughput,
    "submit": latency.submit,
    "hand-off": latency.hand_off,
    "callbacks": latency.callbacks,
    "in-flight": latency.in_flight,
    "api": api,
    "idle": throughput.idle,
    "ceiling": ceiling.one_workflow,
    "core": ceiling.pure_core,
    "check": checking.check,
}

_LEAST_BACKLOG = 100
_BACKLOG_ROWS = [
    Row(measure, "needs `--backlog 100000`", target)
    for measure, target in (
        ("An urgent task, or a new tenant's, behind 100,000", "2 s"),
        ("Use of a 5/s limit while 20,000 tasks are loaded", "90%"),
        ("From 10,000 to 100,000 waiting", "CPU per grant 1.5 times; worker 1 GiB"),
    )
]


async def run(scenarios: Mapping[str, Scenario], quick: bool) -> bool:
    """Return whether every scenario gave its figures. A missed target is a figure too."""
    machine = f"{os.cpu_count()} cores ({platform.machine()}), load {os.getloadavg()[0]:.1f}"
    rows, whole = [], True
    for name, scenario in scenarios.items():
        note(f"== {name}")
        try:
            async for row in scenario(quick):
                note(row)
                rows.append(row)
        except Exception as error:
            traceback.print_exc()
            rows.append(Row(name, f"FAILED: {error!r}"))
            whole = False
    print(f"\n{machine} at the start, Python {platform.python_version()}")
    if quick:
        print("These sizes only show that the benchmark works: do not quote the figures.")
    print(f"\n{table(rows + _BACKLOG_ROWS if scenarios == SCENARIOS else rows)}")
    return whole


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", action="extend", choices=SCENARIOS, metavar="NAME", help="%(choices)s"
    )
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it works")
    parser.add_argument("--backlog", type=int, metavar="N", help="load N tasks behind a 5/s limit")
    parser.add_argument("--tenants", type=int, metavar="N", help="load 3 tasks each for N tenants")
    parser.add_argument("--rows", type=int, metavar="N", help="check a task file of N rows")
    args = parser.parse_args()
    if args.backlog is not None and args.backlog < _LEAST_BACKLOG:
        parser.error(f"--backlog must be at least {_LEAST_BACKLOG}")

    chosen = {name: SCENARIOS[name] for name in args.only or ()}
    if args.backlog:
        chosen["backlog"] = partial(backlog, size=args.backlog)
    if args.tenants:
        chosen["crowd"] = partial(crowd, tenants=args.tenants)
    if args.rows:
        chosen["check"] = partial(checking.check, rows=args.rows)
    # As Ctrl-C, so that the servers and workers are stopped.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        return 0 if asyncio.run(run(chosen or SCENARIOS, args.quick)) else 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
