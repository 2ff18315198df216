"""Holds the evidence of a run against the promises. All times are `time.monotonic()`."""

import heapq
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from sluicegate import Record, Status, TaskSpec
from sluicegate.admission.provider import LONGEST_TERM
from sluicegate.model.records import ErrorCode
from sluicegate.model.reports import DeploymentStatus
from sluicegate.testing import SimulatedProvider
from sluicegate.testing.log import Log
from tests.chaos.plan import ACCOUNT, CONCURRENCY, RATE, TENANT

THAW_SECONDS = 1
"""A submit counts as a thawed worker's if it comes from that worker this soon after the thaw."""


class Span(NamedTuple):
    """While another limit than the file's applied."""

    limit: int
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


@dataclass
class Evidence:
    limits: dict[tuple[str, str], int]
    specs: list[TaskSpec]
    find: bool = True
    """Every provider can look a job up."""
    began: float = 0
    wall_lead: float = 0
    """The wall clock, which records use, minus the monotonic one."""
    logs: dict[str, Log] = field(default_factory=dict)
    records: dict[str, Record] = field(default_factory=dict)
    changes: dict[tuple[str, str], list[Span]] = field(default_factory=lambda: defaultdict(list))
    pauses: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    thaws: list[tuple[str, float]] = field(default_factory=list)
    """A worker's API key, and when it was thawed."""
    stopped: set[str] = field(default_factory=set)
    """The tasks that a fault cancelled or terminated."""
    revived: set[str] = field(default_factory=set)
    """Those of them that were retried after their last stop."""
    retries: Counter[str] = field(default_factory=Counter)
    life_ends: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """When each life of a task ended that a retry or a reset replaced."""
    key_owners: dict[str, str] = field(default_factory=dict)
    """For each key that a provider issued, the API key of the worker that got it."""
    finals: set[tuple[str, str]] = field(default_factory=set)
    """Each task and status that `on_final` took."""
    faults: Counter[str] = field(default_factory=Counter)
    status: DeploymentStatus | None = None
    """What the deployment said it held, after the last task."""
    bursts: dict[str, Log] = field(default_factory=dict)
    """Each provider's last burst after the faults."""

    def monotonic(self, moment):
        return moment.timestamp() - self.wall_lead

    def limit(self, key, at):
        spans = (span.limit for span in self.changes.get(key, ()) if span.start <= at < span.end)
        return max(spans, default=self.limits[key])

    def is_thawed(self, submit):
        worker = self.key_owners.get(submit.api_key, submit.api_key)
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


def judge(evidence):
    checks = (
        _limits,
        _pauses,
        _delays,
        _second_jobs,
        _endings,
        _results,
        _finals,
        _held_slots,
        _rate_afterwards,
    )
    return [violation for check in checks for violation in check(evidence)]


def readings(evidence):
    yield from _rate_readings(evidence)
    for key, jobs in _holdings(evidence).items():
        ends = []
        for start, end, task in sorted(jobs):
            while ends and ends[0] <= start:
                heapq.heappop(ends)
            heapq.heappush(ends, end)
            yield Reading(*key, len(ends), evidence.limit(key, start), start, task)


def _rate_readings(evidence):
    for provider in evidence.logs:
        submits = evidence.submits(provider)
        times = [submit.at for submit in submits]
        for count, submit in enumerate(submits, 1):
            used = count - bisect_right(times, submit.at - 1)
            limit = evidence.limit((RATE, provider), submit.at)
            yield Reading(RATE, provider, used, limit, submit.at, submit.name)


def _holdings(evidence):
    """For each limit on concurrency, when each job counted against it."""
    holdings = defaultdict(list)
    for provider, log in evidence.logs.items():
        apart = _jobs_of_thawed(evidence, log)
        for job in (job for job in log.jobs if job.id not in apart):
            for key, end in (
                ((CONCURRENCY, provider), job.end),
                ((ACCOUNT, f"{provider}/{job.account}"), job.end),
                ((TENANT, job.tenant), min(job.end, evidence.end_of_life(job))),
            ):
                if key in evidence.limits and job.start < end:
                    holdings[key].append((job.start, end, job.name))
    return holdings


def _jobs_of_thawed(evidence, log):
    creators = {submit.job_id: submit for submit in reversed(log.submits)}
    return {job for job, submit in creators.items() if evidence.is_thawed(submit)}


