"""Limits that the provider states or that its refusals reveal, judged from its own log."""

from decimal import Decimal

import pytest

from sluicegate.admission.explain import standing
from sluicegate.admission.messages import Outcome, Reading
from sluicegate.admission.status import provider_status
from sluicegate.model.limits import Limit
from tests.admission.rig import START, Rig
from tests.admission.world import Answer, Bucket, World


def stating(bucket, unit="tasks", used=1, others=0.0, seconds=1.0):
    """`others` is the share of the limit that another program takes."""

    def answer(entry, now):
        bucket.level -= others * (now - bucket.at) * bucket.size / bucket.seconds
        fits = bucket.take(used, now)
        left = Decimal(max(0, int(bucket.level)))
        stated = (Reading(Limit(Decimal(bucket.size), bucket.seconds, unit), left),)
        outcome = Outcome.ANSWERED if fits else Outcome.THROTTLED
        return Answer(outcome, seconds if fits else 0.05, stated=stated, used={unit: used})

    return answer


def per_minute(world, seconds):
    """Accepted requests, over the last so many seconds."""
    return len(world.times(since=world.rig.now - seconds)) * 60 / seconds


@pytest.mark.parametrize("others", [0, 0.3])
def test_a_stated_rate_is_used_in_full_and_followed_when_it_changes(others):
    rig, bucket = Rig(), Bucket(300, 60, START)
    rig.ask_many("t", 4000)
    world = World(rig, stating(bucket, others=others))

    for size in (300, 120, 400):
        bucket.size = size
        world.run(180)
        assert per_minute(world, 120) == pytest.approx(size * (1 - others), rel=0.04)

    assert len(world.times(Outcome.THROTTLED)) < len(world.log) / 100
    [limit] = provider_status(rig.core, rig.now).limits
    assert (limit.name, limit.source.origin, limit.source.by) == ("400/min", "provider", "h")


def test_it_begins_gently_and_is_at_the_stated_rate_within_seconds():
    rig = Rig(stating=("h",))
    rig.ask_many("t", 1000)
    world = World(rig, stating(Bucket(1200, 60, START)))

    world.run(1)
    assert len(world.log) <= 5  # No reply has come yet.
    world.run(9)
    assert (per_minute(world, 5) >= 0.95 * 1200, world.times(Outcome.THROTTLED)) == (True, [])


def test_the_files_number_is_a_ceiling_on_what_the_provider_states():
    rig = Rig("2/s")
    *_, last = rig.ask_many("t", 200)
    world = World(rig, stating(Bucket(6000, 60, START)))

    world.run(60)

    assert 118 <= len(world.log) <= 121
    assert "admits 2/s" in standing(rig.core, last, rig.now).message


def test_each_handler_follows_what_its_own_replies_state():
    rig, buckets = Rig(), {"slow": Bucket(60, 60, START), "quick": Bucket(600, 60, START)}
    for handler in buckets:
        rig.ask_many(handler, 2500, handler=handler)
    world = World(rig, lambda entry, now: stating(buckets[entry.lane.handler])(entry, now))

    world.run(120)

    counts = [len(world.times(since=START + 60, prefix=handler)) for handler in buckets]
    assert counts == pytest.approx([60, 600], rel=0.04)


@pytest.mark.parametrize(("where", "refunded", "least", "most"), [
    ("stated", ("out",), 0.95, 1.01),
    ("file", ("out",), 0.7, 1),
    ("file", (), 0.07, 0.08),
])  # fmt: skip
def test_the_unused_part_of_an_estimate_returns_where_the_provider_counts_so(
    where, refunded, least, most
):
    rig = Rig("100000 out/min" if where == "file" else ())
    rig.ask_many("t", 2000, cost="out=4096,tasks=1")
    answer = stating(Bucket(100_000, 60, START), "out", used=300)
    silent = Answer(seconds=1, used={"out": 300})
    world = World(rig, answer if where == "stated" else lambda *_: silent, refunded)

    world.run(240)

    assert least <= per_minute(world, 120) * 300 / 100_000 <= most
    assert world.times(Outcome.THROTTLED) == []


@pytest.mark.parametrize(("size", "seconds"), [(600, 60), (10, 1), (1, 0.1), (3, 6)])
def test_the_pace_of_a_hidden_limit_is_found_from_refusals(size, seconds):
    rig, bucket = Rig(), Bucket(size, seconds, START)
    rig.ask_many("t", 5000)
    world = World(
        rig, lambda _, now: Answer(Outcome.ANSWERED if bucket.take(1, now) else Outcome.THROTTLED)
    )

    world.run(300)

    assert per_minute(world, 180) >= 0.85 * size * 60 / seconds
    assert (
        len(world.times(Outcome.THROTTLED, since=START + 120)) < 0.25 * per_minute(world, 180) * 3
    )
    assert provider_status(rig.core, rig.now).limits[0].source.origin == "refusals"


def test_a_call_that_outlasts_its_window_returns_nothing_to_it():
    rig = Rig("1000 out/min")
    rig.ask_many("t", 3, cost="out=900,tasks=1")
    world = World(rig, lambda *_: Answer(seconds=90, used={"out": 10}), ("out",))

    world.run(200)

    assert [round(at - START) for at in world.times()] == [0, 60, 120]
