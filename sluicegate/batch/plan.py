"""What each row of the file needs, given what the batch has done so far."""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice

from sluicegate.batch.input.taskfile import Entry
from sluicegate.batch.spool import Spool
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


def retried(*, may_pay_twice: bool) -> tuple[Status, ...]:
    """The outcomes that `--retry-failed` runs again."""
    return (Status.FAILED, Status.SUBMIT_UNKNOWN) if may_pay_twice else (Status.FAILED,)


class Plan:
    """It keeps something for each task, but reads the rows again, since there may be millions."""

    def __init__(
        self, rows: Spool, tasks: Mapping[str, Known], retry: Collection[Status] = ()
    ) -> None:
        self._rows = rows
        self._tasks = tasks
        self._retry = retry
        self._replaces: dict[int, str] = {}
        self.rows = len(rows)
        self.estimates: dict[str, Usage] = {}
        """Of the rows that have a task, by key."""
        self.removed = self._match_changed_rows() if tasks else 0
        """Rows that were started, and that have left the file with none in their place."""
        needs = Counter(step.need for step in self.steps()) if tasks else {Need.NEW: self.rows}
        self.counts = {need: needs.get(need, 0) for need in Need}

    def steps(self) -> Iterator[Step]:
        """One for each row, in the file's order."""
        for index, entry in enumerate(self._rows):
            key, task, replaces = task_key(entry), entry.task, self._replaces.get(index)
            need = Need.CHANGED if replaces else self._need(key)
            rank, lane = (task["delay"] or 0, -task["priority"]), (task["tenant"], task["account"])
            yield Step(index, key, need, rank, lane, entry.estimate, replaces)

    def to_start(self, limit: int | None) -> Iterator[Step]:
        """The rows that may cost money, taking every unfinished one to be still waiting."""
        return islice((step for step in self.steps() if step.need is not Need.DONE), limit)

    def _match_changed_rows(self) -> int:
        """Give each changed row its earlier task, and return how many tasks are left over."""
        tasks = self._tasks
        started = {key: task for key, task in tasks.items() if task.status is not Stage.WITHDRAWN}
        last_of_row = {task.row_id: key for key, task in started.items() if task.row_id}
        ids = set()
        for entry in self._rows:
            if (key := task_key(entry)) in tasks:
                self.estimates[key] = entry.estimate
            if _row_id(entry) in last_of_row:
                ids.add(_row_id(entry))
        accounted = self.estimates.keys() | {task.replaces for task in tasks.values()}
        gone = [key for key in started if key not in accounted]
        unnamed = deque(key for key in gone if started[key].row_id is None)
        named = deque(key for key in gone if started[key].row_id and started[key].row_id not in ids)
        for index, entry in enumerate(self._rows):
            if self._need(task_key(entry)) is not Need.NEW:
                continue
            # Without an id, an edited row cannot be told from one removed and one added. Calling
            # it changed errs on the side of asking.
            row_id = _row_id(entry)
            candidates = unnamed if row_id or unnamed else named
            if row_id in last_of_row:
                self._replaces[index] = last_of_row[row_id]
            elif candidates:
                self._replaces[index] = candidates.popleft()
        return len(unnamed) + len(named)

    def _need(self, key: str) -> Need:
        task = self._tasks.get(key)
        if task is None or task.status is Stage.WITHDRAWN:
            return Need.NEW
        if task.status in (Stage.STARTING, Stage.STARTED):
            return Need.UNFINISHED
        return Need.RETRY if task.status in self._retry else Need.DONE


def _row_id(entry: Entry) -> str | None:
    return entry.task["id"] if entry.has_id else None
