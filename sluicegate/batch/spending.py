"""What a batch has used over all its runs, and holding it to `--max-usage`."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from decimal import Decimal

from sluicegate.admission.cost import add
from sluicegate.batch.plan import Plan, Step
from sluicegate.batch.state import Stage, State
from sluicegate.model.records import Record
from sluicegate.model.usage import ZERO, Usage, at_most, total

_FORGOTTEN = " forgotten "
"""Marks what a row's earlier task used. No task's key has a space."""


class Spending:
    """Counts an estimate from a row's start, and what the provider has reported from its end."""

    def __init__(self, plan: Plan, state: State, maximum: Usage, reasks: int = 0) -> None:
        self.maximum = maximum
        self.stopped_at: Usage | None = None
        """The estimate of the row that did not fit."""
        self._plan = plan
        self._state = state
        self.charges = _charges(plan, state, maximum)
        """By the key of each task of a row's own, and by the id of each open bundle."""
        self.bundled = total(
            _completed(usage, plan, key, maximum) for key, usage in state.charges()
        )
        """Of the bundles that have ended."""
        self.used = total([self.bundled, *self.charges.values()])
        self._open: set[str] = set()
        """Those that are counted by their estimates, and whose end this run will see."""
        self._ended = asyncio.Event()
        self._reasks = reasks if maximum else 0
        self._spare: dict[str, Usage] = {}
        """Room for the further answers that an open task may buy without asking this run."""
        self._all_spare: Usage = {}

    @property
    def settled(self) -> bool:
        return not self._open

    @property
    def spent(self) -> Usage:
        """Without the estimates of what is under way."""
        open = total(self.charges.get(key, {}) for key in self._open)
        return {unit: amount - open.get(unit, ZERO) for unit, amount in self.used.items()}

    def expect(self, key: str) -> None:
        """Note a task that an earlier run has sent and counted, and that this run now follows."""
        self._open.add(key)
        self._keep_room(key, self._for_reasks(_estimate(self._plan, key)))

    def fitting(self, estimates: Sequence[Usage]) -> int:
        """How many of these fit the maximum now, from the first on."""
        used = total([self.used, self._all_spare])
        for count, estimate in enumerate(estimates if self.maximum else ()):
            if not fits(used := total([used, estimate]), self.maximum):
                return count
        return len(estimates)

    # Rows that have tasks of their own.

    def count_sent(self, key: str) -> None:
        """Count a task that a worker has sent since it was seen waiting, and so counted as free."""
        charged, own = self.charges.get(key, {}), _estimate(self._plan, key)
        self._charge(key, charged | {u: max(own[u], charged.get(u, ZERO)) for u in own})

    async def reserve(self, step: Step, *, counted: bool) -> bool:
        """Count a row that is about to start. False if it cannot fit, whatever the others use.

        One whose submit is under way is `counted` already, but may yet come back unsent.
        """
        more = {} if counted else step.estimate
        spare = {} if step.key in self._spare else self._for_reasks(step.estimate)
        while not self.fitting([total([more, spare])]):
            if not self._open:
                self.stopped_at = total([step.estimate, spare])
                return False
            self._ended.clear()
            await self._ended.wait()
        self._open.add(step.key)
        self._keep_room(step.key, self._for_reasks(step.estimate))
        self._charge(step.key, total([self.charges.get(step.key, {}), more]))
        return True

    def settle(self, key: str, record: Record | None) -> None:
        """Count what a task's jobs have used so far. Without a record, its estimate stays."""
        if record:
            self._charge(key, _completed(record.usage, self._plan, key, self.maximum))
        self._open.discard(key)
        self._keep_room(key, {})
        self._ended.set()

    def forget(self, key: str) -> None:
        """Take back the estimate of a task that was never created."""
        self._charge(key, {})

    def set_aside(self, step: Step) -> None:
        """Temporal has forgotten the row's earlier task, so its next record will leave that out."""
        key, own = step.key, step.estimate
        earlier = {u: amount - own.get(u, ZERO) for u, amount in self.charges[key].items()}
        if any(earlier.values()):
            self._charge(f"{key}{_FORGOTTEN}{time.time()}", earlier)
            self._charge(key, own)

    def _for_reasks(self, estimate: Usage) -> Usage:
        return {unit: amount * self._reasks for unit, amount in estimate.items() if self._reasks}

    def _keep_room(self, key: str, usage: Usage) -> None:
        add(self._all_spare, self._spare.pop(key, {}), -1)
        add(self._all_spare, usage)
        if usage:
            self._spare[key] = usage

    # Bundles. The state has their amounts with their rows.

    def open_bundle(self, id: str, estimate: Usage) -> None:
        self._open.add(id)
        self._count(id, estimate)

    def close_bundle(self, id: str, usage: Usage) -> None:
        self._count(id, usage)
        del self.charges[id]
        self.settle(id, None)

    def _charge(self, key: str, usage: Usage) -> None:
        if usage != self.charges.get(key):
            self._count(key, usage)
            self._state.set_usage(key, usage)

    def _count(self, key: str, usage: Usage) -> None:
        refund = {unit: -amount for unit, amount in self.charges.get(key, {}).items()}
        self.used = total([self.used, refund, usage])
        self.charges[key] = usage


def fits(usage: Mapping[str, Decimal], maximum: Usage) -> bool:
    usage = at_most(usage)
    return all(usage.get(unit, ZERO) <= most for unit, most in maximum.items())


def _charges(plan: Plan, state: State, maximum: Usage) -> dict[str, Usage]:
    """What each task counts for, also those whose rows have changed or left the file."""
    stored = state.usage()
    charges = {key: usage for key, usage in stored.items() if _FORGOTTEN in key}
    for key, task in state.tasks().items():
        if key in stored:
            charges[key] = _completed(stored[key], plan, key, maximum)
        elif task.status is not Stage.WITHDRAWN:  # 0.1.0 kept no usage.
            charges[key] = _estimate(plan, key)
    for bundle in state.open_bundles():
        charges[bundle.id] = total(usage for _, usage in state.calls_of(bundle.id))
    return charges


def _estimate(plan: Plan, key: str) -> Usage:
    return step.estimate if (step := plan.step(key)) else {}


def _completed(usage: Usage, plan: Plan, key: str, maximum: Usage) -> Usage:
    """A row that ran without a unit of the maximum, such as a later price, counts by estimate."""
    if not usage or maximum.keys() <= usage.keys():
        return usage
    return {unit: n for unit, n in _estimate(plan, key).items() if unit in maximum} | usage
