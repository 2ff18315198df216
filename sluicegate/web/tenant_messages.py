"""What a tenant is told of an error or a wait.

The stored messages name providers, accounts and their limits, or quote a provider's reply.
"""

from sluicegate.model.records import ErrorCode, TaskError
from sluicegate.model.reports import Reason

_CLOSED = "the provider is not taking submits just now"

_ERRORS: dict[str, str] = {
    ErrorCode.INVALID_REQUEST: "the task cannot be run as it is described",
    ErrorCode.WORKERS_DIFFER: "the task cannot be run as it is described",
    ErrorCode.BACKLOG_FULL: "too many tasks are waiting; try again later",
    ErrorCode.OVER_BUDGET: "too little of your budget is left for this task",
    ErrorCode.REJECTED: "the provider rejected the request",
    ErrorCode.JOB_FAILED: "the job failed",
    ErrorCode.JOB_LOST: "the provider no longer knows the job",
    ErrorCode.NO_RESULT: "the job ended without a result",
    ErrorCode.REFUSED: "the model refused to answer",
    ErrorCode.TRUNCATED: "the answer was cut off",
    ErrorCode.INVALID_OUTPUT: "the answer does not have the form that was asked for",
    ErrorCode.RESULT_TOO_LARGE: "the result is too large to keep",
    ErrorCode.CANCELED: "the task was canceled",
    ErrorCode.TERMINATED: "the task was terminated",
    ErrorCode.DEADLINE: "the task ran out of time",
    ErrorCode.SERVER_ERROR: "the provider has failed to answer",
    ErrorCode.SUBMIT_UNKNOWN: "it is not known whether the provider took the request",
    ErrorCode.NO_JOB: "the request created no job",
    ErrorCode.TOO_MANY_CALLS: "the bundle was too large, and its rows go into others",
    ErrorCode.THROTTLED: "the provider is busy, so the task will be sent again",
    ErrorCode.ACCOUNT_REJECTED: _CLOSED,
    ErrorCode.NOT_SENT: "the task could not be sent, and will be tried again",
    ErrorCode.POLL_ERROR: "the job's status could not be read just now",
}
_FROM_THE_POLICY = (ErrorCode.POLICY_REJECTED, ErrorCode.POLICY_WAIT)
"""The application wrote these messages for the task."""

_WAITS: dict[Reason, str] = {
    "ended": "the task has succeeded",
    "submitting": "its request is being sent",
    "running": "its job is running",
    "no_worker": "no worker can take the task just now",
    "delayed": "not yet due",
    "task_paused": "the task is paused until it is resumed",
    "backing_off": "backing off before it tries again",
    "policy": "the policy holds it back",
    "stopped": _CLOSED,
    "tenant_quota": "your other tasks use all of your quota",
    "tenant_budget": "too little of your budget is left",
    "in_line": "waiting for its turn",
    "not_in_line": "the task is not in line yet",
}


def error_for_tenant(error: TaskError) -> TaskError:
    """A handler's own code, which is often the provider's, becomes `handler_error`."""
    if error.code in _FROM_THE_POLICY:
        return error
    if error.code not in _ERRORS:
        return TaskError(code="handler_error", message=_ERRORS[ErrorCode.JOB_FAILED])
    return TaskError(code=error.code, message=_ERRORS[error.code])


def wait_for_tenant(reason: Reason) -> tuple[Reason, str]:
    """The reason and its message, which do not say which of the deployment's limits is full."""
    if reason not in _WAITS:
        reason = "stopped" if reason in ("provider_paused", "budget") else "in_line"
    return reason, _WAITS[reason]
