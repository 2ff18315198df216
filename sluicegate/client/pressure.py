"""Back-pressure, so that a change to many tasks does not bury the workers of the running ones."""

import asyncio
import time
from collections import deque

from sluicegate.client.connection import reaching_temporal
from sluicegate.store.deployment import Deployment

_LEAD = 15
"""A bulk change stays between one and two times this many tasks ahead of the workers.

That lets a worker gather their messages to admission, and leaves it some of its 40 workflow task
slots for the tasks that are running."""
_PATIENCE = 5.0


class BackPressure:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._touched: deque[str] = deque()
        self._patience = _PATIENCE

    async def after(self, id: str) -> None:
        """Call this after giving a task something to do."""
        self._touched.append(id)
        if len(self._touched) < 2 * _LEAD:
            return
        earlier = self._deployment.task([self._touched.popleft() for _ in range(_LEAD)][-1])
        give_up = time.monotonic() + self._patience
        with reaching_temporal():
            while (await earlier.describe()).raw_description.HasField("pending_workflow_task"):
                if time.monotonic() >= give_up:
                    self._patience = 0  # no worker is running, so there is none to spare
                    return
                await asyncio.sleep(0.05)
        self._patience = _PATIENCE
