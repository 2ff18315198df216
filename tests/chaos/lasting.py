"""Faults that last until the list of what needs attention names them, and a person's part after.

This comes last, when the evidence on limits and spending has been gathered.
"""

import asyncio
import itertools
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

from sluicegate import Status, TaskNotFound, TaskSpec, Unavailable
from sluicegate.client.attention import unanswered
from sluicegate.model.errors import Unchanged
from sluicegate.testing import Fault
from tests.chaos import hooks
from tests.chaos.attention_judge import is_decided, seconds_until_named
from tests.chaos.evidence import Lasting, Look
from tests.chaos.plan import ACCOUNTS, CONTESTED, DIRECT, PATIENCE, STORAGE, WEBHOOK
from tests.chaos.retention import wait_for_end
from tests.chaos.stage import insist

_IN_A_ROW = 6
"""So many like outcomes show that a handler fails, or that it works again."""
_numbers = itertools.count()


@asynccontextmanager
async def _nothing(_stage):
    yield


@asynccontextmanager
async def _key_refused(stage):
    stage.providers.always("gamma", ["submit"], Fault.error(401), 1, float("inf"))
    yield
    stage.providers.mend()


@asynccontextmanager
async def _provider_down(stage):
    stage.providers.down(DIRECT)
    yield
    stage.providers.up(DIRECT)


@asynccontextmanager
async def _limit_of_0(stage):
    await insist(stage.client.limit_account, "beta", ACCOUNTS[0], 0)
    yield
    await insist(stage.client.limit_account, "beta", ACCOUNTS[0], None)


@asynccontextmanager
async def _store_unwritable(stage):
    """A file takes the folder's place, since permissions would not stop root."""
    (folder := stage.directory / STORAGE).mkdir(exist_ok=True)
    aside = folder.rename(folder.with_suffix(".aside"))
    folder.touch()
    yield
    # A worker may make the folder again at any moment, so what it had is moved into that.
    folder.unlink()
    for file in [file for file in aside.rglob("*") if file.is_file()]:
        (place := folder / file.relative_to(aside)).parent.mkdir(parents=True, exist_ok=True)
        file.rename(place)


@asynccontextmanager
async def _submits_hang(stage):
    stage.providers.hold_submits(CONTESTED)
    yield
    stage.providers.release_submits()


@asynccontextmanager
async def _webhook_fails(stage):
    stage.providers.refuse_webhooks(True)
    yield
    stage.providers.refuse_webhooks(False)


@asynccontextmanager
async def _on_final_fails(stage):
    (switch := hooks.switch(stage.directory, "on_final")).touch()
    yield
    switch.unlink()


@asynccontextmanager
async def _no_worker(stage):
    workers = [stage.workers.get_nowait()[0] for _ in range(stage.workers.qsize())]
    for worker in workers:
        worker.kill()
    yield
    for _ in workers:
        await stage.add_worker()


@dataclass(frozen=True)
class _Case:
    name: str
    kind: str
    subject: str
    """What the alert's text must name."""
    hold: Callable
    tasks: int = 0
    """How many run into the fault."""
    handler: str = "beta"
    account: str | None = None
    params: dict = field(default_factory=dict)
    from_ends: bool = False
    """The fault shows only when its tasks have ended, so the minute begins then."""


_QUICK = [
    _Case(
        "every job fails",
        "failing",
        "alpha",
        _nothing,
        _IN_A_ROW,
        "alpha",
        None,
        {"fail": True},
        True,
    ),
    _Case("key refused", "stopped", "gamma", _key_refused, 2, "gamma"),
    _Case("provider down", "stopped", DIRECT, _provider_down, 3, DIRECT),
    _Case("limit of 0", "stuck", "beta", _limit_of_0, 1, account=ACCOUNTS[0]),
    _Case(
        "store unwritable",
        "polls",
        "beta",
        _store_unwritable,
        1,
        account=ACCOUNTS[1],
        params={"file": True},
    ),
]
_SLOW = [
    # Only this handler's timeout is long enough for a submit to hang.
    _Case("submits hang", "hanging", CONTESTED, _submits_hang, 3, CONTESTED),
    _Case(
        "webhook fails", "delivery", WEBHOOK, _webhook_fails, 1, account=ACCOUNTS[2], from_ends=True
    ),
    _Case(
        "on_final fails",
        "delivery",
        "on_final",
        _on_final_fails,
        1,
        account=ACCOUNTS[3],
        from_ends=True,
    ),
]
"""The product waits 15 to 45 s before it names these."""
_NO_WORKER = _Case("no worker", "no_worker", "", _no_worker)
"""It would hide the others, so it is held alone."""


