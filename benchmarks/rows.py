"""`sluicegate run` on many rows with calls of about 1 s, each time as one whole command."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import labelling, reviews
from benchmarks.fast_model import busiest, most_open
from benchmarks.figures import Delays, spread, use
from benchmarks.labelling import AIOHTTP_SCRIPT, DBOS, PEERS, SCRIPT, Job, Peer, after, our_job
from benchmarks.processes import ready_child
from benchmarks.report import Row, note
from benchmarks.server import Server, temporal_server
from sluicegate import Client, Status
from sluicegate.testing import until

_MANY = 20_000
_QUICK = 40
_CUT_OFF = 90
"""Seconds after which a slow peer is stopped, and judged by its speed so far."""


class Speed(NamedTuple):
    per_second: float
    remarks: str

    def __str__(self) -> str:
        return f"{self.per_second:,.0f}/s ({self.remarks})"


async def beside_peers(quick: bool) -> AsyncIterator[Row]:
    """A peer keeps answers for a second run only if it always does, which makes it fastest."""
    rows = _QUICK if quick else _MANY
    async with our_job(rows) as job:
        ours = await _speed(job, await job.finish())
    note(f"Sluicegate: {ours}")
    theirs: dict[Peer, Speed] = {}
    for peer in PEERS:
        async with peer.job(rows) as job:
            theirs[peer] = await _speed(job, await job.run(kill_when=after(_CUT_OFF)))
        note(f"{peer.name}: {theirs[peer]}")
    baselines = {peer.name: speed for peer, speed in theirs.items()}
    yield Row(f"{rows:,} rows with no limit binding", str(ours), baselines=baselines)
    fastest = max(theirs, key=theirs.__getitem__)
    for peer, which, target in (SCRIPT, "", 2), (DBOS, "", 2), (fastest, "the fastest, ", 0.9):
        ratio = ours.per_second / theirs[peer].per_second
        yield Row(f"That against {which}{peer.name}", f"{ratio:.2f}", f"{target}", ratio >= target)


async def _speed(job: Job, ran: labelling.Ran) -> Speed:
    calls = await job.model.log()
    remarks = f"{most_open(calls):,} open at most"
    if ran.killed:
        done = len({call.row for call in calls if call.row and call.end < ran.began + ran.seconds})
        remarks += f", cut off after {ran.seconds:.0f} s"
    else:
        ran.expect(0)
        done = labelling.right_answers(job.directory)
        remarks += f", {job.rows - done:,} rows failed" * (done < job.rows)
    return Speed(done / ran.seconds, remarks)


async def few_rows(quick: bool, runs: int) -> AsyncIterator[Row]:
    rows = _QUICK if quick else 1500
    jobs = {"": our_job} | {peer.name: peer.job for peer in (SCRIPT, AIOHTTP_SCRIPT)}
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(runs):
        for name, new_job in jobs.items():
            async with new_job(rows) as job:
                seconds[name].append((await job.finish()).seconds)
    ours = seconds.pop("")
    ratios = [own / other for own, other in zip(ours, seconds[SCRIPT.name], strict=True)]
    yield Row(
        f"{rows:,} rows, against the script's time",
        f"{spread(ratios, '.2f')}, in {median(ours):.1f} s",
        "1.3",
        median(ratios) <= 1.3,
        {name: f"{median(times):.1f} s" for name, times in seconds.items()},
    )


async def cost(quick: bool) -> AsyncIterator[Row]:
    rows = _QUICK if quick else _MANY
    async with our_job(rows) as job:
        ran = await job.finish()
        cpu = ran.cpu_seconds / rows * 1000
        figure = f"{cpu:.2f} ms, at {rows / ran.seconds:,.0f} rows a second"
        yield Row(f"CPU for each of {rows:,} rows, with Temporal", figure, "2.5 ms", cpu <= 2.5)
        yield _disk(job)
    # The count of actions would end with a server of the command's own.
    async with our_job(rows) as job, _shared_server(job) as server:
        before = await server.actions()
        await job.finish(TEMPORAL_ADDRESS=server.address)
        each = (await server.actions() - before).total() / rows
    yield Row("Temporal actions for each row", f"{each:.3f}", "0.2", each <= 0.2)


def _disk(job: Job) -> Row:
    sizes = {path.name: _size(path) / job.rows for path in job.directory.iterdir()}
    answers = (json.dumps(reviews.label(reviews.marker(row))) for row in range(job.rows))
    own = sizes.pop(reviews.FILE) + sum(map(len, answers)) / job.rows
    output, _ = sizes.pop(reviews.OUT), sizes.pop("sluicegate.toml")
    parts = ", ".join(f"{size:,.0f} in {name}" for name, size in sorted(sizes.items()))
    ratio = sum(sizes.values()) / own
    return Row(
        f"Disk for each row, against the {own:.0f} bytes of its input and answer",
        f"{ratio:.1f}: {parts}; the output takes {output:,.0f} more",
        "3",
        ratio <= 3,
    )


def _size(path: Path) -> int:
    return sum(map(_size, path.iterdir())) if path.is_dir() else path.stat().st_size


@asynccontextmanager
async def _shared_server(job: Job) -> AsyncIterator[Server]:
    """A server, and a worker with the job's configuration."""
    config = job.directory / "sluicegate.toml"
    worker = *labelling.SLUICEGATE, "worker", "--log-level=warning", f"--config={config}"
    async with temporal_server() as server, ready_child(*worker, TEMPORAL_ADDRESS=server.address):
        yield server


