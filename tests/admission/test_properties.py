"""Generated cases: order against a naive model, and messages that repeat and overtake."""

from collections import defaultdict

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sluicegate.admission.backlog import Sizes
from sluicegate.admission.messages import (
    Ask,
    Outcome,
    Pause,
    Release,
    Resume,
    Sent,
    Settle,
    Withdraw,
)
from sluicegate.admission.rate import Sends
from sluicegate.admission.terms import TenantTerms
from sluicegate.model.limits import Limit
from tests.admission.rig import Rig, names, set_slots

quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
sizes = st.tuples(st.integers(1, 12), st.integers(0, 5), st.integers(1, 8)).map(lambda n: Sizes(*n))
randoms = st.randoms(use_true_random=True)


class Model:
    """Promise 5 with no thought for speed: look at every waiting task, every time."""

    def __init__(self, weights):
        self.waiting, self.closed = [], set()
        self._weights = weights
        self._clocks, self._turns = defaultdict(float), defaultdict(float)

    def take(self):
        fitting = [entry for entry in self.waiting if entry.lane.account not in self.closed]
        if not fitting:
            return []
        lane, ticket = entry = min(fitting, key=lambda e: (e.ticket.rank, self._turn(e), e.ticket))
        self.waiting.remove(entry)
        clock = self._clocks[ticket.rank] = self._turn(entry)
        self._turns[ticket.rank, lane.tenant] = clock + 1 / self._weights.get(lane.tenant, 1)
        return [ticket.task]

    def _turn(self, entry):
        rank = entry.ticket.rank
        return max(self._clocks[rank], self._turns[rank, entry.lane.tenant])


class Both:
    """Admission and the model, told the same things."""

    def __init__(self, sizes, tenants, random):
        self.random = random
        self.tenants = ["", *(f"t{n}" for n in range(tenants))]
        weights = {tenant: random.choice((0.5, 1, 1, 3)) for tenant in self.tenants[1:]}
        terms = {tenant: TenantTerms(weight=weight) for tenant, weight in weights.items()}
        self.rig, self.model = Rig(sizes=sizes, tenants=terms, concurrency=1), Model(weights)
        self.rig.tell(Pause())
        self.asked = 0

    def ask(self):
        pick = self.random.choice
        for _ in range(self.random.randint(1, 20)):
            self.asked += 1
            options = {"priority": pick((0, 0, 0, 1, -1)), "due": self.random.randint(1, 50)}
            entry = self.rig.ask(f"task{self.asked}", pick(self.tenants), pick("xy"), **options)
            self.model.waiting.append(entry)

    def withdraw(self):
        waiting = self.model.waiting
        for entry in self.random.sample(waiting, min(len(waiting), self.random.randint(1, 8))):
            waiting.remove(entry)
            self.rig.tell(Withdraw(entry))

    def toggle_account(self):
        self.model.closed ^= {"x"}
        self.rig.tell(set_slots("x", 0 if self.model.closed else None))

    def page(self):
        """Leaves a rewrite in flight, for the next messages to overtake."""
        self.rig.rewrite()
        self.rig.core.decide(self.rig.now)

    def grant(self):
        self.rig.tell(Resume())
        grants = self.rig.grants()
        assert names(grants) == self.model.take()
        assert self.rig.core.backlog.total == len(self.model.waiting)
        self.rig.tell(Pause())
        for grant in grants:
            self.rig.finish(grant)
        return grants


@quick
@given(sizes, st.sampled_from((0, 1, 3, 40)), randoms)
def test_order_across_pages_is_exactly_the_models(sizes, tenants, random):
    both = Both(sizes, tenants, random)
    moves = (both.ask, both.withdraw, both.toggle_account, both.page, both.grant)
    for move in random.choices(moves, weights=(3, 1, 1, 6, 8), k=60):
        move()
    while both.grant():
        pass


@settings(quick, max_examples=15)
@given(sizes, st.sampled_from((1, 3, 40)), randoms)
def test_order_is_the_models_through_carry_overs(sizes, tenants, random):
    """No task arrives meanwhile: a tenant that is not waiting has no turn to carry."""
    both = Both(sizes, tenants, random)
    for _ in range(6):
        both.ask()
        both.page()
    while both.grant():
        for move in random.sample((both.page, both.rig.carry_over, both.page), 2):
            move()
        if random.random() < 0.1:
            both.withdraw()
    assert both.rig.pages == {}


@quick
@given(st.data())
def test_reports_in_any_order_and_number_free_each_slot_once(data):
    rig = Rig(rate="100/min", accounts={"x": 4}, tenants={"t": TenantTerms(quota=4)})
    rig.ask_many("task", 12, tenant="t", account="x")
    *ending, _still_running = rig.grants()
    reports = [
        message
        for grant in ending
        for message in (
            Sent(grant.id, rig.now),
            Settle(grant.id, Outcome.ANSWERED, sent=True, at=rig.now),
            Release(grant.id, job=False),
            Release(grant.id, tenant=False),
        )
    ]
    repeats = data.draw(st.lists(st.sampled_from(reports), max_size=12))

    followers = []
    for message in data.draw(st.permutations(reports + repeats)):
        rig.tell(message)
        followers += rig.grants()

    assert names(followers) == ["task4", "task5", "task6"]
    assert rig.core.meters.running("") == rig.ledger.status("t").active == 4
    assert rig.core.state.sends.since(0) == 3


@quick
@given(sizes, randoms)
def test_asks_and_withdrawals_in_any_order_and_number_lose_no_task(sizes, random):
    """A repeat may earn a stray grant, which its task gives back. None may go without."""
    entries = [
        entry
        for tenant in "abc"
        for entry in Rig().ask_many(tenant, 10, tenant=tenant, account="x")
    ]
    withdrawn = random.sample(entries, 10)
    messages = [*map(Ask, entries), *map(Withdraw, withdrawn)]
    messages += random.choices(messages, k=30)
    random.shuffle(messages)
    rig = Rig(sizes=sizes, accounts={"x": 0})

    for message in messages:
        rig.tell(message)
        random.choice((rig.grants, rig.rewrite, rig.carry_over, lambda: rig.core.decide(rig.now)))()
    rig.tell(set_slots("x", 2))

    assert {grant.entry for grant in rig.serve()} >= {*entries} - {*withdrawn}
    assert (rig.core.backlog.total, rig.core.backlog.size, rig.pages) == (0, 0, {})
    assert rig.ledger.state.tenants == {}


@settings(quick, max_examples=10)
@given(st.sampled_from((0.001, 0.3, 20)), st.integers(1, 4000), randoms)
def test_compaction_errs_only_against_us_and_by_little(gap, limit, random):
    sends, times, now = Sends(), [], 1e9
    rate = Limit(limit, 86400)
    for _ in range(5500):
        now += random.expovariate(1 / gap)
        times.append(now)
        sends.add(now)
        sends.compact(rate.seconds, now)

    oldest = times[-limit]
    free = max(now, sends.earliest(rate, out=0))
    assert oldest + 86400 <= free <= max(now, oldest + 86400 + max(now - oldest, 1) / 64)
    assert len(sends.times) < 2500
