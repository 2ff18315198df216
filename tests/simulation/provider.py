"""Drives one admission as its workflow does, and keeps the model provider's log."""

import math
from collections import Counter, namedtuple
from copy import deepcopy
from functools import partial

from sluicegate.admission.backlog import Sizes
from sluicegate.admission.fit import LOOKAHEAD
from sluicegate.admission.journal import BATCH, Book
from sluicegate.admission.limits import LimitsState
from sluicegate.admission.messages import (
    POOL,
    Configure,
    Discard,
    Grant,
    Need,
    Pause,
    Resume,
    Withdraw,
)
from sluicegate.admission.meters import owners_of
from sluicegate.admission.pages import rewrite
from sluicegate.admission.provider import LONGEST_TERM, Admission
from sluicegate.admission.state import STATE, AdmissionState
from sluicegate.model.limits import parse_rate
from tests.admission.rig import recounted, set_rate, set_slots, settings
from tests.simulation.judge import Log, Violation
from tests.simulation.usage import ACCOUNTS
from tests.simulation.worker import LONGEST_JOB

RATES = ((), *map(parse_rate, ("2/s", "10/s", "5/s, 12/10s", "3/5s")))


File = namedtuple("File", "rate concurrency accounts unknown_hold max_waiting")


class Provider:
    def __init__(self, world, name):
        self.world, self.name, self.random = world, name, world.random
        between = self.random.randint
        bulk = self.random.choice((1_000_000, 1_000_000, 700))
        self.sizes = Sizes(between(1, 16), between(0, 6), between(1, 6), bulk)
        self.core = Admission(
            AdmissionState(name, f"epoch-{name}", limits=LimitsState({"the file": settings()})),
            self.sizes,
        )
        self.book = Book()
        self.log = Log(name, ACCOUNTS)
        self.lives, self.waiting, self.pages = {}, {}, {}
        self.holding = {}
        """The account of each job slot that a task has in hand."""
        self.tenant_of = {}
        self.tokens = {}
        """The account and cost of each grant whose submit has not been settled."""
        self.forgotten = set()
        """Withdrawn from a backlog that was too full to note it. They keep their places."""
        self.last_use = 0
        self.paused_until = 0
        self._file, self._rate, self._accounts = None, None, {}
        self._stored = set()
        self._forget_what_was_sent()
        self.configure()

    def _forget_what_was_sent(self):
        self._notified, self._borrow, self._rewrite, self._alarm = 0, None, None, None
        self._batch = self._recount = None

    # The operator.

    def configure(self, least=0):
        limit = partial(self.world.some_limit, least)
        accounts = {name: n for name in ("*", "a") if (n := limit()) is not None}
        cap = self.random.choice((None, limit()))
        most = self.random.choice((None, None, None, 30))
        self._file = File(self.random.choice(RATES), cap, accounts, LONGEST_JOB + 1, most)
        self._change(self._configured())

    def _configured(self):
        file, usage = self._file, self.world.usage
        file = file._replace(rate=file.rate + self._weighted)
        return Configure(settings(*file, **(usage.limits(self.name) if usage else {})), "the file")

    @property
    def _weighted(self):
        return self.world.usage.rate(self.name) if self.world.usage else ()

    def add_late_budget(self):
        self.receive(self._configured())

    def override(self, least=0):
        self._rate = self.random.choice((None, None, *RATES))
        self._accounts = {"b": self.world.some_limit(least)}
        if self._weighted and not self._rate:
            self._rate = None  # no rate at all would lift the window in pages too
        rate = self._rate and self._rate + self._weighted
        self._change(set_rate(rate, replace=True), set_slots("b", self._accounts["b"]))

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
            if isinstance(message, Withdraw) and self.core.backlog.overflows:
                self.forgotten.add(message.entry)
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
        if (batch := state.journal.writing) and batch is not self._batch:
            self._batch = batch
            world.send(self._write, BATCH.pack(batch))
        if (recount := state.spending.recount) and recount is not self._recount:
            self._recount = recount
            world.send(self._count_again, recount)
        if core.wake_at and (self._alarm is None or core.wake_at < self._alarm):
            self._alarm = core.wake_at
            world.after(core.wake_at - world.now, self._wake, core.wake_at)

    def _write(self, packed):
        self.book.add(batch := BATCH.unpack(packed))
        self.world.send(self.call, "written", batch.number)

    def _count_again(self, order):
        self.world.counts["recounts"] += 1
        result = recounted(order, [(self.core, self.book)], of_tenants=False)
        self.world.send(lambda: self.call("recounted", deepcopy(result)))

    def _wake(self, alarm):
        if alarm == self._alarm:
            self._alarm = None
            self.decide()

    def _notify(self, number, notice):
        if isinstance(notice, Discard):
            self.pages.pop(notice.page, None)
        else:
            ticket = notice.entry.ticket if isinstance(notice, Grant) else notice.ticket
            self.lives[ticket.task, ticket.created].receive(notice)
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
        for entry, account in self._choices():
            lane = entry.lane._replace(account=account)
            quota = self.world.quotas[lane.tenant].value if lane.tenant else None
            fits = lane.need is Need.RESEND or _below(self.world.active[lane.tenant], quota)
            if lane.need is not Need.TRACK:
                fits = fits and may_send and not self._held_back(lane, now - 0.002)
            if lane.need in (Need.SUBMIT, Need.SUSPECT):
                limit = self.log.accounts[lane.account].value if lane.account else None
                fits = fits and _below(running[lane.account], limit)
                fits = fits and _below(len(self.holding), self.log.concurrency.value)
                fits = fits and not self._has_its_share(entry.lane, quota)
            if fits and self.world.usage and lane.need is not Need.TRACK:
                fits = not self.world.usage.may_hold_back(self, entry, account)
            if fits:
                raise Violation("idle capacity", f"{lane} fits at {self.name}, and waits")

    def _has_its_share(self, lane, quota):
        accounts = ACCOUNTS if lane.account == POOL else filter(None, [lane.account])
        limits = self.log.concurrency, *(self.log.accounts[account] for account in accounts)
        jobs = sum(self.tenant_of[grant] == lane.tenant for grant in self.holding)
        return any(limit.value is not None for limit in limits) and not _below(jobs, quota)

    def _choices(self):
        """One task of each lane, with each account that it could use."""
        for lane, entry in {entry.lane: entry for entry in self.waiting.values()}.items():
            for account in ACCOUNTS if lane.account == POOL else [lane.account]:
                yield entry, account

    def in_window(self, window, account):
        """The most that admission may count in a window, of one account or of all."""
        start = self.world.now - window.seconds
        sent = [(r.account, r.cost) for r in self.log.requests if r.counted_by > start]
        costs = (cost for its, cost in (*sent, *self.tokens.values()) if account in (None, its))
        return sum(cost.get(window.unit, 0) for cost in costs)

    def _held_back(self, lane, now):
        """By the breaker, or by a gap that refusals have called for."""
        fit = self.core.fit
        owners = owners_of(lane.account, lane.handler)
        slowed = (o for o in owners if fit.even_gap(o, now) or fit.found_rate(o, now))
        gaps = (fit.gap_after(owner, now).until for owner in slowed)
        return self.core.breaker.blocking(lane, now) or max(gaps, default=0) > now + LOOKAHEAD

    def _rate_has_room(self):
        now, rate = self.world.now, self.log.rate.value
        if len(self.tokens) >= 50:  # the breaker's bound on submits of unknown outcome
            return False
        if any(
            w.seconds <= 1 and self.last_use + 1 / int(w.amount) > now + LOOKAHEAD for w in rate
        ):
            return False
        return all(
            self.log.counted_since(now - w.seconds) + len(self.tokens) < w.amount for w in rate
        )

    def check_empty(self):
        core, state = self.core, self.core.state
        held = {
            "grants": state.holders,
            "job slots": core.meters.running("") or core.meters.busy_accounts(),
            "tenant slots": +core.loans.using,
            "tickets": core.backlog.total or core.backlog.queues,
            "size": core.backlog.size,
            "pages": self.pages,
            "notices": state.unacknowledged,
        }
        if left := {name: value for name, value in held.items() if value}:
            raise Violation("leak", f"{self.name} still holds {left}")


def _below(count, limit):
    return limit is None or count < limit
