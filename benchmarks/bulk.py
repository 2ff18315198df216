"""Creating, counting, retrying and cancelling many tasks, while others run at their limit."""

import asyncio
import csv
import time
from collections.abc import AsyncIterator
from statistics import median

from benchmarks.figures import timed, use
from benchmarks.report import Row
from benchmarks.systems import Setup, Sluicegate
from sluicegate import Status
from sluicegate.testing import until

_RATE = 5
_KEPT = 0.9
"""The share of their rate that the running tasks must keep."""
_RUNNING, _FAILING, _UNWANTED = "running", "failing", "unwanted"
"""Tenants. The first has a higher priority, so the tasks of the others wait."""


async def bulk(quick: bool) -> AsyncIterator[Row]:
    running, many = (140, 10) if quick else (800, 600)
    total = running + 2 * many
    system = Sluicegate(Setup(rate=_RATE))
    async with system.running():
        client, file = system.client, system.server.directory / "tasks.csv"
        with file.open("w", newline="") as text:
            tenants = [_RUNNING] * running + [_FAILING] * many + [_UNWANTED] * many
            rows = [(n, t, int(t == _RUNNING), t == _FAILING) for n, t in enumerate(tenants)]
            csv.writer(text).writerows([("id", "tenant", "priority", "fail"), *rows])

        async def counted(tasks: int, **filters: Status) -> float:
            async def is_listed() -> bool:
                return await client.count(**filters) == tasks

            await until(is_listed, interval=2, timeout=300)
            return median([await timed(client.count()) for _ in range(5)])

        submit = ("submit", "job", "--file", str(file))
        yield await _change(system, submit, total, 74, leaves=(many, _UNWANTED))

        for tenant in _UNWANTED, _FAILING, _RUNNING:  # so that nothing runs beside a count
            await client.limit_tenant(tenant, 0)
        before = await counted(total)
        await client.limit_rate("acme", "1000/s")
        await client.limit_tenant(_FAILING, None)
        after = await counted(many, status=Status.FAILED)
        yield Row(
            f"`count`, with {many:,} failed of {total:,}",
            f"{after:.3f} s, and {before:.3f} s before they failed",
            "0.2 s, not growing",
            after <= min(0.2, 1.5 * before + 0.01),
        )
        await client.limit_rate("acme", None)
        for name in system.names(running // 2 - await system.waiting(_RUNNING)):
            await system.submit(name, tenant=_RUNNING, priority=1)  # enough for what follows
        await client.limit_tenant(_RUNNING, None)
        await system.provider.wait_for_submits(await system.provider.submits() + _RATE)
        await client.limit_tenant(_UNWANTED, None)

        retry = ("retry", "--status", "FAILED", "--yes")
        yield await _change(system, retry, many, 42, leaves=(many, _FAILING))
        cancel = ("cancel", "--tenant", _UNWANTED, "--yes")
        yield await _change(system, cancel, many, 62, leaves=(0, _UNWANTED))


async def _change(
    system: Sluicegate, command: tuple[str, ...], tasks: int, target: int, leaves: tuple[int, str]
) -> Row:
    """Time a command. Its work is over once a tenant has as many waiting as it `leaves`."""
    began = time.monotonic()
    seconds = await timed(system.command(*command))
    lag = await timed(system.wait_for_line(*leaves))
    await asyncio.sleep(1)  # for the round that the end fell in
    starts = [submit.at for submit in (await system.provider.log()).submits if submit.at > began]
    if not await system.waiting(_RUNNING):
        raise RuntimeError("the running tasks were used up before the command had ended")
    speed, share = tasks / seconds, use(starts, _RATE, 1)
    return Row(
        f"`{command[0]}` of {tasks:,} tasks, beside others that run at {_RATE}/s",
        f"{speed:.0f}/s, admission {lag:.1f} s behind, the others at {share:.1%}",
        f"{target}/s, {_KEPT:.0%}",
        speed >= target and share >= _KEPT,
    )
