"""A job that has outlived its task: stop it or watch it, and only then free its slot."""

from temporalio import workflow

from sluicegate.admission.messages import Release
from sluicegate.model.markdown import code
from sluicegate.store.names import JOB_WORKFLOW
from sluicegate.store.shapes import JOB_MEMO, HandOver, JobRecord, Tracking, TrackOrder
from sluicegate.workflows.common import post, start_tracking, uninterrupted, wait_until


@workflow.defn(name=JOB_WORKFLOW)
class JobWorkflow:
    @workflow.init
    def __init__(self, order: HandOver) -> None:
        self._custody = order.custody
        self._cancel = order.cancel
        self._dismissed = False

    @workflow.run
    async def run(self, order: HandOver) -> JobRecord:
        await uninterrupted(self._hold())
        return self._custody

    @workflow.signal
    def learn(self, order: HandOver) -> None:
        """A submit's answer has come late."""
        if not self._known():
            hold = min(self._custody.unknown_hold, order.custody.unknown_hold)
            self._custody = order.custody.model_copy(update={"unknown_hold": hold})

    @workflow.signal(description="Free the slot now: there is no job, or its task has it again.")
    def dismiss(self) -> None:
        self._dismissed = True

    def _known(self) -> bool:
        return bool(self._custody.tracking or self._custody.ending)

    async def _hold(self) -> None:
        if not self._known():
            self._show("The submit may have created a job. `sluicegate resolve` settles that.")
            await wait_until(
                lambda: self._known() or self._dismissed or not self._custody.unknown_hold,
                workflow.time() + self._custody.unknown_hold,
                "Hold the slot of a job that may exist",
            )
        if self._custody.tracking and not (self._custody.ending or self._dismissed):
            await self._watch(self._custody.tracking)
        await post(self._custody.call.provider, [Release(self._custody.grant, tenant=False)])
        self._show("The slot is free.")

    async def _watch(self, tracking: Tracking) -> None:
        custody = self._custody
        self._show(f"Waiting for job {code(tracking.job_id)} to end.")
        if self._cancel:
            tracking = tracking.model_copy(update={"cancel": "wanted", "next_poll": 0})
        deadline = tracking.submitted + custody.job_timeout
        order = TrackOrder(
            call=custody.call,
            grant=custody.grant,
            tracking=tracking,
            deadline=deadline,
            report_news=False,
        )
        polling = start_tracking(order)
        await workflow.wait_condition(lambda: polling.done() or self._dismissed)
        if polling.done():
            custody.tracking, custody.ending = polling.result().tracking, polling.result().ending

    def _show(self, details: str) -> None:
        workflow.set_current_details(details)
        workflow.upsert_memo({JOB_MEMO: self._custody.for_memo()})
