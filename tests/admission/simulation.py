"""A seeded simulation of the pure core: providers, the ledger, and tasks on an unruly network.

    python -m tests.admission.simulation --steps 1000000 --seed 1

A step is one event. The run is a series of episodes, each with limits of its own. An episode ends
by lifting the limits that admit nothing, and must then drain.
"""

import argparse
import heapq
import itertools
import math
from collections import Counter
from functools import partial
from random import Random

from sluicegate.admission.backlog import Sizes
from sluicegate.admission.ledger import LEDGER, Ledger, LedgerState, TenantTerms
from sluicegate.admission.messages import (
    Ask,
    Configure,
    Discard,
    Entry,
    Grant,
    Lane,
    Limits,
    Need,
    Outcome,
    Pause,
    Release,
    Resume,
    Room,
    Sent,
    SetAccount,
    SetRate,
    Settle,
    Ticket,
    Withdraw,
)
from sluicegate.admission.pages import rewrite
from sluicegate.admission.provider import LONGEST_TERM, LOOKAHEAD, Admission
from sluicegate.admission.state import STATE, AdmissionState
from sluicegate.model.units import Window
from tests.admission.judge import Log, Setting, Violation, judge_quotas

TENANTS = ("t1", "t2", "t3", "t4")
ACCOUNTS = ("a", "b")
RATES = ((), (Window(2, 1),), (Window(10, 1),), (Window(5, 1), Window(12, 10)), (Window(3, 5),))
LONGEST_DELAY = 3.0
MARGIN = 0.05
"""The longest that a request takes to arrive."""
FAILURES = (
    Outcome.THROTTLED,
    Outcome.ACCOUNT_REJECTED,
    Outcome.UNREACHABLE,
    Outcome.NOT_SENT,
    Outcome.UNKNOWN,
)


class Episode:
    """The clock, the network, the ledger and the operator."""

    def __init__(self, random, counts):
        self.random, self.counts = random, counts
        self.now = 1_800_000_000.0
        self.in_flight = 0
        self.lateness = random.choice((0, 0.03, 0.2))
        self.failures = random.choice((0, 0.05, 0.4))
        self._events, self._order = [], itertools.count()
        self.ledger = Ledger(LedgerState())
        self._offered = 0
        self.quotas = {tenant: Setting() for tenant in TENANTS}
        self.active = Counter()
        self.tasks = []
        self.providers = {name: Provider(self, name) for name in ("p", "q", "r")}
        self.set_quotas()

    def run(self):
        random = self.random
        for _ in range(random.randint(2, 8)):
            self.after(random.uniform(0, 60), self.burst)
        for _ in range(random.randint(0, 12)):
            self.after(random.uniform(0, 80), self.operate)
        self.after(100, self.reopen)
        end = self.now + 86400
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

    def send(self, action, *args):
        """Deliver once or twice, each time after a delay of its own."""
        for _ in range(1 + (self.random.random() < 0.1)):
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

    def some_limit(self, least):
        return self.random.choice((None, least, 1, 2, 3, 6))

    def set_quotas(self, least=0):
        terms = {
            t: TenantTerms(self.some_limit(least), self.random.choice((1, 3))) for t in TENANTS
        }
        for tenant in TENANTS:
            self.quotas[tenant].set(self.now, terms[tenant].quota)
        self.ledger.override(terms)
        self._send_offers()

    def lend(self, provider, borrow):
        if self.random.random() < 0.02:
            self.ledger = Ledger(LEDGER.unpack(LEDGER.pack(self.ledger.state)))
            self._offered = 0
        self.send(provider.call, "lent", borrow.version, self.ledger.lend(borrow))
        self._send_offers()

    def _send_offers(self):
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
        if stuck := [task.name for task in self.tasks if not task.ended]:
            raise Violation("drain", f"{stuck} never ended")
        for provider in self.providers.values():
            provider.check_empty()
        if self.ledger.state.tenants or self.ledger.state.unacknowledged:
            raise Violation("leak", f"the ledger still holds {self.ledger.state}")


