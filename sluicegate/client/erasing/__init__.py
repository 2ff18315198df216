"""`erase`: deleting ended tasks, with every workflow that holds their data."""

from sluicegate.client.erasing.steps import ENDED, erase

__all__ = ["ENDED", "erase"]