async def limits(quick: bool) -> AsyncIterator[Row]:
    for limit, seconds, windows, settings in [
        (10_000, 60, 2, {}),
        (200, 1, 30, {}),
        (200, 1, 30, {"rate_margin": "5ms"}),
    ]:
        if quick:
            limit, seconds, windows = 10, min(seconds, 2), 3
        rate = f"{limit}/{seconds}s"
        async with our_job(limit * windows, rate=rate, **settings) as job:
            ran = await job.finish()
            calls = await job.model.log()
        share, worst = use([call.at for call in calls], limit, seconds), busiest(calls, seconds)
        yield Row(
            f"Use of {limit:,} calls in {seconds} s"
            + "".join(f", with a `{name}` of {value}" for name, value in settings.items()),
            f"{share:.1%}, and {worst:,} in the worst window; "
            f"{job.rows:,} rows took {ran.seconds:.1f} s",
            "98%, never passed",
            share >= 0.98 and worst <= limit,
        )


async def other_tenant(quick: bool) -> AsyncIterator[Row]:
    limit, tasks = (5, 2) if quick else (200, 10)
    async with (
        our_job(limit * (10 + 6 * tasks), rate=f"{limit}/s") as job,
        _shared_server(job) as server,
    ):
        client = Client(server.temporal, config=job.directory / "sluicegate.toml")
        called: dict[str, float] = {}

        async def is_at_its_limit() -> bool:
            return await job.model.answered() >= 3 * limit

        async def submit_singles() -> None:
            await until(is_at_its_limit, interval=0.2, timeout=120)
            for order in map(reviews.marker, range(job.rows, job.rows + tasks)):
                await asyncio.sleep(random.random())  # out of step with the rate's window
                called[order] = time.monotonic()
                params = {"product": "lamp", "review": f"Order {order}. Too dim."}
                await (await client.submit("label", params, tenant="other")).wait()

        async with asyncio.TaskGroup() as group:
            group.create_task(submit_singles())
            await job.finish("--tenant=bulk", TEMPORAL_ADDRESS=server.address)
        calls = await job.model.log()
    delays = Delays([call.at - called[call.row] for call in calls if call.row in called])
    if len(delays.seconds) != tasks:
        raise RuntimeError(f"{tasks} single tasks made {len(delays.seconds)} calls")
    share, worst = use([call.at for call in calls], limit, 1), busiest(calls, 1)
    is_beside = max(called.values()) < max(call.at for call in calls if call.row not in called)
    yield Row(
        f"Until another tenant's single task is sent, beside a run at {limit}/s",
        f"{delays}; {share:.1%} of the rate used, and {worst} in the worst second"
        + "; the run ended before the last of them" * (not is_beside),
        "2 s",
        max(delays.seconds) <= 2 and worst <= limit and is_beside,
    )


