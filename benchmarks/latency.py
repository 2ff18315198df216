"""How long one task waits for the system itself."""

import time
from collections.abc import AsyncIterator

from benchmarks.figures import Delays, compare, submit_delays
from benchmarks.processes import peak_mib
from benchmarks.report import Row, note
from benchmarks.systems import BareTemporal, Setup, Sluicegate, System, both_dbos


async def submit(quick: bool) -> AsyncIterator[Row]:
    async def measure(system: System) -> Delays:
        await submit_delays(system, 1)  # to warm up
        return await submit_delays(system, 3 if quick else 15)

    setup = Setup(workers=1, poll_wait=0.1)
    others = await compare(measure, [Sluicegate(setup), BareTemporal(setup), *both_dbos(setup)])
    ours = others.pop(Sluicegate.name)
    title = "Submit to provider call, idle system"
    yield Row(title, str(ours), "median 200 ms", ours.median <= 0.2, others)


async def hand_off(quick: bool) -> AsyncIterator[Row]:
    warm_up, tasks = (1, 4) if quick else (2, 16)

    async def measure(system: System) -> Delays:
        await system.load(tasks)
        await system.provider.wait_for_submits(tasks)
        ends, submits = await system.ends(), (await system.provider.log()).submits
        pairs = zip(ends[warm_up:], submits[warm_up + 1 :], strict=False)
        return Delays([submit.at - end for end, submit in pairs])

    # Hand-offs that follow each other closely can be slower, since messages are then batched.
    hurried = Setup(concurrency=1, poll_wait=0.1)
    for case, systems in (
        ("default polling", [Sluicegate(Setup(concurrency=1))]),
        ("polls after 0.1 s", [Sluicegate(hurried), *both_dbos(hurried)]),
    ):
        others = await compare(measure, systems)
        ours = others.pop(Sluicegate.name)
        title = f"Job seen finished to next submit, concurrency 1, {case}"
        yield Row(title, str(ours), "median 120 ms", ours.median <= 0.12, others)


async def callbacks(quick: bool) -> AsyncIterator[Row]:
    warm_up, tasks = (1, 6) if quick else (4, 25)
    system = Sluicegate(Setup(concurrency=1, job_seconds=1, poll_wait=20, callbacks=True))
    async with system.running():
        await system.load(tasks)
        await system.provider.wait_for_submits(tasks)
        log = await system.provider.log()
    pairs = zip(log.jobs[warm_up:], log.submits[warm_up + 1 :], strict=False)
    delays = Delays([submit.at - job.end for job, submit in pairs])
    title = "Job's end to next submit, with callbacks and polls 20 s apart"
    yield Row(title, str(delays), "median 400 ms", delays.median <= 0.4)


async def in_flight(quick: bool) -> AsyncIterator[Row]:
    jobs, probes = (40, 3) if quick else (2000, 15)
    system = Sluicegate(Setup(workers=1, job_seconds=None))
    async with system.running():
        provider, step = system.provider, jobs // 4
        for loaded in range(step, jobs + 1, step):
            await system.load(step)
            note(f"{loaded:,} loaded, {await provider.submits():,} in flight")
        await provider.wait_for_submits(jobs)
        polls, began = await provider.polls(), time.monotonic()
        delays = await submit_delays(system, probes)
        poll_rate = (await provider.polls() - polls) / (time.monotonic() - began)
        yield Row(
            f"Submit to provider call, {jobs:,} jobs in flight on one worker",
            f"{delays}, beside {poll_rate:.0f} polls/s, in {peak_mib(*system.worker_pids):.0f} MiB",
        )
