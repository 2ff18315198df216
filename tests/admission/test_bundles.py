"""Bundles in line, on a fake clock: their sizes, and the limits that each of their calls keeps."""

from bisect import bisect_left
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sluicegate.admission.cost import encode
from sluicegate.admission.messages import Answered, Lane, Outcome, Release, Settle
from sluicegate.admission.terms import TenantTerms
from sluicegate.model.limits import parse_budget, parse_rate
from sluicegate.model.records import ErrorCode
from sluicegate.model.usage import BATCHES
from tests.admission.rig import START, Rig, names, set_rate
from tests.admission.test_properties import quick


def cost(calls, **each):
    return encode({unit: Decimal(n * calls) for unit, n in {"tasks": 1, **each}.items()})


def size(rig, tenant="", **each):
    rig.grants()
    return rig.core.sizing([(Lane(tenant, "", "h"), cost(1, **each))], "", rig.now).sizes[0]


def proven(**limits):
    """The provider has answered once, so that a bundle is no probe."""
    rig = Rig(**limits)
    rig.ask("first", tenant="t")
    rig.serve()
    return rig


def send(rig, seconds, calls_in_next):
    """Keep the line full, send each call at its time, and return those times."""
    sent, open, asked = [], [], 0
    while rig.now < START + seconds:
        while rig.core.backlog.total < 4:
            asked += 1
            rig.ask(f"b{asked}", cost=cost(calls_in_next()))
        for grant in rig.grants():
            calls = int(grant.entry.ticket.cost.partition("=")[2])
            offsets = grant.times or [0] * calls
            times = [grant.term.not_before + offset / 1000 for offset in offsets]
            assert times[-1] <= grant.term.not_after
            open.append((times[-1], grant.id, times))
            sent += times
        open.sort()
        if rig.core.backlog.total == 4:
            rig.now = max(rig.now, min(rig.core.wake_at or 1e12, open[0][0] if open else 1e12))
        while open and open[0][0] <= rig.now:
            last, id, times = open.pop(0)
            each = tuple(int(1000 * (last - at)) for at in times)
            rig.tell(Settle(id, Outcome.ANSWERED, True, last, each=each), Release(id))
    assert not rig.refusals
    return sorted(sent)


def busiest(times, seconds):
    return max(bisect_left(times, at + seconds - 1e-6) - n for n, at in enumerate(times))


@pytest.mark.parametrize(
    ("rate", "amount", "seconds"), [("200/s", 200, 1), ("10000/min", 10_000, 60), ("30/s", 30, 1)]
)
def test_bundles_of_the_best_size_use_a_rate_fully_and_evenly(rate, amount, seconds):
    rig = proven(rate=rate)
    best = size(rig)

    times = send(rig, 130, lambda: best)

    assert best > 5
    assert busiest(times, seconds) <= amount
    assert busiest(times, 1) <= 1.1 * amount / seconds
    assert bisect_left(times, START + 125) - bisect_left(times, START + 5) >= (
        0.98 * 120 * amount / seconds
    )


def test_bundles_stay_apart_behind_a_single_task_that_starts_later():
    rig = proven(rate="6000/min", stating=("slow",))
    rig.ask_many("single", 2, handler="slow")
    assert rig.grants()[-1].term.not_before > rig.now + 0.4
    rig.ask_many("bundle", 2, cost=cost(30))

    first, second = rig.grants()

    assert second.term.not_before - first.term.not_before > 0.29


@quick
@given(st.integers(6, 300), st.integers(2, 5), st.randoms(use_true_random=True))
def test_bundles_of_any_size_among_single_tasks_pass_no_window(per_second, longer, random):
    in_longer = int(per_second * longer * 0.7)
    rig = proven(rate=[f"{per_second}/s", f"{in_longer}/{longer}s"])
    most = 2 * size(rig) - 1

    times = send(rig, 8, lambda: random.choice([1, most, random.randint(1, most)]))

    assert busiest(times, 1) <= per_second
    assert busiest(times, longer) <= in_longer


@pytest.mark.parametrize(
    ("limits", "each", "best"),
    [
        ({"rate": "300/s"}, {}, 100),
        ({"rate": "2/s"}, {}, 1),
        ({"rate": "400000 tokens/min"}, {"tokens": 100}, 100),
        ({"concurrency": 80}, {}, 10),
        ({"tenants": {"t": TenantTerms(quota=40)}}, {}, 5),
        ({"budget": parse_budget("10 usd/day")}, {"usd": 1}, 5),
    ],
)
def test_a_bundle_takes_a_small_share_of_the_tightest_limit(limits, each, best):
    assert size(proven(**limits), "t", **each) == best


def test_slots_are_freed_call_by_call_and_a_repeated_report_frees_none():
    rig = proven(concurrency=16)
    rig.ask_many("bundle", 8, cost=cost(2))
    first, *_ = rig.grants()
    rig.ask_many("single", 3)
    assert first.frees_slots
    assert rig.grants() == []

    rig.tell(Answered(first.id, cost(1)), Answered(first.id, cost(1)))
    assert names(rig.grants()) == ["single0"]
    rig.finish(first)
    assert names(rig.grants()) == ["single1"]


def test_tenants_take_turns_by_calls_and_not_by_tasks():
    rig = proven(rate="100/s")
    rig.ask_many("bundle", 20, tenant="bulk", cost=cost(20))
    rig.ask_many("single", 400, tenant="other")

    served = names(rig.serve(210))[:210]

    assert 9 <= sum(name.startswith("bundle") for name in served) <= 11


def test_a_bundle_that_the_limits_have_become_too_tight_for_is_sent_back():
    rig = proven(rate="300/s")
    rig.ask("bundle", cost=cost(100))
    rig.ask("single")

    rig.tell(set_rate(parse_rate("10/s")))

    assert names(rig.grants()) == ["single"]
    assert [each.code for each in rig.refusals] == [ErrorCode.TOO_MANY_CALLS]


def test_a_vendors_batch_is_one_request_and_one_job_but_pays_for_each_call():
    rig = proven(rate="5/s", concurrency=2, budget=parse_budget("25001 tasks/day"))
    rig.ask_many("batch", 3, cost=encode({"tasks": Decimal(5000), BATCHES: Decimal(1)}))

    first, second = rig.grants()
    rig.finish(first)
    assert names(rig.serve(1)) == ["batch2"]

    rig.finish(second)
    rig.ask("too much", cost=encode({"tasks": Decimal(10_001), BATCHES: Decimal(1)}))
    assert rig.grants() == []
    assert [each.ticket.task for each in rig.refusals] == ["too much"]


@pytest.mark.parametrize(
    ("limits", "speed"),
    [
        ({"rate": ["500/min", "200000 tokens/min"]}, 500 / 60),
        ({"rate": "200000 tokens/min"}, 1000 / 60),
        ({"rate": ["500/min", "10000/day"]}, 500 / 60),
        ({"concurrency": 40}, 8),
    ],
)
def test_the_speed_of_direct_calls_is_that_of_the_tightest_limit(limits, speed):
    sizing = Rig(**limits).core.sizing([(Lane("", "", "h"), cost(3, tokens=200))], "", START)
    assert sizing.speeds == [pytest.approx(speed)]