async def million_rows(quick: bool) -> AsyncIterator[Row]:
    """It takes about half an hour."""
    few, rows = (_QUICK, 2 * _QUICK) if quick else (_MANY, 1_000_000)
    async with our_job(few) as job:
        usual = few / (await job.finish()).seconds
    async with our_job(rows) as job:
        ran = await job.finish()
        speed, calls = rows / ran.seconds, await job.model.answered()
        yield Row(
            f"{rows:,} rows",
            f"{speed:,.0f}/s, in {calls:,} calls",
            f"within a tenth of the {usual:,.0f}/s of {few:,} rows",
            speed >= 0.9 * usual and calls == rows,
        )
        yield _disk(job)
    own = sum(mib for program, mib in ran.peaks.values() if program.startswith("python"))
    server = max(mib for program, mib in ran.peaks.values() if program == "temporal")
    figure = f"{own:.0f} MiB, and {server:.0f} MiB in its Temporal server"
    yield Row("The most memory of that command", figure, "500 MiB", own <= 500)


async def batch_api(quick: bool) -> AsyncIterator[Row]:
    rows = _QUICK if quick else 100_000
    with labelling.batch_vendor() as vendor, labelling.review_directory(rows) as directory:
        reviews.write_config(directory, vendor.url, {})
        batches, is_late, is_hung = vendor.batches, after(300), after(600)
        batches.set(seconds=None)
        taken: list[float] = []

        async def answer_once_all_are_there() -> bool:
            if not taken:
                lines = sum(len(batch.requests) for batch in batches.created)
                if lines + len(vendor.log.jobs) < rows:
                    return await is_late()
                taken.extend(batch.at for batch in batches.created)
                await asyncio.to_thread(batches.finish)
            return await is_hung()

        words = *labelling.RUN, "--batch-api"
        ran = await labelling.command(directory, *words, kill_when=answer_once_all_are_there)
        ran.expect(0)
        labelling.require_answers(directory, rows)
    seconds = max(taken) - ran.began
    yield Row(
        f"`--batch-api`, until all of {rows:,} rows are with the vendor",
        f"{seconds:.1f} s, in {len(taken)} batches; answered at once, all took {ran.seconds:.1f} s",
        "60 s",
        seconds <= 60,
    )


class Killed(NamedTuple):
    worst_second: int
    paid_twice: int
    unanswered: int


async def limited_and_killed(quick: bool) -> AsyncIterator[Row]:
    """Each is given the rate, keeps answers in the way that it offers, and is killed halfway."""
    limit, rows = (10, _QUICK) if quick else (200, 4000)
    async with our_job(rows, rate=f"{limit}/s") as job:
        ours = await _kill_and_resume(job, statuses=(0, 1))
        labels = reviews.read_labels(job.directory)
        unknown = sum(row.status == Status.SUBMIT_UNKNOWN for row in labels)
        await job.finish("--may-pay-twice")
        consented = await _outcome(job)
    theirs = {}
    for peer in PEERS:
        async with peer.job(rows, limit, resumes=True) as job:
            theirs[peer.name] = await _kill_and_resume(job, statuses=(0,))
        note(f"{peer.name}: {theirs[peer.name]}")
    yield Row(
        f"The worst second under a limit of {limit}/s",
        f"{consented.worst_second}",
        f"{limit}",
        consented.worst_second <= limit,
        {name: each.worst_second for name, each in theirs.items()},
    )
    yield Row(
        f"Of {rows:,} rows, those paid twice after `kill -9` and a second run",
        f"{ours.paid_twice}, with {unknown} left as unknown; "
        f"{consented.paid_twice} once `--may-pay-twice` has sent those again",
        "0",
        ours.paid_twice == 0 and ours.unanswered == unknown,
        {
            name: f"{each.paid_twice}" + f", with {each.unanswered} failed" * bool(each.unanswered)
            for name, each in theirs.items()
        },
    )


async def _kill_and_resume(job: Job, statuses: tuple[int, ...]) -> Killed:
    is_slow = after(_CUT_OFF)

    async def is_halfway() -> bool:
        return await job.model.answered() >= job.rows / 2 or await is_slow()

    (await job.run(kill_when=is_halfway)).expect(0, labelling.KILLED)
    (await job.run()).expect(*statuses)
    return await _outcome(job)


async def _outcome(job: Job) -> Killed:
    calls = await job.model.log()
    bills = Counter(call.row for call in calls if call.row)
    twice = sum(count > 1 for count in bills.values())
    return Killed(busiest(calls, 1), twice, job.rows - labelling.right_answers(job.directory))
