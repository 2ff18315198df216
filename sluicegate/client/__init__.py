"""Submitting tasks and operating a deployment."""

from typing import TYPE_CHECKING

from sluicegate.model.exports import export_lazily

if TYPE_CHECKING:
    from sluicegate.client.actions.applying import Outcome as Outcome
    from sluicegate.client.actions.preview import Preview as Preview
    from sluicegate.client.blocking import BlockingClient as BlockingClient
    from sluicegate.client.blocking import BlockingTask as BlockingTask
    from sluicegate.client.blocking import BlockingTenantClient as BlockingTenantClient
    from sluicegate.client.client import Client as Client
    from sluicegate.client.selectors import Candidate as Candidate
    from sluicegate.client.selectors import consistent_hash as consistent_hash
    from sluicegate.client.selectors import least_active as least_active
    from sluicegate.client.selectors import round_robin as round_robin
    from sluicegate.client.selectors import weighted as weighted
    from sluicegate.client.task import Task as Task
    from sluicegate.client.tenant import TenantClient as TenantClient

export_lazily(
    __name__,
    {
        "actions.applying": ["Outcome"],
        "actions.preview": ["Preview"],
        "blocking": ["BlockingClient", "BlockingTask", "BlockingTenantClient"],
        "client": ["Client"],
        "selectors": ["Candidate", "consistent_hash", "least_active", "round_robin", "weighted"],
        "task": ["Task"],
        "tenant": ["TenantClient"],
    },
)
