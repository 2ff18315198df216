"""`usage`: what jobs have used, added up from the records that Temporal retains."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, get_args

from sluicegate.client.listing import LATER_RUN, check_names, searching
from sluicegate.model.budgets import zone_of
from sluicegate.model.errors import BadInput, unknown_name
from sluicegate.model.records import Status
from sluicegate.model.reports import UsageKey, UsageRow
from sluicegate.model.usage import Usage, total
from sluicegate.store.deployment import Deployment
from sluicegate.store.names import HANDLER, PROVIDER, STATUS
from sluicegate.store.purchases import read_receipts, runs_since
from sluicegate.store.queries import quoted, with_name
from sluicegate.store.shapes import Purchase
from sluicegate.store.tasks import read_life, read_purchases


async def usage(
    deployment: Deployment,
    by: Sequence[UsageKey],
    filters: Mapping[str, Any],
    timezone: str | None,
) -> list[UsageRow]:
    """`filters` are those of `USAGE_FILTERS`, checked."""
    for key in by:
        if key not in get_args(UsageKey):
            raise BadInput(unknown_name("grouping", key, get_args(UsageKey)))
    only = {key: filters[key] for key in get_args(UsageKey) if key in filters}
    await check_names(deployment, only.get("provider"), only.get("handler"))
    start, end = filters.get("since"), filters.get("until")
    since, until = start.timestamp() if start else 0, end.timestamp() if end else math.inf
    query = f"{runs_since(deployment, since, only.get('tenant'))} AND {_may_have_jobs(end, only)}"
    latest: dict[str, tuple[datetime, str | None, list[Purchase]]] = {}
    with searching():
        async for run in deployment.temporal.list_workflows(query):
            await asyncio.sleep(0)  # or a page of runs would hold up the loop
            # A task's last run lists the jobs of all its earlier ones.
            if run.id not in latest or latest[run.id][0] < run.start_time:
                life = await read_life(deployment, run)
                latest[run.id] = run.start_time, life.tenant, await read_purchases(deployment, run)

        jobs = {job.grant: (tenant, job) for _, tenant, bought in latest.values() for job in bought}
        for receipt in await read_receipts(deployment, since):
            jobs |= {job.grant: (receipt.tenant, job) for job in receipt.purchases}

    zone = zone_of(timezone)
    sums: defaultdict[tuple[str | None, ...], Usage] = defaultdict(dict)
    for tenant, job in jobs.values():
        facts: dict[UsageKey, str | None] = {
            "tenant": tenant,
            "provider": job.provider,
            # Two providers may each have an account of one name.
            "account": job.account and f"{job.provider}/{job.account}",
            "handler": job.handler,
            "day": f"{datetime.fromtimestamp(job.at, zone):%Y-%m-%d}",
        }
        matches = all(value == facts[key] for key, value in only.items())
        if matches and since <= job.at < until:
            group = tuple(facts[key] for key in by)
            sums[group] = total([sums[group], job.usage])
    return [
        UsageRow(group=dict(zip(by, group, strict=True)), usage=dict(sorted(sums[group].items())))
        for group in sorted(sums, key=lambda group: [name or "" for name in group])
    ]


def _may_have_jobs(end: datetime | None, only: dict[UsageKey, str]) -> str:
    """A query that leaves out the backlog, and other first runs that can have no job to count.

    A later run may list earlier jobs, from any time and of any handler.
    """
    terms = [f"({STATUS.name} != {quoted(Status.PENDING_SUBMIT)} OR ExecutionStatus != 'Running')"]
    if end:
        terms.append(f"StartTime < {quoted(end.isoformat())}")
    for key, value in (PROVIDER, only.get("provider")), (HANDLER, only.get("handler")):
        if value is not None:
            terms.append(with_name(key, value))
    return f"({LATER_RUN} OR {' AND '.join(terms)})"
