"""Holds the evidence of a run against the promises."""

import heapq
from bisect import bisect_right
from collections import defaultdict
from itertools import pairwise

from sluicegate import Status
from sluicegate.model.records import ErrorCode
from sluicegate.testing.log import Log
from tests.chaos import attention_judge, contest_judge, delivery_judge, direct_judge, usage_judge
from tests.chaos.backend import result_of
from tests.chaos.evidence import Reading, Violation
from tests.chaos.plan import ACCOUNT, CONCURRENCY, CONTESTED, KEY, RATE, TENANT, UNPOLLED


def judge(evidence):
    checks = (
        _limits,
        _pauses,
        _delays,
        _second_jobs,
        _endings,
        _results,
        delivery_judge.events,
        delivery_judge.files,
        attention_judge.attention,
        _held_slots,
        usage_judge.counts,
        _vanishing,
        _rate_afterwards,
        _callbacks,
        _encryption,
        contest_judge.fairness,
    )
    return [violation for check in checks for violation in check(evidence)]


def readings(evidence):
    yield from _rate_readings(evidence)
    yield from usage_judge.page_rate_readings(evidence)
    yield from usage_judge.budget_readings(evidence)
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
        creators = {submit.job_id: submit for submit in reversed(log.submits)}
        for job in log.jobs:
            if (submit := creators.get(job.id)) and evidence.is_thawed(submit):
                continue
            _, account = evidence.key_owners.get(submit and submit.api_key, (None, None))
            for key, end in (
                ((CONCURRENCY, provider), job.end),
                ((ACCOUNT, f"{provider}/{job.account}"), job.end),
                ((KEY, f"{provider}/{account}"), job.end),
                ((TENANT, job.tenant), min(job.end, evidence.end_of_life(job))),
            ):
                if key in evidence.limits and job.start < end:
                    holdings[key].append((job.start, end, job.name))
    return holdings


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
    if not evidence.find or direct_judge.may_be_unknown(evidence, spec):
        yield Status.SUBMIT_UNKNOWN
    if spec.id in evidence.stopped - evidence.revived:
        yield Status.CANCELED
    if spec.timeout:
        yield Status.TRACKING_TIMED_OUT


def _as_job(evidence, spec, jobs):
    error = evidence.records[spec.id].error
    if error and error.code == ErrorCode.OVER_BUDGET and usage_judge.could_not_fit(evidence, spec):
        yield Status.FAILED
    for job in jobs[-1:]:
        if job.error != "canceled" or spec.id in evidence.stopped or spec.timeout:
            yield Status.FAILED if job.error else Status.SUCCEEDED


def _results(evidence):
    all_jobs = evidence.jobs()
    for spec in evidence.specs:
        record = evidence.records.get(spec.id)
        if record and record.status.final and record.status not in _cut_short(evidence, spec):
            for job in (job for job in all_jobs[spec.id] if not job.error):
                if record.result != result_of(job, evidence.files_url):
                    yield Violation("result", f"{spec.id} lacks the result of job {job.id}")


def held(status):
    """All that a deployment still counts as in use, or as reserved."""
    counts = {f"tenant {tenant.name}": tenant.active for tenant in status.tenants}
    counts |= {f"provider {provider.name}": provider.running for provider in status.providers}
    for each in (*status.providers, *status.tenants):
        counts[f"the budget of {each.name}"] = sum(limit.reserved for limit in each.limits)
    return {holder: count for holder, count in counts.items() if count}


def _held_slots(evidence):
    if evidence.status is None:
        yield Violation("held slot", "the deployment did not report its status")
        return
    for holder, count in held(evidence.status).items():
        yield Violation("held slot", f"{holder} still has {count} in use")


def _vanishing(evidence):
    """While Temporal has every task, a journal that depended on them would pass too."""
    if not any(at <= evidence.storm_began for at in evidence.vanished.values()):
        yield Violation("retention", "no task had vanished when the faults began")


def _callbacks(evidence):
    """Each is taken, unless `serve` or Temporal is away, and has its job polled."""
    log = sum(evidence.logs.values(), Log())
    for callback in log.callbacks:
        if callback.status not in (200, 503, None):
            yield Violation("callback", f"that of {callback.name} got a {callback.status}")
    for job in (job for job in log.jobs if job.name == UNPOLLED):
        if not any(poll.name == UNPOLLED and poll.at >= job.end for poll in log.polls):
            yield Violation("callback", f"none had the job of {UNPOLLED} polled")


def _encryption(evidence):
    """The runs without encryption show that the search of the database can find something."""
    if evidence.encrypted and evidence.readable:
        yield Violation("encryption", "the database shows a task's parameters")
    if not (evidence.encrypted or evidence.readable):
        yield Violation("encryption", "the search finds no parameters even in plain text")


def _rate_afterwards(evidence):
    """With one token lost for good, no second could be full."""
    for provider in (name for name in evidence.logs if name != CONTESTED):
        peak = evidence.bursts.get(provider, Log()).peak_rate()
        if peak < (limit := evidence.limits[RATE, provider]):
            yield Violation("rate afterwards", f"{provider} reached only {peak} of {limit}/s")
