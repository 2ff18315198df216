"""Badly behaved tenants contend with a polite one for a provider, while no fault strikes.

They misbehave until the polite tenant is done, however long that takes. So a slow machine makes
the contest longer, but does not change who wins it.
"""

import asyncio
import itertools
import time
from contextlib import suppress

from sluicegate import TaskNotFound, TaskSpec
from tests.chaos import hooks
from tests.chaos.plan import CONTESTED, FLOODING, HASTY, POLITE, REFUSED, SLOW
from tests.chaos.retention import wait_for_end
from tests.chaos.stage import insist, paused, provider_status, until_waiting

POLITE_TASKS = 12

_PATIENCE = 90
"""Seconds for the polite tenant's tasks, which need about five."""
_HASTY_TIMEOUT = 2
_HASTY_TASKS = 3
"""At least so many, so that one asks for a slot while the job of another has outlived its task."""


async def contest(stage):
    client, providers = stage.client, stage.providers
    refused = dict.fromkeys(REFUSED, POLITE_TASKS)
    # The polite tenant comes last, so it would lose a line that went by age.
    counts = {SLOW: 3, **refused, FLOODING: POLITE_TASKS + 4, POLITE: POLITE_TASKS}
    specs = [_task(tenant, n) for tenant, count in counts.items() for n in range(count)]
    (switch := hooks.switch(stage.directory, "slow_prepare")).touch()
    async with paused(client, CONTESTED):
        async for _ in client.submit_many(specs):
            pass
        await until_waiting(client, CONTESTED, len(specs))

    with suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE), asyncio.TaskGroup() as group:
            served = group.create_task(_watch_until_served(stage, last=specs[-1]))
            await _be_hasty(client, until=served.done)
    stage.evidence.contest_ended = time.monotonic()

    switch.unlink()
    for spec in (spec for spec in specs if spec.tenant in refused):
        with suppress(TaskNotFound):
            await insist(client.cancel, spec.id)
    while (left := await provider_status(client, CONTESTED)).running or left.waiting:
        providers.finish(CONTESTED)
        await asyncio.sleep(0.2)


async def _watch_until_served(stage, last):
    """Note each time that a stop holds back the polite tenant's last task."""
    while True:
        served = sum(job.tenant == POLITE for job in stage.providers.logs()[CONTESTED].jobs)
        if served >= POLITE_TASKS:
            return
        with suppress(TaskNotFound):
            if (why := await insist(stage.client.why, last.id)).reason == "stopped":
                stage.evidence.polite_stops[served] = why.message
        await asyncio.sleep(0.3)


async def _be_hasty(client, until):
    """One task after another times out, and leaves behind a job that does not end."""
    for number in itertools.count():
        if number >= _HASTY_TASKS and until():
            return
        spec = _task(HASTY, number, seconds=None, timeout=_HASTY_TIMEOUT)
        async for task in client.submit_many([spec]):
            await wait_for_end(task)


def _task(tenant, number, seconds=0, timeout=None):
    name = f"{tenant}-{number}"
    params = {"name": name, "tenant": tenant, "seconds": seconds, "pages": 1}
    return TaskSpec(handler=CONTESTED, id=name, tenant=tenant, params=params, timeout=timeout)
