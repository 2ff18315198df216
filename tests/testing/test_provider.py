import asyncio
import socket
import subprocess
import sys
import time
import zlib

import httpx
import pytest

from sluicegate.testing import Fault, until
from sluicegate.testing.http import Listener


@pytest.fixture
async def http():
    async with httpx.AsyncClient(verify=False, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def submit(http):
    return lambda provider, headers=None, **params: http.post(
        f"{provider.url}/jobs", json=params, headers=headers
    )


@pytest.fixture
def poll(http):
    async def poll(provider, job_id="j1"):
        return (await http.get(f"{provider.url}/jobs/{job_id}")).json()

    return poll


async def test_a_job_runs_until_it_is_finished(make_provider, submit, poll):
    provider = make_provider(job_seconds=None)
    for name in "abc":
        await submit(provider, name=name)
    assert await poll(provider) == {"state": "running"}

    provider.finish("a")
    provider.finish("b", error="blurred")

    assert await poll(provider, "j1") == {"state": "done", "output": {"name": "a"}}
    assert await poll(provider, "j2") == {"state": "error", "message": "blurred"}
    assert provider.log.running == ["c"]
    assert [entry.name for entry in provider.log.polls] == ["a", "a", "b"]
    with pytest.raises(LookupError, match="no job named 'a' is running"):
        provider.finish("a")
    provider.finish()
    assert provider.log.running == []


async def test_parameters_shape_the_job(provider, submit, poll):
    await submit(provider, seconds=3600)
    await submit(provider, fail=True)
    await submit(provider, result_bytes=100_001)
    invalid = await submit(provider, seconds="soon")

    long, _, large = provider.log.jobs
    assert long.end - long.start == pytest.approx(3600)
    assert (await poll(provider, "j2"))["state"] == "error"
    output = (await poll(provider, "j3"))["output"]
    assert output == provider.result_of(large)
    assert len(output["data"]) == 100_001
    assert len(zlib.compress(output["data"].encode())) > 75_000  # all 6 bits of each character
    assert invalid.status_code == 400
    assert "seconds" in invalid.json()["message"]


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"rate": ["100/s", "2/h"]}, "rate"),
        ({"concurrency": 2}, "concurrency"),
        ({"account_concurrency": 2}, "account_concurrency"),
    ],
)
async def test_a_client_without_limits_is_refused_and_shows_in_the_log(
    make_provider, submit, options, limit
):
    provider = make_provider(job_seconds=None, **options)
    replies = await asyncio.gather(*(submit(provider, account="a") for _ in range(5)))

    assert sorted(reply.status_code for reply in replies) == [200, 200, 429, 429, 429]
    assert [entry.over_limit for entry in provider.log.over_limit] == [limit] * 3
    assert provider.log.peak_rate(3600) == 5
    assert provider.log.peak_running(account="a") == 2


async def test_limits_admit_again_once_there_is_room(make_provider, submit):
    provider = make_provider(rate="1/50ms", account_concurrency=1, job_seconds=None)

    async def status(**params):
        await until(lambda: all(time.monotonic() > s.at + 0.06 for s in provider.log.submits))
        return (await submit(provider, **params)).status_code

    assert await status(name="first", account="a") == 200
    assert await status(account="a") == 429
    assert await status(account="b") == 200
    provider.finish("first")
    assert await status(account="a") == 200


async def test_polls_are_limited_apart_from_submits(make_provider, submit, poll):
    provider = make_provider(poll_rate="1/h")
    await submit(provider)
    await poll(provider)
    await poll(provider)
    await submit(provider)
    assert [entry.status for entry in provider.log.polls] == [200, 429]
    assert len(provider.log.jobs) == 2


@pytest.mark.parametrize(("cancellable", "state"), [(True, "error"), (False, "running")])
async def test_cancel(make_provider, http, submit, poll, cancellable, state):
    provider = make_provider(job_seconds=None, cancellable=cancellable)
    await submit(provider, name="a")
    await http.delete(f"{provider.url}/jobs/j1")
    assert (await poll(provider))["state"] == state
    assert [entry.name for entry in provider.log.cancels] == ["a"]
    assert ("cancel" in provider.handler()) == cancellable


async def test_api_keys(make_provider, submit):
    provider = make_provider(api_keys=["good"])
    await submit(provider)
    for key in ("bad", "good"):
        await submit(provider, {"Authorization": f"Bearer {key}"})
    answers = [(entry.api_key, entry.status) for entry in provider.log.submits]
    assert answers == [(None, 401), ("bad", 401), ("good", 200)]
    assert len(provider.log.jobs) == 1


