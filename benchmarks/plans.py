"""One change of plan, in a real ledger that has 100,000."""

import time
import uuid
from collections.abc import AsyncIterator
from statistics import median

from benchmarks.processes import cpu_seconds
from benchmarks.report import Row
from benchmarks.systems import Setup, Sluicegate
from sluicegate.client.actions.controls import MOST_PLANS

_PLANS = [{"quota": quota, "budget": f"{100 * quota}/month"} for quota in (1, 5, 20)]


async def plans(quick: bool) -> AsyncIterator[Row]:
    for tenants in (100, 2000 if quick else 100_000):
        names, changes = [str(uuid.uuid4()) for _ in range(tenants)], 10 if quick else 100
        async with (system := Sluicegate(Setup(workers=1))).running():
            client, seconds = system.client, []
            for start in range(0, tenants, MOST_PLANS):
                some = enumerate(names[start : start + MOST_PLANS])
                await client.set_tenants({name: _PLANS[n % 2] for n, name in some})
            # A task waits until the new budgets have been counted.
            await (await client.submit("job", tenant=names[0])).wait()
            before = cpu_seconds(*system.worker_pids)
            for name in names[:changes]:
                began = time.monotonic()
                await client.set_tenants({name: _PLANS[2]})
                seconds.append(time.monotonic() - began)
            cpu = (cpu_seconds(*system.worker_pids) - before) / changes
            await client.deployment.ledger.signal("end_run")
            [budget] = await client.for_tenant(names[0]).budgets()
        assert (budget.name, budget.used) == ("2000 tasks/month", 1)
        yield Row(
            f"One change among {tenants:,} plans",
            f"{cpu * 1000:.1f} ms of the worker's CPU; {median(seconds) * 1000:.0f} ms in all, "
            f"at worst {max(seconds) * 1000:.0f}",
            "10 ms of CPU",
            cpu <= 0.01,
        )
