"""What each row of the file needs, given what the batch has done so far."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum

from sluicegate.batch.input.taskfile import Entry
from sluicegate.batch.state import Known, Stage, task_key
from sluicegate.model.records import Status
from sluicegate.model.usage import Usage

Lane = tuple[str | None, str | None]
"""A tenant and an account."""


class Need(StrEnum):
    DONE = "done"
    UNFINISHED = "unfinished"
    NEW = "new"
    CHANGED = "changed"
    RETRY = "retry"


@dataclass(slots=True)
class Step:
    index: int
    key: str
    need: Need
    rank: tuple[float, int]
    """Earlier due first, then the larger priority."""
    lane: Lane
    estimate: Usage
    replaces: str | None = None
    """The task that a changed row had before."""


@dataclass
class Plan:
    steps: list[Step]
    """One for each row, in the file's order."""
    removed: int
    """Rows that were started, and that have left the file with none in their place."""

    def counts(self) -> dict[Need, int]:
        counts = Counter(step.need for step in self.steps)
        return {need: counts[need] for need in Need}

    def to_start(self, limit: int | None) -> list[Step]:
        """The rows that may cost money, taking every unfinished one to be still waiting."""
        return [step for step in self.steps if step.need is not Need.DONE][:limit]


def make_plan(entries: Iterable[Entry], tasks: Mapping[str, Known], *, retry_failed: bool) -> Plan:
    steps, row_ids = [], []
    for index, entry in enumerate(entries):
        key, spec = task_key(entry), entry.spec
        need = _need(tasks.get(key), retry_failed)
        rank = (spec.delay or 0, -spec.priority)
        steps.append(Step(index, key, need, rank, (spec.tenant, spec.account), entry.estimate))
        row_ids.append(spec.id if entry.has_id else None)

    started = {key: task for key, task in tasks.items() if task.status is not Stage.WITHDRAWN}
    last_of_row = {task.row_id: key for key, task in started.items() if task.row_id}
    accounted = {step.key for step in steps} | {task.replaces for task in tasks.values()}
    ids = set(row_ids)
    gone = [key for key in started if key not in accounted]
    unnamed = deque(key for key in gone if started[key].row_id is None)
    named = deque(key for key in gone if started[key].row_id and started[key].row_id not in ids)
    for step, row_id in zip(steps, row_ids, strict=True):
        if step.need is not Need.NEW:
            continue
        # Without an id, an edited row cannot be told from one removed and one added. Calling it
        # changed errs on the side of asking.
        candidates = unnamed if row_id or unnamed else named
        if row_id in last_of_row:
            step.need, step.replaces = Need.CHANGED, last_of_row[row_id]
        elif candidates:
            step.need, step.replaces = Need.CHANGED, candidates.popleft()
    return Plan(steps, len(unnamed) + len(named))


def _need(task: Known | None, retry_failed: bool) -> Need:
    if task is None or task.status is Stage.WITHDRAWN:
        return Need.NEW
    if task.status in (Stage.STARTING, Stage.STARTED):
        return Need.UNFINISHED
    return Need.RETRY if retry_failed and task.status is Status.FAILED else Need.DONE
