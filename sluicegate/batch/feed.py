"""When each row becomes a task of its own: in admission's order, and a little ahead of it."""

import asyncio
import heapq
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from sluicegate.batch.plan import Step

Owner = tuple[str, str]
"""A tenant and an account."""

AHEAD = 50
"""The tasks of one tenant and account that may wait at once."""
_ROUND_SECONDS = 1.0


async def feed(
    steps: Iterable[Step], waiting: Callable[[], Awaitable[set[str]]]
) -> AsyncIterator[Step]:
    """Yield each step, of some that are in turn, when its lane has room.

    `waiting` gives the keys that are not yet sent.

    Lanes fill apart, so a tenant at its quota does not keep the rows of others from starting.
    """
    lanes: defaultdict[Owner, deque[tuple[int, Step]]] = defaultdict(deque)
    for place, step in enumerate(steps):
        lanes[step.lane.owner].append((place, step))
    unsent: defaultdict[Owner, set[str]] = defaultdict(set)

    def is_full(lane: Owner) -> bool:
        return len(unsent[lane]) >= AHEAD

    while lanes:
        heads = sorted(rest[0] for lane, rest in lanes.items() if not is_full(lane))
        round_ends = time.monotonic() + _ROUND_SECONDS
        while heads and time.monotonic() < round_ends:
            _, step = heapq.heappop(heads)
            yield step
            unsent[step.lane.owner].add(step.key)
            rest = lanes[step.lane.owner]
            rest.popleft()
            if not rest:
                del lanes[step.lane.owner]
            elif not is_full(step.lane.owner):
                heapq.heappush(heads, rest[0])
        if any(map(is_full, lanes)):
            await asyncio.sleep(round_ends - time.monotonic())
            keys = await waiting()
            for lane in lanes:
                unsent[lane] &= keys
