"""Vendors' batch APIs, each as the handler of an ordinary job that carries a bundle's calls."""

from pathlib import Path

from sluicegate.handlers.configured import Configured
from sluicegate.handlers.credentials import Credentials
from sluicegate.model.errors import InvalidTask


def batch_handler(direct: Configured, storage: Path, credentials: Credentials) -> Configured:
    """The handler that sends the calls of `direct` in batches. Raises `InvalidTask`."""
    raise InvalidTask(f"handler {direct.key!r} has no batch API")
