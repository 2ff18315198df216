"""What the runs of admission and the ledger have in common."""

import asyncio
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import NoReturn

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from sluicegate.activities.journal import JournalActivities
from sluicegate.admission.limits import differ
from sluicegate.admission.spending import RECOUNT, RECOUNTED, Recount, Recounted
from sluicegate.model.markdown import code
from sluicegate.store.singletons import FILES_MEMO, FilesInForce
from sluicegate.store.updates import RUN_ENDED
from sluicegate.workflows.common import UNTIL_DONE
from sluicegate.workflows.copier import Copier

PURPOSE_MEMO = "sluicegate.summary"
"""Temporal drops a static summary at continue-as-new, so a memo and the details repeat it."""
LEDGER_SUMMARY = "Keeps each tenant within its quota, across all providers"


def admission_summary(provider: str) -> str:
    return f"Admits tasks to provider {code(provider)}, within its limits"


class SingletonRun:
    def __init__(self, pack_controls: Callable[[], bytes]) -> None:
        self.end_run = False
        self._ended = False
        self._news = False
        self._recount: Recount | None = None
        self._files: FilesInForce | None = None
        self._copier = Copier(pack_controls)
        self.controls_changed = True

    def refuse_if_ended(self) -> None:
        """For a validator. The SDK has been seen to hand a run an update after it continued as new.

        Temporal would refuse that workflow task, and nothing would move until it timed out.
        """
        if self._ended:
            raise ApplicationError("this run has continued as new; ask the next", type=RUN_ENDED)

    def continue_as_new(self, state: bytes) -> NoReturn:
        self._ended = True
        workflow.continue_as_new(state, memo=workflow.memo())

    def recount(self, order: Recount | None, done: Callable[[Recounted], None]) -> bool:
        """Have a recount carried out, unless this run has set it off already. True if it does."""

        async def carry_out(packed: bytes) -> None:
            result = await workflow.execute_activity_method(
                JournalActivities.recount,
                packed,
                summary="Count budgets from the journal",
                start_to_close_timeout=timedelta(minutes=5),
                heartbeat_timeout=timedelta(seconds=10),
                retry_policy=UNTIL_DONE["retry_policy"],
            )
            done(RECOUNTED.unpack(result))
            self.wake()

        if order is None or order is self._recount:
            return False
        self._recount = order
        asyncio.create_task(carry_out(RECOUNT.pack(order)))  # noqa: RUF006 (the SDK keeps it)
        return True

    def wake(self) -> None:
        self._news = True

    async def wait(self) -> None:
        await workflow.wait_condition(lambda: self._news or _was_reset())

    def begin_pass(self, files: Mapping[str, object]) -> None:
        """Copy changed controls, and show whose files are in force where no query is needed."""
        self._news = False
        if self.controls_changed:
            self.controls_changed = False
            self._copier.changed()
        shown = FilesInForce(digests=sorted(files), differ=differ(files))
        if shown != self._files:
            self._files = shown
            workflow.upsert_memo({FILES_MEMO: shown})


def fail_if_reset() -> None:
    """A run that was reset has forgotten slots that are in use, so it must decide nothing."""
    if _was_reset():
        raise ApplicationError("this workflow was reset; a worker rebuilds it", non_retryable=True)


def _was_reset() -> bool:
    # The part of the history that the reset kept has to replay as it first ran.
    return _original_run_id() != workflow.info().run_id and not workflow.unsafe.is_replaying()


def _original_run_id() -> str:
    return workflow.info().original_execution_run_id or workflow.info().run_id
