"""When each row becomes a task: in the order of admission, and only a little ahead of it."""

import asyncio
import heapq
import time
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from sluicegate.batch.plan import Lane, Step

AHEAD = 50
"""The tasks of one tenant and account that may wait at once."""
_ROUND_SECONDS = 1.0


async def feed(
    steps: Iterable[Step], waiting: Callable[[], Awaitable[set[str]]]
) -> AsyncIterator[Step]:
    """Yield each step when its lane has room. `waiting` gives the keys that are not yet sent.

    Lanes fill apart, so a tenant at its quota does not keep the rows of others from starting.
    """
    lanes: defaultdict[Lane, deque[tuple[int, Step]]] = defaultdict(deque)
    for place, step in enumerate(in_turn(steps)):
        lanes[step.lane].append((place, step))
    unsent: defaultdict[Lane, set[str]] = defaultdict(set)

    def is_full(lane: Lane) -> bool:
        return len(unsent[lane]) >= AHEAD

    while lanes:
        heads = sorted(rest[0] for lane, rest in lanes.items() if not is_full(lane))
        round_ends = time.monotonic() + _ROUND_SECONDS
        while heads and time.monotonic() < round_ends:
            _, step = heapq.heappop(heads)
            yield step
            unsent[step.lane].add(step.key)
            rest = lanes[step.lane]
            rest.popleft()
            if not rest:
                del lanes[step.lane]
            elif not is_full(step.lane):
                heapq.heappush(heads, rest[0])
        if any(map(is_full, lanes)):
            await asyncio.sleep(round_ends - time.monotonic())
            keys = await waiting()
            for lane in lanes:
                unsent[lane] &= keys


def in_turn(steps: Iterable[Step]) -> list[Step]:
    turns: Counter[object] = Counter()

    def place(step: Step) -> tuple[float, int, int]:
        turns[step.rank, step.lane] += 1
        return *step.rank, turns[step.rank, step.lane]

    return sorted(steps, key=place)
