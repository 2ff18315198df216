"""A job that has outlived its task: stop it or watch it, and only then free its slot."""

from contextlib import suppress
from functools import partial

from temporalio import workflow

from sluicegate.admission.messages import Release
from sluicegate.model.markdown import code
from sluicegate.store.job_record import Callback, JobRecord, PollReport, Tracking
from sluicegate.store.names import JOB_WORKFLOW
from sluicegate.store.shapes import JOB_MEMO, HandOver, TrackOrder
from sluicegate.workflows.calls import abandon, post, result_of, start_polling
from sluicegate.workflows.common import uninterrupted

_TIME_TO_STOP = 60.0
"""A job that is past its `job_timeout` keeps its slot for this long, to be cancelled and end."""


@workflow.defn(name=JOB_WORKFLOW)
class JobWorkflow:
    @workflow.init
    def __init__(self, order: HandOver) -> None:
        self._job = order.job
        self._cancel = order.cancel
        self._dismissed = False
        self._callbacks: list[Callback] = []

    @workflow.run
    async def run(self, order: HandOver) -> JobRecord:
        await uninterrupted(self._hold())
        return self._job

    @workflow.signal
    def learn(self, order: HandOver) -> None:
        """A submit's answer has come late, or somebody has resolved the task."""
        if self._job.unknown:
            hold = min(self._job.unknown_hold, order.job.unknown_hold)
            self._job = order.job.model_copy(update={"unknown_hold": hold})
            self._cancel = order.cancel

    @workflow.signal(description="Free the slot now: there is no job, or its task has it again.")
    def dismiss(self) -> None:
        self._dismissed = True

    @workflow.signal
    def callback(self, callback: Callback) -> None:
        if callback.mark == self._job.call.mark:
            self._callbacks.append(callback)

    async def _hold(self) -> None:
        if self._job.unknown:
            self._show("The submit may have created a job. `sluicegate resolve` settles that.")
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: not self._job.unknown or self._dismissed or not self._job.unknown_hold,
                    timeout=max(self._job.unknown_hold, 0.001),
                    timeout_summary="Hold the slot of a job that may exist",
                )
        if self._job.tracking and not (self._job.ending or self._dismissed):
            await self._watch(self._job.tracking)
        job = self._job
        await post(job.call.provider, [Release(job.grant, tenant=False, used=job.used)])
        self._show("The slot is free.")

    async def _watch(self, tracking: Tracking) -> None:
        job = self._job
        self._show(f"Waiting for job {code(tracking.job_id)} to end.")
        if self._cancel:
            tracking = tracking.model_copy(update={"cancel": "wanted", "next_poll": 0})
        soonest = workflow.time() + min(job.job_timeout, _TIME_TO_STOP)
        deadline = max(tracking.submitted + job.job_timeout, soonest)
        order = partial(TrackOrder, call=job.call, grant=job.grant, deadline=deadline)
        while True:
            if self._callbacks:
                tracking, self._callbacks = tracking.after(self._callbacks, workflow.time()), []
            polling = start_polling(order(tracking=tracking, report_news=False))
            await self._wait_for_news(polling)
            if polling.done() or self._dismissed:
                break
            abandon(polling)
        if polling.done() and isinstance(report := result_of(polling), PollReport):
            job.tracking, job.ending = report.tracking, report.ending

    async def _wait_for_news(self, polling: workflow.ActivityHandle[PollReport]) -> None:
        await workflow.wait_condition(
            lambda: polling.done() or self._dismissed or bool(self._callbacks)
        )

    def _show(self, details: str) -> None:
        workflow.set_current_details(details)
        workflow.upsert_memo({JOB_MEMO: self._job.for_memo()})
