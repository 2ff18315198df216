"""The faults. Each returns what it struck, or None if it found nothing to strike."""

import asyncio
import itertools
import math
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial

from sluicegate.admission.provider import LONGEST_TERM
from sluicegate.testing import Fault
from tests.chaos import hooks
from tests.chaos.evidence import Cut, Span
from tests.chaos.plan import (
    ACCOUNT,
    ACCOUNTS,
    CALLING_BACK,
    LATE,
    LIMITS,
    POLLED,
    PROVIDERS,
    RATE,
    RENEWING,
    TENANT,
    TENANTS,
    doomed_call,
    rates,
)
from tests.chaos.providers import REQUESTS
from tests.chaos.stage import insist
from tests.chaos.workflow_faults import WorkflowFaults

_GRANTS_LAPSE = LONGEST_TERM + 1
"""After a change, until the grants made before it have lapsed and left the rate's window."""
_MISBEHAVIOURS = {
    "late jobs": (["poll", "cancel"], Fault.not_found(LATE), 1),
    "flickering jobs": (["poll", "cancel"], Fault.not_found(LATE), 0.4),
    "empty results": (["poll", "result"], Fault.empty_result(LATE), 1),
    "refused results": (["result"], Fault.refused_result(seconds=LATE), 1),
    "unlisted status": (["poll"], Fault.status("reviewing"), 0.7),
    "503": (REQUESTS, Fault.error(503), 1),
    "503 on submits": (["submit"], Fault.error(503), 1),
    "late look-ups": (["find"], Fault.not_listed(LATE), 1),
    "failing look-ups": (["find"], Fault.error(502), 0.7),
    "callbacks lost": (["callback"], Fault.dropped(), 0.7),
    "callbacks repeated": (["callback"], Fault.repeated(3), 1),
    "callbacks garbled": (["callback"], Fault.garbage(), 0.7),
}
"""The requests that each meets for a while, and what share of them."""
_SERVING = {"submit": PROVIDERS, "result": ["gamma"], "callback": CALLING_BACK}
"""The providers that have a kind of request, unless it is those that are polled."""


