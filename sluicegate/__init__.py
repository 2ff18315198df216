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
from sluicegate.model.config import Config
from sluicegate.model.errors import (
    BadInput,
    ConfigError,
    InvalidTask,
    SluicegateError,
    TaskConflict,
    TaskNotFound,
    Unavailable,
)
from sluicegate.model.records import ErrorCode, Record, Status, TaskError, TaskSpec, TaskSummary
from sluicegate.model.reports import DeploymentStatus, Explanation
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
    "NoResult",
    "NotSent",
    "OcrRequest",
    "OcrResult",
    "Record",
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
    "VideoRequest",
    "VideoResult",
    "Worker",
    "weighted",
]
