"""Finding the tasks that were terminated, which ran no code to tell anybody of their end."""

import time
from contextlib import suppress

from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.exceptions import WorkflowAlreadyStartedError

from sluicegate.recovery.listing import list_pages
from sluicegate.store.deployment import Deployment
from sluicegate.store.events import settle_end
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.queries import all_tasks, at
from sluicegate.store.retries import warning_on_failure

_MEMO = "sluicegate.until"


class Terminated:
    """A bookmark says up to when all have been found, so that no worker begins from the start.

    It is a closed page. Once retention has removed it, the runs before it are gone as well.
    """

    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._bookmark = deployment.page("terminated")
        self._since: float | None = None
        self._found: set[str] = set()

    async def round(self) -> int:
        """Returns how many pages of a list it took."""
        if self._since is None:
            bookmark = await describe(self._bookmark)
            self._since = await bookmark.memo_value(_MEMO) if bookmark else 0.0
        query = (
            f"{all_tasks(self._deployment.names)} AND "
            "(ExecutionStatus = 'Terminated' OR ExecutionStatus = 'TimedOut') AND "
            f"CloseTime > {at(self._since)}"
        )
        pages = [page async for page in list_pages(self._deployment, query)]
        runs = {run.execution.run_id: run for page in pages for run in page}
        self._found &= runs.keys()
        for id in runs.keys() - self._found:
            with warning_on_failure("tell of a terminated task"):
                await self._report(runs[id])
                self._found.add(id)
        ends = (run.close_time.ToSeconds() + 1 for run in runs.values())
        old = [at for at in ends if at < time.time() - self._deployment.timings.index_lag]
        if old and self._found == runs.keys():
            await self._move_bookmark(max(old))
        return len(pages)

    async def _report(self, listed: WorkflowExecutionInfo) -> None:
        deployment, id = self._deployment, listed.execution
        handle = deployment.temporal.get_workflow_handle
        if not await describe(handle(deployment.names.ends(id.run_id))):
            with unless_missing():
                run = await handle(id.workflow_id, run_id=id.run_id).describe()
                if not run.raw_description.workflow_extended_info.reset_run_id:
                    await settle_end(deployment, run)

    async def _move_bookmark(self, until: float) -> None:
        with suppress(WorkflowAlreadyStartedError):  # by another worker, this very moment
            summary = "Records up to when receivers have been told of terminated tasks"
            await self._deployment.start_page(self._bookmark.id, summary, memo={_MEMO: until})
        self._since = until