class Faults:
    def __init__(self, stage, short):
        self._stage = stage
        self._client = stage.client
        self._evidence = stage.evidence
        self._short = short
        self._turns = defaultdict(asyncio.Lock)
        self._doomed = map(doomed_call, itertools.count())
        self.all = {
            "worker killed": (self._kill_worker, 2),
            "worker frozen": (self._freeze_worker, 2),
            "server killed": (self._kill_server, 1),
            "serve killed": (self._kill_serve, 2),
            **WorkflowFaults(stage).all,
            "prepare fails": (partial(self._break_hook, "prepare"), 2),
            "on_final fails": (partial(self._break_hook, "on_final"), 2),
            **{name: (partial(self._misbehave, *how), 2) for name, how in _MISBEHAVIOURS.items()},
            "callbacks early": (self._call_back_early, 2),
            "keys expired": (self._expire_keys, 3),
            "provider down": (self._take_provider_down, 2),
            "dropped": (partial(self._spoil_replies, Fault.dropped), 4),
            "429": (partial(self._spoil_replies, lambda takes_effect: Fault.throttled(1)), 4),
            "500": (partial(self._spoil_replies, Fault.error), 4),
            "garbage": (partial(self._spoil_replies, _garbage), 4),
            "pause": (self._pause, 3),
            "rate changed": (self._change_rate, 2),
            "account limit changed": (self._change_account, 2),
            "quota changed": (self._change_quota, 2),
            "webhook fails": (self._refuse_webhooks, 2),
        }
        """Each fault, and how often it strikes in a run of 2,000 tasks."""

    async def strike(self, name, rng):
        async with self._turns[name]:  # or one pause would end another
            self._stage.note(f"{name} ...")
            if struck := await self.all[name][0](rng):
                self._evidence.faults[name] += 1
            self._stage.note(f"{name}: {struck or 'nothing left to strike'}")

    def _seconds(self, rng, least, most):
        return least if self._short else rng.uniform(least, most)

    # Processes.

    async def _kill_worker(self, rng):
        """It is killed in the middle of a direct call, which is made for the purpose."""
        while not (victim := await self._worker_in_call(spec := next(self._doomed))):
            self._stage.note(f"no worker could be killed during {spec.id}")
        worker, key = victim
        worker.kill()
        self._evidence.cuts.append(Cut(key, time.monotonic(), math.inf))
        await self._stage.add_worker()
        return f"{key} during {spec.id}"

    async def _worker_in_call(self, spec):
        """None if the call was missed, or if another fault has its worker in hand."""

        async def create():
            return [task async for task in self._client.submit_many([spec])]

        self._evidence.specs.append(spec)
        [task], workers = await insist(create), self._stage.workers
        ended = asyncio.create_task(insist(task.wait))
        while not ((key := self._stage.providers.caller(spec.id)) or ended.done()):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        ended.cancel()
        for _ in range(workers.qsize()):
            if (each := workers.get_nowait())[1] == key:
                return each
            workers.put_nowait(each)
        return None

    async def _freeze_worker(self, rng):
        worker, key = await self._stage.workers.get()
        frozen = time.monotonic()
        worker.freeze()
        # From longer than a grant lasts to longer than a submit may miss its heartbeat.
        await asyncio.sleep(seconds := self._seconds(rng, 5, 20))
        self._evidence.thaws.append((key, time.monotonic()))
        self._evidence.cuts.append(Cut(key, frozen, time.monotonic()))
        worker.thaw()
        self._stage.workers.put_nowait((worker, key))
        return f"{key} for {seconds:.0f} s"

    async def _kill_server(self, rng):
        async with self._stage.server_stays:
            await self._stage.server.kill()
            await asyncio.sleep(seconds := self._seconds(rng, 1, 10))
            await self._stage.server.start()
        return f"for {seconds:.0f} s"

    async def _kill_serve(self, rng):
        self._stage.serve.kill()
        await asyncio.sleep(seconds := self._seconds(rng, 1, 5))
        async with self._stage.server_stays:  # it does not start without one
            await self._stage.start_serve()
        return f"for {seconds:.0f} s"

    # The application.

    async def _break_hook(self, hook, rng):
        (switch := hooks.switch(self._stage.directory, hook)).touch()
        await asyncio.sleep(seconds := self._seconds(rng, 5, 12))
        switch.unlink()
        return f"for {seconds:.0f} s"

    async def _refuse_webhooks(self, rng):
        self._stage.providers.refuse_webhooks(True)
        await asyncio.sleep(seconds := self._seconds(rng, 5, 12))
        self._stage.providers.refuse_webhooks(False)
        return f"for {seconds:.0f} s"

    # Providers.

    async def _take_provider_down(self, rng):
        since = time.monotonic()
        self._stage.providers.down(provider := rng.choice(PROVIDERS))
        await asyncio.sleep(self._seconds(rng, 1, 4))
        self._stage.providers.up(provider)
        self._evidence.cuts.append(Cut(provider, since, time.monotonic()))
        return provider

    async def _spoil_replies(self, fault, rng):
        provider, times = rng.choice(PROVIDERS), 1 if self._short else rng.randint(1, 3)
        self._stage.providers.inject(provider, fault(takes_effect=rng.random() < 0.7), times)
        return f"{times} of each request at {provider}"

    async def _misbehave(self, requests, fault, share, rng):
        providers = self._stage.providers
        provider = rng.choice(_SERVING.get(requests[0], POLLED))
        providers.always(provider, requests, fault, share, seconds := self._seconds(rng, 4, 10))
        if requests == ["find"]:  # or nothing might be looked up meanwhile
            providers.always(provider, ["submit"], Fault.dropped(), 0.3, seconds / 2)
        return f"at {provider} for {seconds:.0f} s"

    async def _call_back_early(self, rng):
        provider, seconds = rng.choice(CALLING_BACK), self._seconds(rng, 4, 10)
        for _ in range(round(seconds / 0.1)):
            self._stage.providers.call_back_early(provider)
            await asyncio.sleep(0.1)
        return f"at {provider} for {seconds:.0f} s"

    async def _expire_keys(self, _rng):
        self._stage.providers.expire_keys()
        return RENEWING

    # Operators.

    async def _pause(self, rng):
        await insist(self._client.pause, provider := rng.choice(PROVIDERS), reason="chaos")
        start = time.monotonic()
        await asyncio.sleep(self._seconds(rng, 2, 6))
        self._evidence.pauses[provider].append((start, time.monotonic()))
        await insist(self._client.resume, provider)
        return provider

    async def _change_rate(self, rng):
        provider = rng.choice(PROVIDERS)

        async def set_limit(limit):
            await self._client.limit_rate(
                provider, limit and rates(self._evidence.limits, provider, limit)
            )

        return await self._change(rng, (RATE, provider), set_limit)

    async def _change_account(self, rng):
        account = rng.choice(ACCOUNTS)
        set_limit = partial(self._client.limit_account, "beta", account)
        return await self._change(rng, (ACCOUNT, f"beta/{account}"), set_limit)

    async def _change_quota(self, rng):
        tenant = rng.choice(TENANTS)

        async def settle(quota):
            """Lowering kills nothing, and a task that has its slot may take long to submit."""
            while True:
                status = await insist(self._client.status)
                if all(t.active <= quota for t in status.tenants if t.name == tenant):
                    return
                await asyncio.sleep(1)

        set_limit = partial(self._client.limit_tenant, tenant)
        return await self._change(rng, (TENANT, tenant), set_limit, settle)

    async def _change(self, rng, key, set_limit, settle=lambda _: asyncio.sleep(_GRANTS_LAPSE)):
        """Lower or raise a limit, then reset it. While it changes, the higher value applies."""
        usual, spans = LIMITS[key], self._evidence.changes[key]
        limit = rng.choice([usual // 2, usual + 2])
        if limit > usual:
            spans.append(Span(limit, time.monotonic(), math.inf))
        await insist(set_limit, limit)
        if limit < usual:
            await settle(limit)
            spans.append(Span(limit, time.monotonic(), math.inf))
        await asyncio.sleep(self._seconds(rng, 3, 8))
        end = time.monotonic()
        await insist(set_limit, None)
        if limit > usual:
            await settle(usual)
            end = time.monotonic()
        spans[-1] = spans[-1]._replace(end=end)
        return f"{key[1]} to {limit}"


def _garbage(takes_effect):
    """Its status of 201 tells it from a true answer in the provider's log."""
    fault = Fault.garbage(takes_effect=takes_effect)
    return replace(fault, reply=replace(fault.reply, status=201))
