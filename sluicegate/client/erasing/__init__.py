"""`erase`: deleting ended tasks, with every workflow that holds their data."""

from sluicegate.client.erasing.steps import erase

__all__ = ["erase"]