def _limits(evidence):
    for kind, subject, used, limit, at, task in readings(evidence):
        if used > limit:
            when = f"{at - evidence.began:.2f} s"
            yield Violation(kind, f"{subject} had {used} against {limit} at {when}, with {task}")


def _pauses(evidence):
    for provider, pauses in evidence.pauses.items():
        for submit in evidence.submits(provider):
            if any(start < submit.at < end for start, end in pauses):
                yield Violation("pause", f"{submit.name} reached {provider} while it was paused")


def _delays(evidence):
    due = {
        spec.id: evidence.monotonic(evidence.records[spec.id].created_at) + spec.delay
        for spec in evidence.specs
        if spec.delay and spec.id in evidence.records
    }
    for log in evidence.logs.values():
        for submit in log.submits:
            if submit.name in due and (early := due[submit.name] - submit.at) > 0:
                yield Violation("delay", f"{submit.name} was sent {early:.3f} s early")


def _second_jobs(evidence):
    """A retry may replace a job that has failed. Nothing else may buy another."""
    for task, jobs in evidence.jobs().items():
        replaced = all(old.error and old.end <= new.start for old, new in pairwise(jobs))
        if not replaced or len(jobs) > 1 + evidence.retries[task]:
            yield Violation("second job", f"{task} has {len(jobs)} jobs")


def _endings(evidence):
    all_jobs = evidence.jobs()
    for spec in evidence.specs:
        record, jobs = evidence.records.get(spec.id), all_jobs[spec.id]
        if record is None or not record.status.final:
            yield Violation("unfinished", f"{spec.id} is {record.status if record else 'missing'}")
        elif record.status not in {*_cut_short(evidence, spec), *_as_job(evidence, spec, jobs)}:
            yield Violation("outcome", f"{spec.id} ended {record.status}: {record.error}")
        elif record.job_id not in (None, *(job.id for job in jobs)):
            yield Violation("outcome", f"{spec.id} names job {record.job_id}, which is not its own")


def _cut_short(evidence, spec):
    """The statuses with which a task may end whatever became of its job."""
    if not evidence.find:
        yield Status.SUBMIT_UNKNOWN
    if spec.id in evidence.stopped - evidence.revived:
        yield Status.CANCELED
    if spec.timeout:
        yield Status.TRACKING_TIMED_OUT


def _as_job(evidence, spec, jobs):
    for job in jobs[-1:]:
        if job.error != "canceled" or spec.id in evidence.stopped or spec.timeout:
            yield Status.FAILED if job.error else Status.SUCCEEDED


def _results(evidence):
    all_jobs = evidence.jobs()
    for spec in evidence.specs:
        record = evidence.records.get(spec.id)
        if record and record.status.final and record.status not in _cut_short(evidence, spec):
            for job in (job for job in all_jobs[spec.id] if not job.error):
                if record.result != SimulatedProvider.result_of(job):
                    yield Violation("result", f"{spec.id} lacks the result of job {job.id}")


def untold(evidence):
    """The ended tasks whose records `on_final` has still to take."""
    return [
        record
        for record in evidence.records.values()
        if record.status.final and (record.id, record.status) not in evidence.finals
        # A task that is terminated before any worker has seen it has nobody to tell.
        if not (record.error and record.error.code == ErrorCode.TERMINATED)
    ]


def _finals(evidence):
    for record in untold(evidence):
        yield Violation("on_final", f"it never took {record.id} as {record.status}")


def held(status):
    """All that a deployment still counts as in use."""
    counts = {f"tenant {tenant.name}": tenant.active for tenant in status.tenants}
    counts |= {f"provider {provider.name}": provider.running for provider in status.providers}
    return {holder: count for holder, count in counts.items() if count}


def _held_slots(evidence):
    if evidence.status is None:
        yield Violation("held slot", "the deployment did not report its status")
        return
    for holder, count in held(evidence.status).items():
        yield Violation("held slot", f"{holder} still has {count} in use")


def _rate_afterwards(evidence):
    """With one token lost for good, no second could be full."""
    for provider in evidence.logs:
        peak = evidence.bursts.get(provider, Log()).peak_rate()
        if peak < (limit := evidence.limits[RATE, provider]):
            yield Violation("rate afterwards", f"{provider} reached only {peak} of {limit}/s")
