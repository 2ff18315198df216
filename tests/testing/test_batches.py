"""The simulated batch APIs. The tests of the batch handlers cover their wording."""

import httpx
import pytest

from sluicegate.model.errors import BadInput
from sluicegate.testing import until

ASKED = {"model": "m", "messages": [{"role": "user", "content": "Well?"}]}


def create(provider, ids, params=ASKED):
    requests = [{"custom_id": str(id), "params": params} for id in ids]
    url = f"{provider.url}/v1/messages/batches"
    return httpx.post(url, json={"requests": requests}, trust_env=False)


async def test_a_batch_that_nobody_asks_about_is_billed_under_no_limit(make_provider):
    provider = make_provider(rate="1/min", concurrency=1)
    provider.batches.set(seconds=0.05)
    create(provider, range(2000))
    await until(lambda: not provider.batches.running)
    assert [job.reference for job in provider.log.jobs] == [*map(str, range(2000))]
    assert not provider.log.submits


async def test_a_share_of_a_batch_is_done_when_it_expires(provider):
    provider.batches.set(expiries=1, done_at_expiry=0.3)
    create(provider, range(10))
    await until(lambda: not provider.batches.running)
    assert (provider.batches.created[0].status, len(provider.log.jobs)) == ("expired", 3)


def test_the_queue_counts_the_requests_that_are_not_answered(provider):
    provider.batches.set(seconds=None, queue_requests=10)
    assert [create(provider, range(n)).status_code for n in (8, 3)] == [200, 429]
    provider.batches.advance(0.5)
    assert create(provider, range(6)).status_code == 200
    assert [r.over_limit for r in provider.batches.requests] == [None, "queue", None]


@pytest.mark.parametrize("ids", [[], [1, 1], ["a b"], ["a" * 65]])
def test_each_request_needs_an_id_of_its_own(provider, ids):
    assert (create(provider, ids).status_code, provider.batches.created) == (400, [])


def test_a_bad_request_is_an_error_on_its_line(provider):
    provider.batches.set(seconds=None)
    create(provider, [1], {"model": "m"})
    provider.batches.finish()
    assert (provider.batches.created[0].lines[0].status, provider.log.jobs) == (400, [])


def test_bad_settings_and_ids_are_refused(provider):
    with pytest.raises(BadInput, match="missing"):
        provider.batches.set(missing=2)
    with pytest.raises(LookupError, match="'batch_7'"):
        provider.batches.finish(id="batch_7")
