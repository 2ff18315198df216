"""Durable submit-and-poll tasks on Temporal, under strict provider, account and tenant limits."""

from typing import TYPE_CHECKING

from sluicegate.model.exports import export_lazily

if TYPE_CHECKING:
    from sluicegate.client import BlockingClient as BlockingClient
    from sluicegate.client import BlockingTask as BlockingTask
    from sluicegate.client import BlockingTenantClient as BlockingTenantClient
    from sluicegate.client import Candidate as Candidate
    from sluicegate.client import Client as Client
    from sluicegate.client import Outcome as Outcome
    from sluicegate.client import Preview as Preview
    from sluicegate.client import Task as Task
    from sluicegate.client import TenantClient as TenantClient
    from sluicegate.client import consistent_hash as consistent_hash
    from sluicegate.client import least_active as least_active
    from sluicegate.client import round_robin as round_robin
    from sluicegate.client import weighted as weighted
    from sluicegate.handlers import ChatRequest as ChatRequest
    from sluicegate.handlers import ChatResult as ChatResult
    from sluicegate.handlers import OcrRequest as OcrRequest
    from sluicegate.handlers import OcrResult as OcrResult
    from sluicegate.handlers import VideoRequest as VideoRequest
    from sluicegate.handlers import VideoResult as VideoResult
    from sluicegate.handlers.contract import AccountRejected as AccountRejected
    from sluicegate.handlers.contract import Context as Context
    from sluicegate.handlers.contract import Failed as Failed
    from sluicegate.handlers.contract import Handler as Handler
    from sluicegate.handlers.contract import Job as Job
    from sluicegate.handlers.contract import NoResult as NoResult
    from sluicegate.handlers.contract import NotSent as NotSent
    from sluicegate.handlers.contract import Running as Running
    from sluicegate.handlers.contract import ServerError as ServerError
    from sluicegate.handlers.contract import Stated as Stated
    from sluicegate.handlers.contract import Submitted as Submitted
    from sluicegate.handlers.contract import Succeeded as Succeeded
    from sluicegate.handlers.contract import Throttled as Throttled
    from sluicegate.handlers.policy import Reject as Reject
    from sluicegate.handlers.policy import Wait as Wait
    from sluicegate.mapping import map as map
    from sluicegate.model.alerts import Alert as Alert
    from sluicegate.model.config import Config as Config
    from sluicegate.model.errors import BadInput as BadInput
    from sluicegate.model.errors import ConfigError as ConfigError
    from sluicegate.model.errors import InvalidTask as InvalidTask
    from sluicegate.model.errors import MayPayTwice as MayPayTwice
    from sluicegate.model.errors import SluicegateError as SluicegateError
    from sluicegate.model.errors import TaskConflict as TaskConflict
    from sluicegate.model.errors import TaskNotFound as TaskNotFound
    from sluicegate.model.errors import Unavailable as Unavailable
    from sluicegate.model.errors import Unconfirmed as Unconfirmed
    from sluicegate.model.errors import WaitTimeout as WaitTimeout
    from sluicegate.model.files import File as File
    from sluicegate.model.records import ErrorCode as ErrorCode
    from sluicegate.model.records import JobSummary as JobSummary
    from sluicegate.model.records import Record as Record
    from sluicegate.model.records import Status as Status
    from sluicegate.model.records import StoredFile as StoredFile
    from sluicegate.model.records import TaskError as TaskError
    from sluicegate.model.records import TaskPage as TaskPage
    from sluicegate.model.records import TaskSpec as TaskSpec
    from sluicegate.model.records import TaskSummary as TaskSummary
    from sluicegate.model.reports import Change as Change
    from sluicegate.model.reports import DeploymentStatus as DeploymentStatus
    from sluicegate.model.reports import Explanation as Explanation
    from sluicegate.model.reports import LimitUse as LimitUse
    from sluicegate.model.reports import UsageRow as UsageRow
    from sluicegate.worker import FinalContext as FinalContext
    from sluicegate.worker import Worker as Worker

export_lazily(
    __name__,
    {
        "client": [
            "BlockingClient",
            "BlockingTask",
            "BlockingTenantClient",
            "Candidate",
            "Client",
            "Outcome",
            "Preview",
            "Task",
            "TenantClient",
            "consistent_hash",
            "least_active",
            "round_robin",
            "weighted",
        ],
        "handlers": [
            "ChatRequest",
            "ChatResult",
            "OcrRequest",
            "OcrResult",
            "VideoRequest",
            "VideoResult",
        ],
        "handlers.contract": [
            "AccountRejected",
            "Context",
            "Failed",
            "Handler",
            "Job",
            "NoResult",
            "NotSent",
            "Running",
            "ServerError",
            "Stated",
            "Submitted",
            "Succeeded",
            "Throttled",
        ],
        "handlers.policy": ["Reject", "Wait"],
        "mapping": ["map"],
        "model.alerts": ["Alert"],
        "model.config": ["Config"],
        "model.errors": [
            "BadInput",
            "ConfigError",
            "InvalidTask",
            "MayPayTwice",
            "SluicegateError",
            "TaskConflict",
            "TaskNotFound",
            "Unavailable",
            "Unconfirmed",
            "WaitTimeout",
        ],
        "model.files": ["File"],
        "model.records": [
            "ErrorCode",
            "JobSummary",
            "Record",
            "Status",
            "StoredFile",
            "TaskError",
            "TaskPage",
            "TaskSpec",
            "TaskSummary",
        ],
        "model.reports": ["Change", "DeploymentStatus", "Explanation", "LimitUse", "UsageRow"],
        "worker": ["FinalContext", "Worker"],
    },
)
