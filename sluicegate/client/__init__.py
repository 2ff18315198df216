"""Submitting tasks and operating a deployment."""

from sluicegate.client.blocking import BlockingClient, BlockingTask, BlockingTenantClient
from sluicegate.client.client import Client
from sluicegate.client.selectors import (
    Candidate,
    consistent_hash,
    least_active,
    round_robin,
    weighted,
)
from sluicegate.client.task import Task
from sluicegate.client.tenant import TenantClient

__all__ = [
    "BlockingClient",
    "BlockingTask",
    "BlockingTenantClient",
    "Candidate",
    "Client",
    "Task",
    "TenantClient",
    "consistent_hash",
    "least_active",
    "round_robin",
    "weighted",
]
