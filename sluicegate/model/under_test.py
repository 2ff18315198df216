"""How the test kit keeps an application away from its real deployment.

The kit sets environment variables, so that this also holds in the processes that a test starts.
"""

import os
from typing import NamedTuple

from sluicegate.model.errors import ConfigError

REAL_ADDRESS = "SLUICEGATE_TEST_AVOID"
"""Set while pytest runs: the server that the developer's own settings name."""
DEPLOYMENT = "SLUICEGATE_TEST_DEPLOYMENT"
"""Set while a test has a deployment."""

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_USUAL_PORT = "7233"


class Redirect(NamedTuple):
    task_queue: str
    address: str

    def __str__(self) -> str:
        return f"{self.task_queue}@{self.address}"


def redirect(address: str) -> Redirect | None:
    """Where a client goes in place of this server. None outside tests, or for a test's own.

    A test starts its servers on free ports of this machine. Any other may be real.
    """
    host, _, port = address.rpartition(":")
    real = os.environ.get(REAL_ADDRESS)
    if real is None or (host in _LOOPBACK and port not in (_USUAL_PORT, real.rpartition(":")[2])):
        return None
    task_queue, found, test_address = os.environ.get(DEPLOYMENT, "").rpartition("@")
    if not found:
        raise ConfigError(
            f"{address} may be a real deployment, which a test reaches only if it unsets "
            f"{REAL_ADDRESS}; with the fixture `deploy` or `time_skipping`, it reaches its own"
        )
    return Redirect(task_queue, test_address)
