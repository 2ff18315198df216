"""One provider's admission: messages record what happened, and `decide` grants what fits."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from typing import assert_never

from sluicegate.admission.backlog import Backlog, Sizes
from sluicegate.admission.breaker import Breaker, clipped
from sluicegate.admission.bundles import Sizing, best_size, calls_a_second, is_too_large, schedule
from sluicegate.admission.cost import Cost, clear_of_edge, decode, last_use, purchase, requests_in
from sluicegate.admission.fit import LONGEST_SPREAD, LOOKAHEAD, Fit
from sluicegate.admission.health import MOST_SAVING, Problem, keep
from sluicegate.admission.holders import Holders
from sluicegate.admission.journal import STARTED, WAITED, Snapshot
from sluicegate.admission.limits import DEFAULTS, InForce, Override, exceeds, stated_for
from sluicegate.admission.loans import Loans
from sluicegate.admission.messages import (
    NEW_JOB,
    POOL,
    Answered,
    Ask,
    Configure,
    Dated,
    Discard,
    Entry,
    Grant,
    Lane,
    Lapse,
    Loan,
    Message,
    Need,
    Notice,
    NotReady,
    Observed,
    Outcome,
    Pause,
    Recall,
    Recalled,
    Refusal,
    Release,
    Resume,
    Room,
    Sent,
    SetLimits,
    Settle,
    Slack,
    Symptom,
    Term,
    Used,
    Withdraw,
)
from sluicegate.admission.meters import Meters, owners_of
from sluicegate.admission.pace import LATELY, Pace, even_gap
from sluicegate.admission.pages import Rewritten
from sluicegate.admission.parking import Parking
from sluicegate.admission.payload import notices_fit
from sluicegate.admission.picker import Pick, Picker
from sluicegate.admission.refusals import (
    in_the_way,
    is_bundle,
    over_budget,
    refuse_newcomer,
    too_large_for,
    too_many_calls,
)
from sluicegate.admission.spending import Calendar, Recounted, key_of
from sluicegate.admission.state import AdmissionState, Holder, Paused
from sluicegate.model.periods import quarter_of
from sluicegate.model.records import ErrorCode
from sluicegate.model.usage import TASKS

LIFETIME = 1.5
LONGEST_TERM = 2 * LOOKAHEAD + LIFETIME
"""No grant or renewal is usable later than this after it was made."""

_DEFAULT_UNKNOWN_HOLD = 60.0
_RECENT_JOBS = 50
_MOST_PACES = 100
_LONGEST_WAIT_FOR_TOKEN = 30.0
_SHORTEST_KEPT_GAP = 0.02
"""A worker cannot keep a bundle's calls apart more exactly than their schedule does below this."""


