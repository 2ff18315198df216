"""The lives that are recorded: one for each path that has commands of its own.

Whatever is still open when a scenario returns is recorded as open.
"""

# These are played first, since they wait longest for the server's timeouts.
from tests.replay.scenarios import lost  # noqa: F401

# isort: split
from tests.replay.scenarios import (  # noqa: F401
    admission,
    controls,
    hooks,
    jobs,
    lives,
    lookups,
    moves,
    privacy,
    submits,
    usage,
)
from tests.replay.scenarios.common import SCENARIOS, WITH_SINGLETONS

__all__ = ["SCENARIOS", "WITH_SINGLETONS"]
