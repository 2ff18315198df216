"""What tasks, operators, admission and the ledger say to each other.

Any message may come twice, late or out of order. That is harmless because a ticket is never
reused, and every message about a grant only clears a flag of that one grant.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from sluicegate.model.limits import Kind, Limit, Limits
from sluicegate.model.usage import Amount

Seconds = Annotated[float, Field(ge=0, le=1e10)]
"""A duration, or a time on the Temporal server's clock since 1970."""


POOL = "*"
"""As a lane's account: whichever of the provider's pool has room."""

_UNNAMED = "a signal"

Arrivals = tuple[Annotated[int, Field(ge=0)], ...]
"""For each of a bundle's requests so far, how many milliseconds before `at` it had arrived. A later
message repeats those of an earlier one, in the same order."""

Dated = dict[int, dict[str, Amount]]
"""Amounts, by the start of the quarter of an hour that they count in."""


class Need(StrEnum):
    """What a task waits for."""

    SUBMIT = "submit"
    """A rate token and slots."""
    SUSPECT = "retry"
    """The same, for a task that may itself be why its submits have failed."""
    RESEND = "resend"
    """A rate token alone: the task kept its slots through an unknown outcome."""
    TRACK = "track"
    """Slots alone, for a job that exists already. Only the tenant's quota can make it wait."""


NEW_JOB = (Need.SUBMIT, Need.SUSPECT)


class Lane(NamedTuple):
    """Tasks that the same limits block. An empty tenant or account means none."""

    tenant: str
    account: str
    handler: str
    need: Need = Need.SUBMIT

    @property
    def borrows(self) -> bool:
        """Whether a grant takes a slot of a tenant's quota."""
        return bool(self.tenant) and self.need is not Need.RESEND


_COST = r"^([a-z0-9_]+(=[0-9]{1,13}(\.[0-9]{1,12})?)?(,|$)){0,17}$"


class Ticket(NamedTuple):
    """One attempt's place in its lane. The least goes first. Times are in milliseconds."""

    rank: int
    """The priority, negated."""
    due: int
    created: int
    task: str
    attempt: int = 0
    cost: Annotated[str, Field(pattern=_COST)] = ""
    """The estimate, as in "pages=7,tasks=1", and then any units that have none. It is empty for
    a single call that counts in no other unit. `tasks` is the number of calls."""


class Entry(NamedTuple):
    lane: Lane
    ticket: Ticket


class Outcome(StrEnum):
    """How an attempt to submit ended."""

    ANSWERED = "answered"
    """The provider created a job, or rejected this one request."""
    THROTTLED = "throttled"
    ACCOUNT_REJECTED = "account_rejected"
    SERVER_ERROR = "server_error"
    """The provider says that the call has failed, at no cost."""
    UNREACHABLE = "unreachable"
    NOT_SENT = "not_sent"
    UNKNOWN = "unknown"
    UNUSED = "unused"
    """The grant was given up or its worker was lost, which says nothing about the provider."""


@dataclass(frozen=True, slots=True)
class ProviderSettings:
    """What a worker's file says about a provider."""

    limits: dict[Kind, dict[str, Limits]] = field(default_factory=dict)
    """By kind and then by account. The empty name stands for the provider."""
    unknown_hold: Seconds | None = None
    max_waiting: int | None = None
    pool: tuple[str, ...] | None = None
    timezone: str | None = None
    stating: tuple[str, ...] = ()
    """The handlers whose replies may state limits."""


class Reading(NamedTuple):
    """A limit that a reply states, and how much of it is left."""

    limit: Limit
    remaining: Amount | None = None


# To admission, from tasks and their activities.


@dataclass(frozen=True, slots=True)
class Ask:
    entry: Entry
    max_waiting: int | None = None
    """Of the task's tenant."""
    kind: Literal["join"] = "join"
    """Each format has its own word, so that a worker of another is granted nothing."""


@dataclass(frozen=True, slots=True)
class Withdraw:
    """Leave the line. A grant that was already made keeps its slots, but is not renewed."""

    entry: Entry
    kind: Literal["withdraw"] = "withdraw"


@dataclass(frozen=True, slots=True)
class NotReady:
    """The term that ended then has passed unused. The grant will be renewed before a send."""

    grant: str
    not_after: float
    kind: Literal["not_ready"] = "not_ready"


@dataclass(frozen=True, slots=True)
class Sent:
    """The request has arrived by `at`, though its reply is still awaited."""

    grant: str
    at: Seconds | None
    each: Arrivals = ()
    more: bool = False
    """More of a bundle's requests may follow."""
    kind: Literal["sent"] = "sent"


