"""One provider's admission: messages record what happened, and `decide` grants what fits."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import compress
from typing import assert_never

from sluicegate.admission.backlog import Backlog, Sizes
from sluicegate.admission.cost import Cost, clear_of_edge, last_use, purchase
from sluicegate.admission.holders import Holders
from sluicegate.admission.journal import Snapshot
from sluicegate.admission.limits import InForce, exceeds
from sluicegate.admission.loans import Loans
from sluicegate.admission.messages import (
    POOL,
    Ask,
    Configure,
    Dated,
    Discard,
    Entry,
    Grant,
    Lane,
    Lapse,
    Limits,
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
    SetAccount,
    SetBudget,
    SetRate,
    Settle,
    Slack,
    Term,
    Ticket,
    Used,
    Withdraw,
)
from sluicegate.admission.meters import Meters
from sluicegate.admission.pages import Rewritten
from sluicegate.admission.payload import notices_fit
from sluicegate.admission.picker import LOOKAHEAD, Pick, Picker
from sluicegate.admission.rate import even_gap
from sluicegate.admission.refusals import at_the_door, in_the_way, over_budget, too_large_for
from sluicegate.admission.spending import EVERYONE, Recounted
from sluicegate.admission.state import AdmissionState, Holder, Paused
from sluicegate.admission.strictest import strictest_limits
from sluicegate.admission.unsettled import most_unsettled, note_answer
from sluicegate.model.budgets import R, lay_over, quarter_of

LIFETIME = 1.5
LONGEST_TERM = 2 * LOOKAHEAD + LIFETIME
"""No grant or renewal is usable later than this after it was made."""

_DEFAULT_UNKNOWN_HOLD = 60.0
_RECENT_JOBS = 50
_EVEN_FOR = 3600.0
_LONGEST_WAIT_FOR_TOKEN = 30.0


class Admission:
    def __init__(self, state: AdmissionState, sizes: Sizes = Sizes()) -> None:  # noqa: B008
        self.state = state
        self.backlog = Backlog(state.backlog, state.epoch, sizes)
        full = (lane.tenant for lane in compress(self.backlog.queues, state.full))
        self.loans = Loans(state.loans, state.provider, state.epoch, full)
        self.limits = InForce(state)
        self.meters = Meters(state, self.limits)
        self.holders = Holders(state, self.meters, self.loans)
        self.picker = Picker(
            state, self.backlog, self.limits, self.meters, self.holders, self.loans
        )
        self.wake_at: float | None = None
        """When `decide` may grant more although no message has come."""
        self._queue, self._parking = self.picker.queue, self.picker.parking
        self._needs_loan = False
        self._calendars = self.meters.calendars()
        state.journal.gathering.epoch = state.epoch

    def dump(self) -> AdmissionState:
        self.state.backlog = self.backlog.dump()
        self.state.turns = self._queue.dump()
        self.state.full = [lane.tenant in self.loans.full for lane in self.backlog.queues]
        self.state.parked = self._parking.dump()
        return self.state

    @property
    def fits_payload(self) -> bool:
        """Whether the state is sure to fit a payload, as continue-as-new needs."""
        return notices_fit(self.state)

    def holder(self, entry: Entry) -> Holder | None:
        return self.state.holders.get(self.holders.grant_of.get(entry, ""))

    def is_spent(self, lane: Lane, cost: str, now: float) -> bool:
        """Whether budgets of the provider, or of all of a lane's accounts, keep out such a task.

        A rate that is smaller than the task counts too. A tenant's budget does not.
        """
        entry = Entry(lane, Ticket(0, 0, 0, "", cost=cost))
        accounts = self.limits.choices(lane.account)
        closed = (self.picker.closed_until(entry, account, now)[0] for account in accounts)
        known = not (self.state.spending.due or self.state.spending.recount)
        return known and bool(accounts) and all(closed)

    def borrowed(self) -> tuple[dict[str, int], dict[str, Dated]]:
        """The most that each tenant may hold here. It names those that wait for room too."""
        parked = (
            lane.tenant
            for lane in self.backlog.queues
            if self._parking.holds(lane) or self.picker.has_its_share(lane)
        )
        slots = dict.fromkeys(filter(None, parked), 0) | self.loans.upper_bound()
        return slots, self.loans.most_reserved()

    def pause(self, now: float) -> Paused | None:
        paused = self.state.paused
        return paused if paused and (paused.until is None or now < paused.until) else None

    def outlasts(self, order: Pause, now: float) -> bool:
        """Whether the pause in force stays, since the order would cut it short and may not."""
        paused = self.pause(now)
        if paused is None or order.seconds is None or order.shorten:
            return False
        return paused.until is None or paused.until > now + order.seconds

    def quiet_in(self, now: float) -> float:
        """Seconds until every grant that is out has been used or has lapsed."""
        ends = (holder.term.not_after for holder in self.holders.unsettled.values() if holder.token)
        return max([now, *ends, *self.state.sends.times[-1:]]) - now

    def slack(self, now: float) -> Slack:
        state, holders, limits = self.state, self.holders, self.limits
        accounts = +holders.running
        windows = (window for account in ("", *accounts) for window in limits.windows(account))
        # Grants are spaced in the order of the reports, so reports out of turn leave gaps.
        paced = self.picker.gap(now) > 0 or any(window.seconds < 1 for window in windows)
        crowded = exceeds(2 * len(holders.unsettled), self.unsettled_limit(now))
        slots = [(holders.running_total, state.limits.concurrency)]
        slots += ((jobs, limits.concurrency(name)) for name, jobs in accounts.items())
        return Slack(
            settles=not ((paced and self.backlog.queues) or state.stops.active or crowded),
            releases=not any(exceeds(2 * (jobs + 1), most) for jobs, most in slots),
        )

    def receive(self, message: Message, now: float) -> None:
        state = self.state
        match message:
            case Ask():
                self._ask(message)
            case Settle():
                self._settle(message, now)
            case Release():
                self._release(message)
            case Observed(grant):
                held = grant in state.holders
                if state.symptoms.observe(message, now, holds_slot=held):
                    self._queue.offer_all_gates()
            case Sent(grant, at):
                if holder := self.holders.unsettled.get(grant):
                    self.holders.spend_token(holder, at, now)
            case NotReady():
                self._lend_token(message)
            case Withdraw(entry):
                self._withdraw(entry)
            case Room(tenants):
                for tenant in tenants:
                    self._reconsider(tenant)
                    self._queue.offer(*self._parking.free(self._queue.lanes_of(tenant)))
            case Configure(limits, digest):
                state.files[digest] = limits
                state.symptoms.probe_now(now)
                self._set_limits(strictest_limits(state.files.values()))
            case Lapse(digest):
                if len(state.files) > 1 and state.files.pop(digest, None) is not None:
                    self._set_limits(strictest_limits(state.files.values()))
            case SetRate(rate):
                rules, state.rate_replaces = _overridden(
                    message, rate, state.rate_override, state.rate_replaces
                )
                state.rate_override = None if rate is None else rules
                self._limits_changed()
            case SetBudget(account, budget):
                old = (
                    state.budget_overrides.pop(account, ()),
                    state.budget_replaces.pop(account, False),
                )
                if budget is not None:
                    new = _overridden(message, budget, *old)
                    state.budget_overrides[account], state.budget_replaces[account] = new
                self._limits_changed()
            case SetAccount(account, concurrency):
                state.account_overrides.pop(account, None)
                if concurrency is not None:
                    state.account_overrides[account] = concurrency
                self._offer_outlived()
                self._queue.offer_all_gates()
            case Pause() if self.outlasts(message, now):
                pass
            case Pause(by, reason, seconds):
                until = None if seconds is None else now + seconds
                state.paused = Paused(by[:200], reason[:1000], now, until)
            case Resume():
                state.paused = None
                state.stops.clear()
                state.symptoms.clear()
                state.retry_pace.handlers.clear()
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

    def awaiting_loan(self, now: float) -> list[Entry]:
        """After `decide`: the entries that would have been granted if the ledger had answered."""
        return [pick.entry for pick in self._dry_run(now)]

    def rewritten(self, result: Rewritten) -> None:
        order = self.backlog.rewrite
        if order and order.name == result.name:
            self._queue.offer(*self.backlog.apply(result))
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
        holders.take_token(holder)
        # Those that wait for a term cannot send, and must not keep each other waiting.
        idle = [h for h in holders.unsettled.values() if h is holder or (h.token and h.lent_token)]
        for each in idle:
            holders.return_token(each)
        windows = self.picker.windows(holder.entry, holder.lane.account, now).values()
        free = max([self.state.sends.earliest(self.limits.pace, holders.tokens_out), *windows])
        last = holders.last_start()
        for each in idle:
            holders.take_token(each)
        still_good = free <= holder.term.not_before and now < holder.term.not_after - LIFETIME / 2
        if still_good and not holder.lent_token:
            return holder.term  # Only the worker's clock was off.
        start = max(now, free, last + self.picker.gap(now))
        # Its reservation may be in a period that has ended.
        too_late = (
            self._is_dated(holder)
            and quarter_of(clear_of_edge(min(start, now + 2 * LOOKAHEAD))) != holder.quarter
        )
        if too_late or now + _LONGEST_WAIT_FOR_TOKEN < start < math.inf:
            holder.withdrawn = holder.withdrawn or holder.lent_token
            return None
        if start > now + 2 * LOOKAHEAD:
            return None
        holder.term, holder.lent_token = self._term(start, holder), False
        return holder.term

    def may_renew(self, grant: str, now: float) -> bool:
        holder, holders = self.holders.unsettled.get(grant), self.holders
        if holder is None or holder.withdrawn or not (holder.token or holder.lent_token):
            return False
        lane = holder.lane
        return not (
            self.pause(now)
            or self.state.stops.forbid(lane, holder.number)
            or exceeds(holders.running[lane.account], self.limits.concurrency(lane.account))
            or exceeds(holders.running_total, self.state.limits.concurrency)
        )

    def waits_for_token(self, grant: str, now: float) -> bool:
        """After `renew` has given no term: whether the submit should ask again in a moment."""
        return self.may_renew(grant, now) and self.holders.unsettled[grant].lent_token

    def decide(self, now: float) -> None:
        """Grant in order until nothing fits, or the next in line needs a loan or a page."""
        state, picker = self.state, self.picker
        for _ in range(state.untimed_sends):
            state.sends.add(now)
        state.untimed_sends = 0
        opening = self._next_opening(picker.now)
        picker.now, picker.paced_until, picker.metered_until = now, None, math.inf
        if opening is not None and opening <= now:
            self._queue.offer_all_gates()
        self._review_budgets(now)

        self._needs_loan = False
        picker.fitting(self._attempts(now), self._grant)
        while self._clear_the_way():
            picker.fitting(self._attempts(now), self._grant)
        for tenant in self.loans.return_credit():
            self._reconsider(tenant)
        if state.loans.borrow is None:
            self._borrow(now)

        if picker.paced_until and not picker.anything_waits:
            picker.paced_until = None  # no waiting task is held back by the rate alone
        self.backlog.plan()
        state.sends.compact(self.limits.pace, now)
        state.journal.write_if_due(now)
        times = [state.journal.due_at]
        if self.backlog.queues:
            paused = self.pause(now)
            times += picker.paced_until, paused.until if paused else None, self._next_opening(now)
            times += picker.metered_until, self._parking.next_opening
        self.wake_at = min((t for t in times if t and t < math.inf), default=None)

    def _review_budgets(self, now: float) -> None:
        """Free the lanes that may fit again, and act on what the ledger has just allowed."""
        self.meters.tidy(now)
        self.state.spending.begin_recount(now, self.meters.calendars)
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
                    self._parking.park(lane, allowance.until, by_tenant=True)

    def _clear_the_way(self) -> bool:
        """True if a lane has another first task now."""
        for lane in self._parking.hopeless:
            if refusals := in_the_way(self.backlog, lane, self.state.provider, self.limits):
                self._refuse(lane, refusals)
                return True
        return False

    def _refuse(self, lane: Lane, refusals: Iterable[Refusal]) -> None:
        for refusal in refusals:
            self._notify(refusal)
            self._withdraw(Entry(lane, refusal.ticket))

    def _borrow(self, now: float) -> None:
        picks = self._dry_run(now)
        wanted: defaultdict[str, list[Cost]] = defaultdict(list)
        for entry, _, _ in picks:
            if entry.lane.borrows:
                wanted[entry.lane.tenant].append(purchase(entry))
        start = next((pick.start for pick in picks if purchase(pick.entry)), now)
        self.loans.ask(wanted, quarter_of(start))

    def _dry_run(self, now: float) -> list[Pick]:
        return self.picker.dry_run(self._attempts(now)) if self._needs_loan else []

    def _attempts(self, now: float) -> int:
        return 0 if self.pause(now) else self.unsettled_limit(now) - len(self.holders.unsettled)

    def _next_opening(self, after: float) -> float | None:
        holds = self.state.stops, self.state.retry_pace, self.state.symptoms
        times = (hold.next_opening(after) for hold in holds)
        return min((time for time in times if time), default=None)

    def unsettled_limit(self, now: float) -> int:
        """An explicit concurrency is the operator's own bound, and is used in full."""
        limit = most_unsettled(self.state, self.limits.pace, now)
        return max(limit, self.state.limits.concurrency or 0)

    def _ask(self, ask: Ask) -> None:
        entry = ask.entry
        if holder := self.holder(entry):
            # The reply that carried the grant may have been lost.
            if holder.attempt or entry.lane.need is Need.TRACK:
                self._announce(self.holders.grant_of[entry], holder)
        elif entry in self.backlog:
            pass
        elif refusal := at_the_door(ask, self.state, self.backlog, self.limits):
            self._notify(refusal)
        else:
            self._enqueue(entry)

    def _enqueue(self, entry: Entry) -> None:
        # A resend holds a slot that the full line may be waiting for, so it has room of its own.
        resend = entry.lane.need is Need.RESEND
        if self.backlog.overflows and not (resend and self.backlog.has_spare_room):
            self._notify(Refusal(entry.ticket, "the line has no room", ask_again=True))
        else:
            self.backlog.add(*entry)
            self._queue.offer(entry.lane)
            self._check_budget(entry.lane)

    def _check_budget(self, lane: Lane) -> None:
        """A task that is over its tenant's budget fails now, and not when its turn has come."""
        if lane.borrows:
            self.loans.check(lane.tenant)

    def _set_limits(self, limits: Limits) -> None:
        self.state.limits = limits
        self._limits_changed()
        self._queue.offer_all_gates()

    def _limits_changed(self) -> None:
        self.limits.changed()
        old, new = self._calendars, self.meters.calendars()
        for name in {**old, **new}:
            before, after = old.get(name, old[EVERYONE]), new.get(name, new[EVERYONE])
            self.state.spending.budgets_changed(name, before, after)
        self._calendars = new
        self._offer_outlived()
        self._queue.offer(*self._parking.free_from_provider())

    def _offer_outlived(self) -> None:
        """Their tenants' shares hold only where slots are limited, which may have changed."""
        for tenant in self.state.loans.quotas:
            self._queue.offer_tenant(tenant)

    def _withdraw(self, entry: Entry) -> None:
        if holder := self.holder(entry):
            holder.withdrawn = True
            return
        self.backlog.withdraw(*entry)
        if entry.lane in self.backlog.queues:
            self._queue.offer(entry.lane)  # it may have been parked for this task
        tenant = entry.lane.tenant
        if self.loans.is_full(tenant) and self.backlog.by_tenant[tenant] <= 0:
            self._reconsider(tenant)  # so that the ledger stops keeping room for the tenant

    def _grant(self, pick: Pick) -> bool:
        """False if the task's tenant needs a loan first."""
        state, now = self.state, self.picker.now
        entry, start, account = pick
        tenant = entry.lane.tenant
        if entry.lane.borrows and not self.loans.spend(tenant, quarter_of(start), purchase(entry)):
            self._needs_loan = True
            return False
        self.picker.granted(entry)
        state.grants += 1
        grant = f"{state.epoch}-{state.grants}"
        holder = Holder.new(state.grants, entry, Term(start, start))
        holder.account = account if entry.lane.account == POOL else ""
        self.holders.add(grant, holder)
        holder.term = self._term(start, holder)
        lane = holder.lane
        state.stops.granted(lane, holder.number)
        state.retry_pace.granted(lane, now)
        state.symptoms.granted(lane, now)
        self._announce(grant, holder)
        return True

    def _term(self, start: float, holder: Holder) -> Term:
        end = start + LIFETIME
        return Term(start, min(end, last_use(holder.quarter)) if self._is_dated(holder) else end)

    def _is_dated(self, holder: Holder) -> bool:
        """Whether its request must arrive in the quarter of an hour that a budget counts it in."""
        return bool(holder.quarter) and self.limits.counts_costs(holder.entry.lane)

    def _announce(self, grant: str, holder: Holder) -> None:
        state = self.state
        hold = state.limits.unknown_hold
        if hold is None:
            hold = max(state.job_seconds, default=_DEFAULT_UNKNOWN_HOLD)
        probe = state.stops.is_probe(holder.lane, holder.number)
        gap = self.picker.even_gap(holder.term.not_before)
        self._notify(Grant(grant, holder.entry, holder.term, hold, probe, holder.account, gap))

    def _settle(self, settle: Settle, now: float) -> None:
        state = self.state
        if (holder := self.holders.unsettled.pop(settle.grant, None)) is None:
            return
        if settle.sent:
            self.holders.spend_token(holder, settle.at, now)
        self.holders.return_token(holder)
        holder.attempt = False
        if settle.made_no_job:
            self._correct(Used(settle.grant))
        if settle.outcome is Outcome.THROTTLED and self._was_in_a_burst(holder):
            state.even_until = now + _EVEN_FOR
        if settle.outcome is Outcome.ANSWERED:
            note_answer(state, settle.seconds, now)
        lane = holder.lane
        if state.retry_pace.settled(lane, settle, now):
            self._queue.offer_all_gates()
        if settle.outcome is Outcome.NOT_SENT:
            settle = replace(settle, outcome=Outcome.UNUSED)  # the provider had no part in it
        for stop in state.stops.settled(lane, holder.number, settle, state.grants, now):
            if stop.scope == "account":
                self._queue.offer_account(stop.name)
            else:
                self._queue.offer_all_gates()
        self.holders.forget_if_done(settle.grant, holder)

    def _lend_token(self, message: NotReady) -> None:
        """Let others use the token, unless the grant would then wait long to get one again."""
        holder = self.holders.unsettled.get(message.grant)
        if not (holder and holder.token and holder.term.not_after == message.not_after):
            return
        windows = [*self.limits.windows(""), *self.limits.windows(holder.lane.account)]
        counting = [window for window in windows if holder.cost.get(window.unit)]
        if holder.lent_token or not counting:
            return
        limit, seconds, unit = min(counting, key=lambda window: window.seconds)
        lenders = [holder, *(each for each in self.holders.unsettled.values() if each.lent_token)]
        owed = sum(each.cost.get(unit, 0) for each in lenders)
        if float(owed) * seconds <= float(limit) * _LONGEST_WAIT_FOR_TOKEN:
            holder.lent_token = True
            self.holders.return_token(holder)

    def _was_in_a_burst(self, holder: Holder) -> bool:
        """Whether another request may have been sent less than an even gap before this one."""
        if not (gap := even_gap(self.limits.pace)):
            return False
        return self.state.sends.since(holder.term.not_before - gap) + self.holders.tokens_out > 1

    def _release(self, release: Release) -> None:
        if release.used:
            self._correct(release.used)
        if (holder := self.state.holders.get(release.grant)) is None:
            return
        lane, holders, had_job, outlived = holder.lane, self.holders, holder.job, holder.outlived
        if release.job and holder.job:
            holder.job = False
            holders.occupy(lane.account, -1)
            if holders.running[lane.account] + 1 == self.limits.concurrency(lane.account):
                self._queue.offer_account(lane.account)
            if release.job_seconds is not None:
                self.state.job_seconds.append(release.job_seconds)
                del self.state.job_seconds[:-_RECENT_JOBS]
        if release.tenant:
            holders.end_reservation(release.grant, holder)
        if release.tenant and holder.tenant:
            holder.tenant = False
            self.loans.using[lane.tenant] -= 1
            self._reconsider(lane.tenant)
        had_its_share = self.loans.has_its_share(lane.tenant)
        self.loans.count_job(lane.tenant, holder.job - had_job, holder.outlived - outlived)
        if had_its_share:
            self._queue.offer_tenant(lane.tenant)
        holders.forget_if_done(release.grant, holder)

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


def _overridden(
    order: SetRate | SetBudget, new: tuple[R, ...] | None, old: tuple[R, ...] | None, replaced: bool
) -> tuple[tuple[R, ...], bool]:
    """An override after an order, and whether it replaces the file's limits."""
    if new is None:
        return (), False
    return (new, True) if order.replace or not new else (lay_over(new, old), replaced)
