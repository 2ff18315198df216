"""A worker's messages to admission, sent in batches so that its history grows with ticks."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import TypeVar

from temporalio import activity
from temporalio.client import WorkflowUpdateFailedError, WorkflowUpdateRPCTimeoutOrCancelledError
from temporalio.service import RPCError

from sluicegate.activities.batches import Batches
from sluicegate.activities.clock import ServerClock
from sluicegate.admission.messages import (
    Ask,
    Entry,
    Grant,
    Message,
    Observed,
    Outcome,
    Release,
    Settle,
    Slack,
    Symptom,
    Term,
    Withdraw,
)
from sluicegate.model.logs import log
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import Call
from sluicegate.store.retries import cause, persistently
from sluicegate.store.singletons import Exchanged, Renewed

U = TypeVar("U", Exchanged, Renewed)

_SLOW_GAP = 0.2
"""The time between two batches while no capacity waits for anything in the second. A batch costs
admission nearly as much for one message as for ten."""
_LONG_LINE = 50
"""Behind so many tasks, a newcomer loses nothing if its ask gathers slowly."""
_CLOCK_INTERVAL = 3.0
_REPLY_PATIENCE = 3.0
_SLACK_HOLDS = 4.0
"""How long a worker believes that admission has slack. While it submits, it hears sooner."""
_ROUTINE_INTERVAL = 5.0
_NO_REPLY = (
    TimeoutError,
    RPCError,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
_LAST_WORDS = 1.0
"""How long a stopping worker waits for its hints to leave."""


class Outbox:
    def __init__(self, deployment: Deployment, clock: ServerClock) -> None:
        self._deployment = deployment
        self._clock = clock
        self._messages = Batches(self._tell, _SLOW_GAP)
        self._asks = Batches(self._exchange, _SLOW_GAP)
        self._long_line: defaultdict[str, bool] = defaultdict(bool)
        self._renewals = Batches(self._renew, _SLOW_GAP)
        self._slack: dict[str, tuple[Slack, float]] = {}
        self._clock_asked = -math.inf
        self._routine_at: dict[tuple[str, str, str | None], float] = {}

    @activity.defn(name="sluicegate.post")
    async def post(self, provider: str, messages: list[Message]) -> None:
        """Returns when Temporal has the messages."""
        await asyncio.shield(self._add(provider, messages))

    async def ask(self, provider: str, ask: Ask) -> Grant | None:
        """Join the line. Returns the grant if there is room now; otherwise a signal brings it."""
        grants = await asyncio.shield(self._asks.add(provider, [ask], self._long_line[provider]))
        return grants.get(ask.entry)

    def hint(self, provider: str, message: Message) -> None:
        """Send a message that only speeds things up, and is lost if the worker dies."""
        self._add(provider, [message])

    def observe(
        self, call: Call, grant: str, symptom: Symptom, reason: str = "", *, routine: bool = False
    ) -> None:
        """Tell admission of a symptom. Most jobs are simply shown, and a few of those will do."""
        key, now = (call.provider, call.handler, call.account), time.monotonic()
        if routine and now < self._routine_at.get(key, -math.inf) + _ROUTINE_INTERVAL:
            return
        self._routine_at[key] = now if routine else -math.inf
        self.hint(call.provider, Observed(grant, call.handler, call.account or "", symptom, reason))

    async def renew(self, provider: str, grant: str) -> Term | None:
        return (await asyncio.shield(self._renewals.add(provider, [grant]))).terms[grant]

    def tighten_clock(self, provider: str) -> None:
        """Ask the time now and then while submitting: all doubt about it is rate unused."""
        if time.monotonic() > max(self._clock_asked, self._clock.asked_at) + _CLOCK_INTERVAL:
            self._clock_asked = time.monotonic()
            self._renewals.add(provider, [])

    async def close(self) -> None:
        await self._messages.close(_LAST_WORDS)
        await self._asks.close(0)
        await self._renewals.close(0)

    def _add(self, provider: str, messages: list[Message]) -> asyncio.Future[None]:
        heard, until = self._slack.get(provider, (Slack(), 0))
        slack = heard if time.monotonic() < until else Slack()
        match messages:
            case [Settle(outcome=Outcome.ANSWERED), Release() as release]:
                can_wait = _can_wait(release, slack)  # the settle only repeats the submit's hint
            case _:
                can_wait = all(_can_wait(each, slack) for each in messages)
        return self._messages.add(provider, messages, can_wait)

    async def _tell(self, provider: str, messages: Sequence[Message]) -> None:
        # Symptoms go first, so that a stop holds before the slot is freed. They have a signal of
        # their own, which release 0.1 ignores where it would warn of an unknown message.
        for signal, symptoms in (("observe", True), ("receive", False)):
            if batch := [each for each in messages if isinstance(each, Observed) == symptoms]:
                tell = partial(self._deployment.tell_once, provider, batch, signal)
                # An admission workflow that is not found was terminated, and will be back.
                await persistently("signal admission", tell, until_found=True)

    async def _exchange(self, provider: str, asks: list[Ask]) -> dict[Entry, Grant]:
        try:
            async with asyncio.timeout(_REPLY_PATIENCE):
                reply = await self._update(provider, "exchange", asks, Exchanged)
        except _NO_REPLY as error:
            # An update needs admission to be running at this moment, and a signal does not.
            log.debug("asking admission by signal, after: %s", cause(error))
            await self._tell(provider, asks)
            return {}
        self._long_line[provider] = not reply.grants and reply.waiting >= _LONG_LINE
        return {grant.entry: grant for grant in reply.grants}

    async def _renew(self, provider: str, grants: list[str]) -> Renewed:
        update = partial(self._update, provider, "renew", grants, Renewed)
        return await persistently("send admission an update", update, until_found=True)

    async def _update(self, provider: str, name: str, argument: object, kind: type[U]) -> U:
        """Each reply also tells the server's time, and whether admission has slack."""
        asked_at = time.monotonic()
        admission = self._deployment.admission(provider)
        reply: U = await admission.execute_update(name, argument, result_type=kind)
        self._clock.stamped(reply.now, asked_at)
        self._slack[provider] = reply.slack, asked_at + _SLACK_HOLDS
        return reply


def _can_wait(message: Message, slack: Slack) -> bool:
    match message:
        case Settle(outcome=Outcome.ANSWERED):
            return slack.settles
        case Release(tenant=False):
            return slack.releases
    return isinstance(message, Withdraw)
