"""The grants that are out, and all that they hold: tokens, slots and reservations.

A grant that may buy a job reserves its estimate. The reservation ends with the task, and the
estimate then counts as spent. The first word on what the job really used corrects either. Each of
those steps goes to the budgets' counts and to the journal alike.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal

from sluicegate.admission.backlog import Backlog
from sluicegate.admission.cost import NOTHING, Cost, add, counted, decode, purchase, requests_in
from sluicegate.admission.journal import Charge, Estimate, task_key
from sluicegate.admission.loans import Loans
from sluicegate.admission.messages import Arrivals, Entry, Need, Term, Ticket, Used
from sluicegate.admission.meters import Meters, owners_of
from sluicegate.admission.payload import UNCORRECTED_BYTES, HoldersRoom
from sluicegate.admission.state import AdmissionState, Filing, Holder
from sluicegate.model.periods import quarter_of
from sluicegate.model.usage import TASKS

_ONE_REQUEST = {TASKS: Decimal(1)}


class Holders:
    def __init__(
        self, state: AdmissionState, meters: Meters, loans: Loans, backlog: Backlog
    ) -> None:
        self.unsettled: dict[str, Holder] = {}
        self.attempts = 0
        """How many submits have no outcome yet, with those of a dry run."""
        self.grant_of: dict[Entry, str] = {}
        self.returned = False
        """Some of a budget has come back since the caller last cleared this."""
        self._state = state
        self._meters = meters
        self._loans = loans
        self.room = HoldersRoom(state, backlog)
        self._tokens: dict[Entry, tuple[float, str]] = {}
        """The start and the account of each grant that has a rate token."""
        self._uncorrected_size = sum(map(charge_size, state.uncorrected.values()))
        for grant, holder in state.holders.items():
            self._count(grant, holder)

    def to_file(self, order: Filing) -> dict[str, Entry]:
        holders = self._state.holders
        return {grant: holders[grant].entry for grant in order.grants if grant in holders}

    def filed(self, page: str) -> None:
        if (order := self._state.filing) is None or order.page != page:
            return
        self._state.filing = None
        self.room.wrote(page)
        for holder in filter(None, map(self._state.holders.get, order.grants)):
            self.room.count(holder, -1)
            self.grant_of.pop(holder.entry, None)
            lane, ticket = holder.entry
            holder.entry, holder.page = Entry(lane, Ticket(0, 0, 0, "", 0, ticket.cost)), page
            holder.number, holder.term, holder.sent_at = 0, Term(0, 0), 0
            self.room.count(holder, 1)

    def starts(self, owner: str) -> Iterator[tuple[float, float]]:
        """The start and the calls of each of an owner's grants that has yet to send."""
        for (lane, ticket), (start, account) in self._tokens.items():
            if owner in owners_of(account, lane.handler):
                yield start, requests_in(ticket.cost)

    def suppose(self, entry: Entry, start: float, account: str, sign: int) -> None:
        """Count what a grant would take, or with a sign of -1 stop counting it."""
        lane, cost = entry.lane, entry.ticket.cost
        if lane.need is not Need.RESEND:
            self._meters.occupy(account, counted(cost, "concurrency"), sign)
            self._loans.count_job(lane.tenant, sign * requests_in(cost), outlived=0)
        if lane.need is not Need.TRACK:
            self.attempts += sign
            self._count_token(entry, counted(cost, "rate"), start, account, sign)
            self._meters.reserve(account, quarter_of(start), purchase(entry), sign)

    @contextmanager
    def without_slots(self, holder: Holder) -> Iterator[None]:
        """Inside the block, a grant's job slots count as free."""
        cost = holder.at_once if holder.job else {}
        self._meters.occupy(holder.lane.account, cost, -1)
        yield
        self._meters.occupy(holder.lane.account, cost, 1)

    def add(self, grant: str, holder: Holder) -> None:
        self._state.holders[grant] = holder
        self._count(grant, holder)
        if cost := purchase(holder.entry):
            holder.quarter, holder.reserved = quarter_of(holder.term.not_before), True
            self._reserve(holder, 1)
            self._state.journal.enter(grant, Estimate(holder.charge, reserved=True))
            # Begin the counts now, while there is known to be room for them.
            self._meters.begin_counts(holder.lane.account, holder.quarter, cost)

    def settle(self, grant: str) -> Holder | None:
        """End a grant's attempt. None if that had happened already."""
        if holder := self.unsettled.pop(grant, None):
            holder.attempt, self.attempts = False, self.attempts - 1
        return holder

    def spend_token(
        self, holder: Holder, at: float | None, now: float, each: Arrivals = (), more: bool = False
    ) -> None:
        """Count a grant's request, or those of a bundle's that are news, as having arrived."""
        if not holder.token:
            return
        state, (_, account, handler, _) = self._state, holder.lane
        holder.sent_at = max(now, holder.term.not_after) if at is None else min(at, now)
        self.set_token(holder, False)
        rest = dict(holder.tokens)
        if each:
            for before in each[holder.arrived : holder.arrived + int(rest.pop(TASKS))]:
                time = holder.sent_at if at is None else min(at - before / 1000, now)
                self._meters.sent(account, handler, _ONE_REQUEST, time)
                holder.arrived += 1
        if more:
            self.set_token(holder, True)
            return
        holder.times = ()
        self._meters.sent(account, handler, rest, holder.sent_at)
        calls = holder.arrived + float(rest.get(TASKS, 0))
        for owner in owners_of(account, handler):
            if pace := state.paces.get(owner):
                pace.sent(holder.number, holder.term.not_before, calls)

    def set_token(self, holder: Holder, has: bool) -> None:
        if holder.token != has:
            holder.token, start, account = has, holder.term.not_before, holder.lane.account
            self._count_token(holder.entry, holder.tokens, start, account, 1 if has else -1)

    def _count_token(self, entry: Entry, cost: Cost, start: float, account: str, sign: int) -> None:
        self._meters.take_token(account, entry.lane.handler, cost, sign)
        if sign > 0:
            self._tokens[entry] = start, account
        else:
            self._tokens.pop(entry, None)

    def count_slots(self, holder: Holder, sign: int) -> None:
        """Count the slots that a grant holds. Around a change, call it with -1 and then with 1."""
        lane = holder.lane
        if holder.job:
            self._meters.occupy(lane.account, holder.at_once, sign)
            self._loans.count_job(lane.tenant, sign * holder.slots, sign * holder.outlived)
        if holder.tenant:
            self._loans.using[lane.tenant] += sign * holder.slots

    def end_reservation(self, grant: str, holder: Holder) -> None:
        if holder.reserved:
            holder.reserved = False
            self._reserve(holder, -1)
            self._spend(charge := holder.charge, holder.cost)
            task = task_key(holder.entry.ticket.task)
            self._state.journal.enter(grant, Estimate(charge, reserved=False, task=task))

    def awaits_last_word(self, grant: str) -> str | None:
        """The handler of a purchase whose estimate has not been corrected yet."""
        if (holder := self._state.holders.get(grant)) and holder.quarter:
            return holder.lane.handler
        charge = self._state.uncorrected.get(grant)
        return charge.handler if charge else None

    def correct(self, used: Used) -> str:
        """Return the tenant that the ledger must now hear about, if any."""
        holder = self._state.holders.get(used.grant)
        if holder and holder.quarter:
            self.end_reservation(used.grant, holder)
            charge, holder.quarter = holder.charge, 0
            self._state.journal.enter(used.grant, None)
            if used.refunded and holder.sent_at:
                sent = counted(holder.entry.ticket.cost, "rate")
                both = (u for u in used.refunded if u in sent and u in used.amounts)
                unused = {unit: sent[unit] - used.amounts[unit] for unit in both}
                self._meters.refund(charge.account, charge.handler, unused, holder.sent_at)
        elif used.grant in self._state.uncorrected:
            charge = self._forget_charge(used.grant)
            self._state.journal.enter(used.grant, None)
        else:
            return ""
        change = dict(used.amounts)
        add(change, decode(charge.cost), -1)
        if change:
            self._spend(charge, change)
        self.returned |= any(amount < 0 for amount in change.values())
        if used.doubtful:
            self._await_report(used.grant, charge._replace(cost=NOTHING))
        # While the grant has its tenant's slot, the news can go with the release of that.
        return "" if holder and holder.tenant else charge.tenant

    def forget_if_done(self, grant: str, holder: Holder) -> None:
        if holder.attempt or holder.job or holder.tenant:
            return
        state = self._state
        del state.holders[grant]
        self.grant_of.pop(holder.entry, None)
        self.room.count(holder, -1)
        self.end_reservation(grant, holder)
        if holder.quarter:
            self._await_report(grant, holder.charge)

    def _await_report(self, grant: str, charge: Charge) -> None:
        self._state.uncorrected[grant] = charge
        self._uncorrected_size += charge_size(charge)
        while self._uncorrected_size > UNCORRECTED_BYTES:
            oldest = next(iter(self._state.uncorrected))
            self._state.journal.let_stand(oldest, self._forget_charge(oldest))

    def _count(self, grant: str, holder: Holder) -> None:
        lane = holder.lane
        if not holder.page:
            self.grant_of[holder.entry] = grant
        self.room.count(holder, 1)
        if holder.attempt:
            self.unsettled[grant] = holder
            self.attempts += 1
        if holder.token:
            self._count_token(holder.entry, holder.tokens, holder.term.not_before, lane.account, 1)
        self.count_slots(holder, 1)
        if holder.reserved:
            self._reserve(holder, 1)

    def _reserve(self, holder: Holder, sign: int) -> None:
        lane, cost = holder.lane, counted(holder.entry.ticket.cost, "budget")
        self._meters.reserve(lane.account, holder.quarter, cost, sign)
        if lane.tenant:
            self._loans.reserve(lane.tenant, holder.quarter, cost, sign)

    def _spend(self, charge: Charge, cost: Cost) -> None:
        self._meters.spend(charge.account, charge.quarter, cost)
        self._state.journal.spend(charge, cost)
        if charge.tenant:
            self._loans.report(charge.tenant, charge.quarter, cost)

    def _forget_charge(self, grant: str) -> Charge:
        charge = self._state.uncorrected.pop(grant)
        self._uncorrected_size -= charge_size(charge)
        return charge


def charge_size(charge: Charge) -> int:
    return len((charge.tenant + charge.account + charge.cost).encode()) + 15
