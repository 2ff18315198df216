"""Holds the evidence of a run against the promises. All times are `time.monotonic()`."""

import heapq
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from sluicegate import Status, TaskSpec, TaskSummary
from sluicegate.model.reports import DeploymentStatus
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
    began: float = 0
    wall_lead: float = 0
    """The wall clock, which records use, minus the monotonic one."""
    logs: dict[str, Log] = field(default_factory=dict)
    records: dict[str, TaskSummary] = field(default_factory=dict)
    changes: dict[tuple[str, str], list[Span]] = field(default_factory=lambda: defaultdict(list))
    pauses: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    thaws: list[tuple[str, float]] = field(default_factory=list)
    """A worker's API key, and when it was thawed."""
    stopped: set[str] = field(default_factory=set)
    """The tasks that a fault cancelled or terminated."""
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
        return any(
            submit.api_key == key and 0 <= submit.at - at < THAW_SECONDS for key, at in self.thaws
        )

    def thawed(self):
        return [s for log in self.logs.values() for s in log.submits if self.is_thawed(s)]

    def submits(self, provider):
        """In order of arrival, without those of a thawed worker."""
        submits = (s for s in self.logs[provider].submits if not self.is_thawed(s))
        return sorted(submits, key=lambda submit: submit.at)


def judge(evidence):
    checks = (_limits, _pauses, _delays, _second_jobs, _endings, _held_slots, _rate_afterwards)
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
            record = evidence.records.get(job.name)
            final = evidence.monotonic(record.ended_at) if record and record.ended_at else job.end
            for key, end in (
                ((CONCURRENCY, provider), job.end),
                ((ACCOUNT, f"{provider}/{job.account}"), job.end),
                ((TENANT, job.tenant), min(job.end, final)),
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
    for task, jobs in sum(evidence.logs.values(), Log()).jobs_per_name().items():
        if jobs > 1:
            yield Violation("second job", f"{task} has {jobs} jobs")


def _endings(evidence):
    jobs = {job.name: job for log in evidence.logs.values() for job in log.jobs}
    for spec in evidence.specs:
        record, job = evidence.records.get(spec.id), jobs.get(spec.id)
        if record is None or not record.status.final:
            yield Violation("unfinished", f"{spec.id} is {record.status if record else 'missing'}")
        elif record.status not in _fair_endings(evidence, spec, job):
            yield Violation("outcome", f"{spec.id} ended {record.status}: {record.error}")
        elif record.job_id not in (None, job and job.id):
            yield Violation("outcome", f"{spec.id} names job {record.job_id}, which is not its own")


def _fair_endings(evidence, spec, job):
    yield Status.SUBMIT_UNKNOWN
    if job:
        yield Status.FAILED if spec.params.get("fail") else Status.SUCCEEDED
    if spec.id in evidence.stopped:
        yield Status.CANCELED
    if spec.timeout:
        yield Status.TRACKING_TIMED_OUT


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
