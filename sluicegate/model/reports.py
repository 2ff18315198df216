"""What admission and the ledger tell operators."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Literal, Self

from pydantic import BaseModel

from sluicegate.model.alerts import Alert
from sluicegate.model.limits import Kind, Limit
from sluicegate.model.records import Status
from sluicegate.model.usage import TASKS, ZERO, Amount

Reason = Literal[
    "ended",
    "submitting",
    "running",
    "no_worker",
    "delayed",
    "task_paused",
    "backing_off",
    "policy",
    "provider_paused",
    "stopped",
    "no_ledger",
    "tenant_quota",
    "tenant_budget",
    "budget",
    "account_concurrency",
    "provider_concurrency",
    "unanswered_submits",
    "rate",
    "in_line",
    "not_in_line",
]
"""Of several that hold, the first is named."""


Origin = Literal["file", "*", "plan", "operator", "provider", "refusals", "start"]
Scope = Literal["provider", "account", "handler"]


class Source(BaseModel):
    """Where a limit comes from."""

    origin: Origin = "file"
    by: str | None = None
    """The operator who set it, or the handler whose replies state it."""
    beneath: str | None = None
    """The limit that holds again once an operator's is reset."""

    def __str__(self) -> str:
        match self.origin:
            case "operator":
                over = f", over {self.beneath}" if self.beneath else ""
                return f"set at run time{f' by {self.by}' if self.by else ''}{over}"
            case "provider":
                return f"stated by the provider for handler {self.by}"
            case "start":
                return "a gentle start, until the provider states its limit"
            case "refusals":
                return "found from the provider's refusals"
        return {"file": "from the file", "*": 'from "*"', "plan": "from its plan"}[self.origin]


class WindowUse(BaseModel):
    rate: str
    limit: int
    used: int
    source: Source = Source()


class LimitUse(BaseModel):
    """Any limit but a number of jobs at once, a quota, and a provider's own rate of tasks."""

    name: str
    """As it is written, such as "50 pages/month"."""
    kind: Kind
    unit: str
    limit: Amount
    used: Amount
    reserved: Amount = ZERO
    """The part of `used` that is the estimates of tasks under way."""
    resets_at: datetime | None = None
    overridden: bool = False
    source: Source = Source()

    @classmethod
    def of(cls, limit: Limit, used: Decimal, source: Source) -> Self:
        return cls(
            name=limit.name,
            kind=limit.kind,
            unit=limit.unit,
            limit=limit.amount,
            used=used,
            overridden=source.origin in ("operator", "plan"),
            source=source,
        )


class PauseStatus(BaseModel):
    by: str
    reason: str
    since: datetime
    until: datetime | None


class StopStatus(BaseModel):
    """Submits held back because of the provider's answers."""

    scope: Scope
    name: str
    reason: str
    next_try: datetime
    partial: bool = False
    """Other tasks of the scope succeed, and only those that fail are held back."""
    tenant: str | None = None
    """Whose those are."""


class AccountStatus(BaseModel):
    name: str
    concurrency: int | None
    overridden: bool
    """The limit was set at run time."""
    running: int
    waiting: int
    limits: list[LimitUse] = []
    pooled: bool = False
    concurrency_source: Source | None = None


class Bottleneck(BaseModel):
    """A limit, pause or stop that waiting tasks stand behind."""

    reason: Reason
    message: str
    waiting: int
    stuck: bool = False
    """No job's end will let them start. It takes a new period, or a person."""


class ProviderStatus(BaseModel):
    name: str
    rate: list[WindowUse]
    rate_overridden: bool
    concurrency: int | None
    running: int
    waiting: int
    """Due tasks in line. Delayed tasks are not in line yet."""
    oldest_wait: float | None
    pause: PauseStatus | None
    stops: list[StopStatus]
    accounts: list[AccountStatus]
    waiting_by_tenant: dict[str, int]
    limits: list[LimitUse] = []
    problems: dict[str, str] = {}
    """By task, what the polls of its job keep running into. At most 20 are listed."""
    files_differ: bool = False
    """Live workers' files give it different limits. The strictest of each is shown and holds."""
    bottlenecks: list[Bottleneck] = []
    """What holds back the most tasks comes first. Five are listed, and some that are stuck."""
    drained_at: datetime | None = None
    """When the last task now waiting is likely to start. None if none waits, or nobody can tell."""
    job_seconds: float | None = None
    """How long a job has lately held its slot. None if none has ended, or the running are late."""
    submits_per_minute: list[int] = []
    """In each of the last 60 minutes, oldest first."""
    concurrency_source: Source | None = None
    attention: list[Alert] = []


