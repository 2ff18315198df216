"""The waits that our own tests shorten or lengthen. They are not settings for users.

None of them decides a workflow's commands, which must be the same on every worker.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timings:
    """Each is in seconds, unless it says otherwise."""

    between_rounds: float = 5.0
    """The least time between a worker's rounds of list calls, such as the audit's."""
    second_look: float = 1.0
    """The time for one poll of a job that has failed. A task's workflow waits for it meanwhile."""
    slow_submit: float = 4.0
    """Most submits are over by then, so lists need not hear that they were ever submitting."""
    usual_stay: float = 1.5
    """How long a submit goes on to poll, unless most of its handler's jobs end a little later."""
    unnoticed_share: float = 0.25
    """The share of an old job's age for which the death of its worker may go unnoticed."""
    heartbeat_gap: float | None = None
    """In place of the gap that suits an activity's heartbeat timeout."""
    reply_patience: float = 3.0
    """How long a worker waits for admission to answer an update, before it sends a signal."""
    prompt_update: float = 1.0
    """An update that takes longer to reach admission brings no grants for other tasks."""
    watch_interval: float = 1.0
    """The longest time between two looks at a task that is watched."""
    winding_up: float = 10.0
    """For this long after a task's end, `erase` waits for its job workflow and its on_final."""
    slow_on_final: float = 75.0
    """Calls of `on_final` that are so far behind need attention. No webhook's try is longer."""
    index_lag: float = 3600.0
    """Runs are taken to reach the search index at most this far out of order."""
    keys_trusted: float = 5.0
    """How long a client believes that its keys fit the deployment, before it checks again."""
    longest_run: float = 86400.0
    """An older run of a journal is ended, and with encryption, of all that stay open for good."""
    restart_patience: float = 10.0
    """How long an upgrade waits for a task that it has reset to start again."""
