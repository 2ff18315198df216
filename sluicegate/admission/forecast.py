"""Estimates of how long waiting tasks will take to start. No decision rests on them."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from decimal import Decimal

from sluicegate.admission.backlog import LaneQueue
from sluicegate.admission.cost import counted
from sluicegate.admission.fit import Obstacle
from sluicegate.admission.limits import Rule
from sluicegate.admission.messages import Lane
from sluicegate.admission.provider import Admission

Lines = list[tuple[LaneQueue, int]]
"""Lanes, each with a number of its waiting tasks."""

_THROUGHPUT_PERIOD = 300.0
_OVERDUE = 2
"""Slots that stay taken for this many times the slowest recent job say nothing of when they end."""
_OVERDUE_SLACK = 5.0


def held_until(obstacles: Iterable[Obstacle]) -> float:
    """The time before which a task certainly cannot start. Infinity if nobody can tell."""

    def end(each: Obstacle) -> float:
        if each.reason == "stopped" and each.closed:
            return math.inf
        return each.until if each.closed or each.reason == "stopped" else 0

    return max(map(end, obstacles), default=0)


def seconds_to_start(admission: Admission, lines: Lines, now: float, own: Lane | None) -> float:
    """How long until the last of these tasks starts, under the limits of `own` or else of all.

    Each task is taken to cost what the first of its lane does.
    """
    limits, tasks = admission.limits, Counter[tuple[str, str, str]]()
    by_tenant: Counter[str] = Counter()
    for queue, waiting in lines:
        tasks[queue.lane.account, queue.lane.handler, queue.head.cost] += waiting
        by_tenant[queue.lane.tenant] += waiting
    needed: defaultdict[Rule, Decimal] = defaultdict(Decimal)
    for (name, handler, cost), count in tasks.items():
        for account, share in _shares(admission, Lane("", name, handler), now).items():
            for rule in limits.on(account, handler):
                needed[rule] += (
                    counted(cost, rule.limit.kind).get(rule.limit.unit, Decimal(0)) * count * share
                )
    rules: Collection[Rule] = needed
    if own:
        rules = {
            rule for each in limits.choices(own.account) for rule in limits.on(each, own.handler)
        }
        by_tenant = Counter({own.tenant: by_tenant[own.tenant]})
    bounds = [_seconds_to_fit(admission, rule, needed[rule], now) for rule in rules]
    bounds += (_seconds_for_tenant(admission, *each, now) for each in by_tenant.items())
    pace = _recent_pace(admission, now)
    if pace is None and not any(rule.limit.kind == "rate" for rule in rules):
        return math.inf
    return max([0, tasks.total() * (pace or 0), *bounds])


def _shares(admission: Admission, lane: Lane, now: float) -> dict[str, Decimal]:
    """How a lane's tasks spread over its accounts: by their slots, and not to stopped ones."""
    choices = admission.limits.choices(lane.account)
    stopped = (admission.breaker.closes(lane._replace(account=each), now) for each in choices)
    accounts = [each for each, out in zip(choices, stopped, strict=True) if not out] or choices
    slots = [admission.limits.slots(account) if account else None for account in accounts]
    weights = [1] * len(slots) if None in slots or not any(slots) else [n or 0 for n in slots]
    return {each: Decimal(n) / sum(weights) for each, n in zip(accounts, weights, strict=True)}


def _recent_pace(admission: Admission, now: float) -> float | None:
    """Seconds for each request, lately."""
    sends = admission.state.sends
    if not (recent := int(sends.since(now - _THROUGHPUT_PERIOD))):
        return 0 if admission.state.job_seconds else None
    first = sends.times[bisect_left(sends.times, now - _THROUGHPUT_PERIOD)]
    return ((sends.times[-1] if admission.state.pause(now) else now) - first) / recent


def job_seconds(admission: Admission, now: float) -> float:
    """How long a slot stays taken. Infinity if no job has ended yet, or the running are overdue."""
    lengths, waited = admission.state.job_seconds, now - admission.state.last_turnover
    overdue = lengths and waited > _OVERDUE * max(lengths) + _OVERDUE_SLACK
    if not lengths or (overdue and admission.meters.running("")):
        return math.inf
    return sum(lengths) / len(lengths)


def _seconds_for_tenant(admission: Admission, tenant: str, tasks: int, now: float) -> float:
    """How long a tenant whose quota is full takes to start so many, with its slots here."""
    loans = admission.loans
    if not (loans.is_full(tenant) or loans.has_its_share(tenant)):
        return 0
    slots = max(loans.using[tenant], loans.jobs[tenant])
    return math.ceil(tasks / slots) * job_seconds(admission, now) if slots else math.inf


def _seconds_to_fit(admission: Admission, rule: Rule, amount: Decimal, now: float) -> float:
    limit = rule.limit
    beyond = amount + admission.meters.use(rule, now).used - limit.amount
    if beyond <= 0 or not amount:
        return 0
    if not limit.amount:
        return math.inf
    rounds = float(beyond / limit.amount)
    if limit.kind != "budget":
        return rounds * (limit.seconds or job_seconds(admission, now))
    period = admission.meters.balance(rule, now).period
    return period.end - now + (math.ceil(rounds) - 1) * (period.end - period.start)
