"""Estimates of how long waiting tasks will take to start. No decision rests on them."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from decimal import Decimal

from sluicegate.admission.backlog import LaneQueue
from sluicegate.admission.cost import decode
from sluicegate.admission.limits import Limit
from sluicegate.admission.provider import Admission
from sluicegate.model.units import Window

Lines = list[tuple[LaneQueue, int]]
"""Lanes, each with the number of its waiting tasks."""

_THROUGHPUT_PERIOD = 300.0


def seconds_to_start(
    admission: Admission, grants: int, by_account: Mapping[str, int], now: float
) -> float:
    """How long these grants take at the recent pace, or as the rate or slots allow if slower."""
    state, limits, holders = admission.state, admission.limits, admission.holders
    sends = state.sends
    bounds = [
        (grants - max(0, int(limit) - int(sends.since(now - seconds)))) * seconds / int(limit)
        for limit, seconds, _ in limits.pace
        if limit
    ]
    if recent := int(sends.since(now - _THROUGHPUT_PERIOD)):
        first = sends.times[bisect_left(sends.times, now - _THROUGHPUT_PERIOD)]
        last = sends.times[-1] if admission.pause(now) else now
        bounds.append(grants * (last - first) / recent)
    if state.job_seconds:
        job = sum(state.job_seconds) / len(state.job_seconds)
        if slots := state.limits.concurrency:
            bounds.append((grants + holders.running_total - slots) * job / slots)
        stops = (*state.stops.active.values(), *state.symptoms.stops)
        stopped = {stop.name for stop in stops if stop.scope == "account" and stop.breaker}
        for name, tasks in by_account.items():
            accounts = [account for account in limits.choices(name) if account not in stopped]
            each = [limits.concurrency(account) for account in accounts]
            if None not in each and (slots := sum(filter(None, each))):
                running = sum(holders.running[account] for account in accounts)
                bounds.append((tasks + running - slots) * job / slots)
    return max(0, max(bounds, default=math.inf))


def seconds_for_tenant(admission: Admission, tenant: str, tasks: int) -> float:
    """How long a tenant whose quota is full takes to start so many, with its slots here."""
    loans, lengths = admission.loans, admission.state.job_seconds
    if not (loans.is_full(tenant) or loans.has_its_share(tenant)):
        return 0
    if not (lengths and (slots := max(loans.using[tenant], loans.jobs[tenant]))):
        return math.inf
    return math.ceil(tasks / slots) * sum(lengths) / len(lengths)


def seconds_to_drain(admission: Admission, lines: Lines, now: float) -> float:
    """Until the last task starts. Each is taken to cost what the first of its lane does."""
    by_account: Counter[str] = Counter()
    by_cost: Counter[tuple[str, str]] = Counter()
    for queue, waiting in lines:
        by_account[queue.lane.account] += waiting
        by_cost[queue.lane.account, queue.head.cost] += waiting
    needed: dict[Limit, Decimal] = {}
    for (name, cost), tasks in by_cost.items():
        accounts = admission.limits.choices(name)
        for account in accounts:
            for limit in admission.limits.on(account):
                share = decode(cost).get(limit.rule.unit, Decimal(0)) * tasks / len(accounts)
                needed[limit] = needed.get(limit, 0) + share
    bounds = (_seconds_to_fit(admission, limit, amount, now) for limit, amount in needed.items())
    tenants = (
        seconds_for_tenant(admission, *each)
        for each in admission.backlog.by_tenant.items()
        if each[1] > 0
    )
    return max(
        [seconds_to_start(admission, by_account.total(), by_account, now), *bounds, *tenants]
    )


def _seconds_to_fit(admission: Admission, limit: Limit, amount: Decimal, now: float) -> float:
    account, rule = limit
    beyond = amount + admission.meters.use(limit, now).used - rule.limit
    if beyond <= 0 or not amount:
        return 0
    if not rule.limit:
        return math.inf
    if isinstance(rule, Window):
        return float(beyond / rule.limit) * rule.seconds
    period = admission.meters.balance(account, rule, now).period
    return period.end - now + (math.ceil(beyond / rule.limit) - 1) * (period.end - period.start)
