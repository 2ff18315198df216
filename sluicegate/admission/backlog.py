"""Every waiting ticket: the front of each lane in memory, and the rest on pages.

Pages cover disjoint ranges of (lane, ticket), so there are at most as many stubs as lanes plus
pages. A stub sorts like its first ticket, which keeps the order exact: when a stub's turn comes,
nothing passes it until its page has been read.
"""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from sluicegate.admission.messages import Entry, Lane, Ticket
from sluicegate.admission.pages import Rewrite, Rewritten, Stub

_IN_TRANSIT = ""
"""The page of tickets that the rewrite in flight is storing."""
_LEAST_KEPT = 2
SPARE_BYTES = 10_000
"""For the tickets and grants that jobs need in order to end, and so to make room."""


class Sizes(NamedTuple):
    front: int = 2000
    """Tickets kept in memory, shared between the lanes. Each keeps at least two."""
    slack: int = 2000
    """Further tickets, live or withdrawn, that gather before a page is rewritten."""
    page: int = 500
    """Tickets on a page, and changes in a rewrite. With the longest names, both fit a payload."""
    max_bytes: int = 1_300_000
    """Bytes of Temporal's 2 MiB payload that the backlog may take."""
    running: int = 150_000
    """Bytes of running tasks' tickets that gather before they go to a page."""


@dataclass(slots=True)
class LaneQueue:
    lane: Lane
    tickets: list[Ticket] = field(default_factory=list)
    stubs: list[Stub] = field(default_factory=list)
    dead: list[Ticket] = field(default_factory=list)
    """Tickets that were withdrawn, but are still on a page."""
    width: int = 0
    """The bytes of the largest ticket that the lane has had."""
    bulk: int = 0
    """The lane's bytes, with room for a refill's tickets, since a refill cannot be refused."""

    def __len__(self) -> int:
        return max(0, len(self.tickets) + sum(s.tickets for s in self.stubs) - len(self.dead))

    @property
    def ready(self) -> bool:
        """Whether the head is in memory."""
        return bool(self.tickets) and (not self.stubs or self.tickets[0] <= self.stubs[0].first)

    @property
    def head(self) -> Ticket:
        return self.tickets[0] if self.ready else self.stubs[0].first


@dataclass
class BacklogState:
    queues: list[LaneQueue] = field(default_factory=list)
    rewrite: Rewrite | None = None
    rewrites: int = 0


def size_of(item: Lane | Ticket) -> int:
    """The most bytes that an item adds to the compressed state."""
    if isinstance(item, Ticket):
        return len(item.task.encode()) + len(item.cost) + 18
    return len((item.tenant + item.account).encode()) + 14


def _size_of_order(order: Rewrite | None) -> int:
    if order is None:
        return 0
    entries = order.add + order.drop
    lanes = {lane for lane, _ in (*entries, *order.pull)}
    return sum(map(size_of, lanes)) + sum(size_of(ticket) for _, ticket in entries)


