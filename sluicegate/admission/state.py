"""What a provider's admission carries from one run of its workflow to the next."""

from dataclasses import dataclass, field
from typing import Literal, Self

from sluicegate.admission.backlog import BacklogState
from sluicegate.admission.breaker import CircuitBreaker
from sluicegate.admission.cost import Cost, decode
from sluicegate.admission.fair_queue import Turn
from sluicegate.admission.journal import Charge, Unwritten
from sluicegate.admission.loans import LoansState
from sluicegate.admission.messages import POOL, Entry, Lane, Limits, Need, Notice, Recall, Term
from sluicegate.admission.packing import Packer
from sluicegate.admission.rate import Sends
from sluicegate.admission.retry_pace import RetryPace
from sluicegate.admission.spending import Spending
from sluicegate.admission.symptoms import Symptoms
from sluicegate.model.budgets import Budget
from sluicegate.model.units import Window


@dataclass(slots=True)
class Holder:
    """A grant, and what it still holds. It is forgotten when it holds nothing."""

    number: int
    entry: Entry
    term: Term
    token: bool
    """Its request has not been reported as sent."""
    attempt: bool
    """Its outcome has not been reported."""
    job: bool
    tenant: bool
    withdrawn: bool = False
    lent_token: bool = False
    """It gave its token back while it got ready to send, and has had no term since."""
    account: str = ""
    """The one that was chosen, if its lane is a pool's."""
    quarter: int = 0
    """When its estimate counts against budgets. It is 0 if there is nothing left to correct."""
    reserved: bool = False
    """Its estimate is reserved, and not yet spent."""

    @property
    def lane(self) -> Lane:
        """With the account that it holds a slot of."""
        lane = self.entry.lane
        return lane._replace(account=self.account) if lane.account == POOL else lane

    @property
    def outlived(self) -> bool:
        """Its job goes on, though its tenant's task has ended."""
        return self.job and not self.tenant and bool(self.entry.lane.tenant)

    @property
    def cost(self) -> Cost:
        return decode(self.entry.ticket.cost)

    @property
    def charge(self) -> Charge:
        tenant, account, handler, _ = self.lane
        return Charge(tenant, account, self.quarter, self.entry.ticket.cost, handler)

    @classmethod
    def new(cls, number: int, entry: Entry, term: Term) -> Self:
        """A grant that has just been made, and holds all that its lane needs."""
        lane = entry.lane
        sends = lane.need is not Need.TRACK
        return cls(number, entry, term, sends, sends, lane.need is not Need.RESEND, lane.borrows)


@dataclass(slots=True)
class Recent:
    """The sends that the windows of one account, or of the provider, count in one unit."""

    sends: Sends
    seconds: float
    """The longest of those windows."""

    @property
    def until(self) -> float:
        return self.sends.times[-1] + self.seconds


@dataclass(frozen=True)
class Paused:
    by: str
    reason: str
    since: float
    until: float | None


@dataclass
class AdmissionState:
    provider: str
    epoch: str
    """Random, so that grants and pages of a deleted predecessor are never taken for ours."""
    version: Literal[3] = 3
    """The format. A worker of another must not take this state for its own."""
    limits: Limits = field(default_factory=Limits)
    """The strictest of `files`."""
    rate_override: tuple[Window, ...] | None = None
    rate_replaces: bool = False
    """The override is the whole rate, and does not lie over the file's."""
    account_overrides: dict[str, int] = field(default_factory=dict)
    paused: Paused | None = None
    stops: CircuitBreaker = field(default_factory=CircuitBreaker)

    backlog: BacklogState = field(default_factory=BacklogState)
    turns: list[Turn] = field(default_factory=list)
    full: list[bool] = field(default_factory=list)
    """Whether each queue's tenant is full. This and `turns` follow the order of the queues."""
    loans: LoansState = field(default_factory=LoansState)
    grants: int = 0
    holders: dict[str, Holder] = field(default_factory=dict)

    sends: Sends = field(default_factory=Sends)
    last_start: float = 0
    """The latest not-before time of a grant that was used."""
    even_until: float = 0
    """The provider has refused a burst, so sends are evenly spaced until then."""
    answering: tuple[float, float] = (0, 0)
    """A moving average of the submits that the provider was busy answering, and its time."""
    job_seconds: list[float] = field(default_factory=list)

    notices: int = 0
    unacknowledged: dict[int, Notice] = field(default_factory=dict)

    files: dict[str, Limits] = field(default_factory=dict)
    """The limits that live workers' files give, by the digest of the file."""
    retry_pace: RetryPace = field(default_factory=RetryPace)
    symptoms: Symptoms = field(default_factory=Symptoms)
    recall: Recall | None = None
    untimed_sends: int = 0
    """Requests that were under way during a rebuild. They count as sent at the next decision."""

    budget_overrides: dict[str, tuple[Budget, ...]] = field(default_factory=dict)
    budget_replaces: dict[str, bool] = field(default_factory=dict)
    windows: dict[str, Recent] = field(default_factory=dict)
    spending: Spending = field(default_factory=Spending)
    uncorrected: dict[str, Charge] = field(default_factory=dict)
    """By grant, the latest estimates that were spent with no word on what was really used."""
    journal: Unwritten = field(default_factory=Unwritten)
    claiming_since: dict[str, float] = field(default_factory=dict)
    """When some tasks that need several windows first waited for one."""
    parked: list[float] = field(default_factory=list)
    """Until when each queue waits for its tenant's budget, or 0. It follows their order."""


STATE = Packer(AdmissionState)
