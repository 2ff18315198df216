"""However much waits, all that crosses Temporal fits a payload, and admission goes on."""

import string
import uuid
from decimal import Decimal
from random import Random

import pytest
from temporalio.contrib.pydantic import pydantic_data_converter

from sluicegate.admission import meters, tenant_budgets
from sluicegate.admission.backlog import Sizes
from sluicegate.admission.breaker import MOST_STOPS
from sluicegate.admission.cost import encode
from sluicegate.admission.health import MOST_SAVING
from sluicegate.admission.journal import BOOK, Charge
from sluicegate.admission.ledger import LEDGER, Ledger
from sluicegate.admission.messages import (
    Configure,
    Entry,
    Lane,
    Outcome,
    Pause,
    Release,
    Resume,
    Room,
    Settle,
    Ticket,
)
from sluicegate.admission.pages import Rewrite, rewrite
from sluicegate.admission.payload import UNCORRECTED_BYTES
from sluicegate.admission.rate import Sends
from sluicegate.admission.spending import Calendar, key_of
from sluicegate.admission.state import Recent
from sluicegate.admission.terms import Layers, TenantTerms
from sluicegate.model.limits import Limit, parse_budget
from tests.admission.rig import FILE, START, Rig, set_slots, settings

PAYLOAD = 2 * 2**20 - 150  # less what encryption adds
PRINTABLE = string.digits + string.ascii_letters + string.punctuation


def payload_size(value):
    return pydantic_data_converter.payload_converter.to_payload(value).ByteSize()


def noise(random, length):
    return "".join(random.choices(PRINTABLE, k=length))


def an_id(random):
    return str(uuid.UUID(int=random.getrandbits(128)))


