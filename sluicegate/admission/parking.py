"""Lanes whose first task does not fit a budget. They cost nothing until something changes."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from sluicegate.admission.backlog import Backlog
from sluicegate.admission.messages import Lane

_NEVER = 1e10
"""JSON has no infinity."""


class Parked(NamedTuple):
    until: float
    by_tenant: bool
    """The budget is its tenant's, so the ledger says when there is room."""


class Parking:
    def __init__(self, backlog: Backlog, carried: Iterable[float]) -> None:
        self._backlog = backlog
        self._lanes: dict[Lane, tuple[Parked, str]] = {}
        """With the cost that does not fit. Another first task frees the lane."""
        self._next = _NEVER
        self._hopeless: dict[Lane, None] = {}
        for lane, until in zip(backlog.queues, carried, strict=False):
            if until:
                self.park(lane, until, by_tenant=True)

    def dump(self) -> list[float]:
        """Only what the ledger has said is worth carrying. The rest is worked out afresh."""
        lanes = map(self.get, self._backlog.queues) if self._lanes else ()
        return [parked.until if parked and parked.by_tenant else 0 for parked in lanes]

    @property
    def next_opening(self) -> float:
        return math.inf if self._next == _NEVER else self._next

    @property
    def hopeless(self) -> list[Lane]:
        """Those whose first task no new period will let in."""
        never = Parked(_NEVER, by_tenant=False)
        self._hopeless = {lane: None for lane in self._hopeless if self.get(lane) == never}
        return list(self._hopeless)

    def get(self, lane: Lane) -> Parked | None:
        if lane not in self._lanes or (queue := self._backlog.queues.get(lane)) is None:
            return None
        parked, cost = self._lanes[lane]
        return parked if queue.ready and queue.head.cost == cost else None

    def holds(self, lane: Lane) -> bool:
        return lane in self._lanes and self.get(lane) is not None

    def park(self, lane: Lane, until: float, *, by_tenant: bool) -> None:
        cost = self._backlog.queues[lane].head.cost
        self._lanes[lane] = Parked(min(until, _NEVER), by_tenant), cost
        self._next = min(self._next, until)
        if until >= _NEVER:
            self._hopeless[lane] = None

    def free(self, lanes: Iterable[Lane]) -> list[Lane]:
        """Here and below, the result is the lanes to look at again."""
        return [lane for lane in lanes if self._lanes.pop(lane, None)]

    def free_due(self, now: float) -> list[Lane]:
        return self._free_if(lambda parked: parked.until <= now) if self._next <= now else []

    def free_from_provider(self) -> list[Lane]:
        return self._free_if(lambda parked: not parked.by_tenant)

    def _free_if(self, test: Callable[[Parked], bool]) -> list[Lane]:
        freed = self.free([lane for lane, (parked, _) in self._lanes.items() if test(parked)])
        self._next = min((parked.until for parked, _ in self._lanes.values()), default=_NEVER)
        return freed
