"""Which lanes are closed, so that their tasks may be better off at a fallback."""

from collections.abc import Collection
from functools import cache

from pydantic import BaseModel

from sluicegate.admission.explain import obstacle
from sluicegate.admission.messages import Entry, Lane, Need, Ticket
from sluicegate.admission.provider import Admission

_CLOSING = ("provider_paused", "stopped")
"""A lane that is only full is open, since its tasks move up."""
_WITHOUT_JOB = (Need.SUBMIT, Need.RETRY)


class Closures(BaseModel):
    lanes: list[Lane]
    """Without their tenants. One without an account says whether the whole handler is closed."""
    entries: list[Entry]
    """The tasks of those lanes that are in memory, the next first."""
    pages: list[str]
    """Where the rest of them are, the earliest first."""


def is_closed(admission: Admission, lane: Lane, now: float, cost: str = "") -> bool:
    """Whether every account that a task of this cost could use is paused, stopped or spent."""
    entry = Entry(lane._replace(tenant=""), Ticket(0, 0, 0, "", cost=cost))
    return all(
        obstacle(admission, entry, account, now)[0] in _CLOSING
        or admission.is_spent(lane._replace(account=account), cost, now)
        for account in admission.limits.choices(lane.account)
    )


def closures(admission: Admission, handlers: Collection[str], now: float) -> Closures:
    waiting = {
        lane: queue
        for lane, queue in admission.backlog.queues.items()
        if lane.handler in handlers and lane.need in _WITHOUT_JOB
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
