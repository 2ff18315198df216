"""Keeps a replay from running two workflow tasks as one.

The SDK takes a workflow task without a command for a mere heartbeat, if no event comes between it
and the scheduling of the next. An update that the server loses or the workflow rejects leaves such
a history. A replay then hands over the messages of both tasks together, at the time of the second,
and code that decides by the time decides differently.
"""

import asyncio

from temporalio import workflow

_TIMER_SECONDS = 3600
"""If the timer does fire, nothing follows from it."""


class Boundary:
    def __init__(self) -> None:
        self._commanded_at = 0
        self._timer: asyncio.Task[None] | None = None

    def note_command(self) -> None:
        """This workflow task has a command, or an accepted update."""
        self._commanded_at = workflow.info().get_current_history_length()

    def mark(self) -> None:
        """Give this workflow task the cheapest of commands, unless it is known to have one."""
        if self._commanded_at == workflow.info().get_current_history_length():
            return
        self.note_command()
        if not (self._timer and self._timer.cancel()):
            summary = "Only marks a step for replays"
            self._timer = asyncio.create_task(workflow.sleep(_TIMER_SECONDS, summary=summary))
