"""Which lanes are closed, so that their tasks may be better off at a fallback."""

from collections.abc import Collection
from functools import cache

from pydantic import BaseModel

from sluicegate.admission.messages import NEW_JOB, Entry, Lane, Ticket
from sluicegate.admission.provider import Admission

_CLOSING = ("provider_paused", "budget", "rate")


class Closures(BaseModel):
    lanes: list[Lane]
    """Without their tenants. One without an account says whether the whole handler is closed."""
    entries: list[Entry]
    """The tasks of those lanes that are in memory, the next first."""
    pages: list[str]
    """Where the rest of them are, the earliest first."""


def is_closed(admission: Admission, lane: Lane, now: float, cost: str = "") -> bool:
    """Whether every account that a task of this cost could use is paused, stopped or spent."""
    entry, spending = (
        Entry(lane._replace(tenant=""), Ticket(0, 0, 0, "", cost=cost)),
        admission.state.spending,
    )
    # A lane that is only full is open, since its tasks move up.
    closing = ("provider_paused",) if spending.due or spending.recount else _CLOSING

    def closed(account: str) -> bool:
        found = admission.fit.obstacles(entry, account, now)
        stopped = admission.breaker.closes(lane._replace(account=account), now)
        return stopped or any(each.closed and each.reason in closing for each in found)

    return all(map(closed, admission.limits.choices(lane.account)))


def closures(admission: Admission, handlers: Collection[str], now: float) -> Closures:
    waiting = {
        lane: queue
        for lane, queue in admission.backlog.queues.items()
        if lane.handler in handlers and lane.need in NEW_JOB
    }
    closed = {lane for h in handlers if is_closed(admission, lane := Lane("", "", h), now)}
    verdict = cache(lambda lane, cost: is_closed(admission, lane, now, cost))
    queues = [q for lane, q in waiting.items() if verdict(lane._replace(tenant=""), q.head.cost)]
    closed |= {queue.lane._replace(tenant="") for queue in queues}
    entries = [Entry(queue.lane, ticket) for queue in queues for ticket in queue.tickets]
    stubs = sorted(stub for queue in queues for stub in queue.stubs if stub.page)
    return Closures(
        lanes=sorted(closed),
        entries=sorted(entries, key=lambda entry: entry.ticket),
        pages=list(dict.fromkeys(stub.page for stub in stubs)),
    )
