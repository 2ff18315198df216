"""Getting a submit's progress, and then its answer, into Temporal."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from functools import partial

from temporalio import activity
from temporalio.client import AsyncActivityCancelledError, AsyncActivityHandle
from temporalio.converter import ActivitySerializationContext
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode

from sluicegate.store.deployment import Deployment
from sluicegate.store.job_record import Checkpoint, Ending, SubmitReport, job_is_unwanted
from sluicegate.store.missing import describe, unless_missing
from sluicegate.store.retries import persistently
from sluicegate.store.shapes import HandOver, SubmitOrder
from sluicegate.store.slots import hand_over
from sluicegate.store.tasks import read_life

RPC_TIMEOUT = timedelta(seconds=10)
_SIGN_OF_LIFE = 4.0


async def _save_heartbeat(deployment: Deployment, details: object) -> bool:
    """Heartbeat, and wait for the reply. False if Temporal has not certainly taken it."""
    with suppress(RPCError, AsyncActivityCancelledError):
        await _this_activity(deployment).heartbeat(details, rpc_timeout=RPC_TIMEOUT)
        return True
    return False


def _this_activity(deployment: Deployment) -> AsyncActivityHandle:
    """With the context in which a codec will be asked to decode what is sent through it."""
    info = activity.info()
    context = ActivitySerializationContext(
        namespace=info.namespace,
        workflow_id=info.workflow_id,
        workflow_type=info.workflow_type,
        activity_id=info.activity_id,
        activity_type=info.activity_type,
        activity_task_queue=info.task_queue,
        is_local=info.is_local,
    )
    handle = deployment.temporal.get_async_activity_handle(task_token=info.task_token)
    return handle.with_context(context)


async def is_unwanted(deployment: Deployment, details: object) -> bool:
    """Heartbeat now, and say whether the activity has been cancelled or its workflow has closed."""
    try:
        await _this_activity(deployment).heartbeat(details, rpc_timeout=RPC_TIMEOUT)
    except AsyncActivityCancelledError:
        return True
    except RPCError as error:
        return error.status == RPCStatusCode.NOT_FOUND
    return False


async def retry_in(
    deployment: Deployment, seconds: float, details: object, message: str, kind: str
) -> bool:
    """End this attempt, and leave `details` to the next. False if Temporal has not taken that.

    The SDK would need a heartbeat for the details. That is billed, and if its reply cancels an
    activity that has just ended, the SDK warns.
    """
    error = ApplicationError(
        message,
        type=kind,
        next_retry_delay=timedelta(seconds=max(seconds, 0.01)),
        category=ApplicationErrorCategory.BENIGN,
    )
    with suppress(RPCError):
        this = _this_activity(deployment)
        await this.fail(error, last_heartbeat_details=[details], rpc_timeout=RPC_TIMEOUT)
        return True
    return False


class Checkpoints:
    def __init__(self, deployment: Deployment, order: SubmitOrder) -> None:
        self._deployment = deployment
        self._order = order
        self._task = deployment.task(order.job.call.task_id, activity.info().workflow_run_id)
        self.ending: Ending | None = None
        """How a bundle ends if it is cut off. Its first checkpoint has this."""
        self._latest: Checkpoint | None = None
        self._beat_without = False

    @property
    def is_sending(self) -> bool:
        return self._latest is not None

    def heartbeat_details(self) -> tuple[Checkpoint, ...]:
        self._beat_without |= self._latest is None
        return (self._latest,) if self._latest else ()

    async def save(self, checkpoint: Checkpoint) -> bool:
        """If this is False for the first checkpoint, nothing may be sent."""
        checkpoint.ending = self.ending
        first, self._latest = self._latest is None, checkpoint
        if first and self._beat_without:  # that heartbeat may yet arrive, and erase this one
            try:
                await self._task.signal("sending", self._order.grant.id, rpc_timeout=RPC_TIMEOUT)
            except RPCError:
                return False
        return await _save_heartbeat(self._deployment, checkpoint)

    def keep(self, ending: Ending) -> None:
        """Save a bundle's answers. The SDK keeps heartbeats in order, so none undoes another."""
        self.ending = ending
        if self._latest:
            self._latest = self._latest.model_copy(update={"ending": ending})
            activity.heartbeat(self._latest)

    async def tell_when_slow(self) -> None:
        """Have the task publish that it is submitting. Cancel this once the submit is over."""
        await asyncio.sleep(self._deployment.timings.slow_submit)
        with suppress(RPCError):
            await self._task.signal("slow", rpc_timeout=RPC_TIMEOUT)

    async def show_life(self) -> None:
        """Keep telling the task that its request is out. Cancel this once the submit is over.

        It is for a submit whose activity may have timed out, so that heartbeats reach nobody.
        """
        while True:
            await asyncio.sleep(_SIGN_OF_LIFE)
            if self._latest:
                with suppress(RPCError):
                    await self._task.signal(
                        "sending", self._order.grant.id, rpc_timeout=RPC_TIMEOUT
                    )

    async def deliver(self, report: SubmitReport) -> None:
        """Give the report to whoever owns the job by now, however long Temporal is away.

        The SDK would give up after some seconds, and a paid job's id would be lost.
        """
        await persistently("record the answer to a submit", partial(self._deliver, report))

    async def _deliver(self, report: SubmitReport) -> None:
        deployment, job = self._deployment, self._order.job
        with unless_missing():
            return await _this_activity(deployment).complete(report)
        with unless_missing():  # the activity has timed out, and the task waits a while for this
            return await self._task.signal("report", report)
        run = await describe(deployment.task(job.call.task_id))
        cancel = run is None or job_is_unwanted((await read_life(deployment, run)).status)
        return await hand_over(deployment, HandOver(job=job.after_end(report), cancel=cancel))
