"""The model provider's log, and the promises as judged from it."""

import math
from dataclasses import dataclass

from sluicegate.admission.provider import LONGEST_TERM

GRANT_AGE = LONGEST_TERM + 0.05
"""A lowered limit spares the grants already made: the longest term, and the request's travel."""
LOAN_AGE = 6.0
"""A lowered quota spares the loans already made: the ledger's answer and the grant, both late."""


class Violation(AssertionError):
    def __init__(self, promise, details):
        super().__init__(f"{promise}: {details}")
        self.promise = promise


class Setting:
    """A limit over time. None is no limit."""

    def __init__(self):
        self.value = None
        self._changes = []

    def set(self, now, value):
        self.value = value
        self._changes.append((now, value))

    def during(self, start, end):
        before = [value for at, value in self._changes if at < start]
        return before[-1:] + [value for at, value in self._changes if start <= at <= end]

    def loosest(self, start, end):
        return max(math.inf if value is None else value for value in self.during(start, end))


@dataclass
class Request:
    started: float
    arrived: float
    counted_by: float
    """The latest time at which admission may take it to have arrived."""
    account: str | None
    cost: dict


@dataclass
class Job:
    task: str
    account: str
    start: float
    end: float
    fails: bool
    estimate: int = 0
    used: int = 0
    hour: int = 0
    resent: bool = False


@dataclass
class Stint:
    """A task's time past PENDING_SUBMIT."""

    tenant: str
    start: float
    end: float = math.inf


class Log:
    def __init__(self, name, accounts):
        self.name = name
        self.requests, self.jobs, self.stints, self.pauses = [], [], [], []
        self.rate, self.concurrency = Setting(), Setting()
        self.accounts = {account: Setting() for account in accounts}

    def request(self, started, arrived, counted_by, account, cost):
        self.requests.append(Request(started, arrived, counted_by, account, cost))
        return self.requests[-1]

    def job(self, task, account, start, seconds, fails):
        self.jobs.append(Job(task, account, start, start + seconds, fails))
        return self.jobs[-1]

    def open_stint(self, tenant, now):
        self.stints.append(Stint(tenant, now))
        return self.stints[-1]

    def end_pause(self, now):
        if self.pauses:
            self.pauses[-1][1] = min(self.pauses[-1][1], now)

    def counted_since(self, start):
        return sum(request.counted_by > start for request in self.requests)

    def judge(self):
        last = {}
        for job in self.jobs:
            if (before := last.get(job.task)) and not (before.fails and before.end <= job.start):
                raise Violation("one job per task", f"{job.task} bought another after a good one")
            last[job.task] = job
        self._judge_rate()
        _judge_overlap("provider concurrency", self.name, self.jobs, self.concurrency, GRANT_AGE)
        for account, limit in self.accounts.items():
            jobs = [job for job in self.jobs if job.account == account]
            _judge_overlap("account concurrency", account, jobs, limit, GRANT_AGE)
        for start, end in self.pauses:
            if any(start < request.started < end for request in self.requests):
                raise Violation("pause", f"{self.name} got a submit while it was paused")

    def _judge_rate(self):
        times = sorted(request.arrived for request in self.requests)
        for index, at in enumerate(times):
            # Some rate that was in force must allow the window. A grant from before a change can
            # be in any window that starts up to a term after it.
            longest = max((w.seconds for rate in self.rate.during(0, at) for w in rate), default=0)
            rates = self.rate.during(at - longest - GRANT_AGE, at)
            if all(
                any(index >= n and at - times[index - int(n)] < span for n, span, _ in rate)
                for rate in rates
            ):
                raise Violation("rate", f"{self.name} got more than {', '.join(map(str, rates))}")


def judge_quotas(logs, quotas):
    for tenant, quota in quotas.items():
        stints = [stint for log in logs for stint in log.stints if stint.tenant == tenant]
        _judge_overlap("tenant quota", tenant, stints, quota, LOAN_AGE)


def _judge_overlap(promise, name, spans, setting, grace):
    for span in spans:
        count = sum(other.start <= span.start < other.end for other in spans)
        # A resend uses the slot that its first submit took, which a lowered limit leaves to it.
        since = 0 if getattr(span, "resent", False) else span.start - grace
        if count > (limit := setting.loosest(since, span.start)):
            raise Violation(promise, f"{name} had {count} at once, with a limit of {limit}")
