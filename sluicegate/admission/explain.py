"""Admission's state, put in an operator's terms."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict

from pydantic import BaseModel

from sluicegate.admission.backlog import LaneQueue
from sluicegate.admission.breaker import Stop
from sluicegate.admission.forecast import (
    Lines,
    seconds_for_tenant,
    seconds_to_drain,
    seconds_to_start,
)
from sluicegate.admission.messages import POOL, Entry, Need, Ticket
from sluicegate.admission.picker import LOOKAHEAD
from sluicegate.admission.provider import Admission
from sluicegate.admission.refusals import never_fits, owner
from sluicegate.admission.strictest import differ
from sluicegate.model.reports import (
    AccountStatus,
    Bottleneck,
    LimitUse,
    PauseStatus,
    ProviderStatus,
    Reason,
    StopStatus,
    WindowUse,
)
from sluicegate.model.units import LONGEST, Window, utc
from sluicegate.model.usage import format_amount

NO_LEDGER = "the tenant ledger does not answer, so tasks that have a tenant wait for it"

_MOST_BOTTLENECKS = 5
_MOST_GROUPS = 200
"""Of lanes that are looked into for a status, which has to stay cheap for admission."""
_OF_SEVERAL_TENANTS = {
    "tenant_quota": "tenants use all of their quotas",
    "tenant_budget": "tenants have too little of their budgets left",
}

Obstacle = tuple[Reason, str, float]
"""The first limit in the way, and the time before which it certainly stays there."""


class Standing(BaseModel):
    """Where a ticket stands."""

    reason: Reason
    message: str
    place: int
    """1 is next, and 0 is no place."""
    wait: float | None
    """An estimate, in seconds."""


def provider_status(admission: Admission, now: float) -> ProviderStatus:
    state, backlog = admission.state, admission.backlog
    by_account: Counter[str] = Counter()
    oldest = math.inf
    lines = [(queue, waiting) for queue in backlog.queues.values() if (waiting := len(queue))]
    for queue, waiting in lines:
        by_account[queue.lane.account] += waiting
        known = (*queue.tickets, *(stub.first for stub in queue.stubs))
        oldest = min(oldest, min(ticket.due for ticket in known) / 1000)
    bottlenecks, blocked_until = _bottlenecks(admission, lines, now)
    drain = max(0, blocked_until - now) + seconds_to_drain(admission, lines, now)
    file, pool = state.limits, state.limits.pool or ()
    by_account.pop(POOL, None)
    accounts = {*file.accounts, *file.account_rates, *file.account_budgets, *pool, *by_account}
    accounts |= {*state.account_overrides, *state.budget_overrides, *+admission.holders.running}

    def limits(account: str) -> list[LimitUse]:
        return [admission.meters.use(limit, now) for limit in admission.limits.own(account)]

    paused = admission.pause(now)
    return ProviderStatus(
        name=state.provider,
        rate=[
            WindowUse(rate=str(w), limit=int(w.limit), used=int(state.sends.since(now - w.seconds)))
            for w in admission.limits.pace
        ],
        rate_overridden=state.rate_override is not None,
        concurrency=state.limits.concurrency,
        running=admission.holders.running_total,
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
        stops=[
            StopStatus(
                scope=stop.scope,
                name=stop.name or state.provider,
                reason=stop.reason,
                next_try=utc(stop.until),
            )
            for stop in (*state.stops.active.values(), *state.symptoms.stops)
            if stop.breaker or now < stop.until
        ]
        + [
            StopStatus(
                scope="handler",
                name=handler,
                reason=f"only its tasks that failed before sending: {failures.reason}",
                next_try=utc(max(now, failures.next_retry)),
            )
            for handler, failures in state.retry_pace.slowed(now).items()
        ],
        accounts=[
            AccountStatus(
                name=account,
                concurrency=admission.limits.concurrency(account),
                overridden=account in state.account_overrides,
                running=admission.holders.running[account],
                waiting=by_account[account],
                limits=limits(account),
                pooled=account in pool,
            )
            for account in sorted(accounts - {""})
        ],
        waiting_by_tenant={t: n for t, n in backlog.by_tenant.items() if t and n > 0},
        limits=limits(""),
        problems={
            state.holders[grant].entry.ticket.task: reason
            for grant, reason in state.symptoms.problems.items()
            if grant in state.holders
        },
        files_differ=differ(state.files),
        bottlenecks=bottlenecks,
        drained_at=utc(now + drain) if lines and drain < LONGEST else None,
        submits_per_minute=state.sends.histogram(now, width=60, bins=60),
    )


def _bottlenecks(admission: Admission, lines: Lines, now: float) -> tuple[list[Bottleneck], float]:
    """What the lanes wait for, and the time before which one of them certainly cannot move.

    Lanes that differ only in their tenants meet the same limits, so one speaks for them all.
    """
    groups: defaultdict[tuple[object, ...], Lines] = defaultdict(list)
    for queue, waiting in lines:
        lane = queue.lane
        parked = admission.picker.parking.get(lane)
        full = admission.loans.is_full(lane.tenant) or admission.picker.has_its_share(lane)
        groups[lane[1:], lane.borrows, full, parked].append((queue, waiting))
    tasks: Counter[tuple[Reason, str]] = Counter()
    tenants: defaultdict[Reason, dict[str, str]] = defaultdict(dict)
    latest = 0.0
    for group in sorted(groups.values(), key=_total, reverse=True)[:_MOST_GROUPS]:
        first = group[0][0]
        reason, message, until = _least_obstacle(admission, Entry(first.lane, first.head), now)
        if reason in _OF_SEVERAL_TENANTS:
            tenants[reason] |= {queue.lane.tenant: message for queue, _ in group}
            message = ""
        tasks[reason, message] += _total(group)
        latest = max(latest, until)

    def of_tenants(reason: Reason) -> str:
        message, *others = tenants[reason].values()
        return f"{len(others) + 1:,} {_OF_SEVERAL_TENANTS[reason]}" if others else message

    return [
        Bottleneck(reason=reason, message=message or of_tenants(reason), waiting=waiting)
        for (reason, message), waiting in tasks.most_common(_MOST_BOTTLENECKS)
    ], latest


def _total(lines: Lines) -> int:
    return sum(waiting for _, waiting in lines)


def standing(admission: Admission, entry: Entry, now: float) -> Standing:
    if not (admission.backlog.may_hold(entry) or admission.holder(entry)):
        cause = (
            "admission is finding the tasks that it lost"
            if admission.state.recall
            else "its request has not reached admission"
        )
        return Standing(
            reason="not_in_line", message=f"the task is not in line: {cause}", place=0, wait=None
        )
    reason, message, blocked_until = _least_obstacle(admission, entry, now)
    place = _place(admission, entry)
    account, queues = entry.lane.account, admission.backlog.queues.values()
    ahead = sum(_before(queue, entry.ticket) for queue in queues if queue.lane.account == account)
    at_account = {account: min(place, ahead + 1)}
    tenant = entry.lane.tenant
    own = 1 + sum(_before(queue, entry.ticket) for queue in queues if queue.lane.tenant == tenant)
    turn = seconds_to_start(admission, place, at_account, now)
    wait = max(0, blocked_until - now) + max(turn, seconds_for_tenant(admission, tenant, own))
    return Standing(
        reason=reason, message=message, place=place, wait=wait if wait < math.inf else None
    )


def _least_obstacle(admission: Admission, entry: Entry, now: float) -> Obstacle:
    """For a pool, what is in the way at the account that is likely to have room first."""
    accounts = admission.limits.choices(entry.lane.account)
    if not accounts:
        message = (
            "the task names no account, and none is in the `pool` of every worker's file; "
            "list one there, or `change` the task's account"
        )
        return "account_concurrency", message, math.inf
    obstacles = [obstacle(admission, entry, account, now) for account in accounts]
    reason, message, until = min(obstacles, key=lambda each: each[2])
    if reason != "in_line" and len({message for _, message, _ in obstacles}) > 1:
        message = f"{message}, and no other account of the pool has room sooner"
    return reason, message, until


def obstacle(admission: Admission, entry: Entry, account: str, now: float) -> Obstacle:
    state, lane = admission.state, entry.lane._replace(account=account)
    name = f"provider {state.provider}"
    if lane.need is not Need.TRACK and (paused := admission.pause(now)):
        why = f" ({paused.reason})" if paused.reason else ""
        end = f"until {_stamp(paused.until)}" if paused.until else "until it is resumed"
        message = f"{name} was paused by {paused.by}{why}, {end}"
        return "provider_paused", message, paused.until or math.inf
    if stop := state.stops.blocking(lane, now) or state.symptoms.blocking(lane, now):
        return "stopped", _stopped(stop, name), math.inf if stop.breaker else stop.until
    if failures := state.retry_pace.slowing(lane, now):
        message = f"handler {lane.handler} retries slowly the tasks that failed before sending"
        return "stopped", f"{message} ({failures.reason})", math.inf
    if lane.borrows and admission.loans.silent:
        return "no_ledger", NO_LEDGER, math.inf
    if lane.borrows and admission.loans.is_full(lane.tenant):
        return "tenant_quota", f"tenant {lane.tenant} uses all of its quota", 0
    if admission.picker.has_its_share(lane):
        jobs = f"{admission.loans.jobs[lane.tenant]} jobs at {name}"
        message = (
            f"tenant {lane.tenant} uses all of its quota: it has {jobs}, with those of ended tasks"
        )
        return "tenant_quota", message, 0
    if lane.need is not Need.TRACK and (budget := _budget(admission, entry, account, now)):
        return budget
    slots: tuple[tuple[Reason, str, int, int | None], ...] = (
        (
            "account_concurrency",
            f"account {lane.account}",
            admission.holders.running[lane.account],
            admission.limits.concurrency(lane.account),
        ),
        ("provider_concurrency", name, admission.holders.running_total, state.limits.concurrency),
    )
    for reason, holder, used, limit in slots:
        if limit is not None and used >= limit and lane.need is not Need.RESEND:
            return reason, f"{holder} runs {used} of {limit} jobs", 0 if limit else math.inf
    if not admission.holders.has_room and lane.need not in (Need.RESEND, Need.TRACK):
        jobs = f"{admission.holders.running_total:,} jobs"
        return "provider_concurrency", f"{name} runs {jobs}, the most that one provider can", 0
    if (unanswered := len(admission.holders.unsettled)) >= admission.unsettled_limit(now):
        message = f"{name} has {unanswered} submits unanswered, the most at once for now"
        return "unanswered_submits", f"{message}; a larger `concurrency` for it allows more", 0
    windows = admission.picker.windows(entry, account, now) if lane.need is not Need.TRACK else {}
    if windows and (opens := windows[limit_ := max(windows, key=windows.__getitem__)]) > now:
        message = f"{owner(limit_, state.provider)} admits {limit_.rule}, and too much is in use"
        return "rate", message, 0 if opens == math.inf else opens
    if admission.limits.pace:
        out = admission.holders.tokens_out
        window = max(admission.limits.pace, key=lambda w: state.sends.earliest([w], out))
        # A rate that has had room for a while is not what the task waits for.
        if (free := state.sends.earliest([window], out)) > now - LOOKAHEAD:
            message = f"{name} admits {window}, and all is in use"
            return "rate", message, 0 if free == math.inf else free
    return "in_line", f"{name} is admitting the tasks ahead of it", 0


def _budget(admission: Admission, entry: Entry, account: str, now: float) -> Obstacle | None:
    """A lane keeps its order, so a budget that holds its first task holds the others too."""
    lane, provider = entry.lane, admission.state.provider
    if (parked := admission.picker.parking.get(lane)) and parked.by_tenant:
        return (
            "tenant_budget",
            f"tenant {lane.tenant} has too little of its budget left",
            parked.until,
        )
    queue = admission.backlog.queues.get(lane)
    for ticket in (entry.ticket, queue.head) if queue is not None else ():
        until, limit = admission.picker.closed_until(Entry(lane, ticket), account, now)
        if limit is None:
            continue
        used = format_amount(admission.meters.use(limit, now).used)
        message = f"{owner(limit, provider)} has used {used} of {limit.rule}"
        if until < math.inf:
            message += f", which begins again at {_stamp(until)}"
        message = never_fits(ticket.cost, account, provider, admission.limits) or message
        ahead = "" if ticket is entry.ticket else "a larger task is ahead of it: "
        return "rate" if isinstance(limit.rule, Window) else "budget", ahead + message, until
    return None


def _stopped(stop: Stop, provider: str) -> str:
    subject = provider if stop.scope == "provider" else f"{stop.scope} {stop.name}"
    verb = "stopped" if stop.breaker else "held back"
    return f"{subject} is {verb} ({stop.reason}); next try at {_stamp(stop.until)}"


def _place(admission: Admission, entry: Entry) -> int:
    """Count higher priorities, the tenant's own earlier tasks, and the others' turns meanwhile."""
    tenant, ticket = entry.lane.tenant, entry.ticket
    level, next_level = Ticket(ticket.rank, 0, 0, ""), Ticket(ticket.rank + 1, 0, 0, "")
    higher = own = 0
    peers: Counter[str] = Counter()
    older: Counter[str] = Counter()
    for lane, queue in admission.backlog.queues.items():
        above = _before(queue, level)
        higher += above
        if lane.tenant == tenant:
            own += _before(queue, ticket) - above
        else:
            peers[lane.tenant] += _before(queue, next_level) - above
            older[lane.tenant] += _before(queue, ticket) - above
    weights = admission.loans.weights
    rounds = own / weights.get(tenant, 1)
    others = sum(
        min(waiting, int(rounds * weights.get(peer, 1)) + bool(older[peer]))
        for peer, waiting in peers.items()
    )
    return higher + own + others + 1


def _before(queue: LaneQueue, ticket: Ticket) -> int:
    """How many tickets go before this one. A page that it falls within counts whole."""
    paged = sum(stub.tickets for stub in queue.stubs if stub.first < ticket)
    return max(0, bisect_left(queue.tickets, ticket) + paged - bisect_left(queue.dead, ticket))


def _stamp(seconds: float) -> str:
    return f"{utc(seconds):%Y-%m-%dT%H:%M:%SZ}"
