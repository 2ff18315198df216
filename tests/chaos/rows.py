"""Take many rows through `sluicegate run` under seeded kills and faults, and judge the bill.

The command is run until it ends: under `--max-usage`, then without, then with `--may-pay-twice`.
"""

import argparse
import asyncio
import json
import pickle
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from decimal import Decimal
from pathlib import Path

from temporalio.runtime import Runtime, TelemetryConfig

from benchmarks import labelling, reviews
from benchmarks.fast_model import allow_many_connections, busiest, most_open
from tests.chaos import rows_providers
from tests.chaos.rows_judge import Evidence, Outage, Stop, judge
from tests.chaos.table import complain
from tests.support import PrivateServer, WorkerProcess

_KILLS = {"own": ["command"] * 4, "shared": ["command", "worker", "worker", "server", "server"]}
_MOST_CONSENTS = 6
"""A call that is sent again may be cut off again."""
_MOST_DELAY = 2
"""Seconds from when a kill is due until it comes."""
_RESPITE = 4
"""Seconds in which no kill is due after another, so that not all meet a process that starts."""


class Breakdown(Exception):
    """The command hangs, or fails with nothing done to it."""


class Run:
    def __init__(self, evidence, directory, provider, chance, stack):
        self._evidence = evidence
        self._directory = directory
        self._provider = provider
        self._chance = chance
        self._stack = stack
        self._server = None
        self._has_rested = labelling.after(0)
        self._began = time.monotonic()

    async def through(self, server):
        evidence, chance = self._evidence, self._chance
        if server == "shared":
            private = PrivateServer(self._directory / "server", task_queue=None)
            self._server = await self._stack.enter_async_context(private)
            await self._start_worker()
        victims = chance.sample(_KILLS[server], len(_KILLS[server]))
        points = sorted(chance.uniform(0.02, 0.85) * evidence.rows for _ in victims)
        self._kills = list(zip(points, victims, strict=True))
        await self._until_it_ends(maximum=evidence.rows * self._provider.half_price)
        await self._until_it_ends()
        self._kills.clear()  # A run with consent that is repeated would consent anew.
        for _ in range(_MOST_CONSENTS):
            if evidence.stops[-1].unknown:
                await self._until_it_ends(consented=True)

    async def _until_it_ends(self, maximum=None, consented=False):
        options = ["--json", *self._provider.options]
        options += [f"--max-usage={maximum:f} usd"] if maximum else []
        options += ["--may-pay-twice"] if consented else []
        environment = {"TEMPORAL_ADDRESS": self._server.address} if self._server else {}
        self._struck = "not yet run"
        while self._struck:
            self._struck, self._due = None, None
            self._is_hung = labelling.after(labelling.patience(self._evidence.rows))
            ran = await labelling.command(
                self._directory, *labelling.RUN, *options, kill_when=self._strike, **environment
            )
            if self._struck == "command" and not self._server:
                self._evidence.outages.append(Outage(self._struck_at, time.monotonic()))
            self._note(f"{' '.join(options)} ended with {ran.status}: {ran.output.strip()}")
            with (self._directory / "commands.log").open("a") as log:
                print(f"== {options}: {ran.status}\n{ran.errors}{ran.output}", file=log)
        if ran.status not in (0, 1) or not ran.output:
            how = "hung" if ran.killed else f"ended with {ran.status}"
            raise Breakdown(f"the command {how}: {ran.errors[-500:]}")
        labels = list(reviews.read_labels(self._directory))
        reported = Decimal(json.loads(ran.output)["used"].get("usd", 0))
        self._evidence.stops.append(Stop(time.monotonic(), labels, reported, maximum, consented))

    async def _strike(self):
        """Carry out the kill that is due, if any. Return whether the command is to be killed."""
        is_open = self._kills and not self._due and await self._has_rested()
        if is_open and await self._provider.progress() >= self._kills[0][0]:
            self._due = labelling.after(self._chance.uniform(0, _MOST_DELAY))
        if not self._due or not await self._due():
            return await self._is_hung()
        (_, victim), self._due = self._kills.pop(0), None
        self._struck, self._struck_at = victim, time.monotonic()
        self._evidence.faults[f"kill of the {victim}"] += 1
        self._note(f"kill -9 of the {victim}")
        if victim == "worker":
            self._worker.kill()
            self._evidence.outages.append(Outage(self._struck_at, time.monotonic()))
            await self._start_worker()
        elif victim == "server":
            await self._server.kill()
            await asyncio.sleep(self._chance.uniform(0, 5))
            await self._server.start()
            self._evidence.outages.append(Outage(self._struck_at, time.monotonic()))
        self._has_rested = labelling.after(_RESPITE)
        return victim == "command"

    async def _start_worker(self):
        self._worker = WorkerProcess(self._directory / "sluicegate.toml", self._server.address)
        self._stack.callback(self._worker.kill)  # leaving it would print its whole log
        await self._worker.__aenter__()

    def _note(self, text):
        print(f"{time.monotonic() - self._began:7.1f} s  {text}", file=sys.stderr)


