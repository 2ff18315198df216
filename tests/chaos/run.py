"""One seed: push its tasks through its faults, and gather the evidence. Nothing is judged here."""

import asyncio
import hashlib
import math
import random
import time
from contextlib import asynccontextmanager, suppress
from datetime import datetime

from sluicegate import SluicegateError, Status, TaskNotFound
from sluicegate.model.errors import StorageError
from sluicegate.store.names import TASK_WORKFLOW
from sluicegate.testing.log import Log
from tests.chaos import hooks, plan
from tests.chaos.contest import contest
from tests.chaos.delivery_judge import untold, with_files
from tests.chaos.evidence import Evidence
from tests.chaos.faults import Faults
from tests.chaos.judge import held
from tests.chaos.lasting import try_lasting_faults
from tests.chaos.plan import PATIENCE
from tests.chaos.retention import keep_records, spend_and_forget, wait_for_end
from tests.chaos.stage import insist, paused, staged, until_waiting

_HEAD_START = 150
"""Tasks that wait before the first is sent, so that the limits bind from the start."""
_BURST_SECONDS = 3
_BURSTS = 20
_BURSTING_TOGETHER = ("alpha", "delta"), ("beta", "gamma")
"""All four at once would be more than a small machine can send."""
_AT_ONCE = 20


async def run(options, directory):
    specs = plan.tasks(options.seed, options.count)
    evidence = Evidence(plan.limits(options.count), specs, options.find, options.encrypted)
    async with staged(evidence, directory, options) as stage:
        evidence.began, evidence.wall_lead = time.monotonic(), time.time() - time.monotonic()
        try:
            await _calm(stage, options)
            stage.note("the contest is over, and the first tasks have vanished")
            async with _keeping_records(stage, options.retention):
                await _storm(stage, options)
                await _wait_for_ends(stage)
            stage.note("every task has ended")
            await _wait_for_slots(stage)
            stage.note("every slot is free")
            for pair in _BURSTING_TOGETHER:
                await asyncio.gather(*(_measure_rate(stage, provider) for provider in pair))
            await _wait_for_slots(stage)  # again, so that the journal has the bursts too
        except TimeoutError:
            stage.note(f"no progress for {PATIENCE} s")
            with suppress(TimeoutError):
                evidence.status = await asyncio.wait_for(insist(stage.client.status), 30)
        evidence.logs = stage.providers.logs()
        evidence.readable = stage.shows(plan.PRIVATE)
        for id, status, at in hooks.read(directory, hooks.FINALS):
            if status == Status.SUBMIT_UNKNOWN:  # a callback may have begun another life
                evidence.life_ends[id].append(evidence.monotonic(datetime.fromisoformat(at)))
        evidence.key_owners = {
            key: tuple(owner) for key, *owner in hooks.read(directory, hooks.KEYS)
        }
        for specs in _batches([spec for spec in evidence.specs if spec.id not in evidence.records]):
            await asyncio.gather(*(_read_record(stage, spec.id) for spec in specs))
        await _read_files(stage)
        try:
            await try_lasting_faults(stage, options.short)
            await _wait_until_told(stage)
        except TimeoutError:
            evidence.stalled = True
            stage.note(f"no progress for {PATIENCE} s")
        await _read_files(stage)
        return _with_finals(stage)


async def _read_files(stage):
    """Through the client, and so from the task's manifest if its record has vanished."""

    async def read(task):
        found = []
        try:
            for file in await task.files():
                with await task.open(file) as copy:
                    found.append((len(content := copy.read()), hashlib.sha256(content).hexdigest()))
        except StorageError as error:  # `insist` would take it for one that passes.
            return repr(error)
        return found

    files = stage.evidence.files
    for id in {record.id for record in with_files(stage.evidence)} - files.keys():
        try:
            files[id] = await asyncio.wait_for(insist(read, stage.client.task(id)), 30)
        except (SluicegateError, TimeoutError) as error:
            files[id] = repr(error)


async def _read_record(stage, id):
    with suppress(TaskNotFound, TimeoutError):
        stage.evidence.records[id] = await asyncio.wait_for(insist(stage.client.get, id), 30)


def _batches(specs):
    return (specs[start : start + _AT_ONCE] for start in range(0, len(specs), _AT_ONCE))


async def _calm(stage, options):
    """What has to happen before the first fault."""
    async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as group:
        group.create_task(spend_and_forget(stage, options.retention))
        group.create_task(contest(stage))


@asynccontextmanager
async def _keeping_records(stage, retention):
    keeping = retention and asyncio.create_task(keep_records(stage, retention))
    try:
        yield
    finally:
        if keeping and not keeping.cancel():
            keeping.result()  # It has failed.


