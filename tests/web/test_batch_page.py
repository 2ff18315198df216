"""A batch's page counts the rows that are under way, and those of a vendor's batch."""

import asyncio
import re

import pytest

from sluicegate.testing import until
from tests.tasks import acme
from tests.web.pages import shows


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def page_of_the_batch(http):
    async def listed():
        return re.findall(r'href="(/batches/\w+)"', (await http.get("/batches")).text)

    return (await until(listed))[0]


@pytest.mark.parametrize("task_per_row", [False, True])
async def test_a_failed_row_that_is_sent_again_is_under_way_until_it_ends(
    web, deploy, make_provider, task_per_row
):
    provider = make_provider(direct=True)
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    rows = [{"id": "a", "fail": False}, {"id": "b", "fail": True}]
    await client.map("ocr", rows, task_per_row=task_per_row)
    rows[1]["fail"] = False

    with provider.on_submit.hold():
        running = asyncio.create_task(client.map("ocr", rows, task_per_row=task_per_row))
        await until(lambda: len(provider.log.submits) == 3)
        page = await page_of_the_batch(http)
        await shows(http, page, "Succeeded 1 row Failed 0 Under way 1 Not sent yet 0")
    await running

    await shows(http, page, "Succeeded 2 rows Failed 0 Under way 0 Not sent yet 0")


async def test_the_failures_of_a_vendors_batch_are_counted_by_cause(web, deploy, provider):
    client = await deploy({"handlers": {"chat": provider.chat_handler(poll_interval="100ms")}})
    http = (await web(client)).operator
    provider.batches.set(seconds=None)
    rows = [{"review": f"r{n}"} for n in range(7)]
    running = asyncio.create_task(client.map("chat", rows, prompt="{review}", batch_api=True))
    await until(lambda: provider.batches.running)

    provider.batches.advance(0.5)
    provider.batches.set(errors=1, error_status=400)
    provider.batches.finish()
    await running

    counts = "Succeeded 5 rows Failed 2 Under way 0 Not sent yet 0"
    cause = "2 rows The provider rejected the request"
    await shows(http, await page_of_the_batch(http), counts, cause)
