"""The tasks that admission turns away, and the words for it."""

from sluicegate.admission.backlog import Backlog
from sluicegate.admission.cost import decode, lacks, purchase
from sluicegate.admission.limits import InForce, Limit, Rule, exceeds
from sluicegate.admission.messages import Allowance, Ask, Entry, Lane, Need, Refusal
from sluicegate.admission.state import AdmissionState
from sluicegate.model.records import ErrorCode
from sluicegate.model.usage import ZERO, format_amount


def at_the_door(
    ask: Ask, state: AdmissionState, backlog: Backlog, limits: InForce
) -> Refusal | None:
    """Only a newcomer is refused. A task that was accepted once keeps its right to wait."""
    lane, ticket = ask.entry
    if ticket.attempt or lane.need is not Need.SUBMIT:
        return None
    if exceeds(backlog.total + 1, most := state.limits.max_waiting):
        return Refusal(ticket, f"provider {state.provider} allows {most} waiting tasks", False)
    if exceeds(backlog.by_tenant[lane.tenant] + 1, most := ask.max_waiting):
        return Refusal(ticket, f"tenant {lane.tenant} allows {most} waiting tasks", False)
    if ticket.cost and (reason := never_fits(ticket.cost, lane.account, state.provider, limits)):
        return Refusal(ticket, reason, False, ErrorCode.INVALID_REQUEST)
    return None


def never_fits(cost: str, wanted: str, provider: str, limits: InForce) -> str | None:
    """Say which limit can never take the task."""
    reason = None
    for account in limits.choices(wanted):
        reasons = (_misfit(cost, limit, provider) for limit in limits.on(account))
        if (reason := next(filter(None, reasons), None)) is None:
            return None
    return reason


def _misfit(cost: str, limit: Limit, provider: str) -> str | None:
    rule, amount = limit.rule, decode(cost).get(limit.rule.unit, ZERO)
    if lacks(cost, rule.unit):
        return _no_estimate(rule, owner(limit, provider))
    if 0 < rule.limit < amount:  # a budget of 0 only holds tasks, as a pause does
        size = f"{format_amount(amount)} {rule.unit}"
        return f"a task of {size} can never fit the {rule} of {owner(limit, provider)}"
    return None


def _no_estimate(rule: Rule, whose: str) -> str:
    return (
        f"{whose} is limited to {rule}, and the task has no estimate of that; "
        "give the handler or the task a `usage`"
    )


def in_the_way(backlog: Backlog, lane: Lane, provider: str, limits: InForce) -> list[Refusal]:
    """Send away for a while the first tickets, if they can never fit and one behind them can.

    They do not fail, since the limit that has come since they were accepted may go again.
    """
    refusals: list[Refusal] = []
    for ticket in backlog.queues[lane].tickets:
        if (reason := never_fits(ticket.cost, lane.account, provider, limits)) is None:
            return refusals
        refusals.append(Refusal(ticket, reason, ask_again=True))
    return []


def owner(limit: Limit, provider: str) -> str:
    return f"account {limit.account}" if limit.account else f"provider {provider}"


def over_budget(backlog: Backlog, lane: Lane, allowance: Allowance) -> list[Refusal]:
    """Refuse the tickets in memory that their tenant cannot pay for, and fetch any behind them."""
    if (queue := backlog.queues.get(lane)) is None or lane.need in (Need.RESEND, Need.TRACK):
        return []
    reasons = {}
    for text in {ticket.cost for ticket in queue.tickets}:
        for budget, most in allowance.most:
            if lacks(text, budget.unit):
                reason = _no_estimate(budget, f"tenant {lane.tenant}")
                reasons[text] = reason, ErrorCode.INVALID_REQUEST
            elif (amount := decode(text).get(budget.unit)) is not None and amount > most:
                reason = (
                    f"tenant {lane.tenant} has {format_amount(max(most, ZERO))} left of {budget}, "
                    f"and the task needs {format_amount(amount)}"
                )
                reasons[text] = reason, ErrorCode.OVER_BUDGET
    if reasons and queue.stubs:
        backlog.fetch(lane)
    refused = (
        (ticket, *reasons[ticket.cost]) for ticket in queue.tickets if ticket.cost in reasons
    )
    return [Refusal(ticket, reason, False, code) for ticket, reason, code in refused]


def too_large_for(backlog: Backlog, lane: Lane, allowance: Allowance) -> bool:
    """Whether the lane's first task has to wait for its tenant's budget."""
    if (queue := backlog.queues.get(lane)) is None or not queue.ready:
        return False
    cost = purchase(Entry(lane, queue.head))
    return any(unit in cost and cost[unit] > room for unit, room in allowance.room.items())
