"""Holds a submit to its grant, up to the moment that its request is written."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import httpx
from temporalio import activity

from sluicegate.activities.checkpoints import RPC_TIMEOUT, Checkpoints
from sluicegate.activities.clock import ServerClock
from sluicegate.activities.outbox import Outbox
from sluicegate.admission.messages import Lane, Need, NotReady, Sent
from sluicegate.admission.provider import LONGEST_TERM
from sluicegate.store.job_record import Checkpoint
from sluicegate.store.shapes import SubmitOrder

_MARK_LEAD = 0.2
_PATIENCE = 0.5
_GAP_MARGIN = 1.035
_RENEWAL_PAUSE = 0.25

current_guard: ContextVar["Guard | None"] = ContextVar("guard", default=None)
reply_headers: ContextVar[list[httpx.Headers] | None] = ContextVar("headers", default=None)
"""Of the replies that the current submit has had."""


class GrantUnusable(Exception):
    """Nothing was sent, and the task must ask again."""


class Route:
    """What this worker has seen of one provider's answers to submits."""

    def __init__(self, margin: float) -> None:
        self.margin = margin
        self.replies: deque[float] = deque(maxlen=50)
        self.probes_failed_since: dict[str, float] = {}
        """By handler, since a task was last spent on trying it."""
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
        self.refused = False
        self.requested = False
        """The handler has given `ctx.http` a request."""
        self.began = False
        """Some of a request may be on the wire."""
        self._written_at: float | None = None
        self._unanswered = 0
        self._answered_at: float | None = None
        self._order = order
        self._checkpoints = checkpoints
        self._marked = False
        self._provider = order.job.call.provider
        self._term = order.grant.term
        self.lane = order.grant.entry.lane._replace(account=order.job.call.account or "")
        self._clock = clock
        self._outbox = outbox
        self.route = route
        self._early_report: asyncio.TimerHandle | None = None

    @contextmanager
    def getting_ready(self) -> Iterator[None]:
        """If the block outlasts the grant's term, let other tasks use its rate token meanwhile."""
        message = NotReady(self._order.grant.id, self._term.not_after)
        left = max(0, self._term.not_after - self._clock.earliest())
        timer = asyncio.get_running_loop().call_later(
            left + _MARK_LEAD, self._outbox.hint, self._provider, message
        )
        try:
            yield
        finally:
            timer.cancel()

    async def wait(self) -> None:
        """Return while the grant is certainly valid, and Temporal knows that we may be sending."""
        deadline = min(self._order.deadline or math.inf, self._order.send_by or math.inf)
        while not (self.withdrawn.is_set() or self.route.held(self.lane)):
            if self._clock.latest() > self._term.not_after:
                if not await self._renew():
                    break
            elif self._clock.latest() >= deadline:
                break
            elif (early := self._term.not_before - self._clock.earliest()) > _MARK_LEAD:
                await asyncio.sleep(early - _MARK_LEAD)
            elif not self._marked:
                # A submit that is lost without this checkpoint has certainly sent nothing.
                sent_at = max(self._term.not_before, self._clock.earliest())
                if not await self._checkpoints.save(Checkpoint(sent_at=sent_at)):
                    break
                self._marked = True
            elif early > 0:
                await asyncio.sleep(early)
            else:
                return
        self.refused = True
        raise GrantUnusable

    def close(self) -> None:
        if self._early_report:
            self._early_report.cancel()
        if self._written_at is not None:
            self.route.replies.append(time.monotonic() - self._written_at)

    def arrived_by(self) -> float | None:
        """A request has arrived once its reply begins, however long that then takes to read."""
        return self._answered_at if self.began and not self._unanswered else self.time()

    def time(self, later: float = 0) -> float | None:
        latest = self._clock.latest() + later
        return latest if latest < math.inf else None

    async def trace(self, event: str, info: dict[str, Any]) -> None:
        if event.endswith("send_request_headers.started"):
            self._unanswered += 1
            if not self.began and info["request"].method != b"CONNECT":
                await self._wait_for_gap()
                self.began = True
        elif event.endswith("send_request_body.complete") and self.began and not self._written_at:
            self._written_at = time.monotonic()
            sent = Sent(self._order.grant.id, self.time(self.route.margin))
            self._early_report = asyncio.get_running_loop().call_later(
                self.route.patience, self._outbox.hint, self._provider, sent
            )
        elif event.endswith("receive_response_headers.complete"):
            self._unanswered -= 1
            self._answered_at = self.time()

    async def _wait_for_gap(self) -> None:
        """Connecting takes time, and a send that is late must not bunch up with the next."""
        last, gaps = self.route.last_sent, self._order.grant.gaps

        def early() -> float:
            ends = (last.get(owner, -math.inf) + gap * _GAP_MARGIN for owner, gap in gaps.items())
            return max(ends, default=0) - time.monotonic()

        await self.wait()
        while (wait := early()) > 0:
            await asyncio.sleep(wait)
            await self.wait()
        last |= dict.fromkeys(gaps, time.monotonic())

    async def _renew(self) -> bool:
        if activity.is_worker_shutdown():
            return False
        try:
            async with asyncio.timeout(RPC_TIMEOUT.total_seconds()):
                reply = await self._outbox.renew(self._provider, grant := self._order.grant.id)
        except TimeoutError:
            return False
        if grant in reply.later:
            await asyncio.sleep(_RENEWAL_PAUSE)
            return True
        self._term = reply.terms[grant] or self._term
        return reply.terms[grant] is not None


async def note_headers(response: httpx.Response) -> None:
    """An event hook for the client that submits use."""
    if (headers := reply_headers.get()) is not None:
        headers.append(response.headers)


async def attach_guard(request: httpx.Request) -> None:
    """An event hook for the client that submits use."""
    if guard := current_guard.get():
        guard.requested = True
        request.extensions["trace"] = guard.trace