async def _storm(stage, options):
    stage.evidence.storm_began = time.monotonic()
    # A copy, since a fault may add a task of its own.
    faults, specs = Faults(stage, options.short), list(stage.evidence.specs)
    often = {
        name: times
        for name, (_, times) in faults.all.items()
        if options.rebuilds or name not in plan.REBUILDS
    }
    async with asyncio.timeout(PATIENCE) as patience, asyncio.TaskGroup() as group:
        group.create_task(_see_through(stage, specs, patience))
        async with asyncio.TaskGroup() as strikes:
            for strike in plan.schedule(options.seed, len(specs), often, options.short):
                while stage.providers.submits() < strike.after and not stage.all_ended.is_set():  # noqa: ASYNC110
                    await asyncio.sleep(0.1)
                strikes.create_task(faults.strike(strike.fault, random.Random(strike.seed)))
        # Or the last task to look for its job would meet all that are left, half a minute apart.
        stage.providers.calm()


async def _see_through(stage, specs, patience):
    """Create the tasks and wait for their ends, renewing `patience` at each step forward."""
    created = 0

    def progress():
        patience.reschedule(asyncio.get_running_loop().time() + PATIENCE)

    async def create(up_to):
        nonlocal created
        async for _ in stage.client.submit_many(specs[created:up_to]):
            created += 1
            progress()

    async def watch_submits():
        """Creating tasks waits while their provider is rebuilt, and the others go on meanwhile."""
        submits = 0
        while created < len(specs):
            await asyncio.sleep(1)
            if submits < (submits := min(stage.providers.submits(), 2 * len(specs))):
                progress()

    async with paused(stage.client, *plan.RATES):
        await insist(create, _HEAD_START)
    await asyncio.gather(insist(create, len(specs)), watch_submits())
    stage.note("every task is created")
    await _until_none_runs(stage, progress)
    stage.all_ended.set()


async def _wait_for_ends(stage):
    """The last faults may have started tasks again, and lists may not show those yet."""
    for specs in _batches(stage.evidence.specs):
        async with asyncio.timeout(PATIENCE):
            records = await asyncio.gather(*(wait_for_end(stage.client.task(s.id)) for s in specs))
        for spec, record in zip(specs, records, strict=True):
            if record:
                stage.evidence.records[spec.id] = record
            else:
                stage.evidence.vanished[spec.id] = time.monotonic()
    await _wait_until_told(stage)


async def _wait_until_told(stage):
    async with asyncio.timeout(PATIENCE):
        while untold(_with_finals(stage)):  # noqa: ASYNC110
            await asyncio.sleep(1)


def _with_finals(stage):
    stage.evidence.finals = {row[:2] for row in hooks.read(stage.directory, hooks.FINALS)}
    stage.evidence.deliveries = stage.providers.deliveries()
    return stage.evidence


async def _until_none_runs(stage, progress):
    running = math.inf
    while running:
        await asyncio.sleep(1)
        if running > (running := await insist(_count_running, stage)):
            progress()


async def _count_running(stage):
    query = f"WorkflowType = '{TASK_WORKFLOW}' AND ExecutionStatus = 'Running'"
    return (await stage.client.temporal.count_workflows(query)).count


async def _wait_for_slots(stage):
    async with asyncio.timeout(PATIENCE):
        while held(status := await insist(stage.client.status)):  # noqa: ASYNC110
            await asyncio.sleep(1)
    stage.evidence.status = status
    stage.evidence.usage = await insist(lambda: stage.client.usage(by=["provider", "tenant"]))


async def _measure_rate(stage, provider):
    """Send bursts until one fills a second: a busy machine may spoil some, a lost token all."""
    rate = plan.RATES[provider]
    for number in range(_BURSTS):
        names = [f"burst-{provider}-{number}-{n}" for n in range(rate * _BURST_SECONDS)]
        async with asyncio.timeout(PATIENCE):
            await _burst(stage.client, provider, names)
        submits = stage.providers.logs()[provider].submits
        burst = stage.evidence.bursts[provider] = Log([s for s in submits if s.name in names])
        stage.note(f"a burst at {provider} reached {burst.peak_rate()} of {rate}/s")
        if burst.peak_rate() >= rate:
            return


async def _burst(client, provider, names):
    """Line the tasks up behind a pause, so that creating them sets no pace."""
    async with paused(client, provider):
        tasks = [task async for task in client.submit_many(plan.burst(provider, names))]
        await until_waiting(client, provider, len(names))
    for task in reversed(tasks):
        await wait_for_end(task)