@pytest.mark.parametrize(("idempotent", "ids"), [(True, "j1 j1 j2"), (False, "j1 j2 j3")])
async def test_idempotency_key(make_provider, submit, idempotent, ids):
    provider = make_provider(idempotent=idempotent)
    replies = [await submit(provider, {"Idempotency-Key": key}) for key in "aab"]
    assert [reply.json()["id"] for reply in replies] == ids.split()


async def test_down_refuses_connections_and_up_remembers_the_jobs(provider, submit, poll):
    await submit(provider)
    provider.down()
    with pytest.raises(httpx.ConnectError):
        await submit(provider)
    provider.up()
    assert (await poll(provider))["state"] == "done"
    assert len(provider.log.submits) == 1


async def test_a_held_submit_has_its_job_but_no_reply(provider, submit, poll):
    with provider.on_submit.hold():
        reply = asyncio.create_task(submit(provider))
        await until(lambda: provider.log.jobs)
        assert (await poll(provider))["state"] == "done"
        assert not reply.done()
    assert (await reply).json() == {"id": "j1"}


@pytest.mark.parametrize(
    ("fault", "status", "jobs"),
    [
        (Fault.throttled(), 429, 0),
        (Fault.error(401), 401, 0),
        (Fault.error(), 500, 0),
        (Fault.error(takes_effect=True), 500, 2),
        (Fault.garbage(), 200, 2),
    ],
)
async def test_faults_hit_the_next_submits_only(provider, submit, fault, status, jobs):
    provider.on_submit.inject(fault, times=2)
    replies = [await submit(provider) for _ in range(2)]
    assert [reply.status_code for reply in replies] == [status] * 2
    assert b'"id"' not in replies[0].content
    assert len(provider.log.jobs) == jobs
    assert provider.log.over_limit == []
    assert "id" in (await submit(provider)).json()


async def test_a_dropped_reply_leaves_a_job_that_a_resend_doubles(provider, submit):
    provider.on_submit.inject(Fault.dropped())
    with pytest.raises(httpx.RemoteProtocolError):
        await submit(provider, name="a")
    await submit(provider, name="a")
    assert [entry.status for entry in provider.log.submits] == [None, 200]
    assert provider.log.jobs_per_name() == {"a": 2}


async def test_a_rule_chooses_faults(provider, http, submit):
    provider.on_poll.rule = lambda poll: Fault.throttled(7) if poll.name == "b" else None
    for name in "ab":
        await submit(provider, name=name)
    replies = [await http.get(f"{provider.url}/jobs/{job}") for job in ("j1", "j2")]
    assert [reply.headers.get("Retry-After") for reply in replies] == [None, "7"]


async def test_replies_are_delayed_on_one_kept_connection(make_provider, submit):
    provider = make_provider(reply_seconds=0.05)
    replies = [await submit(provider) for _ in range(2)]
    assert provider.log.peak_rate(0.05) == 1
    assert replies[0].extensions["network_stream"] is replies[1].extensions["network_stream"]


@pytest.mark.skipif(sys.platform != "linux", reason="the kernel's stamps are used on Linux only")
async def test_a_request_is_stamped_when_it_arrives_not_when_it_is_read():
    requests = []
    with Listener(requests.append) as listener:
        listener.server_activate()
        await asyncio.sleep(
            0.1
        )  # Linux turns stamping on in the background, and does not say when.
        with socket.create_connection(listener.server_address) as connection:
            before = time.monotonic()
            connection.sendall(b"GET / HTTP/1.1\r\n\r\n")
            await until(lambda: time.monotonic() > before + 0.2)
            read = time.monotonic()
            listener.handle_request()
            await until(lambda: requests)
    assert before - 0.001 < requests[0].at < read


def test_importing_it_needs_no_pytest():
    code = "import sys, sluicegate.testing; sys.exit('pytest' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_request_that_is_cut_off_creates_no_job(provider):
    with socket.create_connection(("127.0.0.1", httpx.URL(provider.url).port)) as connection:
        connection.sendall(b"POST /jobs HTTP/1.1\r\nContent-Length: 20\r\n\r\n")
        connection.shutdown(socket.SHUT_WR)

        assert connection.recv(100) == b""
    assert provider.log.jobs == []
