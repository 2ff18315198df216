"""Push tasks through seeded faults on real processes, and judge the providers' logs."""

import argparse
import asyncio
import pickle
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from temporalio.runtime import Runtime, TelemetryConfig

from tests.chaos import plan, table
from tests.chaos.judge import judge
from tests.chaos.run import run

_RETENTION = 180
"""Seconds. A rebuild must still find the tasks that ended just before admission was lost."""


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", help="1 to 5, or 1 with --short")
    parser.add_argument("--tasks", type=int, help="for each seed: 2000, or 150 with --short")
    parser.add_argument("--short", action="store_true", help="each fault once, and briefly")
    parser.add_argument("--no-find", action="store_true", help="no provider can look a job up")
    parser.add_argument(
        "--no-rebuilds", action="store_true", help="never reset or delete admission or the ledger"
    )
    parser.add_argument(
        "--retention",
        type=float,
        help=f"seconds until an ended task vanishes: {_RETENTION}, or 0 for never, as with --short",
    )
    parser.add_argument("--jobs", type=int, default=1, help="how many seeds run at once")
    parser.add_argument(
        "--break",
        dest="broken",
        nargs="+",
        default=[],
        choices=[*plan.KINDS, plan.TURNS],
        help="give the workers too high a limit or weight, or no reports, to see the judge say so",
    )
    args = parser.parse_args()
    args.seeds = args.seeds or ([1] if args.short else [1, 2, 3, 4, 5])
    if args.tasks is None:
        args.tasks = 150 if args.short else 2000
    if min(args.tasks, args.jobs) < 1:
        parser.error("--tasks and --jobs must be at least 1")
    if args.retention is None:
        args.retention = 0 if args.short else _RETENTION
    if args.retention and args.retention < plan.FIRST_RETENTION:
        parser.error(f"--retention must be 0, or at least {plan.FIRST_RETENTION}")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # leave no process
    # The SDK would warn of every call that meets a killed server.
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)))

    print(table.header(), flush=True)
    if args.jobs > 1:
        passed = asyncio.run(_try_apart(args))
    else:
        passed = [_try_seed(seed, args) for seed in args.seeds]
    return 0 if all(passed) else 1


async def _try_apart(args):
    places = asyncio.Semaphore(args.jobs)

    async def try_seed(seed):
        # Of an option that is given twice, the last counts.
        command = ["-m", "tests.chaos", *sys.argv[1:], "--jobs=1", f"--seeds={seed}"]
        async with places:
            child = await asyncio.create_subprocess_exec(
                sys.executable, *command, stdout=asyncio.subprocess.PIPE, start_new_session=True
            )
            try:
                output, _ = await child.communicate()
            finally:
                if child.returncode is None:
                    child.terminate()
                    await child.wait()
        print(output.decode().removeprefix(f"{table.header()}\n"), end="", flush=True)
        return child.returncode == 0

    async with asyncio.TaskGroup() as group:
        tries = [group.create_task(try_seed(seed)) for seed in args.seeds]
    return [each.result() for each in tries]


def _try_seed(seed, args):
    directory, began = Path(tempfile.mkdtemp(prefix=f"chaos-{seed}-")), time.monotonic()
    print(f"Seed {seed} runs in {directory}, which is kept if it fails.", file=sys.stderr)
    find, rebuilds = not args.no_find, not args.no_rebuilds
    options = plan.Options(
        seed, args.tasks, args.short, find, rebuilds, args.broken, args.retention
    )
    evidence = asyncio.run(run(options, directory))
    violations = judge(evidence)
    print(table.row(seed, evidence, violations, time.monotonic() - began), flush=True)
    if violations:
        (directory / "evidence.pickle").write_bytes(pickle.dumps(evidence))
        table.complain(violations)
    else:
        shutil.rmtree(directory)
    return not violations


sys.exit(main())
