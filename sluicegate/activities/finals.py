"""Giving final records to the application's `on_final` function."""

import asyncio
from contextlib import suppress

from temporalio import activity
from temporalio.client import (
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
    WorkflowHistoryEventFilterType,
)
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from sluicegate.activities.batches import Batches
from sluicegate.activities.calls import Calls
from sluicegate.handlers.contract import describe_error
from sluicegate.handlers.loading import load_function
from sluicegate.handlers.renewal import call_hook
from sluicegate.store.finals import Ended, start_alone, start_batch
from sluicegate.store.missing import describe
from sluicegate.store.names import ANNOUNCE_ACTIVITY, IS_SET_ACTIVITY
from sluicegate.store.tasks import read_record

_GATHER = 0.5
"""How long a task may stay open so that others can share its batch. A lone one does not wait."""
_FULL = 10
"""A batch this large leaves at once, since each task in it holds a workflow task slot."""
_CLOSE_PATIENCE = 10.0


class Finals:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._deployment = deployment = calls.deployment
        config = calls.catalog.config
        self._function = load_function(config.on_final, "on_final", config)
        self._batches = Batches[Ended, str](lambda _, runs: start_batch(deployment, runs), _GATHER)

    @activity.defn(name=ANNOUNCE_ACTIVITY)
    async def announce(self) -> str:
        """Returns the id of a workflow that waits for the calling run to close."""
        info = activity.info()
        task_id = self._deployment.names.task_id(info.workflow_id or "")
        run = Ended(task_id, info.workflow_run_id or "")
        has_room = self._batches.gathered("") + 1 < _FULL
        return await asyncio.shield(self._batches.add("", [run], can_wait=has_room))

    @activity.defn(name=IS_SET_ACTIVITY)
    async def is_set(self) -> bool:
        return self._function is not None

    @activity.defn(name="sluicegate.on_final")
    async def call(self, task_id: str, run_id: str) -> None:
        with self._calls.running():
            await self._call(Ended(task_id, run_id))

    @activity.defn(name="sluicegate.on_final_batch")
    async def call_each(self, runs: list[Ended]) -> None:
        """A call that fails gets a workflow of its own, so that it makes no other happen again.

        After a lost attempt they all do, since any of them may have hung or ended the worker.
        """

        async def once(run: Ended) -> None:
            if activity.info().attempt == 1:
                with suppress(Exception):
                    await self._call(run)
                    return
            await start_alone(self._deployment, run)

        with self._calls.running():
            await asyncio.gather(*map(once, runs))

    async def close(self) -> None:
        await self._batches.close(0)

    async def _call(self, ended: Ended) -> None:
        run = await self._once_closed(ended)
        if run is None or run.status == WorkflowExecutionStatus.CONTINUED_AS_NEW:
            return
        if run.raw_description.workflow_extended_info.reset_run_id:
            return  # the run that follows tells of its own end
        if self._function is None or run.close_time is None:
            raise ApplicationError("waiting for the task's end, and for a worker with on_final")
        record = await read_record(self._deployment, run)
        try:
            await call_hook(self._function, record)
        except Exception as error:
            message = self._calls.text(describe_error(error))
            self._calls.warn(ended.task_id, "on_final", message)
            # The SDK would log any other kind of failure again, message and all.
            raise ApplicationError(message, category=ApplicationErrorCategory.BENIGN) from None

    async def _once_closed(self, ended: Ended) -> WorkflowExecutionDescription | None:
        """The run, after a short wait if it is still open. None if it has been deleted."""
        handle = self._deployment.task(*ended)
        if (run := await describe(handle)) is None or run.close_time:
            return run
        only = WorkflowHistoryEventFilterType.CLOSE_EVENT
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_PATIENCE):
                await anext(
                    handle.fetch_history_events(wait_new_event=True, event_filter_type=only)
                )
        return await describe(handle)
