"""Every action, defined once. The client, the commands, the API and the dashboard present these.

`tasks.py` has those that change tasks, and `controls.py` those that change limits and pauses.
`preview.py` fixes the set of tasks that a filter means, and `applying.py` changes only that set.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sluicegate.client.actions import applying, base, controls, preview, tasks

__all__ = ["applying", "base", "controls", "preview", "tasks"]


def __getattr__(name: str) -> ModuleType:
    """Each module is imported at its first use, so a command that only reads starts sooner."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
