"""The checks on usage: rates in a unit, budgets, and what the deployment has counted."""

from collections import defaultdict, deque

from sluicegate import Status
from tests.chaos.evidence import Reading, Violation
from tests.chaos.plan import BUDGET, COUNT, PAGE_RATE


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
    limit = evidence.limits.get((BUDGET, spec.tenant))
    return limit is not None and _owed(evidence, spec.tenant)[1] + _estimate(spec) > limit


def counts(evidence):
    if evidence.status is None:
        return
    shown = {
        each.name: [limit for limit in each.limits if limit.kind == "budget"]
        for each in (*evidence.status.providers, *evidence.status.tenants)
    }
    for subject in (subject for kind, subject in evidence.limits if kind == BUDGET):
        least, most = _owed(evidence, subject)
        used = sum(budget.used for budget in shown.get(subject, ()))
        if not least <= used <= most:
            owed = least if least == most else f"{least} to {most}"
            yield Violation(COUNT, f"{subject} is counted {used} pages, and owes {owed}")
        rows = [row for row in evidence.usage if subject in row.group.values()]
        journal = sum(row.usage.get("pages", 0) for row in rows)
        certain = journal - sum(row.estimated.get("pages", 0) for row in rows)
        if journal != used or certain > least:
            problem = f"{journal} pages in the journal, {certain} of them certain"
            yield Violation(
                COUNT, f"{subject} has {problem}; it is counted {used} and owes {least}"
            )


def _owed(evidence, subject):
    """The least and the most that a provider or a tenant may be counted in the end.

    They differ by the submits whose outcome nobody learnt, which count as their estimates.
    """
    jobs = defaultdict(list)
    for job in _jobs_by_payer(evidence)[subject]:
        jobs[job.name].append(job)
    least = most = 0
    for spec in (spec for spec in evidence.specs if subject in (spec.handler, spec.tenant)):
        used, record = sum(map(_used, jobs[spec.id])), evidence.records.get(spec.id)
        unknown = spec.id in evidence.stopped and not (record and record.job_id)
        unknown = unknown or (record and record.status is Status.SUBMIT_UNKNOWN)
        least += used
        most += _estimate(spec) * max(1, len(jobs[spec.id])) if unknown else used
    return least, most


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
