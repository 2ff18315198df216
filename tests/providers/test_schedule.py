"""Default polling: what it learns, in a seeded simulation, and what a long job costs."""

import heapq
import random
from collections import deque
from statistics import fmean
from types import SimpleNamespace

import httpx
import pytest
from pydantic import BaseModel

from sluicegate import Handler, Running, Status, Submitted, Succeeded
from sluicegate.activities.calls import Calls
from sluicegate.activities.pace import poll_delay
from sluicegate.activities.poll import Poll
from sluicegate.activities.schedule import (
    REMEMBERED,
    End,
    heartbeat_gap,
    heartbeat_timeout,
    poll_wait,
    submit_stay,
)
from sluicegate.model.timings import Timings
from sluicegate.store.job_record import Call, Tracking
from sluicegate.store.slots import _DELETED_HOLD
from sluicegate.testing import until
from tests.tasks import acme, all_succeed, events_of, reaches, submit

DEFAULT = SimpleNamespace(poll_interval=None)
AT_ONCE = 5


@pytest.fixture(autouse=True)
def seeded_jitter(monkeypatch):
    monkeypatch.setattr("sluicegate.activities.pace.random", random.Random(0))


def simulate(lengths, skip, memory=REMEMBERED):
    """Run the jobs, a few at once. After the first `skip`: their mean lateness, and their polls."""
    ends, waiting, polls, seen = deque(maxlen=memory), deque(enumerate(lengths)), [], {}

    def plan(job, began, age, count):
        due = age + poll_delay(DEFAULT, age, ends)
        heapq.heappush(polls, (began + due, job, began, End(age, due), count + 1))

    for _ in range(AT_ONCE):
        plan(waiting.popleft()[0], 0, 0, 0)
    while polls:
        now, job, began, end, count = heapq.heappop(polls)
        if end.by < lengths[job]:
            plan(job, began, end.by, count)
            continue
        ends.append(end)
        seen[job] = end.by / lengths[job] - 1, count
        if waiting:
            plan(waiting.popleft()[0], now, 0, 0)
    late, counts = zip(*(seen[job] for job in range(skip, len(lengths))), strict=True)
    return fmean(late), fmean(counts)


def about(seconds, jobs):
    chance = random.Random(seconds)
    return [seconds * chance.uniform(0.9, 1.1) for _ in range(jobs)]


def test_like_jobs_are_seen_to_end_soon_and_with_few_polls():
    late, polls = simulate(about(20, 400), skip=20)

    assert late <= 0.025
    assert polls <= 9


@pytest.mark.parametrize(
    "length",
    [
        pytest.param(lambda r: 3, id="3 s"),
        pytest.param(lambda r: r.gauss(20, 2), id="bell"),
        pytest.param(lambda r: r.uniform(5, 50), id="wide"),
        pytest.param(lambda r: 20 * r.lognormvariate(0, 0.7), id="long tail"),
        pytest.param(lambda r: 300 ** r.random(), id="any magnitude"),
        pytest.param(lambda r: r.choice([5, 60]) * r.uniform(0.9, 1.1), id="two kinds"),
        pytest.param(lambda r: r.choice([10] + 19 * [20]) * r.uniform(0.9, 1.1), id="a few quick"),
        pytest.param(lambda r: 2 + 1.5 * int(r.paretovariate(1.2) % 100), id="by pages"),
        pytest.param(lambda r: r.uniform(600, 3600), id="up to an hour"),
    ],
)
def test_learning_sees_no_kind_of_job_later(length):
    chance = random.Random(1)
    lengths = [length(chance) for _ in range(200)]

    assert simulate(lengths, skip=0)[0] <= simulate(lengths, skip=0, memory=0)[0]


@pytest.mark.parametrize(("before", "after"), [(20, 5), (20, 10), (60, 2), (5, 20), (20, 200)])
def test_a_sudden_change_costs_only_the_first_jobs_after_it(before, after):
    lengths = about(before, 60) + about(after, 100)
    skip = 60 + 2 * AT_ONCE

    assert simulate(lengths, skip)[0] <= simulate(lengths, skip, memory=0)[0]


def test_whatever_was_learnt_polls_come_within_thrice_the_age_and_30_s():
    chance = random.Random(2)
    for _ in range(300):
        scale, age = 10 ** chance.uniform(-1, 4), 10 ** chance.uniform(-1, 4)
        afters = (scale * chance.choice([0, 1, 1, 1, 1 + chance.random()]) for _ in range(12))
        ends = [End(after, after + chance.choice([0, 1, scale])) for after in afters]

        assert 0.6 <= poll_wait(age, ends) <= min(max(1, 2.001 * age), 30)


