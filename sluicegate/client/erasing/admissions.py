"""Finding the runs of admission that may quote a task.

Admission hears why a submit or a poll failed, in the provider's words, and passes those on from
run to run while they explain a stop. The ledger hears only of tenants and amounts.
"""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from temporalio.client import WorkflowExecution

from sluicegate.admission.quotes import has_quotes
from sluicegate.admission.state import STATE
from sluicegate.client.connection import WORKER_TIMEOUT, NoWorker, needing_a_worker
from sluicegate.client.erasing.footprints import Footprint
from sluicegate.client.runs import Run, pauses, search
from sluicegate.store.deployment import Deployment
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.queries import open_since, with_id

_LATE_MESSAGES = 60.0
"""How long after a task's end its workers' messages may still reach admission."""


@dataclass(frozen=True)
class _Heard:
    inherited: bool
    """The run began with messages from the one before."""
    grants: frozenset[str]
    """Those about which it heard a message."""


class Admissions:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._closed: dict[str, _Heard | None] = {}
        """What each closed run heard, so that many tasks cost one reading of it."""

    async def quoting(self, tasks: list[Footprint]) -> list[Run]:
        """The runs to delete, newest first. By the time of return they have all closed."""
        runs: list[Run] = []
        for provider in sorted({provider for task in tasks for provider in task.providers}):
            runs += await self._of_provider(provider, [t for t in tasks if provider in t.providers])
        return runs[::-1]

    async def _of_provider(self, provider: str, tasks: list[Footprint]) -> list[Run]:
        grants = {grant for task in tasks for grant in task.grants}
        found: list[Run] = []
        seen: set[str] = set()
        passed_on = False
        since = min(task.active[0] for task in tasks)
        while runs := [r for r in await self._runs(provider, since) if r.run_id not in seen]:
            for run in runs:
                seen.add(run.run_id)
                if not (passed_on or any(_overlaps(run, task) for task in tasks)):
                    continue
                if (heard := await self._heard(run)) is None:  # another erase has deleted it
                    passed_on = True
                    continue
                passed_on = (passed_on and heard.inherited) or not grants.isdisjoint(heard.grants)
                if passed_on:
                    found.append(Run(run.id, run.run_id))
                    await self._end(run)
            if not passed_on:
                break
        if passed_on:  # its last run was terminated, and a worker has yet to start the next from it
            raise NoWorker
        return found

    async def _runs(self, provider: str, since: float) -> list[WorkflowExecution]:
        """Those that were open at this time or began later, up to the present one."""
        admission = self._deployment.admission(provider)
        present = await describe(admission)
        query = f"{with_id(admission.id)} AND {open_since(since)}"
        async for _ in pauses("list the runs of the providers' lines"):
            runs = [run for run in await search(self._deployment, query) if run.id == admission.id]
            if not present or present.close_time or present.run_id in {r.run_id for r in runs}:
                break
        return runs

    async def _heard(self, run: WorkflowExecution) -> _Heard | None:
        if run.run_id in self._closed:
            return self._closed[run.run_id]
        handle, heard, grants = self._deployment.handle(run), None, set[str]()
        with unless_missing():
            [state] = await self._deployment.input(handle)
            other_format = run.task_queue != self._deployment.names.admission_queue
            inherited = other_format or has_quotes(STATE.unpack(state))
            async for event in handle.fetch_history_events():
                if sent := event.workflow_execution_signaled_event_attributes.input.payloads:
                    grants.update(_with_messages(await self._deployment.decode(handle, sent)))
            heard = _Heard(inherited, frozenset(grants))
        if run.close_time:
            self._closed[run.run_id] = heard
        return heard

    async def _end(self, run: WorkflowExecution) -> None:
        """Have an open run continue as new without any message, which takes a worker."""
        handle = self._deployment.handle(run)
        if run.close_time:
            return
        with unless_missing():
            await handle.signal("forget")
        async with needing_a_worker(self._deployment, 2 * WORKER_TIMEOUT):
            while (now := await describe(handle)) and now.close_time is None:  # noqa: ASYNC110
                await asyncio.sleep(0.1)


def _overlaps(run: WorkflowExecution, task: Footprint) -> bool:
    began, ended = task.active
    closed_before = run.close_time is not None and run.close_time.timestamp() < began
    return not closed_before and run.start_time.timestamp() <= ended + _LATE_MESSAGES


def _with_messages(arguments: list[Any]) -> Iterator[str]:
    """The grants of those in a signal's batch that give a reason. Anyone may send a signal."""
    for message in arguments[0] if isinstance(arguments[0], list) else ():
        if isinstance(message, dict) and message.get("reason"):
            yield str(message.get("grant"))
