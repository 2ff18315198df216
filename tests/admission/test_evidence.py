"""A stop reaches only as far as its evidence, and a task fails only by its own fault."""

from random import Random

import pytest

from sluicegate.admission.messages import Outcome
from sluicegate.admission.status import provider_status
from tests.admission.rig import START, Rig
from tests.admission.world import Answer, Bucket, World

REFUSALS = pytest.mark.parametrize("refusal", [Outcome.ACCOUNT_REJECTED, Outcome.THROTTLED])


def refusing_bad(refusal, **how):
    return lambda entry, _: Answer(refusal, **how) if "bad" in entry.ticket.task else Answer()


@REFUSALS
@pytest.mark.parametrize("limits", [{"rate": "5/s"}, {"concurrency": 1}])
def test_prompts_that_alone_are_refused_fail_and_the_other_rows_go_on(refusal, limits):
    rig = Rig(**limits)
    bad = rig.ask_many("bad", 6, account="key")
    rig.ask_many("good", 24, account="key")
    world = World(rig, refusing_bad(refusal))

    world.run(20)
    assert len(world.times(prefix="good")) == 24
    world.run(600)

    assert set(world.failed) == {entry.ticket.task for entry in bad}
    assert provider_status(rig.core, rig.now).stops == []


@pytest.mark.parametrize("failure", [Outcome.ACCOUNT_REJECTED, Outcome.THROTTLED, Outcome.UNKNOWN])
@pytest.mark.parametrize("differs", ["tenant", "handler"])
@pytest.mark.parametrize("seed", range(3))
def test_a_tenant_or_a_model_that_keeps_failing_takes_no_more_than_its_turns(
    failure, differs, seed
):
    random, rig = Random(seed), Rig("5/s")
    rig.ask_many("bad", 500, account="key", **{differs: "bad"})
    rig.ask_many("good", 50, account="key", **{differs: "good"})

    def answer(entry, now):
        """Some of its requests are in order, so that it never looks plainly hopeless."""
        if "bad" in entry.ticket.task and random.random() < 0.8:
            return Answer(failure, retry_after=30 if failure is Outcome.THROTTLED else None)
        return Answer()

    world = World(rig, answer)
    world.run(60)

    # Tenants take turns. One tenant's handlers share a line, in which the bad tasks are older.
    turns = 100 if differs == "tenant" else len(world.log)
    assert len(times := world.times(prefix="good")) == 50
    assert max(times) - START <= turns / 5 + 1


@REFUSALS
def test_a_refusal_that_all_tasks_meet_stops_every_tenant_and_fails_none(refusal):
    rig = Rig("5/s")
    for tenant in range(100):
        rig.ask_many(f"t{tenant}-", 2, tenant=str(tenant), account="key")
    broken = (START + 5, START + 605)
    world = World(
        rig, lambda _, now: Answer(refusal if broken[0] < now < broken[1] else Outcome.ANSWERED)
    )

    world.run(600)
    [stop] = provider_status(rig.core, rig.now).stops
    world.run(200)

    assert (stop.scope, stop.name, stop.partial) == ("account", "key", False)
    assert len(world.times(refusal)) < 400
    assert (len(world.times()), world.failed) == (200, {})


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("size", "seconds"), [(1, 30), (2, 1), (100, 60)])
@pytest.mark.slow
def test_a_limit_that_nobody_stated_fails_no_task_however_they_arrive(seed, size, seconds):
    random, rig, bucket = Random(seed), Rig(), Bucket(size, seconds, START)
    world = World(
        rig, lambda _, now: Answer(Outcome.ANSWERED if bucket.take(1, now) else Outcome.THROTTLED)
    )

    for n in range(60):
        rig.ask(f"t{n}", tenant=random.choice("abc"))
        world.run(random.expovariate(1.2 * size / seconds))
    world.run(3600)

    assert (len(world.times()), world.failed) == (60, {})


@pytest.mark.parametrize(("malformed", "last_calls"), [(0.05, 0), (0, 1)])
def test_an_empty_balance_fails_no_more_tasks_than_it_has_let_through(malformed, last_calls):
    random, rig, credit = Random(0), Rig("5/s"), [last_calls]
    rig.ask_many("t", 300, account="key")

    def answer(_, now):
        if random.random() < malformed:
            return Answer(rejected=True)
        if now > START + 600 and credit[0]:
            credit[0] -= 1
            return Answer()
        return Answer(Outcome.ACCOUNT_REJECTED)

    world = World(rig, answer)
    world.run(3600)

    assert len(world.failed) <= last_calls
    assert len(world.log) < 400


@REFUSALS
def test_an_outage_that_follows_refusals_burns_few_tasks(refusal):
    rig = Rig("5/s")
    rig.ask_many("t", 300, account="key")
    world = World(rig, lambda _, now: Answer(refusal if now < START + 600 else Outcome.UNKNOWN))

    world.run(3600)

    assert len(world.times(Outcome.UNKNOWN)) < 40


def limited(size, seconds):
    bucket = Bucket(size, seconds, START)

    def answer(entry, now):
        is_free = entry.lane.handler == "free"
        return Answer(Outcome.ANSWERED if is_free or bucket.take(1, now) else Outcome.THROTTLED)

    return answer


@pytest.mark.parametrize("seconds", [0.5, 1, 2])
def test_a_pace_is_found_also_for_tasks_that_all_go_at_once(seconds):
    world = World(rig := Rig(), limited(1, seconds))
    rig.ask_many("t", 40)
    world.run(2.5 * 40 * seconds)
    assert len(world.times()) == 40


@pytest.mark.parametrize("slow", ["a", "ab"])
def test_a_pace_that_is_found_for_some_models_does_not_slow_another(slow):
    world = World(rig := Rig("20/s"), limited(1, 1))
    for handler in slow:
        rig.ask_many(f"slow-{handler}", 100, tenant="a", handler=handler)
    rig.ask_many("free", 500, tenant="b", handler="free")
    world.run(50)
    assert len(world.times(prefix="free")) == 500


def test_handlers_that_share_an_unstated_limit_share_its_pace():
    world = World(rig := Rig(), limited(1, 1))
    for n in range(300):
        rig.ask(f"t{n}", handler="ab"[n % 2])
    world.run(300)
    assert len(world.times()) > 240 > len(world.times(Outcome.THROTTLED))
