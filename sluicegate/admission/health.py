"""How a provider's tasks have fared lately. No decision depends on it; `attention.py` reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from sluicegate.admission.journal import task_key
from sluicegate.model.records import ErrorCode
from sluicegate.model.reports import SUCCEEDED

T = TypeVar("T")

MOST_KEPT = 20
"""Of each kind of entry but `saving`, and of a handler's outcomes."""
MOST_SAVING = 1000
"""With more, the oldest job's outcome is never counted."""
_IN_A_ROW = 5
_FADING = 0.995
"""What each answer leaves of the slowest one before it."""


class Outcomes(NamedTuple):
    """Those of a handler's latest jobs."""

    marks: str = ""
    """A "+" for each success and a "-" for each failure, oldest first."""
    code: str = ""
    at: float = 0
    """These two are of the last failure."""

    @property
    def failures(self) -> int:
        return self.marks.count("-")

    @property
    def mostly_fail(self) -> bool:
        if self.marks.endswith(("+" * _IN_A_ROW, "-" * _IN_A_ROW)):
            return self.marks.endswith("-")
        return self.failures >= 3 and 2 * self.failures > len(self.marks)


class Answers(NamedTuple):
    """Those to a handler's submits."""

    slowest: float = 0
    last_at: float = 0


class Refused(NamedTuple):
    """The tasks of one tenant that were turned away since it last got one through."""

    tasks: int
    code: str
    at: float


class Problem(NamedTuple):
    """What the polls of a job keep running into."""

    task: str
    reason: str
    at: float


@dataclass
class Health:
    outcomes: dict[str, Outcomes] = field(default_factory=dict)
    answers: dict[str, Answers] = field(default_factory=dict)
    """These two are by handler."""
    refused: dict[str, Refused] = field(default_factory=dict)
    problems: dict[str, Problem] = field(default_factory=dict)
    """By grant."""
    saving: dict[str, str] = field(default_factory=dict)
    """By grant, the handler of a job whose outcome waits for its files."""
    missing: dict[str, float] = field(default_factory=dict)
    """By task, when its paid result was given up."""
    policy_failures: dict[str, float] = field(default_factory=dict)
    """By `task_key`, when the policy last failed for a task that has not passed it since."""

    def ended(self, handler: str, counts: Mapping[str, int], now: float) -> None:
        """A bundle's many outcomes are scaled down to the few that are kept."""
        failed = {
            c: n for c, n in counts.items() if c not in (SUCCEEDED, ErrorCode.POLICY_REJECTED)
        }
        bad, good = sum(failed.values()), counts.get(SUCCEEDED, 0)
        scale = min(1, MOST_KEPT / (bad + good or 1))
        runs = "-" * round(bad * scale), "+" * round(good * scale)
        old = self.outcomes.get(handler, Outcomes())
        new = old._replace(marks=(old.marks + "".join(sorted(runs, key=len)))[-MOST_KEPT:])
        if bad:
            new = new._replace(code=max(failed, key=failed.__getitem__), at=now)
        self.outcomes[handler] = new

    def answered(self, handler: str, seconds: float, now: float) -> None:
        before = self.answers.get(handler, Answers())
        self.answers[handler] = Answers(max(seconds, before.slowest * _FADING), now)

    def turned_away(self, tenant: str, code: str, now: float) -> None:
        before = self.refused.get(tenant)
        keep(self.refused, tenant, Refused(before.tasks + 1 if before else 1, code, now))

    def joined(self, task: str) -> None:
        if self.policy_failures:
            self.policy_failures.pop(task_key(task), None)

    def admitted(self, tenant: str, created: float) -> None:
        """Only a task from after the last refusal shows that its cause is gone."""
        if (refused := self.refused.get(tenant)) and created > refused.at:
            del self.refused[tenant]


def keep(entries: dict[str, T], key: str, value: T, most: int = MOST_KEPT) -> None:
    """Add an entry as the newest, and drop the oldest if there are too many."""
    entries.pop(key, None)
    entries[key] = value
    if len(entries) > most:
        del entries[next(iter(entries))]