@pytest.mark.parametrize("tenants", [1, 5000])
@pytest.mark.slow
def test_100_000_tasks_wait_in_exact_order(tenants):
    random, rig = Random(0), Rig(concurrency=0)
    entries = []
    for tenant in sorted(an_id(random) for _ in range(tenants)):
        for _ in range(100_000 // tenants):
            entries.append(rig.ask(an_id(random), tenant, "main"))
            if len(entries) % 250 == 0:
                rig.grants()

    assert rig.carry_over() < PAYLOAD / 2
    assert (rig.core.backlog.total, rig.refusals) == (100_000, [])
    rig.tell(Configure(settings(concurrency=50), FILE))
    urgent = rig.ask("urgent", "another", priority=1)
    first, *served = (grant.entry for grant in rig.serve(2500))
    assert first == urgent
    assert served == entries[:: 20 if tenants > 1 else 1][: len(served)]


def test_short_names_with_random_numbers_take_no_more_than_their_bulk():
    random, rig = Random(0), Rig(concurrency=0)
    for _ in range(2000):
        options = {"priority": random.getrandbits(63), "due": random.getrandbits(42)}
        rig.ask(noise(random, 3), noise(random, 3), noise(random, 3), **options)

    assert rig.carry_over() < rig.core.backlog.size


def some_amount(random):
    return Decimal(random.getrandbits(70)).scaleb(-12)


def fill(spending, random, counts):
    for n in range(counts):
        budget = Limit(Decimal(1), "month", "u")
        spending.add(str(n), Calendar.of([budget], None), int(START), {"u": some_amount(random)})


def fill_meters(state, random):
    """As much as admission ever keeps of windows, budgets and charges."""
    fill(state.spending, random, meters.MOST_COUNTS)
    for n in range(meters.MOST_COUNTS):
        recent = state.windows[key_of(str(n), "u")] = Recent(Sends(), 86400)
        for _ in range(6):
            recent.sends.add(START + random.random() * 1000, some_amount(random))
    for n in range(UNCORRECTED_BYTES // 230):
        charge = Charge(noise(random, 100), noise(random, 100), int(START), "pages=7,tasks=1")
        state.uncorrected[f"0123456789ab-{n}"] = charge
    state.health.saving = {f"0123456789ab-{7 * n}": "h" for n in range(MOST_SAVING)}


@pytest.mark.slow
def test_a_flood_of_everything_at_once_fits_and_the_rest_ask_again():
    """The longest random names, priorities and times, which do not compress."""
    random, rig = Random(0), Rig(tenants={"*": TenantTerms(weight=0.7)})

    def ask():
        tenant, account = noise(random, 100), noise(random, 100)
        options = {"priority": random.getrandbits(63), "due": random.getrandbits(42)}
        cost = encode({"u": some_amount(random)})
        rig.ask(noise(random, 200), tenant, account, cost=cost, **options)

    running = []
    while not rig.core.backlog.total:
        for _ in range(50):
            ask()
        rig.now += random.random()
        for grant in rig.grants():
            rig.settle(grant)
            running.append(grant)
    for grant in running[: MOST_STOPS + 50]:
        rig.finish(grant)
        ask()
        for rejected in rig.grants():
            rig.settle(rejected, Outcome.ACCOUNT_REJECTED, reason=noise(random, 1000))
    while rig.core.fits_payload:
        for _ in range(10):
            ask()
    rig.core.acknowledge(list(rig.core.state.unacknowledged)[-10:])

    fill_meters(rig.core.state, random)
    assert rig.core.fits_payload
    assert len(rig.core.breaker.stops) == MOST_STOPS
    assert rig.carry_over() < PAYLOAD
    assert len(LEDGER.pack(rig.ledger.dump())) < PAYLOAD
    rig.grants()
    assert {refusal.ask_again for refusal in rig.refusals} == {True}

    for grant in running:
        rig.finish(grant)
    rig.refusals.clear()
    assert len(rig.serve(300)) >= 300
    ask()
    rig.grants()
    assert rig.refusals == []


@pytest.mark.slow
def test_40_000_jobs_run_at_once_beside_a_backlog_and_their_tickets_can_be_had():
    random, rig = Random(0), Rig(concurrency=40_000)
    tenants = [an_id(random) for _ in range(1000)]
    running = {}
    for n in range(50_000):
        rig.ask(an_id(random), random.choice(tenants), "main", cost="pages=7,tasks=1")
        if n % 50 == 49:
            rig.now += 1
            for grant in rig.grants():
                rig.tell(Settle(grant.id, Outcome.ANSWERED, sent=True, at=rig.now))
                running[grant.id] = grant.entry

    assert rig.carry_over() < PAYLOAD
    assert len(BOOK.pack(rig.book)) < PAYLOAD
    assert (len(running), rig.core.backlog.total, rig.refusals) == (40_000, 10_000, [])
    holders = rig.core.state.holders
    assert {g: rig.pages[h.page][g] if h.page else h.entry for g, h in holders.items()} == running
    rig.tell(Pause(), *map(Release, running))
    rig.carry_over()
    rig.grants()
    assert not [page for page in rig.pages if "holders" in page]
    assert (rig.core.backlog.lent, rig.ledger.state.tenants) == (0, {})


@pytest.mark.slow
def test_a_ledger_with_100_000_plans_and_all_the_counts_that_it_takes_fits():
    random, rig = Random(0), Rig()
    plans = [Layers(TenantTerms(n, budget=parse_budget(f"{n} pages/month"))) for n in range(1, 9)]
    tenants = {noise(random, 100): random.choice(plans) for _ in range(100_000)}
    assert rig.ledger.plans.has_room(tenants, only=False)
    rig.ledger.set_layers(tenants)
    fill(rig.ledger.state.budgets.spending, random, tenant_budgets.MOST_COUNTS)
    named = (random.randbytes(100).hex() for _ in range(tenant_budgets.MOST_NEARLY_SPENT))
    rig.ledger.state.budgets.nearly_spent = dict.fromkeys(named, rig.now)

    packed = LEDGER.pack(rig.ledger.dump())

    ledger = Ledger(LEDGER.unpack(packed))
    assert len(packed) < PAYLOAD * 0.95
    assert all(ledger.terms(name) == layers.plan for name, layers in tenants.items())
    assert not ledger.plans.has_room(
        {noise(random, 20): plans[0] for _ in range(10_000)}, only=False
    )
    kept, other, *_ = tenants
    assert ledger.set_layers({kept: tenants[kept]}, only=True) == 99_999
    assert (ledger.terms(kept), ledger.terms(other)) == (tenants[kept].plan, TenantTerms())


def test_refilling_lanes_from_pages_does_not_pass_the_bound():
    """Lanes whose fronts were granted look small, until their pages are read."""
    random, sizes = Random(0), Sizes(front=2, slack=0, page=4, max_bytes=30_000)
    rig = Rig(sizes=sizes, accounts={"*": 2}, tenants={"*": TenantTerms(quota=2)})
    for wave in range(15):
        rig.tell(Pause())
        for n in range(10 * wave, 10 * wave + 10):
            for _ in range(6):
                rig.ask(noise(random, 200), f"t{n:03}", f"a{n}")
            rig.grants()
        rig.tell(Resume())
        for grant in rig.grants():
            rig.settle(grant)
    rig.tell(set_slots("*", 9))
    rig.grants()

    queues = rig.core.backlog.queues.values()
    assert 200 * sum(len(queue.tickets) + len(queue.stubs) for queue in queues) < sizes.max_bytes
    assert rig.refusals


def test_the_largest_rewrite_and_its_answer_fit():
    """Every entry in a lane of its own, with the longest names, all of characters to escape."""
    random, size = Random(0), Sizes().page

    def entry():
        tenant, account, handler, *id = ("".join(random.choices('"\\', k=100)) for _ in range(5))
        return Entry(Lane(tenant, account, handler), Ticket(-(2**63), 2**48, 2**48, "".join(id)))

    old, added = ([entry() for _ in range(size)] for _ in range(2))
    order = Rewrite("name", "page", added, [], [(lane, 2) for lane, _ in old], size)

    assert payload_size(order) < PAYLOAD
    assert payload_size(rewrite(order, old)[0]) < PAYLOAD


def test_no_rewrite_changes_more_than_a_page():
    rig = Rig(concurrency=0)
    rig.ask_many("t", 6000)
    rig.core.decide(rig.now)

    assert len(rig.core.backlog.rewrite.add) == Sizes().page


def test_news_of_many_tenants_reaches_the_ledger_in_pieces():
    rig = Rig()
    tenants = [f"{n:05}".ljust(100, '"') for n in range(12_000)]
    rig.tell(Room(tenants))
    assert not rig.core.fits_payload

    told = []
    rig.core.decide(rig.now)
    while borrow := rig.lend():
        assert payload_size(borrow) < PAYLOAD
        told += borrow.tenants
        rig.core.decide(rig.now)

    assert told == tenants
    assert rig.core.fits_payload
