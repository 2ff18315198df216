"""How the test kit keeps an application away from its real deployment.

The kit sets an environment variable, so that it also holds in the processes that a test starts.
"""

import os
from typing import NamedTuple

from sluicegate.model.errors import ConfigError

VARIABLE = "SLUICEGATE_TEST_DEPLOYMENT"
NO_DEPLOYMENT = "none"
"""The variable's value while pytest runs and no test has a deployment."""


class KitDeployment(NamedTuple):
    task_queue: str
    address: str

    def __str__(self) -> str:
        return f"{self.task_queue}@{self.address}"


def kit_deployment() -> KitDeployment | None:
    """That of the test which is running, if it has one."""
    task_queue, found, address = os.environ.get(VARIABLE, "").rpartition("@")
    return KitDeployment(task_queue, address) if found else None


def kit_address() -> str | None:
    """The only server that may be reached, or None outside the test kit."""
    if deployment := kit_deployment():
        return deployment.address
    if os.environ.get(VARIABLE):
        raise ConfigError(
            "under the test kit, a client connects only during a test that has the fixture "
            f"`deploy` or `time_skipping`; to reach a real deployment, unset {VARIABLE}"
        )
    return None
