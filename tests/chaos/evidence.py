"""What a run gathers, and what the judge makes of it. All times are `time.monotonic()`."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from sluicegate import Record, TaskSpec
from sluicegate.admission.provider import LONGEST_TERM
from sluicegate.model.alerts import Alert
from sluicegate.model.reports import DeploymentStatus, UsageRow
from sluicegate.testing.log import Log

THAW_SECONDS = 1
"""A submit counts as a thawed worker's if it comes from that worker this soon after the thaw."""


class Span(NamedTuple):
    """While another limit than the file's applied."""

    limit: int
    start: float
    end: float


class Cut(NamedTuple):
    """While a worker was dead or frozen, or a provider was down. Answers may be lost then."""

    victim: str
    """The worker's API key, or the provider's name."""
    start: float
    end: float


class Violation(NamedTuple):
    check: str
    message: str


class Reading(NamedTuple):
    """The use of a limit, just as a submit or a job added to it."""

    kind: str
    subject: str
    used: int
    limit: int
    at: float
    task: str


class Delivery(NamedTuple):
    """A webhook that its receiver took."""

    task: str
    status: str
    signed: bool


class Look(NamedTuple):
    """At the list of what needs attention."""

    at: float
    """When it was asked for, so that a slow answer counts against nothing."""
    alerts: list[Alert]
    answered: bool = True


@dataclass
class Lasting:
    """A fault that was held, with the kind of alert and the word in its text that name it."""

    name: str
    kind: str
    subject: str
    since: float = math.inf
    looks: list[Look] = field(default_factory=list)
    """All that were taken while it was held."""


@dataclass
class Evidence:
    limits: dict[tuple[str, str], int]
    specs: list[TaskSpec]
    """The tasks that meet the faults. The logs have others too."""
    find: bool = True
    """Every provider that has jobs can look one up."""
    encrypted: bool = False
    began: float = 0
    wall_lead: float = 0
    """The wall clock, which records use, minus the monotonic one."""
    logs: dict[str, Log] = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)
    changes: dict[tuple[str, str], list[Span]] = field(default_factory=lambda: defaultdict(list))
    pauses: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    thaws: list[tuple[str, float]] = field(default_factory=list)
    """A worker's API key, and when it was thawed."""
    cuts: list[Cut] = field(default_factory=list)
    stopped: set[str] = field(default_factory=set)
    """The tasks that a fault cancelled or terminated."""
    revived: set[str] = field(default_factory=set)
    """Those of them that were retried after their last stop."""
    retries: Counter[str] = field(default_factory=Counter)
    life_ends: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """When each life of a task ended that a retry, a reset or a callback replaced."""
    key_owners: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each key that a provider issued, the API key of its worker, and its account."""
    finals: set[tuple[str, str]] = field(default_factory=set)
    """Each task and status that `on_final` took."""
    faults: Counter[str] = field(default_factory=Counter)
    status: DeploymentStatus | None = None
    """What the deployment said it held, after the last task."""
    usage: list[UsageRow] = field(default_factory=list)
    """What the journal had then, by provider and tenant."""
    bursts: dict[str, Log] = field(default_factory=dict)
    """Each provider's last burst after the faults."""
    vanished: dict[str, float] = field(default_factory=dict)
    """When each task was found to be gone, at the end of its retention."""
    storm_began: float = math.inf
    contest_ended: float = math.inf
    """Until then the badly behaved tenants misbehaved."""
    polite_stops: dict[int, str] = field(default_factory=dict)
    """What `why` said of a stop in the polite tenant's way, by how many jobs that had got."""
    readable: bool = True
    """The database's files showed a task's parameter."""
    files_url: str = ""
    files: dict[str, list[tuple[int, str]] | str] = field(default_factory=dict)
    """By task, the size and digest of each file as a client read it, or the error."""
    deliveries: set[Delivery] = field(default_factory=set)
    lasting: list[Lasting] = field(default_factory=list)
    all_clears: dict[str, Look] = field(default_factory=dict)
    """The last look, each time that all faults were over and a person had seen to the list."""
    stalled: bool = False
    """The run gave up waiting during or after the lasting faults."""
    late_records: dict[str, Record] = field(default_factory=dict)
    """Those of the tasks that came with the lasting faults. The logs do not have their jobs."""

    def all_records(self):
        return [*self.records.values(), *self.late_records.values()]

    def monotonic(self, moment):
        return moment.timestamp() - self.wall_lead

    def limit(self, key, at):
        spans = (span.limit for span in self.changes.get(key, ()) if span.start <= at < span.end)
        return max(spans, default=self.limits[key])

    def is_thawed(self, submit):
        worker, _ = self.key_owners.get(submit.api_key, (submit.api_key, None))
        return any(worker == key and 0 <= submit.at - at < THAW_SECONDS for key, at in self.thaws)

    def jobs(self):
        """Each task's jobs, oldest first."""
        jobs = defaultdict(list)
        for job in sum(self.logs.values(), Log()).jobs:
            jobs[job.name].append(job)
        return jobs

    def end_of_life(self, job):
        """When the life of the task that bought this job ended. Its request may come just after."""
        record = self.records.get(job.name)
        last = self.monotonic(record.ended_at) if record and record.ended_at else job.end
        earlier = (at for at in self.life_ends.get(job.name, ()) if at > job.start - LONGEST_TERM)
        return min([last, *earlier])

    def thawed(self):
        return [s for log in self.logs.values() for s in log.submits if self.is_thawed(s)]

    def submits(self, provider):
        """In order of arrival, without those of a thawed worker."""
        submits = (s for s in self.logs[provider].submits if not self.is_thawed(s))
        return sorted(submits, key=lambda submit: submit.at)
