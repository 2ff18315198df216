"""The tasks that admission turns away, and the words for it."""

from sluicegate.admission.backlog import Backlog
from sluicegate.admission.cost import Cost, decode, purchase
from sluicegate.admission.limits import InForce, Limit, exceeds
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
    if ticket.cost and (
        reason := never_fits(decode(ticket.cost), lane.account, state.provider, limits)
    ):
        return Refusal(ticket, reason, False, ErrorCode.INVALID_REQUEST)
    return None


def never_fits(cost: Cost, wanted: str, provider: str, limits: InForce) -> str | None:
    """Say which limit is smaller than the task. A budget of 0 only holds tasks, as a pause does."""
    reason = None
    for account in limits.choices(wanted):
        small = (x for x in limits.on(account) if 0 < x.rule.limit < cost.get(x.rule.unit, ZERO))
        if (limit := next(small, None)) is None:
            return None
        reason = (
            f"a task of {format_amount(cost[limit.rule.unit])} {limit.rule.unit} can never fit "
            f"the {limit.rule} of {owner(limit, provider)}"
        )
    return reason


def owner(limit: Limit, provider: str) -> str:
    return f"account {limit.account}" if limit.account else f"provider {provider}"


def over_budget(backlog: Backlog, lane: Lane, allowance: Allowance) -> list[Refusal]:
    """Refuse the tickets in memory that their tenant cannot pay for, and fetch any behind them."""
    if (queue := backlog.queues.get(lane)) is None or lane.need in (Need.RESEND, Need.TRACK):
        return []
    reasons = {}
    for text in {ticket.cost for ticket in queue.tickets}:
        for budget, most in allowance.most:
            if (amount := decode(text).get(budget.unit)) is not None and amount > most:
                reasons[text] = (
                    f"tenant {lane.tenant} has {format_amount(max(most, ZERO))} left of {budget}, "
                    f"and the task needs {format_amount(amount)}"
                )
    if reasons and queue.stubs:
        backlog.fetch(lane)
    return [
        Refusal(ticket, reasons[ticket.cost], False, ErrorCode.OVER_BUDGET)
        for ticket in (queue.tickets if reasons else ())
        if ticket.cost in reasons
    ]


def too_large_for(backlog: Backlog, lane: Lane, allowance: Allowance) -> bool:
    """Whether the lane's first task has to wait for its tenant's budget."""
    if (queue := backlog.queues.get(lane)) is None or not queue.ready:
        return False
    cost = purchase(Entry(lane, queue.head))
    return any(unit in cost and cost[unit] > room for unit, room in allowance.room.items())