def test_an_hours_job_takes_at_most_45_actions_to_follow():
    """That leaves 15 of 60 for the rest of the task, which takes 14 if it runs alone."""
    share = Timings().unnoticed_share
    actions, age, timeout = 0, 1.0, heartbeat_timeout(0, share)
    last, gap = age, heartbeat_gap(timeout, first=True)
    while age < 3600:
        age += poll_wait(age)
        while last + gap <= age:
            actions, last, gap = actions + 1, last + gap, heartbeat_gap(timeout)
        if heartbeat_timeout(age, share) > timeout:
            timeout = heartbeat_timeout(age, share)
            actions += 2  # an activity and a memo
            last, gap = age, heartbeat_gap(timeout, first=True)

    assert actions <= 45
    assert timeout < _DELETED_HOLD


class Nothing(BaseModel):
    pass


class Steered(Handler[Nothing]):
    key = "steered"
    answer = Running()

    async def submit(self, params, ctx):
        return Submitted("j")

    async def poll(self, job, ctx):
        return self.answer


async def test_polls_learn_from_ends_but_not_for_progress_or_a_set_interval(deploy):
    handler = Steered()
    client = await deploy("", [handler], worker=False)
    calls = Calls(client.deployment, client.catalog)
    calls.clock.stamped(1000)
    who = {"provider": "steered", "account": None, "tenant": None, "idempotency_key": "k"}
    call = Call(task_id="a", handler="steered", **who)

    async def wait_after(*answers):
        tracking = Tracking(job_id="j", submitted=0)
        for age, handler.answer in answers:
            tracking.submitted = calls.clock.earliest() - age
            await Poll(calls, http, call, tracking).run()
        return tracking.next_poll - tracking.submitted - age

    async with httpx.AsyncClient(trust_env=False) as http:
        for _ in range(10):
            await wait_after((19, Running()), (20, Succeeded(1)))

        assert await wait_after((7, Running())) > 10
        assert await wait_after((7, Running(retry_after=40))) >= 40
        assert await wait_after((7, Running(progress=0.3))) < 5
        client.catalog.handlers["steered"].poll_interval = "2s"
        assert await wait_after((7, Running())) < 5


async def test_an_old_job_is_given_a_longer_heartbeat_timeout(deploy):
    handler = Steered()
    client = await deploy("", [handler], timings=Timings(unnoticed_share=250))
    task = await client.submit("steered", id="x")
    await reaches(task, Status.RUNNING)

    async def timeouts():
        scheduled = await events_of(client.deployment.task("x"), "activity_task_scheduled")
        polls = (each for each in scheduled if each.activity_type.name == "sluicegate.track")
        return [each.heartbeat_timeout.seconds for each in polls]

    async def lengthened():
        return 240 in await timeouts()

    await until(lengthened)
    handler.answer = Succeeded("done")

    assert (await task.wait()).result == "done"
    assert await timeouts() == [30, 240]


@pytest.mark.parametrize(
    ("lengths", "stay"),
    [
        ([3] * 9, 1.5),
        ([1] * 9 + [60], 1.5),
        ([2] * 10, 3),
        ([4] * 10, 4.5),
        ([1] + [60] * 9, 1.5),
        ([20] * 10, 1.5),
    ],
)
def test_a_submit_stays_for_as_long_as_most_jobs_take_if_that_is_short(lengths, stay):
    assert submit_stay([End(0, seconds) for seconds in lengths], Timings().usual_stay) == stay


@pytest.mark.parametrize(("stay", "activities"), [(60, ["submit"]), (0, ["submit", "track"])])
async def test_a_job_that_ends_during_the_stay_takes_one_activity(
    deploy, provider, stay, activities
):
    client = await deploy(acme(provider), timings=Timings(usual_stay=stay))

    await all_succeed([await submit(client, "x", params={"seconds": 2 if stay else 0})])

    scheduled = await events_of(client.deployment.task("x"), "activity_task_scheduled")
    assert [each.activity_type.name.removeprefix("sluicegate.") for each in scheduled] == activities


async def test_a_job_that_is_expected_to_be_long_takes_two_activities(
    deploy, provider, monkeypatch
):
    monkeypatch.setattr(Calls, "guide", lambda calls, handler: [End(19, 20)] * 10)
    client = await deploy(acme(provider))

    await all_succeed([await submit(client, "x", params={"seconds": 3})])

    scheduled = await events_of(client.deployment.task("x"), "activity_task_scheduled")
    assert len(scheduled) == 2