class Provider:
    """Drives one admission as its workflow does, and keeps the model provider's log."""

    def __init__(self, world, name):
        self.world, self.name, self.random = world, name, world.random
        between = self.random.randint
        bulk = self.random.choice((1_000_000, 1_000_000, 700))
        self.sizes = Sizes(between(1, 16), between(0, 6), between(1, 6), bulk)
        self.core = Admission(AdmissionState(name, f"epoch-{name}"), self.sizes)
        self.log = Log(name, ACCOUNTS)
        self.tasks, self.waiting, self.pages = {}, {}, {}
        self.holding = {}
        """The account of each job slot that a task has in hand."""
        self.tokens = 0
        self.last_use = 0
        self.paused_until = 0
        self._file, self._rate, self._accounts = Limits(), None, {}
        self._stored = set()
        self._forget_what_was_sent()
        self.configure()

    def _forget_what_was_sent(self):
        self._notified, self._borrow, self._rewrite, self._alarm = 0, None, None, None

    # The operator.

    def configure(self, least=0):
        limit = partial(self.world.some_limit, least)
        accounts = {name: n for name in ("*", "a") if (n := limit()) is not None}
        cap = self.random.choice((None, limit()))
        self._file = Limits(self.random.choice(RATES), cap, accounts)
        self._change(Configure(self._file))

    def override(self, least=0):
        self._rate = self.random.choice((None, None, *RATES))
        self._accounts = {"b": self.world.some_limit(least)}
        self._change(SetRate(self._rate), SetAccount("b", self._accounts["b"]))

    def _change(self, *messages):
        now, file = self.world.now, self._file
        self.log.rate.set(now, file.rate if self._rate is None else self._rate)
        self.log.concurrency.set(now, file.concurrency)
        for account, setting in self.log.accounts.items():
            values = self._accounts.get(account), file.accounts.get(account), file.accounts.get("*")
            setting.set(now, next((value for value in values if value is not None), None))
        self.receive(*messages)

    def pause(self):
        now, seconds = self.world.now, self.random.choice((None, 4, 15))
        self.log.end_pause(now)
        self.receive(Pause(seconds=seconds))
        self.paused_until = now + (seconds or math.inf)
        returned = now + min(self.core.quiet_in(now), LONGEST_TERM)
        self.log.pauses.append([returned, self.paused_until])

    def resume(self):
        self.paused_until = 0
        self.log.end_pause(self.world.now)
        self.receive(Resume())

    # The workflow.

    def post(self, *messages):
        for message in messages:
            self.world.send(self.receive, message)

    def receive(self, *messages):
        for message in messages:
            self.core.receive(message, self.world.now)
        self.decide()

    def call(self, method, *args):
        getattr(self.core, method)(*args)
        self.decide()

    def renew(self, grant):
        term = self.core.renew(grant, self.world.now)
        self.decide()
        return term

    def decide(self):
        world = self.world
        if self.random.random() < 0.01:
            world.counts["states carried over"] += 1
            self.core = Admission(STATE.unpack(STATE.pack(self.core.dump())), self.sizes)
            self._forget_what_was_sent()
        core, state = self.core, self.core.state
        core.decide(world.now)
        for number, notice in state.unacknowledged.items():
            if number > self._notified:
                world.send(self._notify, number, notice)
        self._notified = state.notices
        if (borrow := state.loans.borrow) and borrow is not self._borrow:
            self._borrow = borrow
            world.send(world.lend, self, borrow)
        if (order := core.backlog.rewrite) and order is not self._rewrite:
            self._rewrite = order
            world.send(self._rewrite_page, order)
        if core.wake_at and (self._alarm is None or core.wake_at < self._alarm):
            self._alarm = core.wake_at
            world.after(core.wake_at - world.now, self._wake, core.wake_at)

    def _wake(self, alarm):
        if alarm == self._alarm:
            self._alarm = None
            self.decide()

    def _notify(self, number, notice):
        if isinstance(notice, Discard):
            self.pages.pop(notice.page, None)
        elif isinstance(notice, Grant):
            self.tasks[notice.entry.ticket.task].granted(notice)
        else:
            self.tasks[notice.ticket.task].refused(notice)
        self.world.send(self.call, "acknowledge", [number])

    def _rewrite_page(self, order):
        if order.page and order.page not in self.pages:
            return  # a late repeat. Were it the first, the episode would not drain
        self.world.counts["pages rewritten"] += 1
        result, pages = rewrite(order, self.pages.get(order.page, ()))
        self.pages |= {name: page for name, page in pages.items() if name not in self._stored}
        self._stored |= pages.keys()
        self.world.send(self.call, "rewritten", result)

    # Checks.

    def check_not_idle(self):
        """With no message on its way, every task in line must have a limit to blame."""
        now = self.world.now
        if not self.waiting or (self._alarm and self._alarm <= now + 0.002):
            return
        may_send = now >= self.paused_until + 0.002 and self._rate_has_room()
        running = Counter(self.holding.values())
        for lane in self.waiting.values():
            quota = self.world.quotas[lane.tenant].value if lane.tenant else None
            fits = lane.need is Need.RESEND or _below(self.world.active[lane.tenant], quota)
            if lane.need is not Need.TRACK:
                fits = fits and may_send and not self.core.state.stops.blocking(lane, now - 0.002)
            if lane.need in (Need.SUBMIT, Need.RETRY):
                limit = self.log.accounts[lane.account].value if lane.account else None
                fits = fits and _below(running[lane.account], limit)
                fits = fits and _below(len(self.holding), self.log.concurrency.value)
            if fits:
                raise Violation("idle capacity", f"{lane} fits at {self.name}, and waits")

    def _rate_has_room(self):
        now, rate = self.world.now, self.log.rate.value
        if self.tokens >= 50:  # the breaker's bound on submits of unknown outcome
            return False
        if any(w.seconds <= 1 and self.last_use + 1 / w.limit > now + LOOKAHEAD for w in rate):
            return False
        return all(self.log.counted_since(now - w.seconds) + self.tokens < w.limit for w in rate)

    def check_empty(self):
        core, state = self.core, self.core.state
        held = {
            "grants": state.holders,
            "job slots": core.running_total or +core.running,
            "tenant slots": +core.loans.using,
            "tickets": core.backlog.total or core.backlog.queues,
            "bulk": core.backlog.size,
            "pages": self.pages,
            "notices": state.unacknowledged,
        }
        if left := {name: value for name, value in held.items() if value}:
            raise Violation("leak", f"{self.name} still holds {left}")


