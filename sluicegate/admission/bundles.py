"""How many calls a bundle should carry, and when each of them may be sent.

A bundle is an ordinary ticket whose cost is many calls. It is kept to a small share of each limit,
so that little capacity idles while room gathers for it, and other tasks soon have their turns.
"""

import math
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from sluicegate.admission.cost import counted, decode, lacks, requests_in
from sluicegate.admission.fit import Fit
from sluicegate.admission.limits import Rule
from sluicegate.admission.messages import Lane
from sluicegate.admission.meters import owners_of
from sluicegate.admission.pace import LONGEST_EVEN_WINDOW
from sluicegate.model.usage import BATCHES, TASKS

_SECONDS = 1 / 3
"""Of a rate. Under one for each second, two bundles can then be granted while a third is sent."""
_SHARE_AT_ONCE = 1 / 8
_SHARE_OF_WINDOW = 1 / 40
_SHARE_AT_MOST = 1 / 2
_UNLIMITED = 10**9
_LONGEST_STEADY = 3600
_QUICKEST_CALL = 0.5
_USUAL_CALL = 5.0
"""The seconds that a call is taken to last until its handler has had an answer."""


class Sizing(NamedTuple):
    """What a command needs to know to make its next bundles."""

    sizes: list[int]
    """For each kind of call that it has asked about."""
    granted: list[str]
    """Those of its bundles that wait no longer."""
    unanswered: int
    """How many calls may be open before any has shown that the provider answers."""
    speeds: list[float]
    """For each kind of call, how many a second the limits let through."""


def best_size(fit: Fit, lane: Lane, cost: str, now: float) -> int:
    """The number of calls for a bundle of ones like these. Anything under twice that fits."""
    accounts = fit.limits.choices(lane.account)
    sizes = (_size_at(fit, lane._replace(account=account), cost, now) for account in accounts)
    return max(1, int(max(sizes, default=1)))


def calls_a_second(fit: Fit, lane: Lane, cost: str, now: float) -> float:
    """Of direct calls like these, if nothing else were sent.

    Budgets and long windows are left out, since all that they allow can be used at once.
    """
    amounts, answers = decode(cost), fit.state.health.answers.get(lane.handler)
    seconds = max(answers.slowest, _QUICKEST_CALL) if answers else _USUAL_CALL

    def at(account: str) -> Iterator[float]:
        yield _UNLIMITED
        found = (fit.found_rate(owner, now) for owner in owners_of(account, lane.handler))
        paces = (rule for rule in found if rule and rule.origin == "refusals")
        for rule in (*fit.limits.on(account, lane.handler), *paces):
            is_steady = rule.limit.kind != "budget" and rule.limit.seconds <= _LONGEST_STEADY
            if is_steady and (amount := amounts.get(rule.limit.unit)):
                calls = float(rule.limit.amount * amounts[TASKS] / amount)
                yield calls / (rule.limit.seconds or seconds)
        if quota := fit.loans.last_quotas.get(lane.tenant):
            yield quota / seconds

    return max((min(at(account)) for account in fit.limits.choices(lane.account)), default=0)


def is_too_large(fit: Fit, lane: Lane, cost: str, now: float) -> bool:
    return decode(cost)[TASKS] >= 2 * best_size(fit, lane, cost, now)


def _size_at(fit: Fit, lane: Lane, cost: str, now: float) -> float:
    amounts, sizes = decode(cost), [float(_UNLIMITED)]
    is_batch = BATCHES in amounts
    for rule in fit.limits.on(lane.account, lane.handler):
        unit, kind = rule.limit.unit, rule.limit.kind
        if lacks(cost, unit):
            return 1  # Alone, each call is refused with the reason.
        # A vendor's batch is one request and one job, whatever its size.
        fixed = unit == BATCHES or (is_batch and unit == TASKS and kind != "budget")
        if (amount := counted(cost, kind).get(unit)) and rule.limit.amount and not fixed:
            sizes.append(_share(fit, rule, now) * float(amounts[TASKS] / amount))
    if not is_batch:
        paces = (fit.state.paces.get(owner) for owner in owners_of(lane.account, lane.handler))
        sizes += (found * _SECONDS for pace in paces if pace and (found := pace.per_second(now)))
        if quota := fit.loans.last_quotas.get(lane.tenant):
            sizes.append(quota * _SHARE_AT_ONCE)
        if fit.breaker.awaits_success(lane) or fit.has_yet_to_begin(lane):
            return 1  # It is a probe.
    return min(sizes)


def _share(fit: Fit, rule: Rule, now: float) -> float:
    """How much of a limit one bundle should take."""
    limit, amount = rule.limit, float(rule.limit.amount)
    if limit.kind == "concurrency":
        return amount * _SHARE_AT_ONCE
    if limit.kind == "budget":
        return (amount - float(fit.meters.balance(rule, now).spent)) * _SHARE_AT_MOST
    share = _SECONDS / limit.seconds
    if limit.unit != TASKS or limit.seconds > LONGEST_EVEN_WINDOW:
        share = max(share, _SHARE_OF_WINDOW)
    return amount * min(share, _SHARE_AT_MOST)


def schedule(fit: Fit, lane: Lane, cost: str, start: float, now: float) -> tuple[int, ...]:
    """The milliseconds after `start` at which each call may go. Empty if all may go at once.

    Each call has a rate token of its own, as if it were a task. Ask before the grant takes them.
    """
    if (calls := requests_in(cost)) == 1:
        return ()
    gap = max(fit.gap(each, calls, start, now)[0] for each in owners_of(lane.account, lane.handler))
    times = [call * gap for call in range(calls)]
    for rule in fit.limits.on(lane.account, lane.handler):
        is_request_rate = rule.limit.kind == "rate" and rule.limit.unit == TASKS
        if is_request_rate and fit.meters.opens(rule, Decimal(calls), now) > start:
            free = (fit.meters.opens(rule, Decimal(n + 1), now) - start for n in range(calls))
            times = list(map(max, times, free))
    return tuple(math.ceil(1000 * time) for time in times) if times[-1] else ()
