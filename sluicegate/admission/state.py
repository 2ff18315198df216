"""What a provider's admission carries from one run of its workflow to the next."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple, Self

from sluicegate.admission.backlog import BacklogState
from sluicegate.admission.breaker import Stop
from sluicegate.admission.cost import Cost, add, counted, decode
from sluicegate.admission.fair_queue import Turn
from sluicegate.admission.health import Health
from sluicegate.admission.journal import Charge, Unwritten
from sluicegate.admission.limits import LimitsState
from sluicegate.admission.loans import LoansState
from sluicegate.admission.messages import POOL, Entry, Lane, Need, Notice, Recall, Term
from sluicegate.admission.pace import Pace
from sluicegate.admission.packing import Packer, in_order_of
from sluicegate.admission.rate import Sends
from sluicegate.admission.spending import Spending
from sluicegate.model.usage import TASKS

_AVERAGE_OVER = 10.0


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
    sent_at: float = 0
    """When its request counts as having arrived."""
    page: str = ""
    """Set once its ticket is on that page. Of the ticket, `entry` then has only the cost."""
    times: tuple[int, ...] = ()
    """A bundle's, as its grant has them, until it has been sent."""
    arrived: int = 0
    """How many of a bundle's requests have been reported."""
    answered: str = ""
    """The cost of a bundle's calls that are over."""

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
    def tokens(self) -> Cost:
        """What windows will count of it, and do not yet."""
        cost = counted(self.entry.ticket.cost, "rate")
        return {**cost, TASKS: cost[TASKS] - self.arrived} if self.arrived else cost

    @property
    def at_once(self) -> Cost:
        """What its job holds of the limits on concurrency."""
        cost = counted(self.entry.ticket.cost, "concurrency")
        if self.answered:
            add(cost := dict(cost), decode(self.answered), -1)
        return cost

    @property
    def slots(self) -> int:
        return int(self.at_once.get(TASKS, 0))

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


ByGrant = Annotated[
    dict[str, Holder], in_order_of(lambda holder: (holder.lane, holder.entry[1].cost))
]
HOLDERS = Packer(ByGrant)


class Filing(NamedTuple):
    """An order to put the tickets of these grants on a page."""

    page: str
    grants: list[str]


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


class Answering(NamedTuple):
    """A moving average of how many submits the provider is busy answering."""

    average: float = 0
    time: float = 0

    def at(self, now: float) -> float:
        return self.average * math.exp(min(0, self.time - now) / _AVERAGE_OVER)

    def after(self, seconds: float, now: float) -> "Answering":
        """With an answer that has taken this long."""
        return Answering(self.at(now) + seconds / _AVERAGE_OVER, now)


@dataclass
class AdmissionState:
    provider: str
    epoch: str
    """Random, so that grants and pages of a deleted predecessor are never taken for ours."""
    version: Literal[3] = 3
    """The format. A worker of another must not take this state for its own."""

    # What people and the provider have said.
    limits: LimitsState = field(default_factory=LimitsState)
    paused: Paused | None = None
    stops: list[Stop] = field(default_factory=list)
    paces: dict[str, Pace] = field(default_factory=lambda: {"": Pace()})
    """Of the provider, and of the owners that it has throttled."""
    health: Health = field(default_factory=Health)

    # The line. `turns`, `full` and `parked` follow the order of the backlog's queues.
    backlog: BacklogState = field(default_factory=BacklogState)
    turns: list[Turn] = field(default_factory=list)
    full: list[bool] = field(default_factory=list)
    """Whether the queue's tenant uses all of its quota."""
    parked: list[float] = field(default_factory=list)
    """Until when the queue waits for its tenant's budget, or 0."""
    claiming_since: dict[str, float] = field(default_factory=dict)
    """When some tasks that need several limits first waited for one."""
    recall: Recall | None = None

    # What is in use.
    grants: int = 0
    holders: ByGrant = field(default_factory=dict)
    filing: Filing | None = None
    filings: int = 0
    loans: LoansState = field(default_factory=LoansState)
    sends: Sends = field(default_factory=Sends)
    """All the provider's requests, so that a new rate counts the earlier ones."""
    untimed_sends: int = 0
    """Requests that were under way during a rebuild. They count as sent at the next decision."""
    windows: dict[str, Recent] = field(default_factory=dict)
    spending: Spending = field(default_factory=Spending)
    uncorrected: dict[str, Charge] = field(default_factory=dict)
    """By grant, the latest estimates that were spent with no word on what was really used."""
    answering: Answering = field(default_factory=Answering)
    job_seconds: list[float] = field(default_factory=list)
    last_turnover: float = 0
    """When a slot was last taken or freed."""

    # What waits to leave.
    journal: Unwritten = field(default_factory=Unwritten)
    notices: int = 0
    unacknowledged: dict[int, Notice] = field(default_factory=dict)

    def pause(self, now: float) -> Paused | None:
        """The pause that is in force."""
        paused = self.paused
        return paused if paused and (paused.until is None or now < paused.until) else None


STATE = Packer(AdmissionState)
