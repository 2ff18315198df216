"""What a reader does not see: payloads, and all that can quote one or lead to one.

A provider's words often repeat the request, and a job's id can be a signed URL of its result.
"""

from typing import TypeVar, cast

from sluicegate.model.records import Record, TaskSummary
from sluicegate.model.reports import Change, DeploymentStatus, Explanation, ProviderStatus
from sluicegate.web.auth import Caller

HIDDEN = "(hidden from readers)"
_STOPPED = "submits are held back because of the provider's answers"

Report = TaskSummary | Explanation | ProviderStatus | DeploymentStatus | Change
T = TypeVar("T", bound=Report)


def seen_by(caller: Caller, report: T) -> T:
    """The report itself, or for a reader a copy without those parts."""
    if caller.role != "reader":
        return report
    copy = report.model_copy(deep=not isinstance(report, Record))
    _hide(copy)
    return cast(T, copy)


def _hide(report: Report) -> None:
    if isinstance(report, TaskSummary):
        report.job_id = report.job_id and HIDDEN
        report.error = report.error and report.error.model_copy(update={"message": HIDDEN})
    if isinstance(report, Record):
        report.params, report.metadata, report.result = None, {}, None
        report.warning = report.warning and HIDDEN
        report.jobs = [job.model_copy(update={"id": HIDDEN}) for job in report.jobs]
    if isinstance(report, Explanation):
        if report.reason == "ended":
            report.message = "the task has ended"
        elif report.reason == "stopped":
            report.message = _STOPPED
        elif report.problem:
            report.message = report.message.replace(report.problem, HIDDEN)
        report.problem = report.problem and HIDDEN
    if isinstance(report, ProviderStatus):
        report.problems = dict.fromkeys(report.problems, HIDDEN)
        for stop in report.stops:
            stop.reason = HIDDEN
        for bottleneck in report.bottlenecks:
            if bottleneck.reason == "stopped":
                bottleneck.message = _STOPPED
    if isinstance(report, DeploymentStatus):
        for provider in report.providers:
            _hide(provider)
    if isinstance(report, Change) and report.action == "resolve":
        report.before, report.after = report.before and _no_id(report.before), _no_id(report.after)


def _no_id(words: str) -> str:
    return f"job {HIDDEN}" if words.startswith("job ") else words
