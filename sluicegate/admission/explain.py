"""What a waiting task stands behind, put in an operator's words."""

import math
from bisect import bisect_left
from collections import Counter
from typing import NamedTuple, get_args

from pydantic import BaseModel

from sluicegate.admission.backlog import LaneQueue
from sluicegate.admission.breaker import Cause, Stop
from sluicegate.admission.cost import add, purchase, slots_for
from sluicegate.admission.fit import LOOKAHEAD, Obstacle
from sluicegate.admission.forecast import Lines, held_until, job_seconds, seconds_to_start
from sluicegate.admission.limits import Rule
from sluicegate.admission.messages import Entry, Lane, Ticket
from sluicegate.admission.provider import Admission
from sluicegate.admission.refusals import misfit, owner
from sluicegate.model.reports import Reason
from sluicegate.model.units import utc
from sluicegate.model.usage import TASKS, Amount, format_amount

NO_LEDGER = "tenants' quotas and budgets cannot be checked just now, so their tasks wait"

_FIRST_TO_NAME = get_args(Reason)
_SOON = 300.0
"""Tasks that wait for a new period are not stuck if it begins within this time."""
_NO_POOL = (
    "the task names no account, and none is in the `pool` of every worker's file; "
    "list one there, or `change` the task's account"
)


class Wait(NamedTuple):
    reason: Reason
    message: str
    until: float
    """The task certainly cannot start before this."""
    stuck: bool = False


class Standing(BaseModel):
    """Where a ticket stands."""

    reason: Reason
    message: str
    place: int
    """1 is next, and 0 is no place."""
    wait: float | None
    """An estimate, in seconds."""
    held_for: float = 0
    """The part of that in which a pause or a stop lets nothing start."""
    job_seconds: float | None = None
    tenant_needs: dict[str, Amount] = {}
    """What its tenant's tasks will use, up to this one. Only the ledger knows if that fits."""
    tenant_slots: int = 0
    """How much of its quota those take."""


def standing(admission: Admission, entry: Entry, now: float) -> Standing:
    if not (admission.backlog.may_hold(entry) or admission.holder(entry)):
        cause = (
            "the provider's line is being rebuilt"
            if admission.state.recall
            else "it has not joined the line yet"
        )
        return Standing(
            reason="not_in_line", message=f"the task is not in line: {cause}", place=0, wait=None
        )
    reason, message, until, _ = waits_for(admission, entry, now)
    lines = [*_ahead(admission, entry), (LaneQueue(entry.lane, [entry.ticket]), 1)]
    wait = max(0, until - now) + seconds_to_start(admission, lines, now, entry.lane)
    needs, slots = dict[str, Amount](), 0
    for queue, tasks in lines:
        if queue.lane.tenant == entry.lane.tenant:
            cost = purchase(Entry(queue.lane, queue.head))
            add(needs, {unit: amount * tasks for unit, amount in cost.items()})
            slots += slots_for(cost) * tasks
    return Standing(
        reason=reason,
        message=message,
        place=sum(tasks for _, tasks in lines),
        wait=wait if wait < math.inf else None,
        held_for=max(0, until - now) if wait < math.inf else 0,
        job_seconds=length if (length := job_seconds(admission, now)) < math.inf else None,
        tenant_needs=needs,
        tenant_slots=slots,
    )


def waits_for(admission: Admission, entry: Entry, now: float) -> Wait:
    """For a pool, what is in the way at the account that is likely to have room first."""
    if not (accounts := admission.limits.choices(entry.lane.account)):
        return Wait("account_concurrency", _NO_POOL, math.inf, stuck=True)
    waits = [_wait_at(admission, entry, account, now) for account in accounts]
    wait = min(waits, key=lambda each: (each.stuck, each.until))
    if wait.reason != "in_line" and len({each.message for each in waits}) > 1:
        more = ", and no other account of the pool has room sooner"
        return wait._replace(message=wait.message + more)
    return wait


def _wait_at(admission: Admission, entry: Entry, account: str, now: float) -> Wait:
    found = [(each, entry) for each in admission.fit.obstacles(entry, account, now)]
    # A lane keeps its order, so a limit that shuts out its first task holds the others too.
    if (queue := admission.backlog.queues.get(entry.lane)) and queue.head != entry.ticket:
        head = Entry(entry.lane, queue.head)
        found += ((o, head) for o in admission.fit.obstacles(head, account, now) if o.closed)
    # Grants are made ahead, so a rate that had no room a moment ago is still what sets the pace.
    found = [(o, whose) for o, whose in found if o.until > now - LOOKAHEAD * (o.reason == "rate")]
    if not found:
        message = f"provider {admission.state.provider} is admitting the tasks ahead of it"
        return Wait("in_line", message, 0)

    def rank(pair: tuple[Obstacle, Entry]) -> tuple[int, bool, bool, float]:
        each, whose = pair
        reason = "budget" if each.reason == "rate" and each.closed else each.reason
        return _FIRST_TO_NAME.index(reason), whose is not entry, each.is_gap, -each.until

    first, whose = min(found, key=rank)
    message = _describe(admission, first, whose, now)
    ahead = "" if whose is entry else "a larger task is ahead of it: "
    is_shut = first.closed and first.reason not in ("provider_paused", "stopped")
    stuck = first.reason == "no_ledger" or (is_shut and first.until > now + _SOON)
    return Wait(first.reason, ahead + message, held_until(each for each, _ in found), stuck)


