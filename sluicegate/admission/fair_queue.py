"""Whose turn it is: by priority, then tenants in proportion to weight, then by due time.

Turns are start-time fair queueing. Each priority has a virtual clock, each grant moves its tenant
on by 1 / weight, and a tenant behind the clock starts from the clock, so idling earns nothing.

Lanes are ranked within their gate and gates against each other. A full account is thus passed
over in one step, however many tenants wait for it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from sluicegate.admission.backlog import Backlog
from sluicegate.admission.heap import Key, KeyedHeap
from sluicegate.admission.messages import POOL, Lane, Need, Ticket


class Gate(NamedTuple):
    """A lane without its tenant."""

    account: str
    handler: str
    need: Need


@dataclass(slots=True)
class Turns:
    """The virtual time of one priority."""

    clock: float = 0
    tenants: dict[str, float] = field(default_factory=dict)


_UNSERVED = Turns()


class Turn(NamedTuple):
    """A lane's part of the `Turns` of its head's priority."""

    clock: float
    tenant: float


class FairQueue:
    def __init__(
        self,
        backlog: Backlog,
        turns: Iterable[Turn],
        gate_open: Callable[[Gate], bool],
        lane_blocked: Callable[[Lane], bool],
    ) -> None:
        self._backlog = backlog
        self._turns: dict[int, Turns] = {}
        self._gate_open = gate_open
        self._lane_blocked = lane_blocked
        self._gates: dict[Need, KeyedHeap[Gate]] = {}
        self._lanes: dict[Gate, KeyedHeap[Lane]] = {}
        self._gate_of: dict[Lane, Gate] = {}
        self._lanes_of: defaultdict[str, list[Lane]] = defaultdict(list)
        self._gates_of: defaultdict[str, list[Gate]] = defaultdict(list)
        self._undo: list[tuple[Lane, Ticket, float, float]] | None = None
        for queue, turn in zip(backlog.queues.values(), turns, strict=True):
            carried = self._turns.setdefault(queue.head.rank, Turns(turn.clock))
            carried.tenants[queue.lane.tenant] = turn.tenant
        self.offer(*backlog.queues)

    def dump(self) -> list[Turn]:
        """Only the turns of waiting tenants are worth carrying."""
        carried = []
        for lane, queue in self._backlog.queues.items():
            turns = self._turns.get(queue.head.rank, _UNSERVED)
            carried.append(Turn(turns.clock, turns.tenants.get(lane.tenant, 0)))
        return carried

    def first(self, needs: Iterable[Need]) -> Lane | None:
        """The lane whose head goes next, among those that nothing blocks."""
        best = None
        for need in needs:
            if need in self._gates and (found := self._gates[need].first()):
                best = found if best is None else min(best, found)
        return best[-2] if best else None

    def take(self, lane: Lane, weight: float) -> Ticket:
        ticket = self._backlog.pop(lane)
        if (turns := self._turns.get(ticket.rank)) is None:
            turns = self._turns[ticket.rank] = Turns()
        turn = turns.tenants.get(lane.tenant, 0)
        if self._undo is not None:
            self._undo.append((lane, ticket, turns.clock, turn))
        turns.clock = max(turns.clock, turn)
        turns.tenants[lane.tenant] = turns.clock + 1 / weight
        return ticket

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Put back whatever is taken inside."""
        undo = self._undo = []
        yield
        self._undo = None
        for lane, ticket, clock, turn in reversed(undo):
            turns = self._turns[ticket.rank]
            turns.clock, turns.tenants[lane.tenant] = clock, turn
            self._backlog.add(lane, ticket)
        tenants = dict.fromkeys(lane.tenant for lane, _, _, _ in undo)
        self.offer(*(lane for tenant in tenants for lane in self._lanes_of[tenant]))

    def offer(self, *lanes: Lane) -> None:
        """Look at lanes again, as they may have moved up or been unblocked."""
        gates: dict[Gate, None] = {}
        for lane in lanes:
            gate = self._gate_of.get(lane) or self._register(lane)
            self._lanes[gate].offer(lane)
            gates[gate] = None
        for gate in gates:
            self._gates[gate.need].offer(gate)

    def lanes_of(self, tenant: str) -> list[Lane]:
        """Some of them may be empty by now."""
        return self._lanes_of.get(tenant, [])

    def offer_tenant(self, tenant: str) -> None:
        self.offer(*self._lanes_of.get(tenant, ()))

    def offer_account(self, account: str) -> None:
        for gate in (*self._gates_of.get(account, ()), *self._gates_of.get(POOL, ())):
            self._gates[gate.need].offer(gate)

    def offer_all_gates(self) -> None:
        for account in self._gates_of:
            self.offer_account(account)

    def _register(self, lane: Lane) -> Gate:
        gate = self._gate_of[lane] = Gate(lane.account, lane.handler, lane.need)
        self._lanes_of[lane.tenant].append(lane)
        if gate not in self._lanes:
            self._lanes[gate] = KeyedHeap(self._lane_key)
            self._gates_of[gate.account].append(gate)
        if gate.need not in self._gates:
            self._gates[gate.need] = KeyedHeap(self._gate_key)
        return gate

    def _lane_key(self, lane: Lane) -> Key | None:
        queue = self._backlog.queues.get(lane)
        if queue is None or self._lane_blocked(lane):
            return None
        head = queue.head
        turns = self._turns.get(head.rank, _UNSERVED)
        turn = max(turns.clock, turns.tenants.get(lane.tenant, 0))
        return head.rank, turn, head.due, head, lane  # the due time first, as it compares faster

    def _gate_key(self, gate: Gate) -> Key | None:
        found = self._lanes[gate].first() if self._gate_open(gate) else None
        return (*found, gate) if found else None
