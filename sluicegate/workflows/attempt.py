"""One use of a grant: the submit activity, and what it means when that does not report."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError, TimeoutError, TimeoutType

from sluicegate.activities.submit import PREPARE_TIMEOUT, Submits
from sluicegate.admission.messages import Outcome, Settle, Withdraw
from sluicegate.store.shapes import Report, SubmitOrder
from sluicegate.workflows.common import names
from sluicegate.workflows.seat import Seat

_LATE_REPORT_GRACE = 10


@dataclass
class SubmitSignals:
    """What submits have told their task directly, by grant."""

    sending: set[str] = field(default_factory=set)
    """From one so slow to start that its heartbeats cannot say so."""
    reports: dict[str, Report] = field(default_factory=dict)
    """From one that outlived its activity."""


async def attempt(
    order: SubmitOrder, seat: Seat, signals: SubmitSignals, give_up: Callable[[], object]
) -> Report:
    submitting = workflow.start_activity_method(
        Submits.submit,
        order,
        task_queue=names().handler_queue(order.custody.call.handler),
        summary="Submit the job",
        schedule_to_start_timeout=timedelta(seconds=30),
        start_to_close_timeout=timedelta(seconds=PREPARE_TIMEOUT + order.submit_timeout + 60),
        heartbeat_timeout=timedelta(seconds=15),
        retry_policy=RetryPolicy(maximum_attempts=1),
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )
    await seat.wait(lambda: submitting.done() or give_up(), order.deadline, "Until the deadline")
    if not submitting.done():
        seat.mail.append(Withdraw(order.grant.entry))
        submitting.cancel()
        await seat.wait(submitting.done)

    grant = order.grant.id
    try:
        return submitting.result()
    except ActivityError as error:
        if grant not in signals.sending and (unsent := _certainly_unsent(grant, error.cause)):
            return Report(settle=unsent)
    # The worker died, or it lives and could not reach Temporal. Then it will report.
    lost = Settle(grant, sent=True, reason="the worker was lost during the submit")
    seat.mail.append(lost)
    until = workflow.time() + order.submit_timeout + _LATE_REPORT_GRACE
    await seat.wait(lambda: grant in signals.reports, until, "For the worker to come back")
    return signals.reports.pop(grant, Report(settle=lost))


def _certainly_unsent(grant: str, cause: BaseException | None) -> Settle | None:
    match cause:
        case TimeoutError(type=TimeoutType.SCHEDULE_TO_START):
            reason = "no worker that has the handler took the submit"
            return Settle(grant, Outcome.UNREACHABLE, reason=reason)
        # A submit heartbeats before it sends, and once started never reports as cancelled.
        case TimeoutError(last_heartbeat_details=[]) | CancelledError():
            return Settle(grant)
    return None