async def run(args, server, directory):
    chance = random.Random(f"{args.seed} {server}")
    evidence = Evidence(args.rows, limit=min(400, max(20, args.rows // 40)))
    reviews.write_reviews(directory, args.rows)
    # The provider's threads draw as well, so they get a generator of their own.
    setting = evidence, directory, random.Random(chance.random())
    if args.batch_api:
        serving = rows_providers.batched(*setting, args.batch_api)
    else:
        serving = rows_providers.direct(*setting)
    async with serving as provider, AsyncExitStack() as stack:
        try:
            await Run(evidence, directory, provider, chance, stack).through(server)
        except Breakdown as error:
            evidence.breakdown = str(error)
    return evidence


def summary(evidence):
    bills = Counter(bill.row for bill in evidence.bills)
    unknown = set().union(*(stop.unknown for stop in evidence.stops))
    faults = ", ".join(f"{name}: {count}" for name, count in sorted(evidence.faults.items()))
    lines = [
        f"Faults: {faults}",
        f"Rows that were unknown: {len(unknown)}, of which billed again with consent: "
        f"{sum(bills[row] > 1 for row in unknown)}",
        f"Billed: {sum(bill.usd for bill in evidence.bills)} usd; reported at each stop: "
        + ", ".join(str(stop.reported) for stop in evidence.stops),
    ]
    if calls := evidence.calls:
        lines.append(f"Peaks: {busiest(calls, 1)}/s, {most_open(calls)} open, of {evidence.limit}")
    return "\n  ".join(["", *lines])


def _try(args, server):
    directory, began = Path(tempfile.mkdtemp(prefix=f"chaos-rows-{args.seed}-")), time.monotonic()
    print(f"Seed {args.seed} runs in {directory}, which is kept if it fails.", file=sys.stderr)
    evidence = asyncio.run(run(args, server, directory))
    violations = judge(evidence)
    print(
        f"Seed {args.seed}, {args.rows:,} rows, {args.batch_api or 'direct'}, {server} server: "
        f"{len(violations)} violations in {time.monotonic() - began:.0f} s{summary(evidence)}",
        flush=True,
    )
    if violations:
        (directory / "evidence.pickle").write_bytes(pickle.dumps(evidence))
        complain(violations)
    else:
        shutil.rmtree(directory)
    return not violations


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.rows", description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--batch-api", choices=rows_providers.PRESETS, help="or direct calls")
    parser.add_argument("--server", choices=_KILLS, help="the command's own or a shared one; both")
    args = parser.parse_args()
    if args.rows < 1:
        parser.error("--rows must be at least 1")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # leave no process
    # The SDK would warn of every call that meets a killed server.
    Runtime.set_default(Runtime(telemetry=TelemetryConfig(logging=None)))
    allow_many_connections()
    passed = [_try(args, server) for server in ([args.server] if args.server else _KILLS)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