class TenantStatus(BaseModel):
    name: str
    quota: int | None
    weight: float
    overridden: bool
    active: int
    waiting: int = 0
    limits: list[LimitUse] = []
    quota_source: Source | None = None


class DeploymentStatus(BaseModel):
    providers: list[ProviderStatus]
    tenants: list[TenantStatus]
    tenant_files_differ: bool = False
    """Live workers' files give tenants different terms. The strictest of each holds."""
    waiting_for_worker: int = 0
    """About how many tasks no worker has taken up yet. No provider's `waiting` counts a new one."""
    attention: list[Alert] = []
    """All that needs a person, the gravest first."""


SUCCEEDED = "succeeded"
"""In counts of outcomes. Each other key is an error code."""


class HealthRow(BaseModel):
    """How a handler's jobs have fared in a quarter of an hour, an hour or a day."""

    start: datetime
    provider: str
    handler: str
    succeeded: int = 0
    failed: dict[str, int] = {}
    """By error code. It includes the tasks that a budget or a full line has refused."""
    started: int = 0
    waited: float = 0
    """The seconds that those which started had been due, in sum."""
    usage: dict[str, Amount] = {}


UsageKey = Literal["tenant", "provider", "account", "handler", "day"]


class UsageRow(BaseModel):
    """What some jobs have used."""

    group: dict[UsageKey, str | None]
    usage: dict[str, Amount]
    """The unit `tasks` counts the jobs."""
    estimated: dict[str, Amount] = {}
    """The part of `usage` that is the estimates of jobs which have not reported yet."""


class UsageReport(list[UsageRow]):
    whole_since: datetime | None = None
    """Set if the journal begins later than was asked, so that earlier jobs may be missing."""


def units_of(rows: list[UsageRow]) -> list[str]:
    """The columns of a table of usage, with `tasks` first."""
    return [TASKS, *sorted({unit for row in rows for unit in row.usage} - {TASKS})]


STILL_PAUSED = "still paused"
"""What the log says after a timed pause that would have cut a longer one short."""


class Change(BaseModel):
    """An entry in the log of changes."""

    at: datetime
    by: str
    action: str
    """Such as pause, resume, rate, concurrency, quota, budget, plan, resolve or cancel."""
    provider: str | None = None
    account: str | None = None
    tenant: str | None = None
    task: str | None = None
    before: str | None = None
    """In words. None until a worker has carried the change out, and for many tenants at once."""
    after: str
    reason: str = ""
    until: datetime | None = None
    """When the pause that is in force ends."""
    pending: bool = False
    """No worker has carried it out yet. The next that runs will, before it starts any submit."""

    def __str__(self) -> str:
        """What has changed, such as "key-1: concurrency 3 → 5" or "Paused until 14:20 UTC"."""
        name = self.task or self.account or self.tenant or self.provider or self.subject
        if self.pending:
            limit = "" if self.action in ("pause", "resume") else f"{self.action} → "
            return f"{name}: {limit}{self.after}; this is logged, and holds once a worker runs"
        if self.action == "pause":
            end = f"until {_clock(self.until, self.at)}" if self.until else "until it is resumed"
            if self.after == STILL_PAUSED:
                return f"Still paused {end}, since an earlier pause lasts longer"
            return f"Paused {end}"
        if self.action == "resume":
            return "Resumed"
        if self.before is None:
            return f"{name}: {self.after}"
        change = "stays" if self.before == self.after else f"{self.before} →"
        return f"{name}: {self.action} {change} {self.after}"

    @property
    def subject(self) -> str:
        """What was changed, such as "account main at acme"."""
        if self.task:
            return f"task {self.task}"
        if self.account and self.provider:
            return f"account {self.account} at {self.provider}"
        if self.tenant:
            return f"tenant {self.tenant}"
        several = "tenants" if self.action == "plan" else "tasks"
        return f"provider {self.provider}" if self.provider else several


def _clock(moment: datetime, now: datetime) -> str:
    """With the date only if it is not today's, and with the seconds only if it is near."""
    moment, now = moment.astimezone(UTC), now.astimezone(UTC)
    date = "" if moment.date() == now.date() else f"{moment:%Y-%m-%d} "
    seconds = f":{moment:%S}" if moment - now < timedelta(minutes=5) else ""
    return f"{date}{moment:%H:%M}{seconds} UTC"


class Explanation(BaseModel):
    """What a task waits for."""

    id: str
    status: Status
    reason: Reason
    message: str
    problem: str | None = None
    """What it last ran into. The message says this too."""
    place: int | None = None
    """1 is next. Other tenants' turns are forecast, so it is approximate."""
    estimated_start: datetime | None = None
