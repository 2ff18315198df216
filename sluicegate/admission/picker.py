"""Choosing the next grants: whose turn it is, at what time, and under which account.

A task that waits for a window or for units at once claims that limit, so that no smaller task
takes what is gathering for it. One that waits for a budget claims nothing, since a period may have
weeks to run: its lane is parked, and other lanes use what is left.
"""

import math
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from sluicegate.admission.backlog import Backlog
from sluicegate.admission.cost import requests_in
from sluicegate.admission.fair_queue import FairQueue, Gate
from sluicegate.admission.fit import LOOKAHEAD, Fit
from sluicegate.admission.journal import task_key
from sluicegate.admission.limits import Rule
from sluicegate.admission.messages import POOL, Entry, Lane, Need

_ALL_NEEDS = tuple(Need)
_NEEDS = (
    (Need.SUBMIT, _ALL_NEEDS),
    (Need.RESEND, (Need.RESEND, Need.TRACK)),
    (Need.TRACK, (Need.TRACK,)),
)
"""If the provider has room for the first of a pair, it has room for all of the second."""
_LONGEST_DRY_RUN = 500
_MOST_CLAIMERS = 100
_JUST_AFTER = 0.001


class Pick(NamedTuple):
    entry: Entry
    start: float
    account: str


class Picker:
    def __init__(self, fit: Fit, backlog: Backlog) -> None:
        self.now = 0.0
        self.paced_until = math.inf
        """When the provider lets the next grant be made, if that is only a matter of time."""
        self.passed_until = math.inf
        """When a task that was passed over may fit."""
        self._fit, self._backlog, self._state = fit, backlog, fit.state
        self._passed: dict[Gate | Lane, None] = {}
        self._claimed: set[Rule] = set()
        self.queue = FairQueue(backlog, fit.state.turns, self._gate_open, self._lane_blocked)

    def begin(self, now: float) -> None:
        self.now, self.paced_until, self.passed_until = now, math.inf, math.inf

    @property
    def wake_at(self) -> float:
        """When more may be granted although no message has come."""
        held_by_pace = self.paced_until < math.inf and self.queue.first(_ALL_NEEDS)
        return min(self.paced_until if held_by_pace else math.inf, self.passed_until)

    def fitting(self, take: Callable[[Pick], bool], *, dry: bool = False) -> None:
        """Offer each pick in turn, until `take` declines one. It takes the head and its slots."""
        for pick in self._picks(dry):
            if not take(pick):
                break
        if self._passed or self._claimed:
            passed, self._passed, self._claimed = self._passed, {}, set()
            self.queue.offer(*(each for each in passed if isinstance(each, Lane)))
            for account in dict.fromkeys(g.account for g in passed if isinstance(g, Gate)):
                self.queue.offer_account(account)

    def dry_run(self) -> list[Pick]:
        """What a pass would grant if the ledger lent all that it needs.

        Nothing is set aside meanwhile, so a task never holds one slot while it waits for another.
        """
        picks: list[Pick] = []
        holders = self._fit.holders

        def take(pick: Pick) -> bool:
            self._take(pick.entry)
            holders.suppose(*pick, 1)
            picks.append(pick)
            return len(picks) < _LONGEST_DRY_RUN

        with self.queue.dry_run():
            self.fitting(take, dry=True)
            for pick in picks:
                holders.suppose(*pick, -1)
        for account in dict.fromkeys(pick.account for pick in picks):
            self.queue.offer_account(account)
        return picks

    def pass_over(self, lane: Lane) -> None:
        """For the rest of this pass."""
        self._passed[lane] = None

    def granted(self, entry: Entry) -> None:
        self._take(entry)
        if self._state.claiming_since:
            self._state.claiming_since.pop(task_key(entry.ticket.task), None)

    def _take(self, entry: Entry) -> None:
        """A bundle uses a turn of its tenant's for each call."""
        weight = self._fit.loans.weights.get(entry.lane.tenant, 1)
        self.queue.take(entry.lane, weight / requests_in(entry.ticket.cost))

    def _picks(self, dry: bool) -> Iterator[Pick]:
        while True:
            start, needs = self._open_needs()
            if (lane := self.queue.first(needs)) is None:
                return
            if not (queue := self._backlog.queues[lane]).ready:
                self._backlog.fetch(lane)
                return
            entry = Entry(lane, queue.head)
            if lane.need is Need.TRACK:
                yield Pick(entry, self.now, lane.account)
            elif lane.account != POOL and self._fit.is_plain(entry, start):
                yield Pick(entry, start, lane.account)
            elif pick := self._place(entry, start, dry):
                yield pick

    def _open_needs(self) -> tuple[float, tuple[Need, ...]]:
        """The needs that the provider has room for, and from when."""
        now = self.now
        for need, needs in _NEEDS:
            start = now
            for each in self._fit.at_provider(need, now):
                start = max(start, math.inf if each.closed else each.until)
            if start <= now + LOOKAHEAD:
                return start, needs
            self.paced_until = min(self.paced_until, start - LOOKAHEAD + _JUST_AFTER)
        return now, ()

    def _place(self, entry: Entry, start: float, dry: bool) -> Pick | None:
        """Choose a task's account and time, or else pass over its lane."""
        fit, lane, horizon = self._fit, entry.lane, self.now + LOOKAHEAD
        choices = fit.limits.choices(lane.account)
        fits, closed, wanted, others_may_fit = [], [], set[Rule](), False
        for index, account in enumerate(choices):
            at, found = fit.of_task(entry, account, start, self.now)
            is_open = fit.at_account(lane._replace(account=account), self.now) is None
            limits = [(o.cause, o) for o in found if isinstance(o.cause, Rule)]
            opens = {r: o.until for r, o in limits if r.limit.kind != "budget" and not o.is_gap}
            if until := max((o.until for _, o in limits if o.closed), default=0):
                closed.append(until)
                others_may_fit |= is_open
            elif not is_open or len(limits) < len(found):  # The rest is a stop.
                others_may_fit |= is_open
            elif at <= horizon and self._claimed.isdisjoint(opens):
                # Among equals the accounts take turns, so that none has all of a light load.
                turn = (index - self._state.grants) % len(choices)
                fits.append((at, fit.meters.running(account), turn, account))
            else:
                full = {rule for rule, time in opens.items() if time > horizon}
                wanted |= opens.keys() if full and self._starves(entry, opens) else full
                # A claim ends when its own window opens, though another may still hold the task.
                soonest = min((t for t in (at, *opens.values()) if t > horizon), default=math.inf)
                self.passed_until = min(self.passed_until, soonest - LOOKAHEAD + _JUST_AFTER)
        if fits:
            at, _, _, account = min(fits)
            return Pick(entry, at, account)
        self._claimed |= wanted
        if len(closed) == len(choices) and not dry:
            fit.parking.park(lane, min(closed), by_tenant=False)
        else:
            self.passed_until = min([self.passed_until, *closed])
            # A gate's tasks have one handler, and so would all wait for the same limits.
            self._passed[lane if others_may_fit else Gate(*lane[1:])] = None
        return None

    def _starves(self, entry: Entry, rules: Collection[Rule]) -> bool:
        """Smaller tasks may fill each of a task's limits while it waits for another.

        Claiming all from the start would leave some idle, so that is for a task that has waited
        longer than one window could explain.
        """
        if len({(rule.owner, rule.limit.unit, rule.limit.kind) for rule in rules}) < 2:
            return False
        since, key = self._state.claiming_since, task_key(entry.ticket.task)
        if key not in since and len(since) >= _MOST_CLAIMERS:
            del since[next(iter(since))]
        return self.now > since.setdefault(key, self.now) + max(r.limit.seconds for r in rules)

    def _gate_open(self, gate: Gate) -> bool:
        if gate.need is Need.TRACK:
            return True
        if gate in self._passed:
            return False
        for account in self._fit.limits.choices(gate.account):
            if self._fit.at_account(Lane("", account, gate.handler, gate.need), self.now) is None:
                return True
        return False

    def _lane_blocked(self, lane: Lane) -> bool:
        fit = self._fit
        return lane in self._passed or fit.parking.holds(lane) or fit.of_tenant(lane) is not None
