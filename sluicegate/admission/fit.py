"""Whether a task may go: what is in its way, and until when.

`Fit.obstacles` is the one answer, for grants, renewals, `why`, `status` and estimates. It has four
parts, by who shares them, so that the picker can pass over many tasks with one question.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from sluicegate.admission.breaker import Breaker, Stop
from sluicegate.admission.cost import clear_of_edge, counted, lacks, requests_in
from sluicegate.admission.holders import Holders
from sluicegate.admission.limits import InForce, Rule, stated_for
from sluicegate.admission.loans import Loans
from sluicegate.admission.messages import NEW_JOB, Entry, Lane, Need
from sluicegate.admission.meters import Meters, owners_of
from sluicegate.admission.pace import bundle_gap, even_gap, spread_gap
from sluicegate.admission.parking import Parking
from sluicegate.admission.state import AdmissionState
from sluicegate.model.limits import Limit
from sluicegate.model.reports import Origin, Reason
from sluicegate.model.usage import TASKS

LOOKAHEAD = 1.1
"""How long before its time a grant is made. Over a second, so that a per-second rate needs no
timer: the report of one send brings the grant for the next."""

LONGEST_SPREAD = 1.0
"""From a bundle's first call to its last. The rest of its term is for calls that are late."""

_EVEN_LEAD = 0.3
"""A submit that is told to start at once starts late, and so too close to the next."""
_EVEN_MARGIN = 1.05
"""Requests do not arrive exactly as far apart as they were sent."""
_SPARE_UNANSWERED = 50
_MOST_FOR_RATE = 100


class Obstacle(NamedTuple):
    reason: Reason
    until: float = math.inf
    """When time alone removes it, which may be in the past. Infinity if news must come first."""
    cause: Rule | Stop | None = None
    closed: bool = False
    """The ends of running jobs will not make room. It takes a new period, or a person."""
    is_gap: bool = False
    """The limit has room, but the last request was too recent."""


