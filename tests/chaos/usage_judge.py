"""The checks on usage: rates in a unit, budgets, and what the deployment has counted."""

from collections import defaultdict, deque
from dataclasses import dataclass

from sluicegate import Status
from sluicegate.testing.log import Log
from tests.chaos.evidence import Reading, Violation
from tests.chaos.plan import BUDGET, COUNT, PAGE_RATE

_REPORTED_WITHIN = 5
"""The seconds from a job's end until a poll has seen it and the ledger has heard."""


@dataclass(frozen=True)
class _Sum:
    jobs: int = 0
    pages: int = 0

    @classmethod
    def of(cls, usage):
        return cls(usage.get("tasks", 0), usage.get("pages", 0))

    def __add__(self, other):
        return _Sum(self.jobs + other.jobs, self.pages + other.pages)

    def __str__(self):
        return f"{self.jobs} jobs of {self.pages} pages"


def page_rate_readings(evidence):
    for provider in evidence.logs:
        if limit := evidence.limits.get((PAGE_RATE, provider)):
            window = deque()
            for submit in evidence.submits(provider):
                window.append(submit)
                while window[0].at <= submit.at - 1:
                    window.popleft()
                used = sum(map(_estimate, window))
                yield Reading(PAGE_RATE, provider, used, limit, submit.at, submit.name)


def budget_readings(evidence):
    """As each job starts, those that still run count in full, since none has reported yet."""
    for subject, jobs in _jobs_by_payer(evidence).items():
        if limit := evidence.limits.get((BUDGET, subject)):
            for count, new in enumerate(jobs, 1):
                used = sum(
                    _estimate(job) if job.end >= new.start else _used(job) for job in jobs[:count]
                )
                yield Reading(BUDGET, subject, used, limit, new.start, new.name)


def could_not_fit(evidence, spec):
    """Whether the task's tenant may have had too little of its budget left."""
    if (limit := evidence.limits.get((BUDGET, spec.tenant))) is None:
        return False
    refused_at = evidence.records[spec.id].ended_at.timestamp() - evidence.wall_lead

    def counted(job):
        """The job of a task that was cancelled counts as its estimate until it reports."""
        unreported = job.start <= refused_at <= job.end + _REPORTED_WITHIN
        return _estimate(job) if unreported and job.name in evidence.stopped else _used(job)

    billed = sum(map(counted, _jobs_by_payer(evidence)[spec.tenant]))
    doubted = sum(_estimate(each) for each in _in_doubt(evidence) if each.tenant == spec.tenant)
    return billed + doubted + _estimate(spec) > limit


def counts(evidence):
    if evidence.status is not None:
        yield from _journal_against_bills(evidence)
        yield from _budgets_against_journal(evidence)


def _journal_against_bills(evidence):
    """For each provider and tenant, in jobs and in pages."""
    bills, journal, estimated = (defaultdict(_Sum) for _ in range(3))
    for provider, log in evidence.logs.items():
        for job in log.jobs:
            bills[provider, job.tenant] += _Sum(1, _used(job))
    for row in evidence.usage:
        payer = row.group["provider"], row.group["tenant"]
        journal[payer] += _Sum.of(row.usage)
        estimated[payer] += _Sum.of(row.estimated)
    for payer in dict.fromkeys([*bills, *journal]):
        if not any(
            journal[payer] == bills[payer] + surplus and estimated[payer].pages >= guessed
            for surplus, guessed in _ways_to_count(evidence, *payer)
        ):
            counted = f"{journal[payer]}, with {estimated[payer].pages} pages estimated"
            problem = f"the journal has {counted}, and the bill has {bills[payer]}"
            yield Violation(COUNT, f"for {payer[1] or 'no tenant'} at {payer[0]} {problem}")


def _ways_to_count(evidence, provider, tenant):
    """Each surplus over the bill that is right, with the pages that must be called estimates.

    Only a submit whose outcome nobody learnt makes one. It counts as its estimate, in place of
    the job that it made, if it made one.
    """
    ways, jobs = {(_Sum(), 0)}, evidence.logs.get(provider, Log()).jobs
    for spec in (s for s in _in_doubt(evidence) if (s.handler, s.tenant) == (provider, tenant)):
        pages, last = _estimate(spec), [job for job in jobs if job.name == spec.id][-1:]
        surpluses = [_Sum(0, pages - _used(job)) for job in last]
        if all(job.error for job in last):  # Only a job that has failed is followed by a submit.
            surpluses.append(_Sum(1, pages))
        ways |= {(sum_ + more, guessed + pages) for sum_, guessed in ways for more in surpluses}
    return ways


def _in_doubt(evidence):
    """The tasks that may have ended without learning the outcome of their last submit."""
    for spec in evidence.specs:
        record = evidence.records.get(spec.id)
        stopped = spec.id in evidence.stopped and not (record and record.job_id)
        if stopped or (record and record.status is Status.SUBMIT_UNKNOWN):
            yield spec


def _budgets_against_journal(evidence):
    shown = {
        each.name: [limit for limit in each.limits if limit.kind == "budget"]
        for each in (*evidence.status.providers, *evidence.status.tenants)
    }
    for subject in (subject for kind, subject in evidence.limits if kind == BUDGET):
        used = sum(budget.used for budget in shown.get(subject, ()))
        rows = (row for row in evidence.usage if subject in row.group.values())
        if used != (journal := sum(row.usage.get("pages", 0) for row in rows)):
            problem = f"counts {used} pages, and the journal has {journal}"
            yield Violation(COUNT, f"the budget of {subject} {problem}")


def billed_pages(evidence):
    return sum(_used(job) for log in evidence.logs.values() for job in log.jobs)


def _jobs_by_payer(evidence):
    jobs = defaultdict(list)
    for provider, log in evidence.logs.items():
        for job in log.jobs:
            jobs[provider].append(job)
            jobs[job.tenant].append(job)
    return defaultdict(list, {k: sorted(v, key=lambda job: job.start) for k, v in jobs.items()})


def _estimate(entry):
    return entry.params.get("pages", 0)


def _used(job):
    """A job that fails reports nothing."""
    return _estimate(job) if job.error else job.params.get("used", _estimate(job))
