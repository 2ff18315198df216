"""A worker's messages to admission, sent in batches so that its history grows with ticks."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from temporalio import activity
from temporalio.service import RPCError

from sluicegate.activities.batches import Batches
from sluicegate.activities.clock import ServerClock
from sluicegate.activities.delivery import Delivery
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
    Withdraw,
)
from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import Call
from sluicegate.store.retries import persistently, warning_on_failure
from sluicegate.store.singletons import Exchanged, Renewed
from sluicegate.store.updates import update_once

R = TypeVar("R", Exchanged, Renewed)

_SLOW_GAP = 0.2
"""The time between two batches while no capacity waits for anything in the second. A batch costs
admission nearly as much for one message as for ten."""
_LONG_LINE = 50
"""Behind so many tasks, a newcomer loses nothing if its ask gathers slowly."""
_CLOCK_INTERVAL = 3.0
_SIGNALS_FOR = 2.0
"""How long a worker keeps to signals once two updates in a row have failed."""
_SLACK_HOLDS = 4.0
"""How long a worker believes that admission has slack. While it submits, it hears sooner."""
_ROUTINE_INTERVAL = 5.0
_SHUTDOWN_GRACE = 1.0
"""How long a stopping worker waits for its hints, and the grants that it passes on, to leave."""


@dataclass
class _Heard:
    """What a worker knows of one admission from its latest updates."""

    slack: Slack = field(default_factory=Slack)
    slack_until: float = 0
    long_line: bool = False
    awaits_polls: bool = False
    failures: int = 0
    signals_until: float = 0


class Outbox:
    def __init__(self, deployment: Deployment, clock: ServerClock, delivery: Delivery) -> None:
        self._deployment = deployment
        self._clock = clock
        self._delivery = delivery
        self._messages = Batches(self._send, _SLOW_GAP)
        self._renewals = Batches(self._renew, _SLOW_GAP)
        self._heard: defaultdict[str, _Heard] = defaultdict(_Heard)
        self._passing_on: set[asyncio.Task[None]] = set()
        self._asking: set[Entry] = set()
        self._stopping = False
        self._clock_asked = -math.inf
        self._routine_at: dict[tuple[str, str, str | None], float] = {}

    @activity.defn(name="sluicegate.post")
    async def post(self, provider: str, messages: list[Message]) -> None:
        """Returns when Temporal has the messages."""
        await asyncio.shield(self._add(provider, messages))

    async def ask(self, provider: str, ask: Ask) -> Grant | None:
        """Join the line. Returns the grant if there is room now; otherwise a signal brings it."""
        self._asking.add(ask.entry)
        try:
            return (await asyncio.shield(self._add(provider, [ask]))).get(ask.entry)
        finally:
            self._asking.discard(ask.entry)

    def hint(self, provider: str, message: Message) -> None:
        """Send a message that no promise depends on. It is lost if the worker dies."""
        self._add(provider, [message])

    def observe(
        self, call: Call, grant: str, symptom: Symptom, reason: str = "", *, routine: bool = False
    ) -> None:
        """Tell admission of a symptom. Most jobs are simply shown, and a few of those will do."""
        key, now = (call.provider, call.handler, call.account), time.monotonic()
        routine = routine and not self._heard[call.provider].awaits_polls
        if routine and now < self._routine_at.get(key, -math.inf) + _ROUTINE_INTERVAL:
            return
        self._routine_at[key] = now if routine else -math.inf
        account, tenant, task = call.account or "", call.tenant or "", reason and call.task_id
        seen = Observed(grant, call.handler, account, symptom, reason, tenant, task)
        self.hint(call.provider, seen)

    async def renew(self, provider: str, grant: str) -> Renewed:
        return await asyncio.shield(self._renewals.add(provider, [grant]))

    def tighten_clock(self, provider: str) -> None:
        """Ask the time now and then while submitting: all doubt about it is rate unused."""
        if time.monotonic() > max(self._clock_asked, self._clock.asked_at) + _CLOCK_INTERVAL:
            self._clock_asked = time.monotonic()
            self._renewals.add(provider, [])

    def wind_down(self) -> None:
        """Keep to signals from now on, since no other worker may be left to answer an update."""
        self._stopping = True

    async def close(self) -> None:
        await self._messages.close(_SHUTDOWN_GRACE)
        await self._renewals.close(0)
        if self._passing_on:
            await asyncio.wait(self._passing_on, timeout=_SHUTDOWN_GRACE)
        for task in self._passing_on:
            task.cancel()

    def _add(self, provider: str, messages: list[Message]) -> asyncio.Future[dict[Entry, Grant]]:
        heard = self._heard[provider]
        slack = heard.slack if time.monotonic() < heard.slack_until else Slack()
        match messages:
            case [Settle(outcome=Outcome.ANSWERED), Release() as release]:
                can_wait = _can_wait(release, slack)  # the settle only repeats the submit's hint
            case [Ask()]:
                can_wait = heard.long_line
            case _:
                can_wait = all(_can_wait(each, slack) for each in messages)
        return self._messages.add(provider, messages, can_wait)

    async def _send(self, provider: str, messages: list[Message]) -> dict[Entry, Grant]:
        """By update if that works, since it is cheaper. But a signal needs no running admission."""
        # Symptoms go first, so that a stop holds before the slot is freed. They go by signal,
        # since they quote the provider and `erase` reads signals only.
        if symptoms := [each for each in messages if isinstance(each, Observed)]:
            await self._signal(provider, symptoms)
        if not (rest := [each for each in messages if not isinstance(each, Observed)]):
            return {}
        resting = self._stopping or time.monotonic() < self._heard[provider].signals_until
        by_signal = resting or any(map(self._needs_a_signal, rest))
        if not by_signal and (reply := await self._exchange(provider, rest)):
            return {grant.entry: grant for grant in reply.grants}
        await self._signal(provider, rest)
        return {}

    def _needs_a_signal(self, message: Message) -> bool:
        if isinstance(message, Ask):  # A reply would have its grant, and only `ask` takes that.
            return message.entry not in self._asking
        return isinstance(message, Settle) and bool(message.reason)  # `erase` reads signals only

    async def _signal(self, provider: str, messages: Sequence[Message]) -> None:
        tell = partial(self._deployment.tell_once, provider, messages)
        # An admission workflow that is not found was terminated, and will be back.
        await persistently("signal admission", tell, until_found=True)

    async def _exchange(self, provider: str, messages: Sequence[Message]) -> Exchanged | None:
        deployment, heard, asked_at = self._deployment, self._heard[provider], time.monotonic()
        prompt_until = max(self._clock.earliest() + deployment.timings.prompt_update, 0)
        args, reply = (messages, prompt_until), None
        with suppress(TimeoutError, RPCError):
            async with asyncio.timeout(deployment.timings.reply_patience):
                admission = deployment.names.admission(provider)
                reply = await update_once(deployment, admission, "exchange", args, Exchanged)
        if reply is None:
            heard.failures += 1
            if heard.failures > 1:  # One alone is routine, as admission continues as new.
                heard.signals_until = time.monotonic() + _SIGNALS_FOR
            return None
        heard.failures, heard.long_line = 0, not reply.grants and reply.waiting >= _LONG_LINE
        if reply.to_pass_on:
            task = asyncio.create_task(self._pass_on(provider, reply.to_pass_on))
            self._passing_on.add(task)
            task.add_done_callback(self._passing_on.discard)
        return self._noted(provider, reply, asked_at)

    async def _pass_on(self, provider: str, grants: list[Grant]) -> None:
        what = "tell waiting tasks that it is their turn"
        with warning_on_failure(what):  # The audit then asks for them again.
            deliver = partial(self._delivery.deliver, provider, grants)
            if unused := await persistently(what, deliver):
                self._add(provider, unused)

    async def _renew(self, provider: str, grants: list[str]) -> Renewed:
        async def update() -> Renewed:
            asked_at, admission = time.monotonic(), self._deployment.admission(provider)
            reply: Renewed = await admission.execute_update("renew", grants, result_type=Renewed)
            return self._noted(provider, reply, asked_at)

        return await persistently("send admission an update", update, until_found=True)

    def _noted(self, provider: str, reply: R, asked_at: float) -> R:
        """Each reply also tells the server's time, and whether admission has slack."""
        self._clock.stamped(reply.now, asked_at)
        heard = self._heard[provider]
        heard.awaits_polls = reply.awaits_polls
        heard.slack, heard.slack_until = reply.slack, asked_at + _SLACK_HOLDS
        return reply


def _can_wait(message: Message, slack: Slack) -> bool:
    match message:
        case Settle(outcome=Outcome.ANSWERED):
            return slack.settles
        case Release(tenant=False):
            return slack.releases
    return isinstance(message, Withdraw)