@dataclass(slots=True)
class Fit:
    state: AdmissionState
    limits: InForce
    meters: Meters
    holders: Holders
    loans: Loans
    breaker: Breaker
    parking: Parking

    def obstacles(self, entry: Entry, account: str, now: float) -> list[Obstacle]:
        """All that stands between a task and a grant under one account."""
        lane = entry.lane._replace(account=account)
        found = [*self.at_provider(lane.need, now), self.at_account(lane, now)]
        found += self.of_tenant(entry.lane), *self.of_task(entry, account, now, now)[1]
        return [each for each in found if each]

    def at_provider(self, need: Need, now: float) -> Iterator[Obstacle]:
        """What all tasks with this need wait for."""
        holders = self.holders
        if not holders.room.is_free(spare=need not in NEW_JOB):
            yield Obstacle("provider_concurrency")
        if need is Need.TRACK:
            return
        if paused := self.state.pause(now):
            yield Obstacle("provider_paused", paused.until or math.inf, closed=True)
        if holders.attempts >= _SPARE_UNANSWERED and holders.attempts >= self.most_unanswered(now):
            yield Obstacle("unanswered_submits")
        if rules := self.limits.per_call(""):
            yield from self.under(rules, need, "", now)
        if (rules or self.state.paces[""].found) and (gap := self.gap_after("", now)):
            yield gap

    def at_account(self, lane: Lane, now: float) -> Obstacle | None:
        """What the tasks of one account and handler wait for, whatever their tenants."""
        if lane.need is Need.TRACK:
            return None
        if self.breaker.stops and (stop := self.breaker.blocking(lane, now, wide_only=True)):
            return _stopped(stop, lane.need)
        if lane.account and (rules := self.limits.per_call(lane.account)):
            return next((o for o in self.under(rules, lane.need, "", now) if o.until), None)
        return None

    def of_tenant(self, lane: Lane) -> Obstacle | None:
        """What the ledger has said of a lane's tenant."""
        if not lane.borrows:
            return None
        loans = self.loans
        if loans.silent:
            return Obstacle("no_ledger", closed=True)
        if loans.is_full(lane.tenant) or self.has_its_share(lane):
            return Obstacle("tenant_quota")
        if (parked := self.parking.get(lane)) and parked.by_tenant:
            return Obstacle("tenant_budget", parked.until, closed=True)
        return None

    def of_task(
        self, entry: Entry, account: str, start: float, now: float
    ) -> tuple[float, list[Obstacle]]:
        """What depends on a task's cost, and its earliest start from `start` on.

        There is an obstacle for each limit that counts the task, though it may have room.
        """
        lane, cost = entry.lane._replace(account=account), entry.ticket.cost
        if lane.need is Need.TRACK:
            return now, []
        many = requests_in(cost) != 1
        rules = (self.limits.on if many else self.limits.by_cost)(account, lane.handler)
        found = list(
            self.under((r for r in rules if r.limit.kind != "budget"), lane.need, cost, now)
        )
        gaps = (self.gap_after(owner, now) for owner in owners_of(account, lane.handler) if owner)
        found += filter(None, gaps)
        at = max([start, *(each.until for each in found if not each.closed)])
        if at <= now + LOOKAHEAD and self.limits.may_have_budget(lane):
            at = clear_of_edge(at)
        budgets = (rule for rule in rules if rule.limit.kind == "budget")
        found += self.under(budgets, lane.need, cost, start if at > now + LOOKAHEAD else at)
        if self.breaker.stops and (stop := self.breaker.blocking(lane, now)):
            found.append(_stopped(stop, lane.need))
        return at, found

    def is_plain(self, entry: Entry, start: float) -> bool:
        """Whether `of_task` is sure to find nothing, which saves the picker its cost."""
        lane = entry.lane
        return not (
            self.breaker.stops
            or len(self.state.paces) > 1
            or self.limits.by_cost(lane.account, lane.handler)
            or requests_in(entry.ticket.cost) != 1
            or (lane.tenant and clear_of_edge(start) != start)
        )

    def under(self, rules: Iterable[Rule], need: Need, cost: str, at: float) -> Iterator[Obstacle]:
        """When a cost fits each of the limits that count it. A resend counts only against rates."""
        for rule in rules:
            limit, kind = rule.limit, rule.limit.kind
            if need is Need.RESEND and kind != "rate":
                continue
            reason: Reason = kind if kind != "concurrency" else _AT_ONCE[bool(rule.owner)]
            amount = counted(cost, kind).get(limit.unit)
            too_large = lacks(cost, limit.unit) or (amount is not None and amount > limit.amount)
            if too_large and rule.origin != "provider":
                yield Obstacle(reason, math.inf, rule, closed=True)
            elif amount or (amount is not None and kind == "budget"):
                until = self.meters.opens(rule, amount, at)
                if kind == "rate" and limit.unit == TASKS and amount > 1:
                    # A bundle needs the token of each call only when that call's time has come.
                    until = max(self.meters.opens(rule, Decimal(1), at), until - LONGEST_SPREAD)
                yield Obstacle(reason, until, rule, closed=kind == "budget" and until > 0)

    def has_its_share(self, lane: Lane) -> bool:
        """A tenant may hold no more of the provider's limited slots than its quota."""
        if not self.loans.has_its_share(lane.tenant) or lane.need not in NEW_JOB:
            return False
        owners = ("", *self.limits.choices(lane.account))
        return any(self.limits.of(owner, "concurrency") for owner in owners)

    def has_yet_to_begin(self, lane: Lane) -> bool:
        """Whether replies may state a limit on such tasks, and none has been asked for lately."""
        owner = stated_for(lane.account, lane.handler)
        is_known = owner in self.state.paces or owner in self.state.limits.stated
        return lane.handler in self.limits.file.stating and not is_known

    def request_rate(self, owner: str) -> list[Rule]:
        return [rule for rule in self.limits.of(owner, "rate") if rule.limit.unit == TASKS]

    def even_gap(self, owner: str, now: float) -> float:
        """The gap that the provider has been seen to insist on, or 0."""
        if (pace := self.state.paces.get(owner)) is None or now >= pace.even_until:
            return 0
        return even_gap([rule.limit for rule in self.request_rate(owner)])

    def found_rate(self, owner: str, now: float) -> Rule | None:
        """The pace that admission has set itself, put as a limit."""
        if (pace := self.state.paces.get(owner)) is None or not (found := pace.per_second(now)):
            return None
        origin: Origin = "start" if pace.is_start else "refusals"
        seconds = 1.0 if found >= 10 else 60.0
        return Rule(owner, Limit(Decimal(math.ceil(found * seconds)), seconds), origin)

    def gap_after(self, owner: str, now: float) -> Obstacle | None:
        """When the gap after an owner's last request is over, if it keeps any."""
        if (pace := self.state.paces.get(owner)) is None:
            return None
        starts = [(pace.last_start, pace.last_calls), *self.holders.starts(owner)]
        # A bundle may still be spreading its calls when a later single task has gone.
        last_bundle = max((each for each in starts if each[1] > 1), default=None)
        lead, ends = now + _EVEN_LEAD if self.even_gap(owner, now) else 0, []
        for start, calls in filter(None, (max(starts), last_bundle)):
            gap, rule = self.gap(owner, calls, start, now)
            if gap:
                ends.append(Obstacle("rate", max(start + gap * calls, lead), rule, is_gap=True))
        return max(ends, key=lambda each: each.until, default=None)

    def gap(self, owner: str, calls: float, start: float, now: float) -> tuple[float, Rule | None]:
        """The time after each request of a grant of so many, and the limit that calls for it."""
        rules = self.request_rate(owner)
        rate = [each.limit for each in rules]
        spread = bundle_gap(rate) if calls > 1 else 0 if owner else spread_gap(rate)
        gap = max(_EVEN_MARGIN * self.even_gap(owner, now), spread)
        if (pace := self.state.paces.get(owner)) and pace.per_second(now):
            # A found pace rises. It is taken as of the grant, so that the gap's end stays put.
            then = pace.per_second(max(start, pace.found_at))
            if then and gap < 1 / then:
                return 1 / then, self.found_rate(owner, now)
        return gap, min(rules, key=lambda each: each.limit.seconds, default=None)

    def most_unanswered(self, now: float) -> int:
        """The bound on submits that have no outcome. Without it the breaker would trip too late.

        Twice what the provider has lately been answering at once never holds a healthy one back.
        An explicit concurrency is the operator's own bound, and is used in full.
        """
        rates = (float(r.limit.amount) / max(r.limit.seconds, 1) for r in self.request_rate(""))
        usual = min(min(rates, default=0), _MOST_FOR_RATE) + 2 * self.state.answering.at(now)
        return max(_SPARE_UNANSWERED + int(usual), self.limits.slots("") or 0)


_AT_ONCE: tuple[Reason, Reason] = "provider_concurrency", "account_concurrency"


def _stopped(stop: Stop, need: Need) -> Obstacle:
    until = math.inf if stop.probe is not None else stop.opens(need)
    return Obstacle("stopped", until, stop, closed=stop.needs_success)