@dataclass(frozen=True, slots=True)
class Answered:
    """Some of a bundle's calls are over, and hold nothing at once any more."""

    grant: str
    cost: Annotated[str, Field(pattern=_COST)]
    """Of all those so far, written as a ticket's is."""
    kind: Literal["answered"] = "answered"


@dataclass(frozen=True, slots=True)
class Settle:
    """The attempt is over. If `sent`, its request had arrived by `at`, where that is known."""

    grant: str
    outcome: Outcome = Outcome.UNUSED
    sent: bool = False
    at: Seconds | None = None
    seconds: Seconds = 0
    """How long the provider took to answer."""
    retry_after: Seconds | None = None
    reason: str = ""
    harmless: bool = False
    """This failure cost no task, so the next try may come soon."""
    rejected: bool = False
    """The answer was that the request is at fault, which shows nothing about the key."""
    stated: tuple[Reading, ...] = ()
    each: Arrivals = ()
    accepted: int | None = None
    """Set for a bundle: how many of its requests were not throttled."""
    kind: Literal["settle"] = "settle"

    @property
    def made_no_job(self) -> bool:
        if self.accepted is not None:  # Only a bundle's end says what it has bought.
            return False
        if self.outcome is Outcome.UNUSED:
            return not self.sent
        return self.outcome not in (Outcome.ANSWERED, Outcome.UNKNOWN)


@dataclass(frozen=True, slots=True)
class Used:
    """The last word on what was bought under a grant. No amounts means no job."""

    grant: str
    amounts: dict[str, Amount] = field(default_factory=dict)
    refunded: tuple[str, ...] = ()
    """The units whose unused estimate returns to the windows, as it does at the provider."""
    outcomes: dict[str, Annotated[int, Field(ge=0)]] = field(default_factory=dict)
    """How many of its calls have succeeded, and how many have failed with each error code."""
    missing: str = ""
    """The task, if its job was paid for and its result is not to be had."""
    doubtful: bool = False
    """Only a look-up or a person says that there is no job, so one may yet turn up and report."""
    saving: bool = False
    """Its files are still being saved, so a later message has the outcome."""


@dataclass(frozen=True, slots=True)
class Release:
    """Free the job's slot, the tenant's slot or both. The second also ends the reservation."""

    grant: str
    job: bool = True
    tenant: bool = True
    job_seconds: Seconds | None = None
    used: Used | None = None
    """It names an earlier grant if the job was taken over from an earlier life of the task."""
    timed_out: bool = False
    """The task's deadline has passed while its job runs."""
    kind: Literal["release"] = "release"


class Symptom(StrEnum):
    """What the calls about one job say about its provider."""

    SHOWN = "shown"
    """The provider knows the job and tells us about it."""
    FAILING = "failing"
    KEY_REFUSED = "key_refused"
    NEVER_SHOWN = "never_shown"
    """The job was lost before any poll showed it, or its path or model was not known."""
    POLICY_FAILED = "policy_failed"
    """There is no job yet, since the application's policy has raised an error."""


@dataclass(frozen=True, slots=True)
class Observed:
    grant: str
    handler: str
    account: str
    symptom: Symptom
    reason: str = ""
    """What the job's polls keep running into, if anything."""
    tenant: str = ""
    task: str = ""
    kind: Literal["observed"] = "observed"


# To admission, from the ledger.


@dataclass(frozen=True, slots=True)
class Room:
    """These tenants' budgets have changed, or a slot is set aside until the next borrow."""

    tenants: list[str]
    kind: Literal["room"] = "room"


# To admission, from operators and workers.


@dataclass(frozen=True, slots=True)
class Configure:
    """A worker's file gives these settings. They hold until that file lapses."""

    settings: ProviderSettings
    digest: str
    kind: Literal["configure"] = "configure"


@dataclass(frozen=True, slots=True)
class Lapse:
    """No live worker has the file with this digest any more."""

    digest: str
    kind: Literal["lapse"] = "lapse"


@dataclass(frozen=True, slots=True)
class SetLimits:
    of: Kind
    account: str
    """Empty for the provider's own."""
    limits: Limits | None
    """None undoes all that operators have set of this kind."""
    by: str = _UNNAMED
    id: str = ""
    replace: bool = False
    """Otherwise the limits of other units or spans stay. An empty list always replaces them."""
    kind: Literal["set_limits"] = "set_limits"


