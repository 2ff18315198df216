"""The grants that are out, and all that they hold: tokens, slots and reservations.

A grant that may buy a job reserves its estimate. The reservation ends with the task, and the
estimate then counts as spent. The first word on what the job really used corrects either. Each of
those steps goes to the budgets' counts and to the journal alike.
"""

from collections import Counter

from sluicegate.admission.cost import Cost, add, decode, purchase
from sluicegate.admission.journal import Charge, Estimate
from sluicegate.admission.loans import Loans
from sluicegate.admission.messages import Entry, Used
from sluicegate.admission.meters import Meters
from sluicegate.admission.payload import HOLDERS_BYTES, UNCORRECTED_BYTES, grant_size
from sluicegate.admission.state import AdmissionState, Holder
from sluicegate.model.budgets import quarter_of

_SPARE_BYTES = 10_000


class Holders:
    def __init__(self, state: AdmissionState, meters: Meters, loans: Loans) -> None:
        self.running: Counter[str] = Counter()
        """Job slots by account."""
        self.running_total = 0
        self.unsettled: dict[str, Holder] = {}
        self.grant_of: dict[Entry, str] = {}
        self.returned = False
        """Some of a budget has come back since the caller last cleared this."""
        self._state = state
        self._meters = meters
        self._loans = loans
        self._sizes: dict[str, int] = {}
        self._size = 0
        self._uncorrected_size = sum(map(charge_size, state.uncorrected.values()))
        for grant, holder in state.holders.items():
            self._count(grant, holder)

    @property
    def has_room(self) -> bool:
        return self._size < HOLDERS_BYTES

    @property
    def has_spare_room(self) -> bool:
        """For the grants that jobs need in order to end, and so to make room."""
        return self._size < HOLDERS_BYTES + _SPARE_BYTES

    @property
    def tokens_out(self) -> int:
        return sum(holder.token for holder in self.unsettled.values())

    def last_start(self) -> float:
        """The latest start of a used or open grant. One that came back unused does not count."""
        waiting = (h.term.not_before for h in self.unsettled.values() if h.token)
        return max(self._state.last_start, max(waiting, default=0))

    def add(self, grant: str, holder: Holder) -> None:
        self._state.holders[grant] = holder
        self._count(grant, holder)
        if cost := purchase(holder.entry):
            holder.quarter, holder.reserved = quarter_of(holder.term.not_before), True
            self._reserve(holder, 1)
            self._state.journal.enter(grant, Estimate(holder.charge, reserved=True))
            # Begin the counts now, while there is known to be room for them.
            self._meters.begin_counts(holder.lane.account, holder.quarter, cost)

    def occupy(self, account: str, slots: int) -> None:
        self.running[account] += slots
        self.running_total += slots

    def spend_token(self, holder: Holder, at: float | None, now: float) -> None:
        if holder.token:
            state = self._state
            arrived = max(now, holder.term.not_after) if at is None else min(at, now)
            state.sends.add(arrived)
            state.last_start = max(state.last_start, holder.term.not_before)
            self._meters.sent(holder.lane.account, holder.cost, arrived)
            self.return_token(holder)

    def take_token(self, holder: Holder) -> None:
        if not holder.token:
            holder.token = True
            self._meters.take_token(holder.lane.account, holder.cost)

    def return_token(self, holder: Holder) -> None:
        if holder.token:
            holder.token = False
            self._meters.take_token(holder.lane.account, holder.cost, -1)

    def end_reservation(self, grant: str, holder: Holder) -> None:
        if holder.reserved:
            holder.reserved = False
            self._reserve(holder, -1)
            self._spend(charge := holder.charge, holder.cost)
            self._state.journal.enter(grant, Estimate(charge, reserved=False))

    def correct(self, used: Used) -> str:
        """Return the tenant that the ledger must now hear about, if any."""
        holder = self._state.holders.get(used.grant)
        if holder and holder.quarter:
            self.end_reservation(used.grant, holder)
            charge, holder.quarter = holder.charge, 0
            self._state.journal.enter(used.grant, None)
        elif used.grant in self._state.uncorrected:
            charge = self._forget_charge(used.grant)
        else:
            return ""
        change = dict(used.amounts)
        add(change, decode(charge.cost), -1)
        if change:
            self._spend(charge, change)
        self.returned |= any(amount < 0 for amount in change.values())
        # While the grant has its tenant's slot, the news can go with the release of that.
        return "" if holder and holder.tenant else charge.tenant

    def forget_if_done(self, grant: str, holder: Holder) -> None:
        if holder.attempt or holder.job or holder.tenant:
            return
        state = self._state
        del state.holders[grant]
        state.symptoms.problems.pop(grant, None)
        self.grant_of.pop(holder.entry, None)
        self._size -= self._sizes.pop(grant)
        self.end_reservation(grant, holder)
        if holder.quarter:
            state.uncorrected[grant] = holder.charge
            self._uncorrected_size += charge_size(holder.charge)
            while self._uncorrected_size > UNCORRECTED_BYTES:
                self._forget_charge(next(iter(state.uncorrected)))

    def _count(self, grant: str, holder: Holder) -> None:
        lane = holder.lane
        self.grant_of[holder.entry] = grant
        self._sizes[grant] = grant_size(holder.entry) + len(holder.account.encode())
        self._size += self._sizes[grant]
        if holder.attempt:
            self.unsettled[grant] = holder
        if holder.token:
            self._meters.take_token(lane.account, holder.cost)
        if holder.job:
            self.occupy(lane.account, 1)
            self._loans.count_job(lane.tenant, 1, outlived=holder.outlived)
        if holder.tenant:
            self._loans.using[lane.tenant] += 1
        if holder.reserved:
            self._reserve(holder, 1)

    def _reserve(self, holder: Holder, sign: int) -> None:
        lane, cost = holder.lane, holder.cost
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
        self._state.journal.enter(grant, None)
        return charge


def charge_size(charge: Charge) -> int:
    return len((charge.tenant + charge.account + charge.cost).encode()) + 15
