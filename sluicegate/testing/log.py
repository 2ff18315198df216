"""What a simulated provider saw. Times are `time.monotonic()`."""

import math
import time
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import accumulate
from typing import Any, Self


@dataclass(kw_only=True)
class _Labelled:
    params: dict[str, Any] = field(default_factory=dict)
    """The body of the submit."""

    @property
    def name(self) -> Any:
        return self.params.get("name")

    @property
    def tenant(self) -> Any:
        return self.params.get("tenant")

    @property
    def account(self) -> Any:
        return self.params.get("account")


@dataclass
class RequestEntry(_Labelled):
    """A request, with its answer."""

    at: float
    api_key: str | None = None
    idempotency_key: str | None = None
    job_id: str | None = None
    status: int | None = None
    """None if the connection was dropped instead."""
    over_limit: str | None = None
    """The provider's own limit that refused it, if any. An injected 429 names none."""
    reference: str | None = None
    """What a submit called its job, or what a look-up asked for."""
    callback_url: str | None = None


@dataclass
class JobEntry(_Labelled):
    id: str
    start: float
    end: float = math.inf
    """In the future while the job runs; infinite if it runs until it is finished."""
    error: str | None = None
    reference: str | None = None
    failed_as: str = "error"
    """The status that polls report if the job fails."""
    api_key: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    """What the provider reports when the job has ended."""
    callback_url: str | None = None

    @property
    def running(self) -> bool:
        return time.monotonic() < self.end


@dataclass
class Log:
    """Add logs together to judge a limit that spans providers."""

    submits: list[RequestEntry] = field(default_factory=list)
    polls: list[RequestEntry] = field(default_factory=list)
    cancels: list[RequestEntry] = field(default_factory=list)
    jobs: list[JobEntry] = field(default_factory=list)
    finds: list[RequestEntry] = field(default_factory=list)
    results: list[RequestEntry] = field(default_factory=list)
    callbacks: list[RequestEntry] = field(default_factory=list)
    """Those that the provider has sent, with the status that it got for each."""

    def __add__(self, other: Self) -> Self:
        return type(self)(
            sorted(self.submits + other.submits, key=lambda entry: entry.at),
            sorted(self.polls + other.polls, key=lambda entry: entry.at),
            sorted(self.cancels + other.cancels, key=lambda entry: entry.at),
            sorted(self.jobs + other.jobs, key=lambda job: job.start),
            sorted(self.finds + other.finds, key=lambda entry: entry.at),
            sorted(self.results + other.results, key=lambda entry: entry.at),
            sorted(self.callbacks + other.callbacks, key=lambda entry: entry.at),
        )

    @property
    def names(self) -> list[Any]:
        """The names of all jobs, in the order in which they started."""
        return [job.name for job in self.jobs]

    @property
    def running(self) -> list[Any]:
        """The names of the jobs that are running now."""
        return [job.name for job in self.jobs if job.running]

    @property
    def over_limit(self) -> list[RequestEntry]:
        """The submits and polls that the provider's own limits refused."""
        return [entry for entry in self.submits + self.polls if entry.over_limit]

    def jobs_per_name(self) -> Counter[Any]:
        return Counter(self.names)

    def peak_rate(self, seconds: float = 1) -> int:
        """The most submits, refused ones too, in any sliding window of this length."""
        return _busiest_window(self.submits, seconds)

    def peak_poll_rate(self, seconds: float = 1) -> int:
        return _busiest_window(self.polls, seconds)

    def used(self, unit: str, *, tenant: str | None = None) -> Decimal:
        """What all jobs use of a unit, or those with this label."""
        amounts = (job.usage.get(unit) for job in self.jobs if tenant in (None, job.tenant))
        return sum((Decimal(str(amount or 0)) for amount in amounts), Decimal())

    def peak_running(
        self, *, account: str | None = None, tenant: str | None = None, api_key: str | None = None
    ) -> int:
        """The most jobs that ran at once: of all, or of those with these labels or this key."""
        changes = sorted(
            change
            for job in self.jobs
            if account in (None, job.account) and tenant in (None, job.tenant)
            if api_key in (None, job.api_key)
            for change in ((job.start, 1), (job.end, -1))
        )
        return max(accumulate(step for _, step in changes), default=0)


def _busiest_window(entries: list[RequestEntry], seconds: float) -> int:
    times = sorted(entry.at for entry in entries)
    return max((bisect_left(times, at + seconds) - i for i, at in enumerate(times)), default=0)