def _describe(admission: Admission, obstacle: Obstacle, entry: Entry, now: float) -> str:
    state, tenant = admission.state, entry.lane.tenant
    name = f"provider {state.provider}"
    if isinstance(obstacle.cause, Rule):
        too_large = misfit(entry.ticket.cost, obstacle.cause, state.provider)
        return too_large or _in_use(admission, obstacle.cause, obstacle.until, now)
    if isinstance(obstacle.cause, Stop):
        return _stopped(obstacle.cause, name)
    match obstacle.reason:
        case "provider_paused" if paused := state.pause(now):
            why = f" ({paused.reason})" if paused.reason else ""
            end = f"until {_stamp(paused.until)}" if paused.until else "until it is resumed"
            return f"{name} was paused by {paused.by}{why}, {end}"
        case "tenant_quota" if admission.loans.is_full(tenant):
            return f"tenant {tenant} uses all of its quota"
        case "tenant_quota":
            jobs = f"{admission.loans.jobs[tenant]} jobs at {name}, with those of ended tasks"
            return f"tenant {tenant} uses all of its quota: it has {jobs}"
        case "tenant_budget":
            return f"tenant {tenant} has too little of its budget left"
        case "provider_concurrency":
            jobs = f"{admission.meters.running(''):,} jobs"
            return f"{name} runs {jobs}, the most that one provider can"
        case "unanswered_submits":
            submits = f"{admission.holders.attempts} submits unanswered, the most at once for now"
            return f"{name} has {submits}; a larger `concurrency` for it allows more"
    return NO_LEDGER


def _in_use(admission: Admission, rule: Rule, until: float, now: float) -> str:
    whose, limit = owner(rule, admission.state.provider), rule.limit
    used = format_amount(admission.meters.use(rule, now).used)
    source = "" if rule.origin in ("file", "*") else f" ({rule.source})"
    if limit.kind == "concurrency":
        return f"{whose} runs {used} of {limit}{' jobs' if limit.unit == TASKS else ''}{source}"
    if limit.kind == "rate":
        share = "all" if limit.unit == TASKS and not rule.owner else "too much"
        return f"{whose} admits {limit}{source}, and {share} is in use"
    again = f", which begins again at {_stamp(until)}" if until < math.inf else ""
    return f"{whose} has used {used} of {limit}{source}{again}"


def _stopped(stop: Stop, provider: str) -> str:
    cause, scope, name, only, _ = stop.reach
    if cause is Cause.NOT_SENT:
        return f"handler {name} retries slowly the tasks that failed before sending ({stop.reason})"
    subject = provider if scope == "provider" else f"{scope} {name}"
    verb = "stopped" if stop.needs_success else "held back"
    some = " for the tasks that meet this" if only and stop.passed else ""
    return f"{subject} is {verb}{some} ({stop.reason}); next try at {_stamp(stop.until)}"


def _ahead(admission: Admission, entry: Entry) -> Lines:
    """Higher priorities, the tenant's own earlier tasks, and the others' turns meanwhile."""
    tenant, ticket = entry.lane.tenant, entry.ticket
    level, next_level = Ticket(ticket.rank, 0, 0, ""), Ticket(ticket.rank + 1, 0, 0, "")
    ahead: Counter[Lane] = Counter()
    older: Counter[str] = Counter()
    for lane, queue in (queues := admission.backlog.queues).items():
        ahead[lane] = _before(queue, level)
        older[lane.tenant] += _before(queue, ticket) - ahead[lane]
    weights = admission.loans.weights
    rounds = older[tenant] / weights.get(tenant, 1)
    turns = {peer: int(rounds * weights.get(peer, 1)) + bool(n) for peer, n in older.items()}
    for lane, queue in queues.items():
        if lane.tenant == tenant:
            ahead[lane] = _before(queue, ticket)
        elif taken := min(turns[lane.tenant], _before(queue, next_level) - ahead[lane]):
            turns[lane.tenant] -= taken
            ahead[lane] += taken
    return [(queues[lane], tasks) for lane, tasks in ahead.items() if tasks]


def _before(queue: LaneQueue, ticket: Ticket) -> int:
    """How many tickets go before this one. A page that it falls within counts whole."""
    paged = sum(stub.tickets for stub in queue.stubs if stub.first < ticket)
    return max(0, bisect_left(queue.tickets, ticket) + paged - bisect_left(queue.dead, ticket))


def _stamp(seconds: float) -> str:
    return f"{utc(seconds):%Y-%m-%dT%H:%M:%SZ}"
