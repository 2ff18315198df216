"""Durable submit-and-poll tasks on Temporal, under strict provider, account and tenant limits."""

from sluicegate.client import BlockingClient, Candidate, Client, Task, TenantClient, weighted
from sluicegate.handlers import OcrRequest, OcrResult, VideoRequest, VideoResult
from sluicegate.handlers.contract import (
    AccountRejected,
    Context,
    Failed,
    Handler,
    Job,
    NoResult,
    NotSent,
    Running,
    Submitted,
    Succeeded,
    Throttled,
)
from sluicegate.handlers.policy import Reject, Wait
from sluicegate.model.config import Config
from sluicegate.model.errors import (
    BadInput,
    ConfigError,
    InvalidTask,
    MayPayTwice,
    SluicegateError,
    TaskConflict,
    TaskNotFound,
    Unavailable,
)
from sluicegate.model.records import (
    ErrorCode,
    JobSummary,
    Record,
    Status,
    TaskError,
    TaskSpec,
    TaskSummary,
)
from sluicegate.model.reports import DeploymentStatus, Explanation, LimitUse, UsageRow
from sluicegate.worker import Worker

__all__ = [
    "AccountRejected",
    "BadInput",
    "BlockingClient",
    "Candidate",
    "Client",
    "Config",
    "ConfigError",
    "Context",
    "DeploymentStatus",
    "ErrorCode",
    "Explanation",
    "Failed",
    "Handler",
    "InvalidTask",
    "Job",
    "JobSummary",
    "LimitUse",
    "MayPayTwice",
    "NoResult",
    "NotSent",
    "OcrRequest",
    "OcrResult",
    "Record",
    "Reject",
    "Running",
    "SluicegateError",
    "Status",
    "Submitted",
    "Succeeded",
    "Task",
    "TaskConflict",
    "TaskError",
    "TaskNotFound",
    "TaskSpec",
    "TaskSummary",
    "TenantClient",
    "Throttled",
    "Unavailable",
    "UsageRow",
    "VideoRequest",
    "VideoResult",
    "Wait",
    "Worker",
    "weighted",
]