async def try_lasting_faults(stage, short):
    """Each round begins with an empty list, so that nothing older can pass for its alerts."""
    stage.providers.mend()
    rounds = {"lasting faults": _QUICK if short else _QUICK + _SLOW}
    rounds |= {} if short else {"loss of the workers": [_NO_WORKER]}
    await _clear(stage, "after the storm")
    for name, cases in rounds.items():
        await _hold(stage, cases)
        await _clear(stage, f"after the {name}")


async def _hold(stage, cases):
    """All at once, and until the last is named, which gives the first time to drop off the list."""
    faults = [Lasting(case.name, case.kind, case.subject) for case in cases]
    stage.evidence.lasting += faults
    async with AsyncExitStack() as stack:
        for case in cases:
            await stack.enter_async_context(case.hold(stage))
        async with asyncio.timeout(2 * PATIENCE), asyncio.TaskGroup() as group:
            meeting = [
                group.create_task(_meet(stage, *each)) for each in zip(cases, faults, strict=True)
            ]
            while not all(map(is_decided, faults)):
                await asyncio.sleep(1)
                look = await _look(stage.client)
                for fault in faults:
                    fault.looks.append(look)
    for fault in faults:
        seconds = seconds_until_named(fault)
        stage.note(
            f"{fault.name}: " + ("not named" if seconds is None else f"named in {seconds:.0f} s")
        )
    async with asyncio.timeout(PATIENCE):
        await _keep_ends(stage, [task for each in meeting for task in each.result()])


async def _meet(stage, case, fault):
    tasks = await _create(stage, case.tasks, case.handler, case.params, account=case.account)
    if case.from_ends:
        await _keep_ends(stage, tasks)
    fault.since = time.monotonic()
    return tasks


async def _create(stage, count, handler, params, **labels):
    names = [f"late-{next(_numbers)}" for _ in range(count)]
    specs = [
        TaskSpec(handler=handler, id=name, params={"name": name, "pages": 1, **params}, **labels)
        for name in names
    ]

    async def create():
        return [task async for task in stage.client.submit_many(specs)]

    return await insist(create) if specs else []


async def _keep_ends(stage, tasks):
    for record in filter(None, await asyncio.gather(*map(wait_for_end, tasks))):
        stage.evidence.late_records[record.id] = record


async def _look(client):
    at = time.monotonic()
    try:
        return Look(at, (await client.status()).attention)
    except Unavailable as error:
        return Look(at, [unanswered(error)], answered=False)


async def _clear(stage, when):
    """Do a person's part once for each alert, and wait for the list to be empty."""
    chores = {}
    async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as group:
        while True:
            is_done = all(chore.done() for chore in chores.values())
            look = stage.evidence.all_clears[when] = await _look(stage.client)
            if is_done and not look.alerts:
                break
            for alert in look.alerts:
                if alert.key not in chores:
                    stage.note(f"{when}, the list has: {alert}")
                    chores[alert.key] = group.create_task(_see_to(stage, alert))
            await asyncio.sleep(1)
    stage.note(f"{when}, the list is empty")


async def _see_to(stage, alert):
    """An alert of any other kind must go by itself, now that its cause has."""
    client = stage.client
    if alert.kind in ("budget", "refused") and alert.tenant:
        await insist(client.limit_budget, [], tenant=alert.tenant)
    if alert.kind == "unknown_outcome":
        await insist(_resolve_all, stage)
    elif alert.kind == "missing_result" and alert.task:
        with suppress(TaskNotFound):
            await insist(client.erase, alert.task)
    elif alert.kind in ("failing", "stopped", "refused") and alert.provider:
        # Only a task that gets through can show that the cause is gone.
        count = _IN_A_ROW if alert.kind == "failing" else 1
        labels = {"tenant": alert.tenant, "account": alert.account}
        await _keep_ends(stage, await _create(stage, count, alert.provider, {}, **labels))


async def _resolve_all(stage):
    """With the task's job if the provider's log has one whose result can be had."""
    logs = stage.providers.logs()
    jobs = {
        job.name: job.id
        for name in logs.keys() - {DIRECT}
        for job in logs[name].jobs
        if not job.error
    }
    resolved = []
    for id in [task.id async for task in stage.client.list(status=Status.SUBMIT_UNKNOWN)]:
        with suppress(TaskNotFound, Unchanged):
            resolved.append(await stage.client.resolve(id, job_id=jobs.get(id)))
    await asyncio.gather(*map(wait_for_end, resolved))  # or they would mix with the next faults
