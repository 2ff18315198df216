"""What a batch has used over all its runs, and holding it to `--max-usage`."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal

from sluicegate.batch.feed import in_turn
from sluicegate.batch.plan import Need, Plan, Step
from sluicegate.batch.state import Stage, State
from sluicegate.model.errors import BadInput, unknown_name
from sluicegate.model.records import Record
from sluicegate.model.usage import ZERO, Usage, total

_FORGOTTEN = " forgotten "
"""Marks what a row's earlier task used. No task's key has a space."""


@dataclass
class Forecast:
    """What a run would do if every row used just its estimate."""

    used: Usage
    """By earlier runs, without the rows that they left unfinished."""
    needs: Counter[Need]
    """Counts the rows that the run may pay for."""
    usage: Usage
    within: int
    """How many of them fit the maximum."""


def forecast(plan: Plan, limit: int | None, state: State | None, maximum: Usage) -> Forecast:
    """Raises `BadInput` if a row has no estimate in a unit of the maximum."""
    charges = _charges(plan, state) if state else {}
    if charges:
        for step in plan.to_start(limit):
            if step.need is Need.UNFINISHED:
                charges.pop(step.key, None)
    used, steps = total(charges.values()), plan.to_start(limit)
    needs: Counter[Need] = Counter()
    usage: Usage = {}
    within = 0
    for step in in_turn(steps) if maximum else steps:
        needs[step.need] += 1
        own = step.estimate
        if missing := maximum.keys() - own.keys():
            raise BadInput(
                f"--max-usage: row {step.index + 1} has no estimate in that unit "
                f"({unknown_name('unit', min(missing), own)}); give the handler `usage` or `prices`"
            )
        usage = total([usage, own])
        within += not maximum or _fits([used, usage], maximum)
    return Forecast(used, needs, usage, within)


class Spending:
    """Counts a task's estimate from its start, and what its record says from its end."""

    def __init__(self, plan: Plan, state: State, maximum: Usage) -> None:
        self.maximum = maximum
        self.stopped_at: Usage | None = None
        """The estimate of the row that did not fit."""
        self._state = state
        self._estimates = dict(plan.estimates)
        self._charges = _charges(plan, state)
        self.used = total(self._charges.values())
        self._open: set[str] = set()
        """The tasks that are counted by their estimates, and whose end this run will see."""
        self._ended = asyncio.Event()

    @property
    def settled(self) -> bool:
        return not self._open

    def expect(self, key: str) -> None:
        """Note a task that an earlier run has sent and counted, and that this run now follows."""
        self._open.add(key)

    def count_sent(self, key: str) -> None:
        """Count a task that a worker has sent since it was seen waiting, and so counted as free."""
        charged, own = self._charges.get(key, {}), self._estimates.get(key, {})
        self._charge(key, charged | {u: max(own[u], charged.get(u, ZERO)) for u in own})

    async def reserve(self, step: Step, *, counted: bool) -> bool:
        """Count a row that is about to start. False if it cannot fit, whatever the others use.

        One whose submit is under way is `counted` already, but may yet come back unsent.
        """
        more = {} if counted else step.estimate
        while not _fits([self.used, more], self.maximum):
            if not self._open:
                self.stopped_at = step.estimate
                return False
            self._ended.clear()
            await self._ended.wait()
        self._open.add(step.key)
        self._estimates[step.key] = step.estimate
        self._charge(step.key, total([self._charges.get(step.key, {}), more]))
        return True

    def settle(self, key: str, record: Record | None) -> None:
        """Count what a task's jobs have used so far. Without a record, its estimate stays."""
        if record:
            self._charge(key, _completed(record.usage, self._estimates.get(key)))
        self._open.discard(key)
        self._ended.set()

    def forget(self, key: str) -> None:
        """Take back the estimate of a task that was never created."""
        self._charge(key, {})

    def set_aside(self, step: Step) -> None:
        """Temporal has forgotten the row's earlier task, so its next record will leave that out."""
        key, own = step.key, step.estimate
        earlier = {u: amount - own.get(u, ZERO) for u, amount in self._charges[key].items()}
        if any(earlier.values()):
            self._charge(f"{key}{_FORGOTTEN}{time.time()}", earlier)
            self._charge(key, own)

    def _charge(self, key: str, usage: Usage) -> None:
        if usage == self._charges.get(key):
            return
        refund = {unit: -amount for unit, amount in self._charges.get(key, {}).items()}
        self.used = total([self.used, refund, usage])
        self._charges[key] = usage
        self._state.set_usage(key, usage)


def _charges(plan: Plan, state: State) -> dict[str, Usage]:
    """What each task counts for, also those whose rows have changed or left the file."""
    estimates, stored = plan.estimates, state.usage()
    charges = {key: usage for key, usage in stored.items() if _FORGOTTEN in key}
    for key, task in state.tasks().items():
        if key in stored:
            charges[key] = _completed(stored[key], estimates.get(key))
        elif key in estimates and task.status is not Stage.WITHDRAWN:  # 0.1.0 kept no usage.
            charges[key] = estimates[key]
    return charges


def _completed(usage: Usage, estimate: Usage | None) -> Usage:
    """A unit or a price that was configured after a row had run counts by the row's estimate."""
    return estimate | usage if usage and estimate else usage


def _fits(usages: Sequence[Mapping[str, Decimal]], maximum: Usage) -> bool:
    return all(sum(u.get(unit, ZERO) for u in usages) <= most for unit, most in maximum.items())
