"""Holds a submit to its grant, up to the moment that its request is written."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from temporalio import activity

from sluicegate.activities.checkpoints import RPC_TIMEOUT, Checkpoints
from sluicegate.activities.clock import ServerClock
from sluicegate.activities.outbox import Outbox
from sluicegate.admission.messages import Lane, Need, NotReady
from sluicegate.admission.provider import LONGEST_TERM
from sluicegate.store.job_record import Checkpoint
from sluicegate.store.shapes import SubmitOrder

_MARK_LEAD = 0.2
_PATIENCE = 0.5
_GAP_MARGIN = 1.035
_RENEWAL_PAUSE = 0.25


class GrantUnusable(Exception):
    """Nothing was sent, and the task must ask again."""


class Route:
    """What this worker has seen of one provider's answers to submits."""

    def __init__(self, margin: float) -> None:
        self.margin = margin
        self.replies: deque[float] = deque(maxlen=50)
        self.failed_probes: dict[str, tuple[float, float]] = {}
        """By handler, the first and the last since a task was spent on trying it."""
        self.last_sent: dict[str, float] = {}
        """By the owners whose requests must keep a gap."""
        self._held_until: dict[Lane, float] = {}

    @property
    def patience(self) -> float:
        """How long to wait for a reply before assuming that the request arrived within the margin.

        From a provider that can answer within the margin, a slow reply suggests a slow arrival.
        """
        prompt = min(self.replies, default=0) <= self.margin
        return max(self.margin, _PATIENCE if prompt else 0)

    def hold(self, lane: Lane, seconds: float) -> None:
        """After a refusal, spare the provider the grants that such tasks have already."""
        now = time.monotonic()
        self._held_until = {each: end for each, end in self._held_until.items() if end > now}
        self._held_until[lane] = now + min(seconds, LONGEST_TERM)

    def held(self, lane: Lane) -> bool:
        """A refusal of a fresh task also holds those that have been refused before."""
        lanes = lane, lane._replace(need=Need.SUBMIT)
        return any(time.monotonic() < self._held_until.get(each, 0) for each in lanes)


class Guard:
    def __init__(
        self,
        order: SubmitOrder,
        checkpoints: Checkpoints,
        clock: ServerClock,
        outbox: Outbox,
        route: Route,
    ) -> None:
        self.withdrawn = asyncio.Event()
        self._order = order
        self.checkpoints = checkpoints
        self._marked = False
        self._provider = order.job.call.provider
        self._term = order.grant.term
        self.lane = order.grant.entry.lane._replace(account=order.job.call.account or "")
        self._clock = clock
        self.outbox = outbox
        self.route = route
        self._turn = asyncio.Lock()
        """A bundle's calls take turns at renewing the grant and at the checkpoint."""
        self._not_ready: asyncio.TimerHandle | None = None

    @contextmanager
    def getting_ready(self) -> Iterator[None]:
        """If no call is ready within the grant's term, let others use its rate token meanwhile."""
        message = NotReady(self._order.grant.id, self._term.not_after)
        left = max(0, self._term.not_after - self._clock.earliest())
        self._not_ready = timer = asyncio.get_running_loop().call_later(
            left + _MARK_LEAD, self.outbox.hint, self._provider, message
        )
        try:
            yield
        finally:
            timer.cancel()

    async def wait(self, call: int = 0) -> None:
        """Return while the grant is certainly valid, and Temporal knows that we may be sending."""
        order, clock = self._order, self._clock
        deadline = min(order.deadline or math.inf, order.send_by or math.inf)
        offset = order.grant.times[call] / 1000 if order.grant.times else 0
        if self._not_ready:
            self._not_ready.cancel()
        while not (self.withdrawn.is_set() or self.route.held(self.lane)):
            early = self._term.not_before - clock.earliest()
            if clock.latest() > self._term.not_after:
                await self._once(self._renew, lambda: clock.latest() > self._term.not_after)
            elif (
                clock.latest() >= deadline or self._term.not_before + offset > self._term.not_after
            ):
                break
            elif not self._marked and early > _MARK_LEAD:
                await asyncio.sleep(early - _MARK_LEAD)
            elif not self._marked:
                await self._once(self._mark, lambda: not self._marked)
            elif early + offset > 0:
                await asyncio.sleep(early + offset)
            else:
                return
        raise GrantUnusable

    async def wait_to_write(self, call: int) -> None:
        """Connecting takes time, and a send that is late must not bunch up with the next."""
        last, gaps = self.route.last_sent, self._order.grant.gaps

        def early() -> float:
            ends = (last.get(owner, -math.inf) + gap * _GAP_MARGIN for owner, gap in gaps.items())
            return max(ends, default=0) - time.monotonic()

        await self.wait(call)
        while gaps and (wait := early()) > 0:
            await asyncio.sleep(wait)
            await self.wait(call)
        last |= dict.fromkeys(gaps, time.monotonic())

    def time(self, later: float = 0) -> float | None:
        latest = self._clock.latest() + later
        return latest if latest < math.inf else None

    def is_past(self, seconds: float) -> bool:
        """Whether the time of the grant's last call is so long ago."""
        last = self._term.not_before + max(self._order.grant.times, default=0) / 1000
        return self._clock.earliest() > last + seconds

    async def _once(self, step: Callable[[], Awaitable[bool]], is_due: Callable[[], bool]) -> None:
        """Take a step unless another call has meanwhile. If it fails, no more may be sent."""
        async with self._turn:
            if is_due() and not self.withdrawn.is_set() and not await step():
                self.withdrawn.set()

    async def _mark(self) -> bool:
        """A submit that is lost without this checkpoint has certainly sent nothing."""
        sent_at = max(self._term.not_before, self._clock.earliest())
        self._marked = await self.checkpoints.save(Checkpoint(sent_at=sent_at))
        return self._marked

    async def _renew(self) -> bool:
        if activity.is_worker_shutdown():
            return False
        try:
            async with asyncio.timeout(RPC_TIMEOUT.total_seconds()):
                reply = await self.outbox.renew(self._provider, grant := self._order.grant.id)
        except TimeoutError:
            return False
        if grant in reply.later:
            await asyncio.sleep(_RENEWAL_PAUSE)
            return True
        self._term = reply.terms[grant] or self._term
        return reply.terms[grant] is not None
