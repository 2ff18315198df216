"""One provider's admission on a fake clock, with a ledger and pages that answer at once."""

from copy import deepcopy
from itertools import count

from sluicegate.activities.journal import count as count_spending
from sluicegate.admission.backlog import Sizes
from sluicegate.admission.journal import Book
from sluicegate.admission.ledger import Ledger, LedgerState
from sluicegate.admission.limits import LimitsState
from sluicegate.admission.messages import (
    Ask,
    Discard,
    Entry,
    Grant,
    Lane,
    Need,
    Outcome,
    ProviderSettings,
    Refusal,
    Release,
    Room,
    SetLimits,
    Settle,
    Ticket,
)
from sluicegate.admission.pages import rewrite
from sluicegate.admission.provider import Admission
from sluicegate.admission.spending import Recounted
from sluicegate.admission.state import STATE, AdmissionState
from sluicegate.admission.terms import Layers
from sluicegate.model.limits import parse_concurrency, parse_rate
from sluicegate.store.journal import Journal

START = 1_800_000_000.0
FILE = "the first file"
SMALL = Sizes(front=4, slack=2, page=3)


def settings(rate=(), concurrency=None, accounts=(), *other, budget=(), **more):
    """What a file with these values says. `accounts` has their concurrencies."""
    slots = {"": concurrency, **dict(accounts)}
    limits = {
        "concurrency": {name: parse_concurrency(n) for name, n in slots.items() if n is not None},
        "rate": {"": rate} | more.pop("account_rates", {}),
        "budget": {"": budget} | more.pop("account_budgets", {}),
    }
    return ProviderSettings(limits, *other, **more)


def set_rate(rate, **how):
    return SetLimits("rate", "", rate, **how)


def set_slots(account, count, **how):
    return SetLimits(
        "concurrency", account, None if count is None else parse_concurrency(count), **how
    )


def set_budget(account, budget, **how):
    return SetLimits("budget", account, budget, **how)


class Rig:
    def __init__(self, rate=(), tenants=None, sizes=None, name="acme", ledger=None, **limits):
        self.now = START
        self.sizes = sizes = sizes or Sizes()
        files = {FILE: settings(parse_rate(rate), **limits)}
        state = AdmissionState(name, "0123456789ab", limits=LimitsState(files))
        self.core = Admission(state, sizes)
        self.ledger = ledger or Ledger(LedgerState())
        if ledger is None:
            self.ledger.configure(tenants or {}, [], [], FILE)
        self.pages, self.refusals, self.book = {}, [], Book()
        self._created = count(int(START * 1000))

    def ask(
        self,
        task,
        tenant="",
        account="",
        handler="h",
        priority=0,
        due=None,
        need=Need.SUBMIT,
        cost="",
        **ask,
    ):
        created = next(self._created)
        ticket = Ticket(-priority, due or created, created, task, cost=cost)
        entry = Entry(Lane(tenant, account, handler, need), ticket)
        self.tell(Ask(entry, **ask))
        return entry

    def ask_many(self, prefix, number, **options):
        return [self.ask(f"{prefix}{n}", **options) for n in range(number)]

    def tell(self, *messages):
        for message in messages:
            self.core.receive(message, self.now)

    def grants(self):
        """Decide until admission is at rest, and return the grants that it made."""
        grants = []
        while True:
            self.recount()
            self.core.decide(self.now)
            notices = self.core.state.unacknowledged
            for notice in notices.values():
                match notice:
                    case Grant():
                        grants.append(notice)
                    case Refusal():
                        self.refusals.append(notice)
                    case Discard():
                        del self.pages[notice.page]
            self.core.acknowledge(list(notices))
            if not any(
                step()
                for step in (
                    self.lend,
                    self.offer,
                    self.rewrite,
                    self.file,
                    self.write,
                    self.recount,
                )
            ):
                return grants

    def lend(self):
        if borrow := self.core.state.loans.borrow:
            self.core.lent(borrow.version, self.ledger.lend(borrow))
        return borrow

    def write(self):
        if batch := self.core.state.journal.writing:
            self.book.add(batch)
            self.core.written(batch.number)
        return batch

    def recount(self):
        self.ledger.begin_recount(self.now)
        own, tenants = self.core.state.spending.recount, self.ledger.state.budgets.spending.recount
        if own:
            self.core.recounted(recounted(own, [(self.core, self.book)], of_tenants=False))
        if tenants:
            self.lend()
            self.ledger.recounted(recounted(tenants, [(self.core, self.book)], of_tenants=True))
        return own or tenants

    def offer(self):
        if offers := dict(self.ledger.state.unacknowledged):
            self.tell(Room([tenant for _, tenant in offers.values()]))
            self.ledger.acknowledge(offers)
        return offers

    def rewrite(self):
        if not (order := self.core.backlog.rewrite):
            return None
        result, pages = rewrite(order, self.pages[order.page] if order.page else [])
        self.pages |= pages
        self.core.rewritten(result)
        return result

    def file(self):
        if order := self.core.state.filing:
            self.pages[order.page] = self.core.holders.to_file(order)
            self.core.filed(order.page)
        return order

    def settle(self, grant, outcome=Outcome.ANSWERED, **details):
        """Send at the grant's time, and be answered at once."""
        self.now = max(self.now, grant.term.not_before)
        self.tell(Settle(grant.id, outcome, sent=True, at=self.now, **details))

    def finish(self, grant, outcome=Outcome.ANSWERED, **details):
        self.settle(grant, outcome, **details)
        self.tell(Release(grant.id))

    def serve(self, most=None):
        """Finish grants as they come, sleeping only until `wake_at`. Return them in order."""
        served = []
        while most is None or len(served) < most:
            if grants := self.grants():
                for grant in grants:
                    self.finish(grant)
                served += grants
            elif self.core.wake_at and self.core.backlog.queues:
                self.now = self.core.wake_at
            else:
                break
        return served

    def carry_over(self):
        """Go on from the packed state, and return its size."""
        packed = STATE.pack(self.core.dump())
        self.core = Admission(STATE.unpack(packed), self.sizes)
        return len(packed)


def recounted(order, providers, *, of_tenants):
    """What the activity answers, given each provider's admission and its book."""
    result = Recounted(order.number)
    for core, written in providers:
        book, snapshot = deepcopy(written), core.unwritten()
        for batch in snapshot.batches:
            book.add(batch)
        count_spending(result, order, Journal(book, {}), snapshot, of_tenants)
    return result


def set_plans(ledger, plans):
    """Make these plans all that is set at run time."""
    ledger.set_layers({tenant: Layers(plan) for tenant, plan in plans.items()}, only=True)


def names(grants):
    return [grant.entry.ticket.task for grant in grants]
