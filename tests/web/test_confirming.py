"""Over HTTP, a confirmation carries the set of tasks from a preview to the change."""

from sluicegate import Status
from sluicegate.testing import until
from tests.tasks import acme, all_succeed, outcomes, reaches, submit, submit_each
from tests.web.pages import confirming, shows, words
from tests.web.support import ok, refusal

PRICED = {"usage": {"pages": 2}, "prices": {"usd": {"pages": 0.25}}}


async def fail(client, *names):
    await outcomes([await submit(client, name, params={"fail": True}) for name in names])


async def test_a_retry_page_buys_what_it_said_and_nothing_when_it_is_reloaded(
    web, deploy, provider
):
    client = await deploy(acme(provider, PRICED))
    http = (await web(client)).operator
    canceled = await submit(client, "canceled", delay="1h")
    await canceled.cancel()
    await fail(client, "seen")
    await shows(http, "/many/erase", "Erase 2 tasks", "1 Failed", "1 Canceled")
    await shows(http, "/tasks", "Retry failed ticked")
    await shows(http, "/many/retry", "Retry 1 task", "0.50 USD")
    many = await confirming(http, "/many/retry", "Retry 1 task")
    await fail(client, "later", "last")
    one = await confirming(http, "/tasks/last/retry", "Retry task last")
    await shows(http, "/many/retry", "Retry 3 tasks", "1.50 USD")

    assert "Retried 1 task." in words(await http.post("/many/retry", data=many))
    reply = await http.post("/tasks/last/retry", data=one)
    await shows(http, reply.headers["location"], "Retried last.")
    assert await outcomes(map(client.task, ["seen", "last"])) == [Status.FAILED] * 2
    await shows(http, "/many/retry", "Retry 3 tasks")
    again = words(await http.post("/many/retry", data=many))
    assert "Retried 0 tasks. Left 1 task alone that had moved on." in again
    assert "has moved on" in words(await http.post("/tasks/last/retry", data=one))

    assert provider.log.jobs_per_name() == {"seen": 2, "later": 1, "last": 2}


async def test_a_cancel_page_spares_a_task_that_has_started_since(web, deploy, make_provider):
    provider = make_provider(job_seconds=None)
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    await client.pause("acme")
    [task] = await submit_each(client, "a")
    one = await confirming(http, "/tasks/a/cancel", "Waiting")
    many = await confirming(http, "/many/cancel", "Cancel 1 task")
    await client.resume("acme")
    await reaches(task, Status.RUNNING)

    assert "Canceled 0 tasks." in words(await http.post("/many/cancel", data=many))
    reply = await http.post("/tasks/a/cancel", data=one)

    assert (reply.status_code, "has moved on" in words(reply)) == (400, True)
    provider.finish()
    await all_succeed([task])


async def test_the_api_previews_and_then_changes_only_that(web, deploy, provider):
    client = await deploy(acme(provider, PRICED))
    http = (await web(client)).operator

    async def preview(count):
        body = {"filter": {"error": "job_failed", "since": "1h"}}
        found = ok(await http.post("/v1/bulk/retry/preview", json=body))
        return found if found["count"] == count else None

    await fail(client, "seen")
    found = await until(lambda: preview(1))
    assert (found["counts"], found["price"]["usd"]) == ({"FAILED": 1}, "0.5")
    await fail(client, "later")
    await until(lambda: preview(2))
    body = {"confirmation": found["confirmation"]}

    for path, wrong in [
        ("erase", body),
        ("retry", body | {"filter": {}}),
        ("retry", {"confirmation": "made.up"}),
        ("retry", {"confirmation": found["confirmation"][:-3]}),
    ]:
        assert refusal(await http.post(f"/v1/bulk/{path}", json=wrong)) == (400, "bad_input")
    assert ok(await http.post("/v1/bulk/retry", json=body))["ids"] == ["seen"]
    await client.task("seen").wait()
    again = ok(await http.post("/v1/bulk/retry", json=body))

    assert (again["ids"], again["left_alone"]) == ([], 1)
    assert provider.log.jobs_per_name() == {"seen": 2, "later": 1}


async def test_a_confirmed_cancel_takes_a_task_that_was_only_changed_meanwhile(
    web, deploy, provider
):
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    [task] = await submit_each(client, "a", delay="1h")
    form = await confirming(http, "/many/cancel", "Cancel 1 task")
    await client.change("a", priority=2)
    await submit(client, "later", delay="1h")
    await shows(http, "/tasks", "priority 2", "later")

    assert "Canceled 1 task." in words(await http.post("/many/cancel", data=form))

    assert (await task.wait()).status is Status.CANCELED
    assert (await client.get("later")).status is Status.PENDING_SUBMIT


async def test_a_pause_form_wants_a_unit_and_leaves_a_longer_pause(web, deploy, provider):
    client = await deploy(acme(provider))
    http, path = (await web(client)).operator, "/providers/acme/pause"
    assert (await http.post(path, data={"duration": "10"})).status_code == 400
    await client.pause("acme", by="a colleague")

    reply = await http.post(path, data={"duration": "20 seconds"})
    await shows(http, reply.headers["location"], "Still paused until it is resumed")
    reply = await http.post(path, data={"duration": "1h30m", "shorten": "true"})
    await shows(http, reply.headers["location"], "Paused until", " UTC.", "acme was paused by")
