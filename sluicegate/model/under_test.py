"""How the test kit keeps an application away from its real deployment.

The kit sets environment variables, so that this also holds in the processes that a test starts.
"""

import os
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from sluicegate.model.config import DEFAULT_STORAGE, Config
from sluicegate.model.errors import ConfigError

REAL_ADDRESS = "SLUICEGATE_TEST_AVOID"
"""Set while pytest runs: the server that the developer's own settings name."""
DEPLOYMENT = "SLUICEGATE_TEST_DEPLOYMENT"
"""Set while a test has a deployment."""
REAL_FOLDER = "SLUICEGATE_TEST_FOLDER"
"""Set while pytest runs: where it was started, whose `.sluicegate` has the developer's tasks."""

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_USUAL_PORT = "7233"


class Redirect(NamedTuple):
    task_queue: str
    address: str

    def __str__(self) -> str:
        return f"{self.task_queue}@{self.address}"


def isolated(config: Config, task_queue: str) -> Config:
    """The configuration for a test's deployment, which must reach no real webhook or bucket."""
    webhooks = {
        name: hook
        for name, hook in config.webhooks.items()
        if _is_local(hook.url or os.environ.get(hook.url_env or "", ""))
    }
    is_real = isinstance(config.storage, str) and not _is_local(os.getenv("AWS_ENDPOINT_URL", ""))
    storage = DEFAULT_STORAGE if is_real else config.storage
    changes = {"task_queue": task_queue, "webhooks": webhooks, "storage": storage}
    return config.model_copy(update=changes)


def working_data(usual: Path) -> Path:
    """The folder for batches and their server. A test gets its deployment's, which goes with it."""
    if REAL_ADDRESS not in os.environ or os.environ.get(REAL_FOLDER) != str(Path.cwd()):
        return usual
    task_queue, found, _ = os.environ.get(DEPLOYMENT, "").rpartition("@")
    if not found:
        raise ConfigError(
            f"{usual} may hold real tasks; give this test the fixture `deploy`, or another "
            "working directory"
        )
    return DEFAULT_STORAGE / task_queue


def may_reach(url: str) -> bool:
    """In a test, a result's link to another machine is a made-up one, and is not followed."""
    return REAL_ADDRESS not in os.environ or _is_local(url)


def _is_local(url: str) -> bool:
    try:
        return urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
    except ValueError:
        return False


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
