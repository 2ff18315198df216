"""One provider's admission: messages record what happened, and `decide` grants what fits."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import compress
from typing import assert_never

from sluicegate.admission.backlog import Backlog, Sizes
from sluicegate.admission.fair_queue import FairQueue, Gate
from sluicegate.admission.loans import Loans
from sluicegate.admission.messages import (
    UNKNOWN_FILE,
    Ask,
    Configure,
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
    SetRate,
    Settle,
    Term,
    Withdraw,
)
from sluicegate.admission.pages import Rewritten
from sluicegate.admission.payload import HOLDERS_BYTES, grant_size, notices_fit
from sluicegate.admission.rate import spacing
from sluicegate.admission.state import AdmissionState, Holder, Paused
from sluicegate.admission.strictest import strictest_limits
from sluicegate.admission.unsettled import most_unsettled, note_answer
from sluicegate.model.units import Window

LOOKAHEAD = 1.1
"""How long before its time a grant is made. Over a second, so that a per-second rate needs no
timer: the report of one send brings the grant for the next."""
LIFETIME = 1.5
LONGEST_TERM = 2 * LOOKAHEAD + LIFETIME
"""No grant or renewal is usable later than this after it was made."""

_DEFAULT_UNKNOWN_HOLD = 60.0
_RECENT_JOBS = 50
_ALL_NEEDS = tuple(Need)


class Admission:
    def __init__(
        self,
        state: AdmissionState,
        sizes: Sizes = Sizes(),  # noqa: B008 (immutable)
        *,
        legacy: bool = False,
    ) -> None:
        self.state = state
        self.legacy = legacy
        """Decide exactly as release 0.1 did, since one of its workers began this run."""
        if legacy:
            state.drop_unknown_to_0_1()
        elif not state.files:
            state.files = {UNKNOWN_FILE: state.limits}
        self.backlog = Backlog(state.backlog, state.epoch, sizes)
        full = (lane.tenant for lane in compress(self.backlog.queues, state.full))
        self.loans = Loans(state.loans, state.provider, state.epoch, full)
        self.running: Counter[str] = Counter()
        """Job slots by account."""
        self.running_total = 0
        self.wake_at: float | None = None
        """When `decide` may grant more although no message has come."""
        self._now = 0.0
        self._needs_loan = False
        self.unsettled: dict[str, Holder] = {}
        self._grant_of: dict[Entry, str] = {}
        self._holders_size = 0
        for grant, holder in state.holders.items():
            self._hold(grant, holder)
        self._queue = FairQueue(self.backlog, state.turns, self._gate_open, self.loans.blocks)

    def dump(self) -> AdmissionState:
        self.state.backlog = self.backlog.dump()
        self.state.turns = self._queue.dump()
        self.state.full = [lane.tenant in self.loans.full for lane in self.backlog.queues]
        return self.state

    @property
    def fits_payload(self) -> bool:
        """Whether the state is sure to fit a payload, as continue-as-new needs."""
        return notices_fit(self.state)

    @property
    def rate(self) -> tuple[Window, ...]:
        override = self.state.rate_override
        return self.state.limits.rate if override is None else override

    @property
    def tokens_out(self) -> int:
        return sum(holder.token for holder in self.unsettled.values())

    def account_limit(self, account: str) -> int | None:
        if not account:
            return None
        file, overrides = self.state.limits.accounts, self.state.account_overrides
        return overrides.get(account, file.get(account, overrides.get("*", file.get("*"))))

    def holder(self, entry: Entry) -> Holder | None:
        return self.state.holders.get(self._grant_of.get(entry, ""))

    def pause(self, now: float) -> Paused | None:
        paused = self.state.paused
        return paused if paused and (paused.until is None or now < paused.until) else None

    def quiet_in(self, now: float) -> float:
        """Seconds until every grant that is out has been used or has lapsed."""
        ends = (holder.term.not_after for holder in self.unsettled.values() if holder.token)
        return max([now, *ends, *self.state.sends.times[-1:]]) - now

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
                if holder := self.unsettled.get(grant):
                    self._spend_token(holder, at, now)
            case Withdraw(entry):
                self._withdraw(entry)
            case Room(tenants):
                for tenant in tenants:
                    self._reconsider(tenant)
            case Configure(limits) if self.legacy:
                self._set_limits(limits)
            case Configure(limits, digest):
                state.files[digest] = limits
                state.symptoms.probe_now(now)
                self._set_limits(strictest_limits(state.files.values()))
            case Lapse(digest):
                if len(state.files) > 1 and state.files.pop(digest, None) is not None:
                    self._set_limits(strictest_limits(state.files.values()))
            case SetRate(rate):
                state.rate_override = rate
            case SetAccount(account, concurrency):
                state.account_overrides.pop(account, None)
                if concurrency is not None:
                    state.account_overrides[account] = concurrency
                self._queue.offer_all_gates()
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
        self.loans.answered(version, loans)
        if self.loans.silent and self.state.loans.borrow is None:
            self.loans.silent = False
            self._queue.offer(*self.backlog.queues)

    def ledger_is_late(self) -> None:
        """Let the tasks that need no loan go first, until the ledger answers."""
        self.loans.silent = self.state.loans.borrow is not None

    def awaiting_loan(self, now: float) -> list[Entry]:
        """After `decide`: the entries that would have been granted if the ledger had answered."""
        return self._dry_run(now) if self._needs_loan else []

    def rewritten(self, result: Rewritten) -> None:
        order = self.backlog.rewrite
        if order and order.name == result.name:
            self._queue.offer(*self.backlog.apply(result))
            if order.page:
                self._notify(Discard(order.page))
            if result.lost and not self.legacy:
                self.state.recall = Recall()

    def recalled(self, order: Recall, result: Recalled) -> None:
        """Put waiting tasks back in line. They were accepted once, so `max_waiting` spares them."""
        for entry in result.entries:
            if entry not in self._grant_of and entry not in self.backlog:
                self._enqueue(entry)
        if self.state.recall is order:  # or else a further loss has begun the recall again
            self.state.recall = result.next

    def acknowledge(self, notices: Iterable[int]) -> None:
        for number in notices:
            self.state.unacknowledged.pop(number, None)

    def renew(self, grant: str, now: float) -> Term | None:
        """Give a lapsed grant a new term, if it could be made now. It keeps its token."""
        holder = self.unsettled.get(grant)
        if holder is None or not holder.token or holder.withdrawn:
            return None
        lane = holder.entry.lane
        if (
            self.pause(now)
            or self.state.stops.forbid(lane, holder.number)
            or _exceeds(self.running[lane.account], self.account_limit(lane.account))
            or _exceeds(self.running_total, self.state.limits.concurrency)
        ):
            return None
        free = self.state.sends.earliest(self.rate, self.tokens_out - 1)
        if free <= holder.term.not_before and now < holder.term.not_after - LIFETIME / 2:
            return holder.term  # the term is still good, and only the worker's clock was off
        start = max(now, free, self._last_start(but=holder) + spacing(self.rate))
        if start > now + 2 * LOOKAHEAD:
            return None
        holder.term = Term(start, start + LIFETIME)
        return holder.term

    def decide(self, now: float) -> None:
        """Grant in order until nothing fits, or the next in line needs a loan or a page."""
        for _ in range(self.state.untimed_sends):
            self.state.sends.add(now)
        self.state.untimed_sends = 0
        opening = self._next_opening(self._now)
        self._now = now
        if opening is not None and opening <= now:
            self._queue.offer_all_gates()
        self.wake_at = None

        needs_loan = False
        for lane, start in self._fitting(now):
            if needs_loan := lane.borrows and not self.loans.spend(lane.tenant):
                break
            self._grant(lane, start)
        self.loans.return_credit()
        self._needs_loan = needs_loan
        if self.state.loans.borrow is None:
            lanes = (entry.lane for entry in self.awaiting_loan(now))
            self.loans.ask(Counter(lane.tenant for lane in lanes if lane.borrows))

        if self.wake_at and not self._queue.first(_ALL_NEEDS):
            self.wake_at = None  # no waiting task is held back by the rate alone
        self.backlog.plan()
        self.state.sends.compact(self.rate, now)
        if self.backlog.queues:
            paused = self.pause(now)
            times = (self.wake_at, paused and paused.until, self._next_opening(now))
            self.wake_at = min((time for time in times if time), default=None)

    def _next_opening(self, after: float) -> float | None:
        holds = self.state.stops, self.state.retry_pace, self.state.symptoms
        times = (hold.next_opening(after) for hold in holds)
        return min((time for time in times if time), default=None)

    def _fitting(self, now: float) -> Iterator[tuple[Lane, float]]:
        """Yield the next lane and its start time. The caller takes its head and its slots."""
        rate, gap = self.rate, spacing(self.rate)
        out, last = self.tokens_out, self._last_start()
        attempts = 0 if self.pause(now) else self.unsettled_limit(now) - len(self.unsettled)
        cap = self.state.limits.concurrency
        while self._holders_size < HOLDERS_BYTES:
            start = max(now, last + gap, self.state.sends.earliest(rate, out))
            needs: tuple[Need, ...] = _ALL_NEEDS
            if attempts <= 0 or start > now + LOOKAHEAD:
                needs = (Need.TRACK,)
                if attempts > 0 and start < math.inf:
                    self.wake_at = start - LOOKAHEAD + 0.001
            elif _exceeds(self.running_total + 1, cap):
                needs = (Need.RESEND, Need.TRACK)
            if (lane := self._queue.first(needs)) is None:
                return
            if not self.backlog.queues[lane].ready:
                self.backlog.fetch(lane)
                return
            if lane.need is Need.TRACK:
                yield lane, now
            else:
                yield lane, start
                out, last, attempts = out + 1, start, attempts - 1

    def _dry_run(self, now: float) -> list[Entry]:
        """The entries that a pass would grant if the ledger lent every slot that they need.

        Nothing is set aside meanwhile, so a task never holds one slot while it waits for another.
        """
        entries, taken = [], []
        with self._queue.dry_run():
            for lane, _ in self._fitting(now):
                entries.append(self._take(lane))
                if lane.need is not Need.RESEND:
                    self._occupy(lane.account, 1)
                    taken.append(lane)
                if len(taken) >= 500:
                    break
            for lane in taken:
                self._occupy(lane.account, -1)
        for account in dict.fromkeys(lane.account for lane in taken):
            self._queue.offer_account(account)
        return entries

    def _take(self, lane: Lane) -> Entry:
        return Entry(lane, self._queue.take(lane, self.loans.weights.get(lane.tenant, 1)))

    def unsettled_limit(self, now: float) -> int:
        """An explicit concurrency is the operator's own bound, and is used in full."""
        limit = most_unsettled(self.state, self.rate, now)
        return limit if self.legacy else max(limit, self.state.limits.concurrency or 0)

    def _last_start(self, but: Holder | None = None) -> float:
        """The latest start of a used or open grant. One that came back unused does not count."""
        waiting = (h.term.not_before for h in self.unsettled.values() if h.token and h is not but)
        return max(self.state.last_start, max(waiting, default=0))

    def _gate_open(self, gate: Gate) -> bool:
        if gate.need is Need.TRACK:
            return True
        if self.state.stops.active and self.state.stops.blocking(gate, self._now):
            return False
        if self.state.symptoms.held and self.state.symptoms.blocking(gate, self._now):
            return False
        if self.state.retry_pace.handlers and self.state.retry_pace.blocks(gate, self._now):
            return False
        limit = self.account_limit(gate.account)
        return limit is None or gate.need is Need.RESEND or self.running[gate.account] < limit

    def _ask(self, ask: Ask) -> None:
        lane, ticket = entry = ask.entry
        if holder := self.holder(entry):
            # The reply that carried the grant may have been lost.
            if not self.legacy and (holder.attempt or lane.need is Need.TRACK):
                self._announce(self._grant_of[entry], holder)
            return
        if entry in self.backlog:
            return
        newcomer = ticket.attempt == 0 and lane.need is Need.SUBMIT
        most, waiting = self.state.limits.max_waiting, self.backlog.by_tenant[lane.tenant]
        if newcomer and _exceeds(self.backlog.total + 1, most):
            reason = f"provider {self.state.provider} allows {most} waiting tasks"
            self._notify(Refusal(ticket, reason, ask_again=False))
        elif newcomer and _exceeds(waiting + 1, ask.max_waiting):
            reason = f"tenant {lane.tenant} allows {ask.max_waiting} waiting tasks"
            self._notify(Refusal(ticket, reason, ask_again=False))
        else:
            self._enqueue(entry)

    def _enqueue(self, entry: Entry) -> None:
        if self.backlog.overflows:
            self._notify(Refusal(entry.ticket, "the line has no room", ask_again=True))
        else:
            self.backlog.add(*entry)
            self._queue.offer(entry.lane)

    def _set_limits(self, limits: Limits) -> None:
        self.state.limits = limits
        self._queue.offer_all_gates()

    def _withdraw(self, entry: Entry) -> None:
        if holder := self.holder(entry):
            holder.withdrawn = True
            return
        self.backlog.withdraw(*entry)
        tenant = entry.lane.tenant
        if self.loans.is_full(tenant) and self.backlog.by_tenant[tenant] <= 0:
            self._reconsider(tenant)  # so that the ledger stops keeping room for the tenant

    def _grant(self, lane: Lane, start: float) -> None:
        state = self.state
        entry = self._take(lane)
        state.grants += 1
        grant, term = f"{state.epoch}-{state.grants}", Term(start, start + LIFETIME)
        holder = state.holders[grant] = Holder.new(state.grants, entry, term)
        self._hold(grant, holder)
        state.stops.granted(lane, holder.number)
        state.retry_pace.granted(lane, self._now)
        state.symptoms.granted(lane, self._now)
        self._announce(grant, holder)

    def _announce(self, grant: str, holder: Holder) -> None:
        state = self.state
        hold = state.limits.unknown_hold
        if hold is None:
            hold = max(state.job_seconds, default=_DEFAULT_UNKNOWN_HOLD)
        probe = state.stops.is_probe(holder.entry.lane, holder.number)
        self._notify(Grant(grant, holder.entry, holder.term, hold, probe))

    def _hold(self, grant: str, holder: Holder) -> None:
        lane = holder.entry.lane
        self._grant_of[holder.entry] = grant
        self._holders_size += grant_size(holder.entry)
        if holder.attempt:
            self.unsettled[grant] = holder
        if holder.job:
            self._occupy(lane.account, 1)
        if holder.tenant:
            self.loans.using[lane.tenant] += 1

    def _occupy(self, account: str, slots: int) -> None:
        self.running[account] += slots
        self.running_total += slots

    def _spend_token(self, holder: Holder, at: float | None, now: float) -> None:
        if holder.token:
            holder.token = False
            self.state.sends.add(max(now, holder.term.not_after) if at is None else min(at, now))
            self.state.last_start = max(self.state.last_start, holder.term.not_before)

    def _settle(self, settle: Settle, now: float) -> None:
        state = self.state
        if (holder := self.unsettled.pop(settle.grant, None)) is None:
            return
        if settle.sent:
            self._spend_token(holder, settle.at, now)
        holder.token = holder.attempt = False
        if settle.outcome is Outcome.ANSWERED:
            note_answer(state, settle.seconds, now)
        lane = holder.entry.lane
        if self.legacy:
            settle = replace(settle, harmless=False)
        else:
            if state.retry_pace.settled(lane, settle, now):
                self._queue.offer_all_gates()
            if settle.outcome is Outcome.NOT_SENT:
                settle = replace(settle, outcome=Outcome.UNUSED)  # the provider had no part in it
        for stop in state.stops.settled(lane, holder.number, settle, state.grants, now):
            if stop.scope == "account":
                self._queue.offer_account(stop.name)
            else:
                self._queue.offer_all_gates()
        self._forget_if_done(settle.grant, holder)

    def _release(self, release: Release) -> None:
        if (holder := self.state.holders.get(release.grant)) is None:
            return
        lane = holder.entry.lane
        if release.job and holder.job:
            holder.job = False
            self._occupy(lane.account, -1)
            if self.running[lane.account] + 1 == self.account_limit(lane.account):
                self._queue.offer_account(lane.account)
            if release.job_seconds is not None:
                self.state.job_seconds.append(release.job_seconds)
                del self.state.job_seconds[:-_RECENT_JOBS]
        if release.tenant and holder.tenant:
            holder.tenant = False
            self.loans.using[lane.tenant] -= 1
            self._reconsider(lane.tenant)
        self._forget_if_done(release.grant, holder)

    def _reconsider(self, tenant: str) -> None:
        was_full = self.loans.is_full(tenant)
        self.loans.reconsider(tenant)
        if was_full:
            self._queue.offer_tenant(tenant)

    def _forget_if_done(self, grant: str, holder: Holder) -> None:
        if not (holder.attempt or holder.job or holder.tenant):
            del self.state.holders[grant]
            self.state.symptoms.problems.pop(grant, None)
            self._grant_of.pop(holder.entry, None)
            self._holders_size -= grant_size(holder.entry)

    def _notify(self, notice: Notice) -> None:
        self.state.notices += 1
        self.state.unacknowledged[self.state.notices] = notice


def _exceeds(count: int, limit: int | None) -> bool:
    return limit is not None and count > limit
