"""When a job is polled and saved by default. These are pure functions of its age, in seconds."""

import math
from collections.abc import Collection
from typing import NamedTuple

from sluicegate.store.job_record import HEARTBEAT_TIMEOUT

REMEMBERED = 50
"""How many of a handler's jobs a worker learns from."""
_ENOUGH = 10
_SHORTEST, _LONGEST = 0.6, 30.0
_DENSITY = 2.5
"""How many more polls there are in a usual wait if every job still running will end in it."""
_STRIDE = 3
"""While no job is expected to end, each poll comes at no more than this multiple of the last's age.
Only these polls can discover that jobs have become quicker."""
_LONGEST_STAY = 4.5
"""Until its submit returns, a task does not show the job in lists, and cannot be cancelled."""


class End(NamedTuple):
    """All that polls can tell of a job's length: the ages at which it was seen running and over."""

    after: float
    by: float


def poll_wait(age: float, ends: Collection[End] = ()) -> float:
    """The wait before the next poll: short where recent jobs ended, and long before any did."""
    usual = min(max(1, age / 10), _LONGEST)
    if len(ends) < _ENOUGH:
        return usual
    running = _ending_after(age, ends)
    # Two more jobs that never end keep the last few from counting as a certainty.
    chance = (running - _ending_after(age + usual, ends)) / (running + 2)
    wait = max(usual / (1 + _DENSITY * chance), _SHORTEST)
    first = _first_end(ends)
    if age <= 0 or first < age + wait:
        return wait
    strides = math.ceil(math.log(first / age, _STRIDE))
    return min(max(wait, age * math.pow(first / age, 1 / strides) - age), _LONGEST)


def submit_stay(ends: Collection[End], usual: float) -> float:
    """How long a submit goes on to poll. A job that ends meanwhile needs no second activity.

    A long job gains too: its first poll would otherwise end an activity, to say that it runs.
    """
    ages = sorted(end.by for end in ends)
    if len(ages) < _ENOUGH or (median := ages[len(ages) // 2]) >= _LONGEST_STAY:
        return usual
    return min(max(usual, 1.5 * median), _LONGEST_STAY)


def _ending_after(age: float, ends: Collection[End]) -> float:
    """How many of the jobs outlasted `age`. One that may have counts in part."""
    return sum(1 if age <= after else (by - age) / (by - after) for after, by in ends if by > age)


def _first_end(ends: Collection[End]) -> float:
    """The age before which hardly any job ends.

    One early job may be chance, but two bring the usual polls back to where they may have ended.
    """
    ages = sorted(end.after for end in ends)
    second, median = ages[1], ages[len(ages) // 2]
    if second <= 0:
        return 0
    # The more the lengths vary, the further a new job may fall short of all that were seen.
    age = second * second / median
    # The jobs were all still running then, so a poll learns more a little later.
    return age + poll_wait(age) / 4


def heartbeat_timeout(age: float, share: float) -> float:
    """How long a dead worker may go unnoticed. It doubles thrice, within this share of the age."""
    longer = (HEARTBEAT_TIMEOUT * times for times in (8, 4, 2))
    return next((timeout for timeout in longer if timeout <= age * share), HEARTBEAT_TIMEOUT)


def heartbeat_gap(timeout: float, *, first: bool = False) -> float:
    """The time to the next regular heartbeat, which leaves a busy worker some seconds to spare."""
    if first and timeout <= HEARTBEAT_TIMEOUT:
        return timeout / 3  # only a heartbeat's reply tells an activity that it is cancelled
    return max(timeout / 2, timeout - 10)
