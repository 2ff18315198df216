"""The faults. Each returns what it struck, or None if it found nothing to strike."""

import asyncio
import math
import time
from collections import defaultdict
from functools import partial

from sluicegate import Status
from sluicegate.admission.provider import LONGEST_TERM
from sluicegate.store.deployment import unless_missing
from sluicegate.store.names import JOB_WORKFLOW
from sluicegate.testing import Fault
from tests.chaos.judge import Span
from tests.chaos.plan import ACCOUNT, ACCOUNTS, LIMITS, RATE, RATES, TENANT, TENANTS
from tests.chaos.stage import insist

_PROVIDERS = list(RATES)
_GRANTS_LAPSE = LONGEST_TERM + 1
"""After a change, until the grants made before it have lapsed and left the rate's window."""


class Faults:
    def __init__(self, stage, short):
        self._stage = stage
        self._client = stage.client
        self._evidence = stage.evidence
        self._short = short
        self._turns = defaultdict(asyncio.Lock)
        self.all = {
            "worker killed": (self._kill_worker, 2),
            "worker frozen": (self._freeze_worker, 2),
            "server killed": (self._kill_server, 1),
            "tasks terminated": (partial(self._stop_tasks, self._terminate_task), 4),
            "admission terminated": (self._terminate_admission, 3),
            "ledger terminated": (self._terminate_ledger, 2),
            "job workflow terminated": (self._terminate_job, 3),
            "provider down": (self._take_provider_down, 2),
            "dropped": (partial(self._spoil_replies, Fault.dropped), 4),
            "429": (partial(self._spoil_replies, lambda takes_effect: Fault.throttled(1)), 4),
            "500": (partial(self._spoil_replies, Fault.error), 4),
            "garbage": (partial(self._spoil_replies, Fault.garbage), 4),
            "pause": (self._pause, 3),
            "tasks cancelled": (partial(self._stop_tasks, self._client.cancel), 6),
            "rate changed": (self._change_rate, 2),
            "account limit changed": (self._change_account, 2),
            "quota changed": (self._change_quota, 2),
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
        worker, key = await self._stage.workers.get()
        worker.kill()
        await self._stage.add_worker()
        return key

    async def _freeze_worker(self, rng):
        worker, key = await self._stage.workers.get()
        worker.freeze()
        # From longer than a grant lasts to longer than a submit may miss its heartbeat.
        await asyncio.sleep(seconds := self._seconds(rng, 5, 20))
        self._evidence.thaws.append((key, time.monotonic()))
        worker.thaw()
        self._stage.workers.put_nowait((worker, key))
        return f"{key} for {seconds:.0f} s"

    async def _kill_server(self, rng):
        async with self._stage.server_stays:
            await self._stage.server.kill()
            await asyncio.sleep(seconds := self._seconds(rng, 1, 10))
            await self._stage.server.start()
        return f"for {seconds:.0f} s"

    # Workflows.

    async def _stop_tasks(self, stop, rng):
        """Stop a task in each status, and the one whose job has longest to run."""

        async def listed(status):
            return [task.id async for task in self._client.list(status=status, limit=20)]

        async def strike(ids):
            for id in ids:
                self._evidence.stopped.add(id)
                await insist(stop, id)
            return ids

        struck = await strike(self._stage.providers.running(rng.choice(_PROVIDERS))[:1])
        for status in (status for status in Status if not status.final):
            ids = await insist(listed, status)
            struck += await strike(ids and [rng.choice(ids)])
        return " ".join(struck)

    async def _terminate_task(self, id):
        return await _terminate(self._client.deployment.task(id))

    async def _terminate_admission(self, rng):
        return await self._terminate_when_running(
            self._client.deployment.admission(rng.choice(_PROVIDERS))
        )

    async def _terminate_ledger(self, rng):
        return await self._terminate_when_running(self._client.deployment.ledger)

    async def _terminate_when_running(self, handle):
        while not await insist(_terminate, handle):  # noqa: ASYNC110 (it is being brought back)
            await asyncio.sleep(0.5)
        return handle.id

    async def _terminate_job(self, rng):
        temporal = self._client.temporal

        async def terminate_one():
            query = f"WorkflowType = '{JOB_WORKFLOW}' AND ExecutionStatus = 'Running'"
            async for run in temporal.list_workflows(query):
                if await _terminate(temporal.get_workflow_handle(run.id)):
                    return run.id
            return None

        while not (struck := await insist(terminate_one)) and not self._stage.all_ended.is_set():
            # Beta cannot cancel, so this job outlives its task and gets a job workflow.
            for id in self._stage.providers.running("beta")[:1]:
                self._evidence.stopped.add(id)
                await insist(self._client.cancel, id)
            await asyncio.sleep(0.5)
        return struck

    # Providers.

    async def _take_provider_down(self, rng):
        self._stage.providers.down(provider := rng.choice(_PROVIDERS))
        await asyncio.sleep(self._seconds(rng, 1, 4))
        self._stage.providers.up(provider)
        return provider

    async def _spoil_replies(self, fault, rng):
        provider, times = rng.choice(_PROVIDERS), 1 if self._short else rng.randint(1, 3)
        self._stage.providers.inject(provider, fault(takes_effect=rng.random() < 0.7), times)
        return f"{times} of each request at {provider}"

    # Operators.

    async def _pause(self, rng):
        await insist(self._client.pause, provider := rng.choice(_PROVIDERS), reason="chaos")
        start = time.monotonic()
        await asyncio.sleep(self._seconds(rng, 2, 6))
        self._evidence.pauses[provider].append((start, time.monotonic()))
        await insist(self._client.resume, provider)
        return provider

    async def _change_rate(self, rng):
        provider = rng.choice(_PROVIDERS)

        async def set_limit(limit):
            await self._client.limit_rate(provider, limit and f"{limit}/s")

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


async def _terminate(handle):
    """False if the workflow had closed."""
    with unless_missing():
        await handle.terminate(reason="chaos")
        return True
    return False
