"""Finding what fits: whose turn it is, at what time, and under which account.

A task that waits for a window claims it, so that no smaller task takes what is gathering for it.
One that waits for a budget claims nothing, since a period may have weeks to run: its lane is
parked, and other lanes use what is left.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from sluicegate.admission.backlog import Backlog
from sluicegate.admission.cost import clear_of_edge, decode, lacks, purchase
from sluicegate.admission.fair_queue import FairQueue, Gate
from sluicegate.admission.holders import Holders
from sluicegate.admission.limits import InForce, Limit, exceeds
from sluicegate.admission.loans import Loans
from sluicegate.admission.messages import POOL, Entry, Lane, Need
from sluicegate.admission.meters import Meters
from sluicegate.admission.parking import Parking
from sluicegate.admission.rate import even_gap, spacing
from sluicegate.admission.spending import key_of
from sluicegate.admission.state import AdmissionState
from sluicegate.model.budgets import quarter_of
from sluicegate.model.units import Window

LOOKAHEAD = 1.1
"""How long before its time a grant is made. Over a second, so that a per-second rate needs no
timer: the report of one send brings the grant for the next."""

_ALL_NEEDS = tuple(Need)
_NEW_JOB = (Need.SUBMIT, Need.RETRY)
_LONGEST_DRY_RUN = 500
_MOST_CLAIMERS = 100
_EVEN_LEAD = 0.3
_EVEN_MARGIN = 1.05
"""Requests do not arrive exactly as far apart as they were sent."""


class Pick(NamedTuple):
    entry: Entry
    start: float
    account: str


class Picker:
    def __init__(
        self,
        state: AdmissionState,
        backlog: Backlog,
        limits: InForce,
        meters: Meters,
        holders: Holders,
        loans: Loans,
    ) -> None:
        self.now = 0.0
        self.paced_until: float | None = None
        """When the provider's pace lets the next grant be made."""
        self.metered_until = math.inf
        """When a task that was passed over for another limit may fit."""
        self._state, self._backlog, self._limits = state, backlog, limits
        self._meters, self._holders, self._loans = meters, holders, loans
        self._passed: dict[Gate | Lane, None] = {}
        self._claimed: set[Limit] = set()
        self.parking = Parking(backlog, state.parked)
        self.queue = FairQueue(backlog, state.turns, self._gate_open, self._lane_blocked)

    @property
    def anything_waits(self) -> bool:
        return self.queue.first(_ALL_NEEDS) is not None

    def fitting(self, attempts: int, take: Callable[[Pick], bool], *, dry: bool = False) -> None:
        """Offer each pick in turn, until `take` declines one. It takes the head and its slots."""
        for pick in self._picks(attempts, dry):
            if not take(pick):
                break
        passed, self._passed, self._claimed = self._passed, {}, set()
        self.queue.offer(*(each for each in passed if isinstance(each, Lane)))
        for account in dict.fromkeys(each.account for each in passed if isinstance(each, Gate)):
            self.queue.offer_account(account)

    def dry_run(self, attempts: int) -> list[Pick]:
        """What a pass would grant if the ledger lent all that it needs.

        Nothing is set aside meanwhile, so a task never holds one slot while it waits for another.
        """
        picks: list[Pick] = []

        def take(pick: Pick) -> bool:
            self._take(pick.entry.lane)
            self._suppose(pick, 1)
            picks.append(pick)
            return len(picks) < _LONGEST_DRY_RUN

        with self.queue.dry_run():
            self.fitting(attempts, take, dry=True)
            for pick in picks:
                self._suppose(pick, -1)
        for account in dict.fromkeys(pick.account for pick in picks):
            self.queue.offer_account(account)
        return picks

    def granted(self, entry: Entry) -> None:
        self._take(entry.lane)
        if self._state.claiming_since:
            self._state.claiming_since.pop(key_of(entry.ticket.task, ""), None)

    def _take(self, lane: Lane) -> None:
        self.queue.take(lane, self._loans.weights.get(lane.tenant, 1))

    def closed_until(self, entry: Entry, account: str, at: float) -> tuple[float, Limit | None]:
        """The budget, or the limit too small for it, that keeps a task out longest, if any."""
        cost, bought = decode(entry.ticket.cost), purchase(entry)
        closed: tuple[float, Limit | None] = 0, None
        for limit in self._limits.on(account):
            if lacks(entry.ticket.cost, limit.rule.unit):
                until = math.inf
            elif isinstance(limit.rule, Window):
                until = math.inf if cost.get(limit.rule.unit, 0) > limit.rule.limit else 0
            else:
                until = self._meters.opens(limit, bought, at)
            if until > closed[0]:
                closed = until, limit
        return closed

    def windows(self, entry: Entry, account: str, at: float) -> dict[Limit, float]:
        """When a task fits each window that counts it."""
        cost = decode(entry.ticket.cost)
        return {
            limit: self._meters.opens(limit, cost, at)
            for limit in self._limits.on(account)
            if isinstance(limit.rule, Window) and cost.get(limit.rule.unit)
        }

    def account_open(self, gate: Gate) -> bool:
        """Whether one account is not stopped and has a slot."""
        state = self._state
        if state.stops.active and state.stops.blocking(gate, self.now):
            return False
        if state.symptoms.held and state.symptoms.blocking(gate, self.now):
            return False
        if state.retry_pace.handlers and state.retry_pace.blocks(gate, self.now):
            return False
        if (limit := self._limits.concurrency(gate.account)) is None:
            return True
        return gate.need is Need.RESEND or self._holders.running[gate.account] < limit

    def gap(self, now: float) -> float:
        """The least time between the starts of two sends."""
        pace = self._limits.pace
        return max(spacing(pace), _EVEN_MARGIN * self.even_gap(now))

    def even_gap(self, now: float) -> float:
        return even_gap(self._limits.pace) if now < self._state.even_until else 0

    def has_its_share(self, lane: Lane) -> bool:
        """A tenant may hold no more of the provider's limited slots than its quota."""
        if not self._loans.has_its_share(lane.tenant) or lane.need not in _NEW_JOB:
            return False
        slots = map(self._limits.concurrency, self._limits.choices(lane.account))
        return any(limit is not None for limit in (self._state.limits.concurrency, *slots))

    def _picks(self, attempts: int, dry: bool) -> Iterator[Pick]:
        now, holders, pace = self.now, self._holders, self._limits.pace
        out, last, gap = holders.tokens_out, holders.last_start(), self.gap(now)
        # A submit that is told to start at once starts late, and so too close to the next.
        soonest = now + (_EVEN_LEAD if now < self._state.even_until else 0)
        while holders.has_spare_room:
            start = max(soonest, last + gap, self._state.sends.earliest(pace, out))
            needs: tuple[Need, ...] = _ALL_NEEDS
            if attempts <= 0 or start > now + LOOKAHEAD:
                needs = (Need.TRACK,)
                if attempts > 0 and start < math.inf:
                    self.paced_until = start - LOOKAHEAD + 0.001
            elif not holders.has_room or exceeds(
                holders.running_total + 1, self._state.limits.concurrency
            ):
                needs = (Need.RESEND, Need.TRACK)
            if (lane := self.queue.first(needs)) is None:
                return
            if not (queue := self._backlog.queues[lane]).ready:
                self._backlog.fetch(lane)
                return
            pick: Pick | None = Pick(entry := Entry(lane, queue.head), start, lane.account)
            if lane.need is Need.TRACK:
                yield Pick(entry, now, lane.account)
                continue
            # A tenant's budget is the ledger's matter, but for the end of its period.
            at_edge = lane.tenant and clear_of_edge(start) != start
            if at_edge or lane.account == POOL or self._limits.on(lane.account):
                pick = self._place(entry, start, dry)
            if pick:
                yield pick
                out, last, attempts = out + 1, pick.start, attempts - 1

    def _place(self, entry: Entry, start: float, dry: bool) -> Pick | None:
        """Choose a task's account and time, or else pass over its lane."""
        lane, horizon = entry.lane, self.now + LOOKAHEAD
        gate, choices = Gate(*lane[1:]), self._limits.choices(lane.account)
        fits, closed, open_ = [], [], 0
        wanted: set[Limit] = set()
        for index, account in enumerate(choices):
            windows = self.windows(entry, account, start)
            at = max([start, *windows.values()])
            at = at if at > horizon else clear_of_edge(at)
            until, _ = self.closed_until(entry, account, start if at > horizon else at)
            is_open = self.account_open(gate._replace(account=account))
            if until:
                closed.append(until)
                open_ += is_open
            elif is_open and at <= horizon and self._claimed.isdisjoint(windows):
                # Among equals the accounts take turns, so that none has all of a light load.
                turn = (index - self._state.grants) % len(choices)
                fits.append((at, self._holders.running[account], turn, account))
            elif is_open:
                closing = {limit for limit, opens in windows.items() if opens > horizon}
                wanted |= windows.keys() if closing and self._starves(entry, windows) else closing
                # A claim ends when its own window opens, though another may still hold the task.
                later = (time for time in (at, *windows.values()) if time > horizon)
                soonest = min(later, default=math.inf) - LOOKAHEAD + 0.001
                self.metered_until = min(self.metered_until, soonest)
        if fits:
            at, _, _, account = min(fits)
            return Pick(entry, at, account)
        self._claimed |= wanted
        if len(closed) == len(choices) and not dry:
            self.parking.park(lane, min(closed), by_tenant=False)
        else:
            self.metered_until = min([self.metered_until, *closed])
            # A gate's tasks have one handler, and so would all wait for the same windows.
            self._passed[lane if open_ else gate] = None
        return None

    def _starves(self, entry: Entry, windows: Collection[Limit]) -> bool:
        """Smaller tasks may fill each of a task's windows while it waits for another.

        Claiming all from the start would leave some idle, so that is for a task that has waited
        longer than one window could explain.
        """
        if len({(account, rule.unit) for account, rule in windows}) < 2:
            return False
        since, key = self._state.claiming_since, key_of(entry.ticket.task, "")
        if key not in since and len(since) >= _MOST_CLAIMERS:
            del since[next(iter(since))]
        longest = max(rule.seconds for _, rule in windows if isinstance(rule, Window))
        return self.now > since.setdefault(key, self.now) + longest

    def _suppose(self, pick: Pick, sign: int) -> None:
        (lane, ticket), start, account = pick
        if lane.need is not Need.RESEND:
            self._holders.occupy(account, sign)
            self._loans.count_job(lane.tenant, sign, outlived=0)
        if lane.need is not Need.TRACK and self._limits.on(account):
            self._meters.take_token(account, decode(ticket.cost), sign)
            self._meters.reserve(account, quarter_of(start), purchase(pick.entry), sign)

    def _gate_open(self, gate: Gate) -> bool:
        if gate.need is Need.TRACK:
            return True
        if gate in self._passed:
            return False
        if gate.account != POOL:
            return self.account_open(gate)
        pool = self._limits.choices(POOL)
        return any(self.account_open(gate._replace(account=account)) for account in pool)

    def _lane_blocked(self, lane: Lane) -> bool:
        if self._loans.blocks(lane.tenant) and lane.borrows:
            return True
        if lane in self._passed or self.parking.holds(lane):
            return True
        return lane.tenant in self._state.loans.quotas and self.has_its_share(lane)
