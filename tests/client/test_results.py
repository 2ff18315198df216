"""Large results, and the pace of polls."""

import gc
import json

import pytest
from pydantic import BaseModel

from sluicegate import Failed, Handler, Status, Submitted, Succeeded
from sluicegate.activities.clock import ServerClock
from sluicegate.activities.poll import Poll
from sluicegate.store import blobs
from sluicegate.testing import Fault, until
from tests.tasks import acme, all_succeed, submit, submit_each

DEEP = json.loads("[" * 230 + "]" * 230)


async def test_50_mb_that_do_not_compress_come_back_whole(deploy, provider):
    client = await deploy(acme(provider))
    # Base64 of 50 million random bytes.
    task = await submit(client, "large", params={"result_bytes": 66_700_000})
    await client.deployment.task(task.id).result()
    await deploy.workers.aclose()

    record = await task.get()

    whole = record.result == provider.result_of(provider.log.jobs[0])
    assert whole
    assert len(record.result["data"]) == 66_700_000


@pytest.mark.parametrize("direct", [False, True])
async def test_a_worker_holds_no_copy_of_a_large_result_while_it_is_stored(
    deploy, make_provider, monkeypatch, direct
):
    size, copies, write_page = 3_141_592, [], blobs.write_page

    async def counting(*args, **options):
        if not copies:
            held = gc.get_referents(*gc.get_objects())
            held += gc.get_referents(*(each for each in held if type(each) is dict))
            texts = (each for each in held if type(each) in (str, bytes))
            copies.append(sum(size <= len(text) < size + 1000 for text in texts))
        await write_page(*args, **options)

    monkeypatch.setattr(blobs, "write_page", counting)
    client = await deploy(acme(make_provider(direct=direct)))

    task = await submit(client, "x", params={"result_bytes": size})
    await client.deployment.task(task.id).result()

    assert copies == [0]


async def test_a_result_over_the_limit_fails_with_its_job_id(deploy, provider):
    client = await deploy(acme(provider))

    record = await (await submit(client, "x", params={"result_bytes": 64 * 2**20})).wait()

    assert (record.status, record.error.code) == (Status.FAILED, "result_too_large")
    assert record.job_id == "j1"


async def test_poll_rate_paces_polls_however_many_jobs_run(deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider, poll_rate="25/5s"))
    tasks = await submit_each(client, range(8))
    await until(lambda: len(provider.log.polls) >= 27)
    provider.finish()

    await all_succeed(tasks)
    assert provider.log.peak_poll_rate(5) <= 25


async def test_a_throttled_poll_honours_retry_after(deploy, provider):
    client = await deploy(acme(provider))
    provider.on_poll.inject(Fault.throttled(3))

    await all_succeed([await submit(client, "x")])

    refused, answered = provider.log.polls
    assert answered.at - refused.at >= 3


async def test_no_wait_is_cut_short_when_the_clock_catches_up(deploy, provider, monkeypatch):
    """The worker thinks that it is 0.8 s earlier, until just after the provider has answered."""
    earliest, run, lag = ServerClock.earliest, Poll.run, [0.8]

    async def run_and_catch_up(poll, **options):
        ending = await run(poll, **options)
        lag[0] = 0
        return ending

    monkeypatch.setattr(ServerClock, "earliest", lambda clock: earliest(clock) - lag[0])
    monkeypatch.setattr(Poll, "run", run_and_catch_up)
    client = await deploy(acme(provider))
    provider.on_poll.inject(Fault.throttled(2))

    await all_succeed([await submit(client, "x")])

    refused, answered = provider.log.polls
    assert answered.at - refused.at >= 2


class Nothing(BaseModel):
    pass


class Odd(Handler[Nothing]):
    key = "odd"
    poll_interval = "10ms"

    async def submit(self, params, ctx):
        return Submitted(17, state={"notes": "x" * 3_000_000})

    async def poll(self, job, ctx):
        answers = {
            "truncated": Succeeded("an emoji: \ud83d"),
            "deep": Succeeded(DEEP),
            "numbered": Failed("no", code=4001),
        }
        return answers[ctx.task_id]


async def test_odd_answers_lose_no_job(deploy):
    client = await deploy("", [Odd()])
    tasks = [await client.submit("odd", id=id) for id in ("truncated", "deep", "numbered")]

    truncated, deep, numbered = [await task.wait() for task in tasks]

    assert (truncated.result, truncated.job_id) == ("an emoji: ?", "17")
    assert deep.result == DEEP
    assert numbered.error.code == "4001"
