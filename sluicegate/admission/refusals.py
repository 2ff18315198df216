"""The tasks that admission turns away, and the words for it."""

from sluicegate.admission.backlog import Backlog
from sluicegate.admission.cost import counted, decode, lacks, purchase
from sluicegate.admission.limits import InForce, Rule, exceeds
from sluicegate.admission.messages import Allowance, Ask, Entry, Lane, Need, Refusal, Ticket
from sluicegate.model.limits import Limit
from sluicegate.model.records import ErrorCode
from sluicegate.model.usage import TASKS, ZERO, format_amount


def refuse_newcomer(ask: Ask, provider: str, backlog: Backlog, limits: InForce) -> Refusal | None:
    """Only a newcomer is refused. A task that was accepted once keeps its right to wait."""
    lane, ticket = ask.entry
    if ticket.attempt or lane.need is not Need.SUBMIT:
        return None
    if exceeds(backlog.total + 1, most := limits.file.max_waiting):
        return Refusal(ticket, f"provider {provider} allows {most} waiting tasks", False)
    if exceeds(backlog.by_tenant[lane.tenant] + 1, most := ask.max_waiting):
        return Refusal(ticket, f"tenant {lane.tenant} allows {most} waiting tasks", False)
    is_single = ticket.cost and not is_bundle(ticket)  # A bundle is split, and does not fail.
    if is_single and (reason := never_fits(ticket.cost, lane, provider, limits)):
        return Refusal(ticket, reason, False, ErrorCode.INVALID_REQUEST)
    return None


def is_bundle(ticket: Ticket) -> bool:
    return decode(ticket.cost)[TASKS] > 1


def too_many_calls(ticket: Ticket) -> Refusal:
    reason = "the limits now call for smaller bundles, so its rows go into others"
    return Refusal(ticket, reason, False, ErrorCode.TOO_MANY_CALLS)


def never_fits(cost: str, lane: Lane, provider: str, limits: InForce) -> str | None:
    """Say which limit can never take the task, under any account that it may use."""
    reason = None
    for account in limits.choices(lane.account):
        reasons = (misfit(cost, rule, provider) for rule in limits.on(account, lane.handler))
        if (reason := next(filter(None, reasons), None)) is None:
            return None
    return reason


def misfit(cost: str, rule: Rule, provider: str) -> str | None:
    limit, amount = rule.limit, counted(cost, rule.limit.kind).get(rule.limit.unit, ZERO)
    if rule.origin == "provider":
        return None
    if lacks(cost, limit.unit):
        return _no_estimate(limit, owner(rule, provider))
    if 0 < limit.amount < amount:  # a limit of 0 only holds tasks, as a pause does
        size, name = f"{format_amount(amount)} {limit.unit}", limit.name
        return f"a task of {size} can never fit the {name} of {owner(rule, provider)}"
    return None


def _no_estimate(limit: Limit, whose: str) -> str:
    return (
        f"{whose} is limited to {limit.name}, and the task has no estimate of that; "
        "give the handler or the task a `usage`"
    )


def in_the_way(backlog: Backlog, lane: Lane, provider: str, limits: InForce) -> list[Refusal]:
    """Send away for a while the first tickets, if they can never fit and one behind them can.

    They do not fail, since the limit that has come since they were accepted may go again.
    """
    refusals: list[Refusal] = []
    for ticket in backlog.queues[lane].tickets:
        if (reason := never_fits(ticket.cost, lane, provider, limits)) is None:
            return refusals
        refusals.append(Refusal(ticket, reason, ask_again=True))
    return []


def owner(rule: Rule, provider: str) -> str:
    return f"account {rule.account}" if rule.account else f"provider {provider}"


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
            elif (amount := counted(text, "budget").get(budget.unit)) is not None and amount > most:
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