class Admission:
    def __init__(self, state: AdmissionState, sizes: Sizes = Sizes()) -> None:  # noqa: B008
        self.state = state
        self.backlog = Backlog(state.backlog, state.epoch, sizes)
        full = (lane.tenant for lane in compress(self.backlog.queues, state.full))
        self.loans = Loans(state.loans, state.provider, state.epoch, full)
        self.limits = InForce(state.limits)
        self.meters = Meters(state, self.limits)
        self.holders = Holders(state, self.meters, self.loans, self.backlog)
        self.breaker = Breaker(state.stops)
        self._parking = Parking(self.backlog, state.parked)
        self.fit = Fit(
            state, self.limits, self.meters, self.holders, self.loans, self.breaker, self._parking
        )
        self._picker = Picker(self.fit, self.backlog)
        self._queue = self._picker.queue
        self.wake_at: float | None = None
        """When `decide` may grant more although no message has come."""
        self._needs_loan = False
        self._calendars = self.meters.calendars()
        self._bundles: dict[Entry, None] = {}
        """Those that may be in line, and in memory."""
        for lane, queue in self.backlog.queues.items():
            self._note_bundles(Entry(lane, ticket) for ticket in queue.tickets if ticket.cost)
        state.journal.gathering.epoch = state.epoch

    def dump(self) -> AdmissionState:
        self._file_and_discard()
        self.state.backlog = self.backlog.dump()
        self.state.turns = self._queue.dump()
        self.state.full = [lane.tenant in self.loans.full for lane in self.backlog.queues]
        self.state.parked = self._parking.dump()
        self.state.stops = list(self.breaker.stops.values())
        return self.state

    @property
    def fits_payload(self) -> bool:
        """Whether the state is sure to fit a payload, as continue-as-new needs."""
        return notices_fit(self.state)

    def holder(self, entry: Entry) -> Holder | None:
        return self.state.holders.get(self.holders.grant_of.get(entry, ""))

    def borrowed(self) -> tuple[dict[str, int], dict[str, Dated]]:
        """The most that each tenant may hold here. It names those that wait for room too."""
        parked = (
            lane.tenant
            for lane in self.backlog.queues
            if self._parking.holds(lane) or self.fit.has_its_share(lane)
        )
        slots = dict.fromkeys(filter(None, parked), 0) | self.loans.upper_bound()
        return slots, self.loans.most_reserved()

    def outlasts(self, order: Pause, now: float) -> bool:
        """Whether the pause in force stays, since the order would cut it short and may not."""
        paused = self.state.pause(now)
        if paused is None or order.seconds is None or order.shorten:
            return False
        return paused.until is None or paused.until > now + order.seconds

    def quiet_in(self, now: float) -> float:
        """Seconds until every grant that is out has been used or has lapsed."""
        ends = (holder.term.not_after for holder in self.holders.unsettled.values() if holder.token)
        return max([now, *ends, *self.state.sends.times[-1:]]) - now

    def sizing(self, calls: Iterable[tuple[Lane, str]], prefix: str, now: float) -> Sizing:
        """For a command whose bundles' ids have this prefix. Each call is a lane and a cost."""
        tasks = (holder.entry.ticket.task for holder in self.state.holders.values())
        return Sizing(
            [best_size(self.fit, lane, cost, now) for lane, cost in calls],
            [task for task in tasks if task.startswith(prefix)],
            self.fit.most_unanswered(now),
            [calls_a_second(self.fit, lane, cost, now) for lane, cost in calls],
        )

    def slack(self, now: float) -> Slack:
        fit, limits, owners = self.fit, self.limits, ("", *self.meters.busy_accounts())
        windows = (limit for owner in owners for limit in limits.limits(owner, "rate"))
        # Grants are spaced in the order of the reports, so reports out of turn leave gaps.
        paced = fit.gap_after("", now) or any(window.seconds < 1 for window in windows)
        crowded = exceeds(2 * self.holders.attempts, fit.most_unanswered(now))
        at_once = (rule for owner in owners for rule in limits.of(owner, "concurrency"))
        uses = (self.meters.use(rule, now) for rule in at_once)
        return Slack(
            settles=not ((paced and self.backlog.queues) or self.breaker.stops or crowded),
            releases=all(2 * (use.used + 1) <= use.limit for use in uses),
        )

    def receive(self, message: Message, now: float) -> None:
        state = self.state
        match message:
            case Ask():
                self._ask(message, now)
            case Settle():
                self._settle(message, now)
            case Release():
                self._release(message, now)
            case Observed(symptom=Symptom.POLICY_FAILED, task=task):
                keep(state.health.policy_failures, task, now)
            case Observed(grant, reason=reason, task=task):
                self.breaker.observed(message, now)
                state.health.problems.pop(grant, None)
                if reason:
                    keep(state.health.problems, grant, Problem(task, clipped(reason), now))
            case Sent(grant, at, each, more):
                if holder := self.holders.unsettled.get(grant):
                    self.holders.spend_token(holder, at, now, each, more)
            case Answered(grant, cost):
                self._free_calls(grant, cost, now)
            case NotReady():
                self._lend_token(message)
            case Withdraw(entry):
                self._withdraw(entry)
            case Room(tenants):
                for tenant in tenants:
                    self._reconsider(tenant)
                    self._queue.offer(*self._parking.free(self._queue.lanes_of(tenant)))
            case Configure(settings, digest):
                state.limits.files[digest] = settings
                self.breaker.probe_now(now)
                self._limits_changed()
            case Lapse(digest):
                if len(files := state.limits.files) > 1 and digest in files:
                    del files[digest]
                    self._limits_changed()
            case SetLimits(kind, account, limits, by, replace=replace):
                old = (overrides := state.limits.overrides.setdefault(kind, {})).pop(account, None)
                if limits is not None:
                    overrides[account] = Override(limits, replace, by[:200]).after(old)
                self._limits_changed()
            case Pause() if self.outlasts(message, now):
                pass
            case Pause(by, reason, seconds):
                until = None if seconds is None else now + seconds
                state.paused = Paused(by[:200], reason[:1000], now, until)
            case Resume():
                state.paused = None
                self.breaker.stops.clear()
                for pace in state.paces.values():
                    pace.forget_found()
                self._queue.offer_all_gates()
            case _:
                assert_never(message)

    def lent(self, version: int, loans: Mapping[str, Loan]) -> None:
        waited = [tenant for tenant in loans if self.loans.has_its_share(tenant)]
        self.loans.answered(version, loans)
        for tenant in waited:  # Its quota may have been raised.
            self._queue.offer_tenant(tenant)
        if self.loans.silent and self.state.loans.borrow is None:
            self.loans.silent = False
            self._queue.offer(*self.backlog.queues)

    def ledger_is_late(self) -> None:
        """Let the tasks that need no loan go first, until the ledger answers."""
        self.loans.silent = self.state.loans.borrow is not None

    def awaiting_loan(self) -> list[Entry]:
        """After `decide`: the entries that would have been granted if the ledger had answered."""
        return [pick.entry for pick in self._dry_run()]

    def rewritten(self, result: Rewritten) -> None:
        order = self.backlog.rewrite
        if order and order.name == result.name:
            self._queue.offer(*self.backlog.apply(result))
            self._note_bundles(result.pulled)
            for lane in dict.fromkeys(entry.lane for entry in result.pulled):
                self._check_budget(lane)
            if order.page:
                self._notify(Discard(order.page))
            if result.lost:
                self.state.recall = Recall()

    def recalled(self, order: Recall, result: Recalled) -> None:
        """Put waiting tasks back in line. They were accepted once, so `max_waiting` spares them."""
        for entry in result.entries:
            if entry not in self.holders.grant_of and entry not in self.backlog:
                self._enqueue(entry)
        if self.state.recall is order:  # or else a further loss has begun the recall again
            self.state.recall = result.next

    def recounted(self, result: Recounted) -> None:
        if self.state.spending.recounted(result):
            self._queue.offer(*self._parking.free_from_provider())

    def filed(self, page: str) -> None:
        self.holders.filed(page)

    def written(self, batch: int) -> None:
        self.state.journal.written(batch)

    def unwritten(self) -> Snapshot:
        state, loans = self.state, self.state.loans
        return Snapshot(
            batches=state.journal.batches,
            noted=state.spending.noted,
            unreported=loans.spent,
            borrows=loans.version,
            borrowing=loans.borrow is not None,
        )

    def acknowledge(self, notices: Iterable[int]) -> None:
        for number in notices:
            self.state.unacknowledged.pop(number, None)

    def renew(self, grant: str, now: float) -> Term | None:
        """Give a lapsed grant a new term, if it could be made now.

        One that has lent its token takes it back at once, which holds up new grants until it fits.
        """
        holder, holders = self.holders.unsettled.get(grant), self.holders
        if holder is None or not self.may_renew(grant, now):
            return None
        holders.set_token(holder, True)
        # Those that wait for a term cannot send, and must not keep each other waiting.
        idle = [h for h in holders.unsettled.values() if h is holder or (h.token and h.lent_token)]
        for each in idle:
            holders.set_token(each, False)
        lane, ticket = holder.entry
        token_only = Entry(lane._replace(need=Need.RESEND), ticket)
        found = self.fit.obstacles(token_only, holder.lane.account, now)
        rates = [each for each in found if each.reason == "rate"]
        for each in idle:
            holders.set_token(each, True)
        free = max((each.until for each in rates if not each.is_gap), default=0)
        still_good = free <= holder.term.not_before and now < holder.term.not_after - LIFETIME / 2
        if still_good and not holder.lent_token:
            return holder.term  # Only the worker's clock was off.
        start = max([now, *(each.until for each in rates)])
        if holder.lent_token and requests_in(ticket.cost) > 1 and free > now - LONGEST_SPREAD:
            start = max(start, free + LONGEST_SPREAD)  # Its schedule was for other tokens.
        # Its reservation may be in a period that has ended.
        too_late = (
            self._is_dated(holder)
            and quarter_of(clear_of_edge(min(start, now + 2 * LOOKAHEAD))) != holder.quarter
        )
        never = any(each.closed for each in rates)  # A rate has been lowered below its cost.
        if never or too_late or now + _LONGEST_WAIT_FOR_TOKEN < start < math.inf:
            holder.withdrawn = holder.withdrawn or holder.lent_token
            return None
        if start > now + 2 * LOOKAHEAD:
            return None
        holders.set_token(holder, False)
        holder.term, holder.lent_token = self._term(start, holder), False
        holders.set_token(holder, True)
        return holder.term

    def may_renew(self, grant: str, now: float) -> bool:
        holder, holders = self.holders.unsettled.get(grant), self.holders
        if holder is None or holder.withdrawn or not (holder.token or holder.lent_token):
            return False
        lane = holder.lane
        rules = self.limits.on(lane.account, lane.handler)
        at_once = (rule for rule in rules if rule.limit.kind == "concurrency")
        with holders.without_slots(holder):
            slots = self.fit.under(at_once, lane.need, holder.entry.ticket.cost, now)
            full = any(each.until for each in slots)
        return not (full or self.state.pause(now) or self.breaker.forbids(lane, holder.number))

    def waits_for_token(self, grant: str, now: float) -> bool:
        """After `renew` has given no term: whether the submit should ask again in a moment."""
        return self.may_renew(grant, now) and self.holders.unsettled[grant].lent_token

    def decide(self, now: float) -> None:
        """Grant in order until nothing fits, or the next in line needs a loan or a page."""
        state, picker, breaker = self.state, self._picker, self.breaker
        if state.untimed_sends:
            state.sends.add(now, state.untimed_sends)
            state.untimed_sends = 0
        opened = (breaker.next_opening(picker.now) or math.inf) <= now
        picker.begin(now)
        breaker.forget_old(now)
        if opened or breaker.eased:
            breaker.eased = False
            self._queue.offer_all_gates()
        self._review_budgets(now)
        self._split_bundles(now)

        had_loan = bool(state.loans.credit) or self.loans.unlent > 0
        self._grant_all()
        for tenant in self.loans.return_credit():
            self._reconsider(tenant)
        if had_loan and self._needs_loan:  # The task that was passed over may no longer be next.
            self._grant_all()
        if state.loans.borrow is None:
            self._borrow(now)

        self.backlog.plan()
        self._file_and_discard()
        self._review_paces(now)
        state.journal.write_if_due(now)
        times = [state.journal.due_at]
        if self.backlog.queues:
            paused = state.pause(now)
            times += picker.wake_at, paused.until if paused else None, breaker.next_opening(now)
            times.append(self._parking.next_opening)
        self.wake_at = min((t for t in times if t and t < math.inf), default=None)

    def _grant_all(self) -> None:
        self._needs_loan = False
        self._picker.fitting(self._grant)
        while self._clear_the_way():
            self._picker.fitting(self._grant)

    def _file_and_discard(self) -> None:
        for page in self.holders.room.plan():
            self._notify(Discard(page))

    def _review_paces(self, now: float) -> None:
        # Tasks that were refused are out of the line for a moment, but still wait.
        waits = self.backlog.queues or self.breaker.remembers_throttle
        for owner, pace in list(self.state.paces.items()):
            if not waits:
                pace.forget_found()
            if owner and pace.is_idle(now):
                del self.state.paces[owner]

    def _review_budgets(self, now: float) -> None:
        """Free the lanes that may fit again, and act on what the ledger has just allowed."""
        self.meters.tidy(now)
        self.state.spending.begin_recount(now, self._calendars_by_key)
        self._queue.offer(*self._parking.free_due(now))
        if self.holders.returned:
            self.holders.returned = False
            self._queue.offer(*self._parking.free_from_provider())
        for tenant, allowance in self.state.loans.allowances.items():
            if allowance.quarter < quarter_of(now):
                continue
            for lane in self._queue.lanes_of(tenant):
                self._refuse(lane, over_budget(self.backlog, lane, allowance))
                if allowance.short and too_large_for(self.backlog, lane, allowance):
                    head = self.backlog.queues[lane].head
                    if is_bundle(head) and min(allowance.room.values()) > 0:
                        self._refuse(lane, [too_many_calls(head)])
                    else:
                        self._parking.park(lane, allowance.until, by_tenant=True)

    def _note_bundles(self, entries: Iterable[Entry]) -> None:
        new = (each for each in entries if each.lane.need in NEW_JOB and is_bundle(each.ticket))
        self._bundles |= dict.fromkeys(new)

    def _split_bundles(self, now: float) -> None:
        """Send back those that the limits have become too tight for. Their commands split them."""
        self._bundles = {entry: None for entry in self._bundles if entry in self.backlog}
        for lane, ticket in self._bundles:
            if is_too_large(self.fit, lane, ticket.cost, now):
                self._refuse(lane, [too_many_calls(ticket)])

    def _calendars_by_key(self) -> dict[str, Calendar]:
        return {key_of(owner, ""): calendar for owner, calendar in self._calendars.items()}

    def _clear_the_way(self) -> bool:
        """True if a lane has another first task now."""
        for lane in self._parking.hopeless:
            if refusals := in_the_way(self.backlog, lane, self.state.provider, self.limits):
                self._refuse(lane, refusals)
                return True
        return False

    def _refuse(self, lane: Lane, refusals: Iterable[Refusal]) -> None:
        for refusal in refusals:
            self._turn_away(lane, refusal, self._picker.now)
            self._withdraw(Entry(lane, refusal.ticket))

    def _turn_away(self, lane: Lane, refusal: Refusal, now: float) -> None:
        self._notify(refusal)
        # A bundle's calls go into others, and have not failed.
        if not (refusal.ask_again or is_bundle(refusal.ticket)):
            self.state.journal.tally(lane.handler, {refusal.code: 1}, now)
            if refusal.code == ErrorCode.INVALID_REQUEST:
                self.state.health.ended(lane.handler, {refusal.code: 1}, now)
            else:
                self.state.health.turned_away(lane.tenant, refusal.code, now)

    def _borrow(self, now: float) -> None:
        picks = self._dry_run()
        wanted: defaultdict[str, list[Cost]] = defaultdict(list)
        for entry, _, _ in picks:
            if entry.lane.borrows:
                wanted[entry.lane.tenant].append(purchase(entry))
        start = next((pick.start for pick in picks if purchase(pick.entry)), now)
        self.loans.ask(wanted, quarter_of(start), sum(not p.entry.lane.borrows for p in picks))

    def _dry_run(self) -> list[Pick]:
        return self._picker.dry_run() if self._needs_loan else []

    def _ask(self, ask: Ask, now: float) -> None:
        entry = ask.entry
        self.state.health.joined(entry.ticket.task)
        if holder := self.holder(entry):
            # The reply that carried the grant may have been lost.
            if holder.attempt or entry.lane.need is Need.TRACK:
                self._announce(self.holders.grant_of[entry], holder)
        elif entry in self.backlog:
            pass
        elif refusal := refuse_newcomer(ask, self.state.provider, self.backlog, self.limits):
            self._turn_away(entry.lane, refusal, now)
        else:
            self._enqueue(entry)

    def _enqueue(self, entry: Entry) -> None:
        # A resend holds a slot that the full line may be waiting for, so it has room of its own.
        resend = entry.lane.need is Need.RESEND
        if self.backlog.overflows and not (resend and self.backlog.has_spare_room):
            self._notify(Refusal(entry.ticket, "the line has no room", ask_again=True))
        else:
            self.backlog.add(*entry)
            self._note_bundles([entry])
            self._queue.offer(entry.lane)
            self._check_budget(entry.lane)

    def _check_budget(self, lane: Lane) -> None:
        """A task that is over its tenant's budget fails now, and not when its turn has come."""
        if lane.borrows:
            self.loans.check(lane.tenant)

    def _limits_changed(self) -> None:
        self.limits.changed()
        old, new = self._calendars, self.meters.calendars()
        for name in {**old, **new}:
            before, after = old.get(name, old[DEFAULTS]), new.get(name, new[DEFAULTS])
            self.state.spending.budgets_changed(name, before, after)
        self._calendars = new
        for tenant in self.state.loans.quotas:  # Their shares hold only where slots are limited.
            self._queue.offer_tenant(tenant)
        self._queue.offer(*self._parking.free_from_provider())
        self._queue.offer_all_gates()

    def _withdraw(self, entry: Entry) -> None:
        if holder := self.holder(entry):
            holder.withdrawn = True
            return
        self.backlog.withdraw(*entry)
        if entry.lane in self.backlog.queues:
            self._queue.offer(entry.lane)  # it may have been parked for this task
        tenant = entry.lane.tenant
        needs_less = is_bundle(entry.ticket) or self.backlog.by_tenant[tenant] <= 0
        if self.loans.is_full(tenant) and needs_less:
            self._reconsider(tenant)  # so that the ledger stops keeping room for it

    def _grant(self, pick: Pick) -> bool:
        """False if the task's tenant needs a loan first, and all behind it must wait for that."""
        state, now, loans = self.state, self._picker.now, self.loans
        entry, start, account = pick
        tenant = entry.lane.tenant
        if entry.lane.borrows:
            may_go = loans.spend(tenant, quarter_of(start), purchase(entry))
        elif may_go := not self._needs_loan or loans.unlent > 0:
            loans.unlent -= 1
        if not may_go:
            # Those that were chosen before this one came still go, or a stream would starve them.
            self._needs_loan = True
            self._picker.pass_over(entry.lane)
            return bool(state.loans.credit) or loans.unlent > 0
        self._picker.granted(entry)
        state.grants += 1
        grant = f"{state.epoch}-{state.grants}"
        holder = Holder.new(state.grants, entry, Term(start, start))
        holder.account = account if entry.lane.account == POOL else ""
        if entry.lane.need is not Need.TRACK:
            holder.times = schedule(self.fit, holder.lane, entry.ticket.cost, start, now)
        self.holders.add(grant, holder)
        holder.term = self._term(start, holder)
        state.last_turnover = now
        if calls := int(purchase(entry).get(TASKS, 0)):
            waited = calls * max(0, start - entry.ticket.due / 1000)
            state.journal.tally(entry.lane.handler, {STARTED: calls, WAITED: waited}, start)
            state.health.admitted(tenant, entry.ticket.created / 1000)
        self._begin_gently(holder.lane, start)
        if holder.times:
            self._keep_pace(holder.lane, start)
        self.breaker.granted(holder.lane, holder.number, now)
        self._announce(grant, holder)
        return True

    def _begin_gently(self, lane: Lane, now: float) -> None:
        """Until a reply has stated the limit, a flood could be refused whole."""
        if self.fit.has_yet_to_begin(lane) and len(self.state.paces) < _MOST_PACES:
            self.state.paces[stated_for(lane.account, lane.handler)] = Pace.gentle_start(now)

    def _keep_pace(self, lane: Lane, start: float) -> None:
        """What follows a bundle waits until its calls have been spread, under each of its rates."""
        paces = self.state.paces
        for owner in owners_of(lane.account, lane.handler):
            if owner not in paces and len(paces) < _MOST_PACES and self.fit.request_rate(owner):
                paces[owner] = Pace(start)

    def _term(self, start: float, holder: Holder) -> Term:
        end = start + LIFETIME
        return Term(start, min(end, last_use(holder.quarter)) if self._is_dated(holder) else end)

    def _is_dated(self, holder: Holder) -> bool:
        """Whether its request must arrive in the quarter of an hour that a budget counts it in."""
        return bool(holder.quarter) and self.limits.may_have_budget(holder.lane)

    def _announce(self, grant: str, holder: Holder) -> None:
        lane, start, hold = holder.lane, holder.term.not_before, self.limits.file.unknown_hold
        if hold is None:
            hold = max(self.state.job_seconds, default=_DEFAULT_UNKNOWN_HOLD)
        probe, blamed = False, []
        if self.breaker.stops:
            probe = self.breaker.is_probe(lane, holder.number)
            busy = self.meters.running(lane.account) > self.holders.attempts
            limited = any(pace.has_met_limit(start) for pace in self._paces_of(lane))
            blamed = self.breaker.blame(lane, loaded=busy or limited)
        owners = owners_of(lane.account, lane.handler)
        gaps = {owner: gap for owner in owners if (gap := self.fit.even_gap(owner, start))}
        made = Grant(grant, holder.entry, holder.term, hold, probe, holder.account, gaps, blamed)
        if holder.slots > 1:
            at_once = any(self.limits.of(owner, "concurrency") for owner in owners)
            made = replace(
                made,
                gaps={owner: gap for owner, gap in gaps.items() if gap >= _SHORTEST_KEPT_GAP},
                times=holder.times,
                frees_slots=at_once or lane.tenant in self.loans.last_quotas,
            )
        self._notify(made)

    def _settle(self, settle: Settle, now: float) -> None:
        state = self.state
        if (holder := self.holders.settle(settle.grant)) is None:
            return
        lane = holder.lane
        if settle.sent:
            self.holders.spend_token(holder, settle.at, now, settle.each)
        self.holders.set_token(holder, False)
        if settle.made_no_job:
            self._correct(Used(settle.grant))
        at, pace = holder.sent_at or now, state.paces.get(stated_for(lane.account, lane.handler))
        if settle.stated and self.meters.read(lane.account, lane.handler, settle.stated, at):
            self._limits_changed()
            if pace:
                pace.found = 0
        if settle.outcome is Outcome.THROTTLED:
            self._slow_down(holder, settle, now)
        elif settle.outcome is Outcome.ANSWERED:
            if pace and pace.is_start and settle.accepted and not settle.rejected:
                pace.found = 0  # It states no limit, and bundles would outrun the start for long.
            state.answering = state.answering.after(settle.seconds, now)
            state.health.answered(lane.handler, settle.seconds, now)
            if lane.need is Need.SUSPECT and not settle.rejected:
                for each in self._paces_of(lane):
                    each.retry_accepted_at = now
        self.breaker.settled(lane, holder.number, settle, state.grants, now)
        self.holders.forget_if_done(settle.grant, holder)

    def _paces_of(self, lane: Lane) -> Iterator[Pace]:
        owners = lane.account, stated_for(lane.account, lane.handler)
        return filter(None, map(self.state.paces.get, owners))

    def _others_are_refused_too(self, lane: Lane, now: float) -> bool:
        """Whether a limit seems the account's, and not one handler's: all in use are refused."""
        answers = self.state.health.answers
        others = (h for h in answers if h != lane.handler and now < answers[h].last_at + LATELY)
        paces = [self.state.paces.get(stated_for(lane.account, each)) for each in others]
        return bool(paces) and all(pace and now < pace.refused_at + LATELY for pace in paces)

    def _slow_down(self, holder: Holder, settle: Settle, now: float) -> None:
        """Learn from a throttled request."""
        paces, lane, start = self.state.paces, holder.lane, holder.term.not_before
        if len(settle.each) > 1:  # A bundle stops at its first refusal, which shows when that was.
            start = holder.sent_at
        own = stated_for(lane.account, lane.handler)
        at_fault = lane.account if self._others_are_refused_too(lane, now) else own
        for owner in owners_of(lane.account, lane.handler):
            if owner not in paces and len(paces) >= _MOST_PACES:
                continue
            gap = even_gap([rule.limit for rule in self.fit.request_rate(owner)])
            near = self.meters.sends(owner, TASKS).since(start - gap) + self.meters.unreported(
                owner
            )
            if gap and near > 1:
                paces.setdefault(owner, Pace(start)).burst_refused(now)
            if owner == own:
                paces.setdefault(owner, Pace(start)).refused_at = now
            if owner == at_fault:
                pace = paces.setdefault(owner, Pace(start))
                if settle.accepted:
                    pace.retry_accepted_at = now
                if pace.round and holder.number > pace.round.after_grant and settle.each:
                    pace.round.requests -= len(settle.each) - (settle.accepted or 0) - 1
                pace.refused(holder.number, start, self.state.grants, now)

    def _lend_token(self, message: NotReady) -> None:
        """Let others use the token, unless the grant would then wait long to get one again."""
        holder = self.holders.unsettled.get(message.grant)
        if not (holder and holder.token and holder.term.not_after == message.not_after):
            return
        limits = (rule.limit for rule in self.limits.on(holder.lane.account, holder.lane.handler))
        counting = [each for each in limits if each.kind == "rate" and holder.tokens.get(each.unit)]
        if holder.lent_token or holder.arrived or not counting:
            return
        rate = min(counting, key=lambda each: each.seconds)
        lenders = [holder, *(each for each in self.holders.unsettled.values() if each.lent_token)]
        owed = sum(each.tokens.get(rate.unit, 0) for each in lenders)
        if float(owed) * rate.seconds <= float(rate.amount) * _LONGEST_WAIT_FOR_TOKEN:
            holder.lent_token = True
            self.holders.set_token(holder, False)

    def _release(self, release: Release, now: float) -> None:
        if release.used or release.tenant:
            self.state.health.problems.pop(release.grant, None)
        if release.used:
            self._note_outcomes(release, release.used, now)
            self._correct(release.used)
        saving = self.state.health.saving.pop(release.grant, "") if release.timed_out else ""
        if (holder := self.state.holders.get(release.grant)) is None:
            if saving:
                self._count_outcomes(saving, {ErrorCode.DEADLINE.value: 1}, now)
            return
        if release.timed_out and not holder.withdrawn:
            holder.withdrawn = True
            self._count_outcomes(holder.lane.handler, {ErrorCode.DEADLINE.value: 1}, now)
        if release.job and holder.job and release.job_seconds is not None:
            self.state.job_seconds.append(release.job_seconds)
            del self.state.job_seconds[:-_RECENT_JOBS]
        if release.tenant:
            self.holders.end_reservation(release.grant, holder)
        with self._freeing(holder, now):
            holder.job &= not release.job
            holder.tenant &= not release.tenant
        self.holders.forget_if_done(release.grant, holder)

    def _note_outcomes(self, release: Release, used: Used, now: float) -> None:
        """A repeat corrects no estimate, frees no slot and ends no save, so it is not counted."""
        state, holder = self.state, self.state.holders.get(release.grant)
        if used.missing:
            keep(state.health.missing, used.missing, now)
        freed = holder.lane.handler if holder and holder.job and release.job else None
        handler = freed or self.holders.awaits_last_word(used.grant)
        if used.saving:
            if handler:
                keep(state.health.saving, used.grant, handler, MOST_SAVING)
        elif used.outcomes and (handler := state.health.saving.pop(used.grant, handler)):
            self._count_outcomes(handler, used.outcomes, now)

    def _count_outcomes(self, handler: str, counts: Mapping[str, int], now: float) -> None:
        self.state.journal.tally(handler, counts, now)
        self.state.health.ended(handler, counts, now)

    def _free_calls(self, grant: str, cost: str, now: float) -> None:
        if (holder := self.state.holders.get(grant)) is None or not cost:
            return
        before = decode(holder.answered)[TASKS] if holder.answered else 0
        if before < decode(cost)[TASKS] <= holder.cost[TASKS]:
            with self._freeing(holder, now):
                holder.answered = cost

    @contextmanager
    def _freeing(self, holder: Holder, now: float) -> Iterator[None]:
        """The block has a grant hold fewer slots. Afterwards, what waited for those may go."""
        lane, slots, had_job, had_quota = holder.lane, holder.slots, holder.job, holder.tenant
        was_full = had_job and self.fit.at_account(lane._replace(need=Need.SUBMIT), now)
        had_its_share = self.loans.has_its_share(lane.tenant)
        self.holders.count_slots(holder, -1)
        yield
        self.holders.count_slots(holder, 1)
        self.loans.forget_share(lane.tenant)
        if had_job and not (holder.job and holder.slots == slots):
            self.state.last_turnover = now
            if was_full:
                self._queue.offer_account(lane.account)
        if had_quota and not (holder.tenant and holder.slots == slots):
            self._reconsider(lane.tenant)
        if had_its_share:
            self._queue.offer_tenant(lane.tenant)

    def _correct(self, used: Used) -> None:
        if tenant := self.holders.correct(used):
            self._reconsider(tenant)

    def _reconsider(self, tenant: str) -> None:
        was_full = self.loans.is_full(tenant)
        self.loans.reconsider(tenant)
        if was_full:
            self._queue.offer_tenant(tenant)

    def _notify(self, notice: Notice) -> None:
        self.state.notices += 1
        self.state.unacknowledged[self.state.notices] = notice