@dataclass(frozen=True, slots=True)
class Pause:
    by: str = _UNNAMED
    reason: str = ""
    seconds: Seconds | None = None
    id: str = ""
    shorten: bool = True
    """Replace the pause that is in force even if that would last longer."""
    kind: Literal["pause"] = "pause"


@dataclass(frozen=True, slots=True)
class Resume:
    by: str = _UNNAMED
    id: str = ""
    reason: str = ""
    kind: Literal["resume"] = "resume"


Control = SetLimits | Pause | Resume
"""An operator's order. Its `id` is that of the entry which its sender has put in the log."""


Message = Annotated[
    Ask
    | Withdraw
    | NotReady
    | Sent
    | Answered
    | Settle
    | Release
    | Observed
    | Room
    | Configure
    | Lapse
    | SetLimits
    | Pause
    | Resume,
    Field(discriminator="kind"),
]


# From admission.


class Slack(NamedTuple):
    """Which routine reports may come a fraction of a second late, with no capacity idle for it."""

    settles: bool = False
    """Of submits that were answered."""
    releases: bool = False
    """Of jobs' slots. A tenant's slot is another matter, since any provider may wait for it."""


class Term(NamedTuple):
    """When a grant may be used."""

    not_before: float
    not_after: float


@dataclass(frozen=True, slots=True)
class Grant:
    id: str
    entry: Entry
    term: Term
    unknown_hold: float
    probe: bool = False
    """It tries whether a provider that was down is back."""
    account: str = ""
    """The one that was chosen, if the lane is a pool's."""
    gaps: dict[str, float] = field(default_factory=dict)
    """By owner, the least time since the worker's last request that counts against it."""
    fails_on: list[Outcome] = field(default_factory=list)
    """The refusals that other tasks do not meet. One that this task meets again is its own."""
    times: tuple[int, ...] = ()
    """For each of a bundle's calls, the milliseconds after the term's start before it may go."""
    frees_slots: bool = False
    """Something may wait for a bundle's slots, so it is to say when its calls are answered."""
    kind: Literal["grant"] = "grant"


@dataclass(frozen=True, slots=True)
class Refusal:
    """The ticket was not taken into the line, or has been put out of it."""

    ticket: Ticket
    reason: str
    ask_again: bool
    code: str = "backlog_full"
    """What the task fails with, unless it is to ask again."""
    kind: Literal["refusal"] = "refusal"


@dataclass(frozen=True, slots=True)
class Discard:
    """Nothing refers to this page any more."""

    page: str
    kind: Literal["discard"] = "discard"


Notice = Annotated[Grant | Refusal | Discard, Field(discriminator="kind")]


@dataclass(frozen=True, slots=True)
class Recall:
    """An order to find the next batch of waiting tasks, after the line has lost some."""

    cursor: str = ""


@dataclass(frozen=True, slots=True)
class Recalled:
    entries: list[Entry]
    next: Recall | None


# Between admission and the ledger.


class Want(NamedTuple):
    using: int
    more: int
    """Slots, of which a bundle takes one for each call."""
    quarter: int = 0
    """When the further tasks would start. It is 0 in a request that only reports slots."""
    costs: tuple[dict[str, Amount], ...] = ()
    """Of each further task, in order."""
    reserved: Dated | None = None
    spent: Dated | None = None
    """Since the last request. A correction may be negative."""
    outlived: bool = False
    """Some of the tenant's jobs have outlived their tasks, so the provider must know its quota."""


class Allowance(NamedTuple):
    """What a tenant's budgets allow, in one quarter of an hour."""

    quarter: int
    fitting: int
    """The slots of the wanted tasks that fit."""
    short: bool
    """The next does not, and the ledger will say when that may have changed."""
    room: dict[str, Amount]
    """What was free of each unit, before this loan."""
    most: list[tuple[Limit, Amount]]
    """A task that needs more than this is over budget, however the running ones end."""
    until: float
    """When the first of the budgets begins again."""


class Loan(NamedTuple):
    slots: int
    weight: float
    allowance: Allowance | None = None
    """Set if the tenant has a budget."""
    quota: int | None = None


@dataclass(frozen=True, slots=True)
class Borrow:
    """A provider's use of some tenants' slots. It has one of these in flight at a time."""

    provider: str
    epoch: str
    version: int
    tenants: dict[str, Want]
    rebuilt: bool = False
    """It is the first from an admission that has had to complete its journal."""
