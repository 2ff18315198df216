"""Giving events to their receivers: `on_final`, webhooks and the exporter of traces."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.client import WorkflowExecutionStatus
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from sluicegate.activities.batches import Batches
from sluicegate.activities.calls import Calls
from sluicegate.activities.spans import export_spans, trace_of
from sluicegate.activities.webhooks import WebhookFailed, load_webhooks, task_ended
from sluicegate.handlers.contract import describe_error
from sluicegate.handlers.loading import load_function
from sluicegate.handlers.renewal import call_hook, needs_more_than
from sluicegate.model.records import Record
from sluicegate.store import traces
from sluicegate.store.events import (
    ON_FINAL,
    TRACES,
    WEBHOOK,
    Ended,
    Event,
    start_batch,
    start_event,
)
from sluicegate.store.missing import unless_missing
from sluicegate.store.names import ANNOUNCE_ACTIVITY, RECEIVERS_ACTIVITY
from sluicegate.store.outcomes import ended_by_reset
from sluicegate.store.tasks import read_record, read_success

_GATHER = 1.0
"""How long a task may stay open so that others can share its batch. A lone one does not wait."""
_FULL = 16
"""A batch this large leaves at once, since each task in it holds a workflow task slot."""
_CALLS_AT_ONCE = 1000
"""Of `on_final`."""
_THREADS = ThreadPoolExecutor(32, "sluicegate-on-final")
"""Apart from those of other hooks, which submits wait for."""
LONGEST_CALL = timedelta(minutes=10)
"""A call of `on_final` that has not returned by then is made again."""


class Events:
    def __init__(self, calls: Calls, context_for: Callable[[Callable[..., Any]], object]) -> None:
        """`context_for` gives the second argument for an `on_final` that takes one."""
        self._calls = calls
        self._deployment = deployment = calls.deployment
        config = calls.catalog.config
        self._function = function = load_function(config.on_final, "on_final", config)
        self._context = [context_for(function)] if function and needs_more_than(function, 1) else []
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._webhooks = load_webhooks(config)
        self._batches = Batches[Ended, str](lambda _, runs: start_batch(deployment, runs), _GATHER)

    @property
    def receivers(self) -> list[str]:
        """Those that this worker tells of a task's end."""
        hooks = [name for name, each in self._webhooks.items() if "task.ended" in each.events]
        return [ON_FINAL] * bool(self._function) + hooks + [TRACES] * bool(traces.tracer())

    @activity.defn(name=RECEIVERS_ACTIVITY)
    async def list_receivers(self) -> list[str]:
        return self.receivers

    @activity.defn(name=ANNOUNCE_ACTIVITY)
    async def announce(self, receivers: list[str]) -> str:
        """Returns the id of a workflow that waits for the calling run to close."""
        info = activity.info()
        task_id = self._deployment.names.task_id(info.workflow_id or "")
        everyone = tuple(dict.fromkeys([*receivers, *self.receivers]))
        run = Ended(task_id, info.workflow_run_id or "", everyone)
        has_room = self._batches.gathered("") + 1 < _FULL
        return await asyncio.shield(self._batches.add("", [run], can_wait=has_room))

    @activity.defn(name="sluicegate.tell_each")
    async def tell_each(self, runs: list[Ended]) -> None:
        """Try each receiver once. An event that fails gets a workflow of its own."""
        with self._calls.running():
            telling = asyncio.gather(*map(self._tell, runs), return_exceptions=True)
            watches = [self._note_if_slow(telling)] if self._function else []
            await asyncio.gather(telling, *watches)
            for outcome in telling.result():
                if isinstance(outcome, BaseException):
                    raise outcome

    @activity.defn(name="sluicegate.deliver")
    async def deliver(self, event: Event) -> None:
        with self._calls.running():
            if event.receiver != ON_FINAL:
                await self._deliver(event)
            elif record := await self._read(event.task_id or "", event.id):
                await self._deliver(event, record)

    async def close(self) -> None:
        await self._batches.close(0)
        for webhook in self._webhooks.values():
            await webhook.http.aclose()

    async def _tell(self, ended: Ended) -> None:
        task_id, run_id, receivers = ended
        if (record := await self._read(task_id, run_id)) is None:
            return
        # Any call of a lost attempt may have hung or ended the worker, so none is repeated here.
        is_first = activity.info().attempt == 1
        if TRACES in receivers and is_first:
            await export_spans(self._deployment, self._deployment.task(task_id, run_id), record)
        body = task_ended(record) if any(each.startswith(WEBHOOK) for each in receivers) else ""

        async def once(receiver: str) -> None:
            event = Event(receiver=receiver, id=run_id, task_id=task_id)
            event.body = "" if receiver == ON_FINAL else body
            if is_first:
                with suppress(ApplicationError, TimeoutError):
                    async with asyncio.timeout(LONGEST_CALL.total_seconds()):
                        return await self._deliver(event, record)
            return await start_event(self._deployment, event)

        await asyncio.gather(*(once(each) for each in receivers if each != TRACES))

    async def _note_if_slow(self, telling: asyncio.Future[Any]) -> None:
        """Only an open event shows as needing attention, so one for no task stands in meanwhile."""
        deployment, info = self._deployment, activity.info()
        event = Event(receiver=ON_FINAL, id=f"{info.workflow_run_id}-slow")
        await asyncio.wait([telling], timeout=deployment.timings.slow_on_final)
        with suppress(RPCError):
            if is_slow := not telling.done():
                await start_event(deployment, event, start_delay=LONGEST_CALL)
                await asyncio.wait([telling])
            if is_slow or info.attempt > 1:  # A worker that has died may have left one.
                id = event.workflow_id(deployment.names)
                await deployment.temporal.get_workflow_handle(id).terminate(reason="caught up")

    async def _deliver(self, event: Event, record: Record | None = None) -> None:
        try:
            if webhook := self._webhooks.get(event.receiver):
                await webhook.send(event.id, event.body)
            elif record and event.receiver == ON_FINAL and self._function:
                # The tasks that it submits belong to this task's trace, and to no other's.
                run = self._deployment.task(record.id, event.id)
                with traces.within(await trace_of(self._deployment, run)):
                    async with self._turns:
                        await call_hook(self._function, record, *self._context, threads=_THREADS)
            else:
                raise WebhookFailed("this worker's file does not have it")
        except Exception as error:
            message = self._calls.text(describe_error(error))
            self._calls.warn(event.task_id or "-", event.receiver, message)
            # The SDK would log any other kind of failure again, message and all.
            raise ApplicationError(message, category=ApplicationErrorCategory.BENIGN) from None

    async def _read(self, task_id: str, run_id: str) -> Record | None:
        """None if the run has been deleted, or another follows it and tells of its own end."""
        handle = self._deployment.task(task_id, run_id)
        with unless_missing():
            if record := await read_success(self._deployment, handle):
                return record
            run = await handle.describe()
            was_reset = run.raw_description.workflow_extended_info.reset_run_id or (
                run.status == WorkflowExecutionStatus.TERMINATED and await ended_by_reset(handle)
            )
            if not (was_reset or run.status == WorkflowExecutionStatus.CONTINUED_AS_NEW):
                return await read_record(self._deployment, run)
        return None
