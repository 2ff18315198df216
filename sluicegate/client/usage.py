"""`usage`: what jobs have used, added up from the records that Temporal retains."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import get_args

from sluicegate.client.listing import searching
from sluicegate.model.budgets import zone_of
from sluicegate.model.errors import BadInput, unknown_name
from sluicegate.model.reports import UsageKey, UsageRow
from sluicegate.model.units import DurationLike, parse_duration
from sluicegate.model.usage import Usage, total
from sluicegate.store.deployment import Deployment
from sluicegate.store.purchases import read_receipts, runs_since
from sluicegate.store.shapes import Purchase
from sluicegate.store.tasks import read_life, read_purchases

Moment = datetime | DurationLike | None


async def usage(
    deployment: Deployment,
    by: Sequence[UsageKey],
    period: tuple[Moment, Moment],
    only: dict[UsageKey, str | None],
    timezone: str | None,
) -> list[UsageRow]:
    for key in by:
        if key not in get_args(UsageKey):
            raise BadInput(unknown_name("grouping", key, get_args(UsageKey)))
    since, until = (_seconds(moment) for moment in period)
    latest: dict[str, tuple[datetime, str | None, list[Purchase]]] = {}
    with searching():
        async for run in deployment.temporal.list_workflows(
            runs_since(deployment, since or 0, only.get("tenant"))
        ):
            # A task's last run lists the jobs of all its earlier ones.
            if run.id not in latest or latest[run.id][0] < run.start_time:
                life = await read_life(deployment, run)
                latest[run.id] = run.start_time, life.tenant, await read_purchases(deployment, run)

        jobs = {job.grant: (tenant, job) for _, tenant, bought in latest.values() for job in bought}
        for receipt in await read_receipts(deployment, since or 0):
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
        matches = all(value in (None, facts[key]) for key, value in only.items())
        if matches and (since or 0) <= job.at and (until is None or job.at < until):
            group = tuple(facts[key] for key in by)
            sums[group] = total([sums[group], job.usage])
    return [
        UsageRow(group=dict(zip(by, group, strict=True)), usage=dict(sorted(sums[group].items())))
        for group in sorted(sums, key=lambda group: [name or "" for name in group])
    ]


def _seconds(moment: Moment) -> float | None:
    if moment is None:
        return None
    if isinstance(moment, datetime):
        return moment.timestamp()
    return (datetime.now(UTC) - timedelta(seconds=parse_duration(moment))).timestamp()
