"""One episode: the clock, the network, the ledger and the operator."""

import heapq
import itertools
from collections import Counter
from copy import deepcopy
from functools import partial
from random import Random

from sluicegate.admission.ledger import LEDGER, Ledger, LedgerState
from sluicegate.admission.messages import (
    Room,
)
from sluicegate.admission.terms import TenantTerms
from tests.admission.rig import recounted, set_plans
from tests.simulation.judge import Setting, Violation, judge_quotas
from tests.simulation.provider import Provider
from tests.simulation.task import Task
from tests.simulation.usage import LATE, Usage
from tests.simulation.worker import LONGEST_DELAY

PROVIDERS = ("p", "q", "r")
TENANTS = ("t1", "t2", "t3", "t4")


class Episode:
    def __init__(self, random, counts, metered):
        self.random, self.counts = random, counts
        self.now = 1_800_000_000.0 - 30  # An hour is about to end.
        self.usage = Usage(self, PROVIDERS, TENANTS) if random.random() < metered else None
        self.in_flight = 0
        self.lateness = random.choice((0, 0.03, 0.2))
        self.failures = random.choice((0, 0.05, 0.4))
        self._events, self._order = [], itertools.count()
        self.ledger = Ledger(LedgerState())
        self._offered, self._recount = 0, None
        self.quotas = {tenant: Setting() for tenant in TENANTS}
        self.active = Counter()
        self.tasks = []
        self.providers = {name: Provider(self, name) for name in PROVIDERS}
        self.set_quotas()

    def run(self):
        random = self.random
        for _ in range(random.randint(2, 8)):
            self.after(random.uniform(0, 60), self.burst)
        for _ in range(random.randint(0, 12)):
            self.after(random.uniform(0, 80), self.operate)
        self.after(100, self.reopen)
        if self.usage:
            self.after(random.uniform(0, 80), self.add_late_budgets)
        end = self.now + 10 * 86400
        for step in itertools.count():
            if not self._events:
                break
            if self.now > end or step > 200_000:
                raise Violation("drain", "the episode does not come to rest")
            self.now, _, action = heapq.heappop(self._events)
            action()
            if not self.in_flight:
                self.counts["quiet moments"] += 1
                for provider in self.providers.values():
                    provider.check_not_idle()
        self.counts["steps"] += step
        self.judge()

    def after(self, seconds, action, *args):
        event = self.now + seconds, next(self._order), partial(action, *args)
        heapq.heappush(self._events, event)

    def send(self, action, *args, once=False):
        """Deliver once or twice, each time after a delay of its own."""
        for _ in range(1 + (self.random.random() < 0.1 and not once)):
            late = self.random.random() < self.lateness
            self.in_flight += 1
            delay = self.random.uniform(0, LONGEST_DELAY if late else 0.03)
            self.after(delay, self._arrive, action, args)

    def _arrive(self, action, args):
        self.in_flight -= 1
        action(*args)

    def burst(self):
        tenants = self.random.sample(("", *TENANTS), self.random.randint(1, 4))
        providers = self.random.sample(list(self.providers.values()), self.random.randint(1, 3))
        for _ in range(self.random.randint(1, 40)):
            provider, tenant = self.random.choice(providers), self.random.choice(tenants)
            self.tasks.append(Task(self, provider, tenant, f"task-{len(self.tasks)}"))

    def operate(self):
        provider = self.random.choice(list(self.providers.values()))
        changes = (provider.configure, provider.override, provider.pause, provider.resume)
        self.random.choice((*changes, self.set_quotas))()

    def reopen(self):
        self.failures = min(self.failures, 0.05)
        self.set_quotas(least=1)
        for provider in self.providers.values():
            provider.configure(least=1)
            provider.override(least=1)
            provider.resume()

    def add_late_budgets(self):
        self.usage.late = (LATE,)
        self.set_quotas()
        for provider in self.providers.values():
            provider.add_late_budget()

    def some_limit(self, least):
        return self.random.choice((None, least, 1, 2, 3, 6))

    def set_quotas(self, least=0):
        terms = {
            t: TenantTerms(self.some_limit(least), self.random.choice((1, 3))) for t in TENANTS
        }
        for tenant in TENANTS:
            self.quotas[tenant].set(self.now, terms[tenant].quota)
        if self.usage:
            terms = {t: each.over(self.usage.terms(t)) for t, each in terms.items()}
        set_plans(self.ledger, terms)
        self._send_offers()

    def lend(self, provider, borrow):
        if self.random.random() < 0.02:
            self.ledger = Ledger(LEDGER.unpack(LEDGER.pack(self.ledger.dump())))
            self._offered, self._recount = 0, None
        self.send(provider.call, "lent", borrow.version, self.ledger.lend(borrow))
        self._send_offers()

    def _count_again(self, order):
        providers = [(each.core, each.book) for each in self.providers.values()]
        asked = [core.state.loans.borrow for core, _ in providers]
        self._answer_recount(recounted(order, providers, of_tenants=True), asked)

    def _answer_recount(self, result, asked):
        """Only once the ledger has answered the requests that the result includes."""
        if any(
            each.core.state.loans.borrow in filter(None, asked) for each in self.providers.values()
        ):
            self.send(self._answer_recount, result, asked, once=True)
            return
        self.ledger.recounted(deepcopy(result))
        self._send_offers()

    def _send_offers(self):
        self.ledger.begin_recount(self.now)
        if (order := self.ledger.state.budgets.spending.recount) and order is not self._recount:
            self._recount = order
            self.send(self._count_again, order)
        for number, (provider, tenant) in self.ledger.state.unacknowledged.items():
            if number > self._offered:
                self.send(self._offer, number, self.providers[provider], tenant)
        self._offered = self.ledger.state.offers

    def _offer(self, number, provider, tenant):
        provider.receive(Room([tenant]))
        self.send(lambda: self.ledger.acknowledge([number]))

    def judge(self):
        for provider in self.providers.values():
            provider.log.judge()
        judge_quotas([provider.log for provider in self.providers.values()], self.quotas)
        if self.usage:
            self.usage.judge()
        if stuck := [task.name for task in self.tasks if not task.ended]:
            raise Violation("drain", f"{stuck} never ended")
        for provider in self.providers.values():
            provider.check_empty()
        if self.ledger.state.tenants or self.ledger.state.unacknowledged:
            raise Violation("leak", f"the ledger still holds {self.ledger.state}")
        if self.usage:
            self.usage.judge_counts()


def simulate(steps, seed, metered=0.5):
    """Return how often each kind of thing happened, or raise the first `Violation`.

    `metered` is the share of episodes that have weighted rates, budgets and pools.
    """
    counts = Counter()
    while counts["steps"] < steps:
        counts["episodes"] += 1
        try:
            Episode(Random(f"{seed}/{counts['episodes']}"), counts, metered).run()
        except Exception as error:
            error.add_note(f"in episode {counts['episodes']} of seed {seed}")
            raise
    return counts