def _below(count, limit):
    return limit is None or count < limit


class Task:
    """Says to admission what the task's workflow and its submit would."""

    def __init__(self, world, provider, tenant, name):
        random = self.random = world.random
        self.world, self.provider, self.name = world, provider, name
        self.lane = Lane(tenant, random.choice(("", *ACCOUNTS)), random.choice(("h", "h", "g")))
        created = round(world.now * 1000)
        self.ticket = Ticket(random.choice((0, 0, 0, -1, 5)), created, created, name)
        self.idempotent = random.random() < 0.5
        self.ended = self.cancelled = False
        self.setbacks = 0
        self.entry = self.slots = self.grant = self.job = None
        self._seen = set()
        provider.tasks[name] = self
        self.ask(Need.TRACK if random.random() < 0.04 else Need.SUBMIT)
        if random.random() < 0.2:
            world.after(random.expovariate(0.1), self.cancel)

    def ask(self, need):
        if self.cancelled:
            return self.end()
        self.entry = Entry(self.lane._replace(need=need), self.ticket)
        self.provider.waiting[self.name] = self.entry.lane
        return self.provider.post(Ask(self.entry))

    def leave_line(self):
        del self.provider.waiting[self.name]
        self.ticket = self.ticket._replace(attempt=self.ticket.attempt + 1)
        entry, self.entry = self.entry, None
        return entry

    def refused(self, refusal):
        if self.entry and refusal.ticket == self.entry.ticket:
            self.world.counts["told to ask again"] += 1
            self.world.after(self.random.uniform(30, 90), self.ask, self.leave_line().lane.need)

    def cancel(self):
        self.cancelled = True
        if self.entry:
            self.world.counts["withdrawals"] += 1
            self.provider.post(Withdraw(self.leave_line()))
            self.end()
        elif self.grant:
            self.provider.post(Withdraw(self.grant.entry))
        elif self.slots:
            self.end()

    def granted(self, grant):
        if grant.id in self._seen:
            return
        self._seen.add(grant.id)
        if grant.entry != self.entry:
            self.world.counts["stray grants"] += 1
            self.provider.last_use = max(self.provider.last_use, grant.term.not_before)
            self.provider.post(Settle(grant.id), Release(grant.id))
            return
        need = self.leave_line().lane.need
        if need is not Need.RESEND:
            self.slots = self.provider.log.open_stint(self.lane, grant.id, self.world.now)
            self.provider.holding[grant.id] = self.lane.account
            self.world.active[self.lane.tenant] += 1
        if need is Need.TRACK:
            self.job = self.provider.log.old_job(self.world.now, self.random.uniform(0, 5))
            self.follow_job()
        else:
            self.grant = grant
            self.provider.tokens += 1
            late = self.random.random() < self.world.lateness
            self.world.after(self.random.uniform(0, 4 if late else 0.02), self.guard, grant.term)

    def guard(self, term):
        world = self.world
        if term is None or self.cancelled:
            return self.settle(Settle(self.grant.id))
        self.provider.last_use = max(self.provider.last_use, term.not_before)
        if world.now > term.not_after:
            world.counts["renewals"] += 1
            world.in_flight += 1
            return world.after(self.random.uniform(0, 0.1), self.renew)
        if world.now < term.not_before:
            return world.after(term.not_before - world.now + 1e-6, self.guard, term)
        return self.submit()

    def renew(self):
        self.world.in_flight -= 1
        term = self.provider.renew(self.grant.id)
        if term:
            self.provider.last_use = max(self.provider.last_use, term.not_before)
        self.world.after(self.random.uniform(0, 0.1), self.guard, term)

    def submit(self):
        world, random, grant = self.world, self.random, self.grant
        outcome = random.choice(FAILURES) if random.random() < world.failures else Outcome.ANSWERED
        world.counts[f"submits {outcome}"] += 1
        if outcome in (Outcome.UNREACHABLE, Outcome.NOT_SENT):
            return self.settle(Settle(grant.id, outcome))
        arrival = world.now + random.uniform(0, MARGIN)
        seconds = MARGIN + random.choice((0, 0.01, 0.3, 2))
        request = self.provider.log.request(world.now, arrival, world.now + seconds)
        creates = outcome is Outcome.ANSWERED or (
            outcome is Outcome.UNKNOWN and random.random() < 0.5
        )
        if creates and not (self.job and self.idempotent):
            self.job = self.provider.log.job(self.name, self.lane, arrival, random.uniform(0, 5))
        if random.random() < 0.5:
            world.after(MARGIN, self.provider.post, Sent(grant.id, world.now + MARGIN))
        at = world.now + seconds
        if random.random() < 0.03:  # the worker has lost track of the time
            at, request.counted_by = None, request.counted_by + LONGEST_DELAY + LONGEST_TERM
        retry_after = random.choice((None, 3)) if outcome is Outcome.THROTTLED else None
        settle = Settle(grant.id, outcome, True, at, seconds, retry_after)
        return world.after(seconds, self.settle, settle)

    def settle(self, settle):
        need, self.grant = self.grant.entry.lane.need, None
        self.provider.tokens -= 1
        self.provider.post(settle)
        if settle.outcome is Outcome.ANSWERED:
            return self.follow_job()
        if settle.outcome is not Outcome.UNUSED:
            own_fault = settle.outcome in (Outcome.NOT_SENT, Outcome.UNKNOWN)
            self.setbacks = max(self.setbacks + 1, 6 * own_fault)
        if settle.outcome is Outcome.UNKNOWN or need is Need.RESEND:
            if not self.idempotent:
                return self.end()
            need = Need.RESEND
        else:
            self.release(self.slots, job=True, tenant=True)
            self.slots, need = None, Need.RETRY if self.setbacks >= 6 else Need.SUBMIT
        return self.world.after(1 if self.setbacks >= 6 else 0, self.ask, need)

    def follow_job(self):
        self.world.after(0 if self.cancelled else max(0, self.job.end - self.world.now), self.end)

    def end(self):
        """The tenant's slot is free at once, and the job's when the job has ended."""
        if self.ended:
            return
        self.ended = True
        if self.slots and self.job and self.job.end > self.world.now:
            self.release(self.slots, job=False, tenant=True)
            self.world.after(self.job.end - self.world.now, self.release, self.slots, True, False)
        elif self.slots:
            self.release(self.slots, job=True, tenant=True)

    def release(self, slots, job, tenant):
        if job:
            del self.provider.holding[slots.grant]
        if tenant:
            slots.end = self.world.now
            self.world.active[self.lane.tenant] -= 1
        self.provider.post(Release(slots.grant, job, tenant))


def simulate(steps, seed):
    """Return how often each kind of thing happened, or raise the first `Violation`."""
    counts = Counter()
    while counts["steps"] < steps:
        counts["episodes"] += 1
        try:
            Episode(Random(f"{seed}/{counts['episodes']}"), counts).run()
        except Exception as error:
            error.add_note(f"in episode {counts['episodes']} of seed {seed}")
            raise
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    for name, count in sorted(simulate(args.steps, args.seed).items()):
        print(f"{count:>10,} {name}")
    print("No limit was passed, no capacity stayed idle, and nothing stayed held.")


if __name__ == "__main__":
    main()
