"""A provider's limits, their use and its line, as `status` shows them."""

import math
from collections import Counter, defaultdict
from itertools import islice

from sluicegate.admission.attention import alerts_at, current_problems
from sluicegate.admission.breaker import Cause, Stop
from sluicegate.admission.explain import waits_for
from sluicegate.admission.forecast import Lines, job_seconds, seconds_to_start
from sluicegate.admission.limits import differ
from sluicegate.admission.messages import POOL, Entry
from sluicegate.admission.provider import Admission
from sluicegate.model.reports import (
    AccountStatus,
    Bottleneck,
    LimitUse,
    PauseStatus,
    ProviderStatus,
    Reason,
    Source,
    StopStatus,
    WindowUse,
)
from sluicegate.model.units import LONGEST, utc

_MOST_BOTTLENECKS = 5
_MOST_ALERTS = 200
_MOST_GROUPS = 200
"""Of lanes that are looked into for a status, which has to stay cheap for admission."""
_OF_SEVERAL_TENANTS = {
    "tenant_quota": "tenants use all of their quotas",
    "tenant_budget": "tenants have too little of their budgets left",
}


def provider_status(admission: Admission, now: float) -> ProviderStatus:
    state, backlog, limits = admission.state, admission.backlog, admission.limits
    by_account: Counter[str] = Counter()
    oldest = math.inf
    lines = [(queue, waiting) for queue in backlog.queues.values() if (waiting := len(queue))]
    for queue, waiting in lines:
        by_account[queue.lane.account] += waiting
        known = (*queue.tickets, *(stub.first for stub in queue.stubs))
        oldest = min(oldest, min(ticket.due for ticket in known) / 1000)
    bottlenecks, held_until = _bottlenecks(admission, lines, now)
    drain = max(0, held_until - now) + seconds_to_start(admission, lines, now, None)
    by_account.pop(POOL, None)
    pool, meters, paused = limits.file.pool or (), admission.meters, state.pause(now)
    accounts = {*limits.named_accounts(), *pool, *by_account, *meters.busy_accounts()} - {""}
    rate = [meters.use(rule, now) for rule in admission.fit.request_rate("")]
    stops = shown_stops(admission, now)
    status = ProviderStatus(
        name=state.provider,
        rate=[
            WindowUse(rate=use.name, limit=int(use.limit), used=int(use.used), source=use.source)
            for use in rate
        ],
        rate_overridden="" in state.limits.overrides.get("rate", ()),
        concurrency=limits.slots(""),
        concurrency_source=_source_of_slots(admission, ""),
        running=meters.running(""),
        waiting=max(0, backlog.total),
        oldest_wait=max(0, now - oldest) if oldest < math.inf else None,
        pause=PauseStatus(
            by=paused.by,
            reason=paused.reason,
            since=utc(paused.since),
            until=utc(paused.until) if paused.until else None,
        )
        if paused
        else None,
        stops=[shown for _, shown in stops],
        accounts=[
            AccountStatus(
                name=account,
                concurrency=limits.slots(account),
                concurrency_source=_source_of_slots(admission, account),
                overridden=account in state.limits.overrides.get("concurrency", ()),
                running=meters.running(account),
                waiting=by_account[account],
                limits=_other_limits(admission, account, now),
                pooled=account in pool,
            )
            for account in sorted(accounts)
        ],
        waiting_by_tenant={t: n for t, n in backlog.by_tenant.items() if t and n > 0},
        limits=_other_limits(admission, "", now),
        problems={each.task: each.reason for each in current_problems(admission, now)},
        files_differ=differ(state.limits.files),
        bottlenecks=bottlenecks,
        drained_at=utc(now + drain) if lines and drain < LONGEST else None,
        job_seconds=length if (length := job_seconds(admission, now)) < math.inf else None,
        submits_per_minute=state.sends.histogram(now, width=60, bins=60),
    )
    status.attention = list(islice(alerts_at(admission, status, stops, now), _MOST_ALERTS))
    return status


