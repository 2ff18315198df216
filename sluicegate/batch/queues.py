"""The rows that wait to go into a bundle, lane by lane."""

import heapq
import time
from collections import deque
from collections.abc import Container, Iterator
from itertools import islice

from sluicegate.batch.plan import Lane, Plan, Step

_READ_AT_ONCE = 50


class Queue:
    """One lane's rows. Those of the plan are read as they are needed."""

    def __init__(self, plan: Plan, lane: Lane, own_tasks: Container[str] | None) -> None:
        """With None for `own_tasks`, it takes no row from the plan."""
        self._plan = plan
        self._lane = lane
        self._own_tasks = own_tasks or ()
        self._after = None if own_tasks is None else -1
        """The place of the last row that was read, or None if none is left."""
        self.ready: deque[Step] = deque()
        self.set_back: list[tuple[float, int, Step]] = []
        """A heap of rows whose calls have failed, by when they may be sent again."""

    def __bool__(self) -> bool:
        return bool(self.set_back or self.first(1))

    def first(self, count: int) -> list[Step]:
        """The next rows, which stay until they are taken.

        A lone call may be a probe, so a row that has failed is not sent alone while others wait.
        """
        while len(self.ready) < count and self._after is not None:
            steps = self._plan.chosen_in(self._lane, self._after, max(count, _READ_AT_ONCE))
            self._after = steps[-1].place if steps else None
            self.ready += (step for step in steps if step.key not in self._own_tasks)
        now = time.monotonic()
        while self.set_back and self.set_back[0][0] <= now and (count > 1 or not self.ready):
            self.ready.appendleft(heapq.heappop(self.set_back)[2])
        return list(islice(self.ready, count))

    def sample(self) -> list[Step]:
        """Some of the next rows, to size a bundle by."""
        return self.first(1) and list(islice(self.ready, _READ_AT_ONCE))

    def take(self, count: int) -> None:
        for _ in range(count):
            self.ready.popleft()


class Queues:
    def __init__(self, plan: Plan, own_tasks: Container[str] | None) -> None:
        """The rows in `own_tasks` are never bundled, and with None, no row of the plan is."""
        self._plan = plan
        self._lanes = {lane: Queue(plan, lane, own_tasks) for lane in sorted(plan.lanes_chosen())}

    def __bool__(self) -> bool:
        return any(self._lanes.values())

    def __getitem__(self, lane: Lane) -> Queue:
        return self._lanes[lane]

    def put_back(self, step: Step, wait: float) -> None:
        if step.lane not in self._lanes:
            lanes = self._lanes | {step.lane: Queue(self._plan, step.lane, None)}
            self._lanes = {lane: lanes[lane] for lane in sorted(lanes)}
        queue = self._lanes[step.lane]
        if wait:
            heapq.heappush(queue.set_back, (time.monotonic() + wait, step.place, step))
        else:
            queue.ready.appendleft(step)

    def heads(self) -> Iterator[Lane]:
        """Of each tenant and account, the first lane that has a row to send now."""
        seen = set()
        for lane, queue in self._lanes.items():
            if lane.owner not in seen and queue.first(1):
                seen.add(lane.owner)
                yield lane