class Backlog:
    def __init__(self, state: BacklogState, name: str, sizes: Sizes) -> None:
        self.queues = {queue.lane: queue for queue in state.queues}
        self.rewrite = state.rewrite
        self._rewrites = state.rewrites
        self._name = name
        self.sizes = sizes
        self._short: dict[Lane, None] = {}
        self._lanes_on: defaultdict[str, list[Lane]] = defaultdict(list)
        self.size = _size_of_order(self.rewrite) + sum(
            size_of(queue.lane) + queue.bulk for queue in state.queues
        )
        self.lent = 0
        """The bytes of its share of the payload that holders have borrowed."""
        self._loose = self.total = 0
        self.by_tenant: Counter[str] = Counter()
        for queue in state.queues:
            live, dead = len(queue.tickets), len(queue.dead)
            self._count(queue, loose=live + dead, waiting=live - dead)
            for stub in queue.stubs:
                self._index(queue, stub)

    def dump(self) -> BacklogState:
        return BacklogState(list(self.queues.values()), self.rewrite, self._rewrites)

    @property
    def free(self) -> int:
        return self.sizes.max_bytes - self.size - self.lent

    @property
    def overflows(self) -> bool:
        return self.free < 0

    @property
    def has_spare_room(self) -> bool:
        return self.free >= -SPARE_BYTES

    def may_hold(self, entry: Entry) -> bool:
        """Whether the ticket is in memory, or falls where a page may have it."""
        queue = self.queues.get(entry.lane)
        paged = queue is not None and queue.stubs and queue.stubs[0].first <= entry.ticket
        return bool(paged) or entry in self

    def __contains__(self, entry: Entry) -> bool:
        """Whether the ticket is in memory."""
        queue = self.queues.get(entry.lane)
        return queue is not None and _contains(queue.tickets, entry.ticket)

    def add(self, lane: Lane, ticket: Ticket) -> None:
        if (queue := self.queues.get(lane)) is None:
            queue = self.queues[lane] = LaneQueue(lane)
            self.size += size_of(lane)
        insort(queue.tickets, ticket)
        queue.width = max(queue.width, size_of(ticket))
        self._count(queue, loose=1, waiting=1)

    def pop(self, lane: Lane) -> Ticket:
        queue = self.queues[lane]
        ticket = queue.tickets.pop(0)
        self._count(queue, loose=-1, waiting=-1)
        if not queue.stubs:
            self._remove_if_empty(queue)
        elif (low := self._keep // 4) and self._ahead_of_stubs(queue) < low:
            self.fetch(lane)
        return ticket

    def withdraw(self, lane: Lane, ticket: Ticket) -> None:
        if (queue := self.queues.get(lane)) is None:
            return
        if _contains(queue.tickets, ticket):
            del queue.tickets[bisect_left(queue.tickets, ticket)]
            self._count(queue, loose=-1, waiting=-1)
            self._remove_if_empty(queue)
        elif (
            queue.stubs
            and queue.stubs[0].first <= ticket
            and not _contains(queue.dead, ticket)
            and not self.overflows  # forgetting is safe: its grant would come back unused
        ):
            insort(queue.dead, ticket)
            queue.width = max(queue.width, size_of(ticket))
            self._count(queue, loose=1, waiting=-1)

    def fetch(self, lane: Lane) -> None:
        """Have the next rewrite refill this lane."""
        self._short[lane] = None

    def plan(self) -> None:
        """Order a rewrite, if a lane runs short or too much has gathered in memory."""
        if self.rewrite or (self.overflows and self._spill()):
            return
        while self._short:
            lane = next(iter(self._short))
            del self._short[lane]
            queue = self.queues.get(lane)
            if queue is not None and queue.stubs and self._ahead_of_stubs(queue) < self._keep:
                self._order(queue.stubs[0].page, [])
                return
        if self._loose > len(self.queues) * self._keep + self.sizes.slack:
            self._spill()

    def apply(self, result: Rewritten) -> list[Lane]:
        """Take in the answer to the rewrite in flight, and return the lanes that it changed."""
        order = self.rewrite
        assert order is not None
        self.rewrite = None
        self.size -= _size_of_order(order)
        gone = (order.page or _IN_TRANSIT, _IN_TRANSIT)
        lanes = dict.fromkeys(lane for page in gone for lane in self._lanes_on.pop(page, ()))
        for lane in lanes:
            queue = self.queues[lane]
            for stub in [stub for stub in queue.stubs if stub.page in gone]:
                queue.stubs.remove(stub)
                self._count(queue, loose=0, waiting=-stub.tickets)
        for lane, stub in result.stubs:
            self._add_stub(self.queues[lane], stub)
        for lane, ticket in order.drop:
            self._drop_withdrawn(lane, ticket)
        for entry in result.pulled:
            if not self._drop_withdrawn(*entry) and entry not in self:
                self.add(*entry)
        for lane in lanes:
            self._remove_if_empty(self.queues[lane])
        return list(lanes)

    @property
    def _keep(self) -> int:
        return max(_LEAST_KEPT, self.sizes.front // (len(self.queues) or 1))

    def _ahead_of_stubs(self, queue: LaneQueue) -> int:
        return bisect_left(queue.tickets, queue.stubs[0].first)

    def _spill(self) -> bool:
        """Rewrite the page that takes the most out of memory. False if nothing can leave."""
        keep = self._keep
        surplus = [
            Entry(lane, ticket)
            for lane, queue in self.queues.items()
            if queue.dead or len(queue.tickets) > keep
            for ticket in (*queue.tickets[keep:], *queue.dead)
        ]
        if not surplus:
            return False
        starts = sorted(
            (Entry(lanes[0], self._stub(lanes[0], page).first), page)
            for page, lanes in self._lanes_on.items()
        )
        bounds = [start for start, _ in starts[1:]]
        changes: defaultdict[int, list[Entry]] = defaultdict(list)
        for entry in surplus:
            changes[bisect_right(bounds, entry)].append(entry)
        index = max(changes, key=lambda index: len(changes[index]))
        self._order(starts[index][1] if starts else None, changes[index][-self.sizes.page :])
        return True

    def _order(self, page: str | None, changes: list[Entry]) -> None:
        pull = []
        drop = [entry for entry in changes if entry not in self]
        for lane in self._lanes_on.get(page or _IN_TRANSIT, ()):
            queue = self.queues[lane]
            if queue.stubs[0].page == page and self._ahead_of_stubs(queue) < self._keep:
                pull.append((lane, self._keep - self._ahead_of_stubs(queue)))

        add = [entry for entry in changes if entry in self]
        leaving: defaultdict[Lane, list[Ticket]] = defaultdict(list)
        for lane, ticket in add:
            leaving[lane].append(ticket)
        for lane, tickets in leaving.items():
            self._add_stub(self.queues[lane], Stub(tickets[0], _IN_TRANSIT, len(tickets)))
            for ticket in tickets:
                self.withdraw(lane, ticket)

        self._rewrites += 1
        name = f"{self._name}-{self._rewrites}"
        self.rewrite = Rewrite(name, page, add, drop, pull, self.sizes.page)
        self.size += _size_of_order(self.rewrite)

    def _stub(self, lane: Lane, page: str) -> Stub:
        return next(stub for stub in self.queues[lane].stubs if stub.page == page)

    def _add_stub(self, queue: LaneQueue, stub: Stub) -> None:
        insort(queue.stubs, stub)
        self._index(queue, stub)

    def _index(self, queue: LaneQueue, stub: Stub) -> None:
        insort(self._lanes_on[stub.page], queue.lane)
        self._count(queue, loose=0, waiting=stub.tickets)

    def _drop_withdrawn(self, lane: Lane, ticket: Ticket) -> bool:
        """Forget a withdrawn ticket that has left its page. False if it was not withdrawn."""
        queue = self.queues.get(lane)
        if queue is None or not _contains(queue.dead, ticket):
            return False
        del queue.dead[bisect_left(queue.dead, ticket)]
        self._count(queue, loose=-1, waiting=1)
        return True

    def _remove_if_empty(self, queue: LaneQueue) -> None:
        if queue.stubs:
            return
        while queue.dead:
            self._drop_withdrawn(queue.lane, queue.dead[-1])
        if not queue.tickets:
            del self.queues[queue.lane]
            self.size -= size_of(queue.lane)

    def _count(self, queue: LaneQueue, loose: int, waiting: int) -> None:
        """Account for a change to the queue."""
        kept = len(queue.tickets)
        if queue.stubs and kept < _LEAST_KEPT:
            kept = _LEAST_KEPT
        size = (kept + len(queue.stubs) + len(queue.dead)) * queue.width
        self.size += size - queue.bulk
        queue.bulk = size
        self._loose += loose
        self.total += waiting
        self.by_tenant[queue.lane.tenant] += waiting


def _contains(tickets: list[Ticket], ticket: Ticket) -> bool:
    index = bisect_left(tickets, ticket)
    return index < len(tickets) and tickets[index] == ticket