def shown_stops(admission: Admission, now: float) -> list[tuple[Stop, StopStatus]]:
    """One for each scope, and one for each tenant that alone meets a failure there."""
    shown: dict[tuple[object, ...], tuple[Stop, StopStatus]] = {}
    # Where several fall together, the last stands for them.
    stops = sorted(admission.breaker.stops.values(), key=lambda s: (not s.reach.suspects, s.until))
    for stop in stops:
        cause, scope, name, only, _ = stop.reach
        # An idle admission takes no step in which it would forget an old stop.
        lasts = stop.is_lasting or (cause is Cause.NOT_SENT and not stop.is_old(now))
        if not stop.in_force or not (lasts or now < stop.until):
            continue
        unsent = "only its tasks that failed before sending: " if cause is Cause.NOT_SENT else ""
        tenant = only[0] if only and stop.passed else None
        shown[scope, name, tenant, unsent] = (
            stop,
            StopStatus(
                scope=scope,
                name=name or admission.state.provider,
                reason=unsent + stop.reason,
                next_try=utc(max(now, stop.until) if unsent else stop.until),
                partial=bool(unsent or stop.passed),
                tenant=tenant or None,
            ),
        )
    return list(shown.values())


def _source_of_slots(admission: Admission, owner: str) -> Source | None:
    rules = admission.limits.per_call(owner)
    return next((rule.source for rule in rules if rule.limit.kind == "concurrency"), None)


def _other_limits(admission: Admission, account: str, now: float) -> list[LimitUse]:
    """All that have no field of their own in a status."""
    limits = admission.limits
    stated = (owner for owner in limits.state.stated if owner.partition("\t")[0] == account)
    rules = [rule for each in (account, *stated) for rule in limits.of(each)]
    paced = (owner for owner in admission.state.paces if owner.partition("\t")[0] == account)
    found = (admission.fit.found_rate(owner, now) for owner in paced)
    rules += (rule for rule in found if rule and rule.origin == "refusals")
    alike = limits.per_call(account)
    return [admission.meters.use(rule, now) for rule in rules if rule not in alike]


def _bottlenecks(admission: Admission, lines: Lines, now: float) -> tuple[list[Bottleneck], float]:
    """What the lanes wait for, and the time before which one of them certainly cannot move.

    Lanes that differ only in their tenants meet the same limits, so one speaks for them all.
    """
    groups: defaultdict[tuple[object, ...], Lines] = defaultdict(list)
    fit, stopped = admission.fit, {r.only[0] for r in admission.breaker.stops if r.only}
    for queue, waiting in lines:
        lane = queue.lane
        own = fit.of_tenant(lane), fit.parking.get(lane), lane.tenant in stopped and lane.tenant
        groups[lane[1:], lane.borrows, own].append((queue, waiting))
    tasks: Counter[tuple[Reason, str, bool]] = Counter()
    tenants: defaultdict[Reason, dict[str, str]] = defaultdict(dict)
    latest = 0.0
    for group in sorted(groups.values(), key=_total, reverse=True)[:_MOST_GROUPS]:
        first = group[0][0]
        reason, message, until, stuck = waits_for(admission, Entry(first.lane, first.head), now)
        if reason in _OF_SEVERAL_TENANTS:
            tenants[reason] |= {queue.lane.tenant: message for queue, _ in group}
            message = ""
        tasks[reason, message, stuck] += _total(group)
        latest = max(latest, until)

    def of_tenants(reason: Reason) -> str:
        message, *others = tenants[reason].values()
        return f"{len(others) + 1:,} {_OF_SEVERAL_TENANTS[reason]}" if others else message

    found = [
        Bottleneck(reason=reason, message=message or of_tenants(reason), waiting=n, stuck=stuck)
        for (reason, message, stuck), n in tasks.most_common()
    ]
    also_stuck = [each for each in found[_MOST_BOTTLENECKS:] if each.stuck]
    return found[:_MOST_BOTTLENECKS] + also_stuck[:_MOST_BOTTLENECKS], latest


def _total(lines: Lines) -> int:
    return sum(waiting for _, waiting in lines)
