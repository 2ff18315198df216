"""An episode's weighted rates, budgets and pools, and the checks on them."""

import math
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal

from sluicegate.admission.cost import decode, purchase
from sluicegate.admission.journal import names_in
from sluicegate.admission.limits import Rule
from sluicegate.admission.messages import POOL, Entry, Need
from sluicegate.admission.terms import TenantTerms
from sluicegate.model.limits import Limit, parse_rate
from sluicegate.model.periods import QUARTER
from sluicegate.model.reports import Source
from sluicegate.store.journal import Journal
from tests.simulation.judge import Violation

HOUR = 3600
ACCOUNTS = ("a", "b")
SIZES = (1, 1, 2, 5, 12)
AMPLE = Limit(Decimal(10**6), "month", "pages")
"""It never binds, and so shows at the end all that was counted."""
LATE = Limit(Decimal(10**6), "week", "pages")
"""The same, but it is set in the middle of an episode, and must count what came before too."""


@dataclass
class Reservation:
    """What the rules say that a grant counts for."""

    owners: tuple
    hour: int
    pages: Decimal
    corrected: bool = False
    job: object = None


class Usage:
    """The limits stay as they are through an episode, and the hour ends in the middle of it."""

    def __init__(self, world, providers, tenants):
        self.world, choice = world, world.random.choice
        self.reservations, self.late = {}, ()
        # An owner is a provider, a provider's account, or a tenant.
        accounts = [(p, account) for p in providers for account in ACCOUNTS]
        self.budgets = {
            owner: choice((None, 40, 90)) for owner in (*providers, *accounts, *tenants)
        }
        self.windows = {p: choice((None, Limit(Decimal(15), 2.0, "pages"))) for p in providers}
        self.windows |= {a: choice((None, *parse_rate("2/s, 12 pages/3s"))) for a in accounts}
        self._waits = {tenant: choice(("fail", "wait")) for tenant in tenants}

    def _budgets_of(self, owner):
        most = self.budgets[owner]
        hourly = (Limit(Decimal(most), "hour", "pages"),) if most else ()
        return (AMPLE, *self.late, *hourly)

    def rate(self, owner):
        return tuple(filter(None, [self.windows[owner]]))

    def limits(self, provider):
        return {
            "budget": self._budgets_of(provider),
            "account_budgets": {a: self._budgets_of((provider, a)) for a in ACCOUNTS},
            "account_rates": {a: self.rate((provider, a)) for a in ACCOUNTS},
            "pool": ACCOUNTS,
        }

    def terms(self, tenant):
        return TenantTerms(budget=self._budgets_of(tenant), over_budget=self._waits[tenant])

    # What tasks take and give back.

    def granted(self, provider, grant):
        lane = grant.entry.lane
        if pages := purchase(grant.entry).get("pages"):
            account = grant.account if lane.account == POOL else lane.account
            if lane.account == POOL and account not in ACCOUNTS:
                raise Violation("pool", f"a task of the pool was given the account {account!r}")
            owners = provider, (provider, account), lane.tenant
            self.reservations[grant.id] = Reservation(owners, _hour(grant.term.not_before), pages)

    def used(self, grant, amounts):
        if (each := self.reservations.get(grant)) and not each.corrected:
            each.pages, each.corrected = amounts.get("pages", 0), True

    def bought(self, call, job, *, resent):
        """A resend is paid under the reservation of the first request, in whichever hour."""
        each = self.reservations.get(call.purchase)
        if each:
            each.job = job
            job.hour = each.hour if resent else _hour(job.start)

    # Checks.

    def counted(self, owner, hour=None):
        held = self.reservations.values()
        return sum(r.pages for r in held if owner in r.owners and hour in (None, r.hour))

    def may_hold_back(self, provider, entry, account):
        """Whether a limit of these can be blamed for a waiting task that would use this account."""
        now, lane = self.world.now, entry.lane
        if not 3 < now % QUARTER < QUARTER - 3:
            return True
        waiting = [e for e in provider.waiting.values() if e.lane.need is not Need.TRACK]
        owners = provider.name, (provider.name, account), lane.tenant
        in_line = waiting + [e for e in provider.forgotten if e in provider.core.backlog]
        pages = max(purchase(e).get("pages", 0) for e in in_line if e.lane == lane)
        for owner in owners:
            most = self.budgets.get(owner)
            if pages and most and self.counted(owner, _hour(now)) + pages > most:
                return True
        # Until its grant comes back, admission cannot know that a ticket's task has gone.
        heads = (Entry(each, queue.head) for each, queue in provider.core.backlog.queues.items())
        in_line += (head for head in heads if head.lane.need is not Need.TRACK)
        rivals = dict.fromkeys(owners[:2], in_line)
        if shared := self.windows[provider.name]:
            # A task that has long waited for its account's window claims the provider's too.
            old = [e for e in in_line if e.ticket.due / 1000 + shared.seconds < now]
            for other in set(ACCOUNTS) - {account}:
                rivals[provider.name, other] = [e for e in old if e.lane.account in (other, POOL)]
        return any(self._claimed(provider, owner, each) for owner, each in rivals.items())

    def _claimed(self, provider, owner, waiting):
        """Any task that waits for a window may have claimed it."""
        if not (window := self.windows.get(owner)) or not waiting:
            return False
        largest = max(decode(e.ticket.cost).get(window.unit, 0) for e in waiting)
        account = None if owner == provider.name else owner[1]
        return provider.in_window(window, account) + largest > window.amount

    def judge(self):
        for grant, each in self.reservations.items():
            if each.job and each.pages < each.job.used:
                raise Violation("returned", f"{grant} bought a job, and counts for {each.pages}")
        for name, provider in self.world.providers.items():
            for owner, account in ((name, None), *(((name, a), a) for a in ACCOUNTS)):
                requests = [r for r in provider.log.requests if account in (None, r.account)]
                for window in self.rate(owner):
                    _judge_window(owner, window, requests)
        for owner, most in self.budgets.items():
            jobs = [r.job for r in self.reservations.values() if r.job and owner in r.owners]
            for job in jobs if most else ():
                # A job's true usage cannot be known before its end.
                before = [j for j in jobs if j.hour == job.hour and j.start <= job.start]
                pages = sum(j.used if j.end <= job.start else j.estimate for j in before)
                if pages > most and not job.resent:
                    kind = "tenant budget" if owner in self._waits else "provider budget"
                    raise Violation(kind, f"{owner} had {pages} pages of {most} in an hour")

    def judge_counts(self):
        """At rest, nothing is reserved, and what is spent is what the rules say."""
        world = self.world
        balances = [
            (t, each) for t in self._waits for each in world.ledger.status(t, world.now).limits[:2]
        ]
        journal = Counter()
        for name, provider in world.providers.items():
            for owner, account in ((name, ""), *(((name, a), a) for a in ACCOUNTS)):
                for budget in (AMPLE, LATE):
                    balance = provider.core.meters.balance(Rule(account, budget), world.now)
                    balances.append((owner, balance.shown(Source())))
            for payer, _, amounts in Journal(provider.book, {}).spent(0, math.inf):
                tenant, account, _ = names_in(payer)
                for owner in (name, (name, account), tenant):
                    journal[owner] += amounts.get("pages", 0)
        for owner, shown in balances:
            if shown.reserved:
                raise Violation("reservation", f"{owner} still has {shown.reserved} reserved")
            if shown.used != (pages := self.counted(owner)):
                raise Violation("count", f"{owner} has {shown.used} counted, and not {pages}")
            if journal[owner] != pages:
                raise Violation("journal", f"{owner} has {journal[owner]} in it, and not {pages}")
        # A purchase differs from its bill only while the journal says that it is an estimate.
        estimates = {grant for each in world.providers.values() for grant in each.book.estimates}
        for grant, each in self.reservations.items():
            if grant not in estimates and each.pages != (
                billed := each.job.used if each.job else 0
            ):
                raise Violation("journal", f"{grant} counts for {each.pages}, and cost {billed}")


def _judge_window(owner, window, requests):
    for last in requests:
        inside = (r for r in requests if 0 <= last.arrived - r.arrived < window.seconds)
        if (amount := sum(r.cost.get(window.unit, 0) for r in inside)) > window.amount:
            raise Violation("weighted window", f"{owner} got {amount} in a window of {window}")


def _hour(time):
    return int(time // HOUR)
