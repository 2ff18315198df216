"""A backlog over many tenants, large enough for pages: its order, cancellation and deadlines."""

import asyncio
import time
from collections.abc import AsyncIterator

from benchmarks.processes import peak_mib
from benchmarks.report import Row, note
from benchmarks.systems import Setup, Sluicegate
from sluicegate import Status, TaskSpec
from sluicegate.store.names import PAGE_WORKFLOW
from sluicegate.testing import until

_ROUNDS = 3
"""Admission keeps two tickets of each lane, so pages take the third."""
_HURRIED = 50
"""One in so many of the last round has a deadline that passes while it waits."""
_SAMPLED = 5
"""One part in so many of the last round is run, which is enough to read several pages."""


async def crowd(quick: bool, tenants: int) -> AsyncIterator[Row]:
    deadline = 5 if quick else 60

    def spec(round: int, tenant: int) -> TaskSpec:
        name, hurried = f"{round}-{tenant}", round == _ROUNDS - 1 and tenant % _HURRIED == 0
        options = {"tenant": f"tenant-{tenant}", "timeout": deadline if hurried else None}
        return TaskSpec.parse(handler="job", params={"name": name}, id=name, **options)

    rounds = [[spec(round, tenant) for tenant in range(tenants)] for round in range(_ROUNDS)]
    live = [spec.id for specs in rounds[1:] for spec in specs if not spec.timeout]
    system = Sluicegate(Setup(quota=5))
    async with system.running():
        client, provider = system.client, system.provider
        await client.pause("acme")
        for specs in rounds:
            began = time.monotonic()
            created = sum([task.created async for task in client.submit_many(specs)])
            note(f"{created:,} loaded at {created / (time.monotonic() - began):.0f}/s")
        pages = await client.temporal.count_workflows(
            f"WorkflowType = '{PAGE_WORKFLOW}' AND ExecutionStatus = 'Running'"
        )

        async def first_round_is_listed() -> bool:
            return await client.count(id_prefix="0-") == tenants

        await until(first_round_is_listed, interval=0.5)
        began = time.monotonic()
        cancelled = [id async for id in client.cancel_many(id_prefix="0-")]
        speed = len(cancelled) / (time.monotonic() - began)
        title = f"Cancelling by filter, of {_ROUNDS * tenants:,} waiting on {pages.count} pages"
        yield Row(title, f"{len(cancelled):,} at {speed:.0f} tasks/s")
        expiring = (client.task(str(spec.id)) for spec in rounds[-1] if spec.timeout)
        ends = await asyncio.gather(*(task.wait() for task in expiring))
        assert {end.status for end in ends} == {Status.TRACKING_TIMED_OUT}
        late = max((e.ended_at - e.created_at).total_seconds() for e in ends if e.ended_at)
        yield Row(f"Latest of {len(ends)} ends after a deadline", f"{late - deadline:.1f} s")

        await client.resume("acme")
        await provider.wait_for_submits(tenants + tenants // _SAMPLED)
        sent = [submit.name for submit in (await provider.log()).submits]
        extra = len(sent) - len(set(sent) & set(live))
        yield Row("Submits of dead tasks, and repeats", str(extra), "0", extra == 0)
        places = {id: place for place, id in enumerate(live)}
        off = max(abs(places.get(name, place) - place) for place, name in enumerate(sent))
        title = f"Places from its turn, for the first {len(sent):,} tasks of {tenants:,} tenants"
        yield Row(title, f"at most {off}")
        yield Row("Peak memory of a worker", f"{max(map(peak_mib, system.worker_pids)):.0f} MiB")
