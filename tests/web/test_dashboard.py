"""The dashboard's pages and forms, over HTTP."""

import asyncio
import csv
import io
import json
import re
import time
from collections import Counter
from unittest.mock import AsyncMock

from temporalio.client import WorkflowHandle

from sluicegate import Outcome, Status
from sluicegate.client.actions.tasks import Cancel
from sluicegate.client.connection import NoWorker
from sluicegate.testing import Fault, until
from sluicegate.web.dashboard import formats, readings
from sluicegate.web.dashboard.monitor import STATUS_EVERY
from sluicegate.web.hiding import HIDDEN
from tests.tasks import acme, all_succeed, reaches, settles, status_of, submit, waits_for
from tests.web.pages import confirming, shows, words
from tests.web.support import READ_TOKEN, TOKEN, by_role, open_to_tenants

SECRET = "s3cr3t"


async def test_signing_in_leads_only_to_the_sites_own_pages(web, deploy):
    site = await web(await deploy(worker=False), prefix="/ops")
    form = await site.stranger.get("/tasks/a%2Fb?x=1")
    assert 'name="after" value="/ops/tasks/a%2Fb?x=1"' in form.text
    assert "default-src 'none'" in form.headers["content-security-policy"]
    wrong = await site.stranger.post("/sign-in", data={"token": "wrong"})
    assert (wrong.status_code, dict(wrong.cookies)) == (401, {})

    for after in ("//other.example", "/\\other.example", "/\t/other.example", "https://a.example"):
        reply = await site.http().post("/sign-in", data={"token": TOKEN, "after": after})
        assert reply.headers["location"] == "/ops/"
    browser = site.http()
    assert (await browser.get(f"/sign-in?token={READ_TOKEN}")).headers["location"] == "/ops/"
    assert "read only" in words(await browser.get("/changes"))
    await browser.post("/sign-out")
    assert (await browser.get("/changes")).status_code == 401


async def test_ten_tabs_ask_admission_no_more_than_one(web, deploy, provider, monkeypatch):
    client = await deploy(acme(provider, concurrency=0))
    await waits_for(client, await submit(client, "t", tenant="t1"), "provider_concurrency")
    site = await web(await deploy(acme(provider), worker=False))
    asked, query = Counter(), WorkflowHandle.query

    async def counting(handle, name, **options):
        if handle._client is site.client.deployment.temporal:
            asked[name] += 1
        return await query(handle, name, **options)

    monkeypatch.setattr(WorkflowHandle, "query", counting)

    async def tab(http):
        for _ in range(2):
            for path in ("/", "/providers/acme", "/tenants", "/tenants/t1"):
                await shows(http, path, "Waiting")
            await shows(http, "/tasks/t", "Place in line 1")

    began = time.monotonic()
    await asyncio.gather(*(tab(http) for http in [site.operator, site.reader] * 5))

    # One tab alone asks this often. The ten have loaded a hundred pages.
    for_one_tab = 1 + (time.monotonic() - began) // STATUS_EVERY
    assert 1 <= asked["status"] <= for_one_tab
    assert 1 <= asked["standing"] <= for_one_tab
    assert 1 <= asked["tenants"] <= for_one_tab


async def test_five_thousand_tenants_are_paged_and_searched(web, deploy, provider):
    budgets = ["9/hour", "99/day", "999/month"]  # Together, more than one payload holds.
    client = await deploy(acme(provider, tenants={"*": {"budget": budgets}}))
    await client.set_tenants({f"customer-{n:04}": {"quota": 2} for n in range(5000)})
    http = (await web(client)).reader

    first = await shows(http, "/tenants?sort=name", "of 5,001")
    assert first.text.count("<tr data-key") == 50
    last = await shows(http, "/tenants?sort=name&p=999", "customer-4999", "0 of 999 tasks/month")
    assert last.text.count("<tr data-key") == 1
    found = await shows(http, "/tenants?q=MER-123", "customer-1239")
    assert found.text.count("<tr data-key") == 10
    await shows(http, "/tenants/idle", "Quota none", "9 tasks/hour, 99 tasks/day")


async def test_without_a_worker_pages_say_so_and_a_pause_still_works(
    web, deploy, spawn_worker, provider
):
    worker = await spawn_worker(acme(provider, rate="7/s"))
    http = (await web(await deploy(acme(provider), worker=False))).operator
    await shows(http, "/", "Nothing needs attention", "0 of 7")

    await worker.stop()

    old = await shows(http, "/", "No worker is running", "What is shown was read", "0 of 7")
    assert old.status_code == 503
    assert "Nothing needs attention" not in old.text
    assert (await http.post("/providers/acme/pause", data={"reason": "down"})).status_code == 303
    assert "Nothing needs attention" not in words(await http.get("/"))
    await shows(http, "/changes", "Pause provider acme", "down")


async def test_a_slow_answer_is_shown_as_loading_and_then_as_late(
    web, deploy, provider, monkeypatch
):
    client = await deploy(acme(provider, rate="7/s"))
    http, answers, status = (await web(client)).operator, asyncio.Semaphore(0), client.status

    async def when_allowed():
        await answers.acquire()
        return await status()

    monkeypatch.setattr(client, "status", when_allowed)
    monkeypatch.setattr(readings, "PATIENCE", 0.1)
    monkeypatch.setattr(readings, "_REST", 0)
    monkeypatch.setattr(readings, "_LATE", 0.1)
    loading = words(await http.get("/"))
    assert "Asking the workers" in loading
    answers.release()
    late = await shows(http, "/", "Waiting for an answer", "0 of 7")
    assert "Nothing needs attention" not in loading + late.text


async def test_leaving_the_page_stops_a_change_to_many(web, deploy, provider, monkeypatch):
    client = await deploy(acme(provider))
    http, stopped = (await web(client)).operator, asyncio.Event()

    await submit(client, "a", delay="1h")

    async def endless(*_):
        try:
            yield Outcome("a", True, "")
            await asyncio.Event().wait()
        finally:
            stopped.set()

    monkeypatch.setattr(Cancel, "change_all", endless)
    form = await confirming(http, "/many/cancel", "Cancel 1 task")
    async with http.stream("POST", "/many/cancel", data=form) as reply:
        async for line in reply.aiter_lines():
            if "Canceled 1 so far" in line:
                assert not stopped.is_set()
                break
    await until(stopped.is_set)


async def test_a_reader_sees_no_payload_and_no_button(web, deploy, make_provider):
    provider = make_provider()
    client = await deploy(acme(provider))
    site = await web(client)
    secrets = {"params": {"x": SECRET}, "metadata": {"x": SECRET}, "tenant": "t1"}
    await (await submit(client, "done", **secrets)).wait()
    provider.on_submit.inject(Fault.answer({"message": SECRET}, 500))
    await (await submit(client, "unknown", **secrets)).wait()
    provider.on_submit.always(Fault.answer({"message": SECRET}, 401))
    await waits_for(client, await submit(client, "stopped", **secrets), "stopped")

    for path in (
        "/",
        "/providers/acme",
        "/tasks",
        "/tasks/done",
        "/tasks/unknown",
        "/tasks/stopped",
    ):
        own = await shows(site.operator, path, SECRET)
        theirs = await shows(site.reader, path, HIDDEN)
        assert SECRET not in theirs.text
        button = r'href="/(limits|many|\w+/\w+)/'
        assert re.search(button, own.text)
        assert not re.search(button, theirs.text)
    for path in ("/tasks/unknown/retry", "/many/retry", "/limits/rate?provider=acme"):
        assert (await site.reader.get(path)).status_code == 403


async def test_a_tenant_sees_and_changes_only_its_own(web, deploy, provider):
    client = await deploy(acme(provider, open_to_tenants("x"), {"*": {"budget": "10/month"}}))
    site = await web(client, authenticate=by_role)
    ann, bob = site.http("tenant:ann"), site.http("tenant:bob")
    await (await client.for_tenant("ann").submit("ocr", {"x": SECRET}, id="same")).wait()
    await client.for_tenant("ann").submit("ocr", id="hers", delay="1h")
    await client.for_tenant("bob").submit("ocr", id="same", delay="1h")
    assert (await bob.get("/")).headers["location"] == "/tasks"

    # Her pages are read first, so that an answer shared with him would show.
    await shows(ann, "/tasks", "2 tasks", "hers")
    await shows(ann, "/tasks/same", SECRET)
    await shows(ann, "/usage", "1 of 10 tasks/month", "1 tasks")
    assert "hers" not in words(await shows(bob, "/tasks", "1 task"))
    assert SECRET not in (await shows(bob, "/tasks/same", "Why it waits")).text
    await shows(bob, "/usage", "0 of 10 tasks/month", "No job was submitted")
    assert (await bob.get("/usage.csv")).text.splitlines()[1:] == []
    for path in ("/tasks?tenant=ann", "/usage?tenant=ann", "/usage.csv?tenant=ann"):
        await shows(bob, path, "is for tenant 'bob' alone")
    for id in ("hers", "ann%2Fhers"):
        assert (await bob.get(f"/tasks/{id}")).status_code == 404
        assert (await bob.post(f"/tasks/{id}/cancel")).status_code == 404
    for action in ("change", "resolve"):
        assert (await bob.post(f"/tasks/same/{action}", data={"priority": 9})).status_code == 403

    form = await confirming(bob, "/tasks/same/cancel", "Cancel task same")
    assert (await bob.post("/tasks/same/cancel", data=form)).status_code == 303
    await reaches(client.task("bob/same"), Status.CANCELED)
    assert (await client.get("ann/hers")).status is Status.PENDING_SUBMIT


async def test_a_change_to_many_takes_only_what_was_counted(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    await client.pause("acme")
    for name, tenant in (("a", "t1"), ("b", "t1"), ("other", "t2")):
        await submit(client, name, tenant=tenant)
    assert "Look at what would be changed first" in words(await http.post("/many/cancel?tenant=t1"))

    form = await confirming(http, "/many/change?tenant=t1", "Change 2 tasks")
    assert "Changed 2 tasks." in words(
        await http.post("/many/change?tenant=t1", data=form | {"priority": "5"})
    )
    await shows(http, "/tasks/a", "Priority 5")

    form = await confirming(http, "/many/cancel?tenant=t1", "Cancel 2 tasks")
    late = await submit(client, "late", tenant="t1")
    await shows(http, "/many/cancel?tenant=t1", "Cancel 3 tasks")
    assert "Canceled 2 tasks." in words(await http.post("/many/cancel?tenant=t1", data=form))

    form = await confirming(http, "/many/retry?status=CANCELED", "Retry 2 tasks")
    assert "Retried 2 tasks." in words(await http.post("/many/retry", data=form))
    await client.resume("acme")
    await all_succeed([late, *map(client.task, ["a", "b", "other"])])


async def test_no_unknown_submit_is_resolved_unseen(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    provider.on_submit.inject(Fault.dropped(takes_effect=False), times=2)
    await (await submit(client, "seen")).wait()
    form = await confirming(http, "/many/resolve", "Resolve 1 task")
    await (await submit(client, "unseen")).wait()
    path = "/many/retry?status=SUBMIT_UNKNOWN"
    both = await confirming(http, path, "Retry 2 tasks")

    assert "tasks may have jobs" in words(await http.post(path, data=both))
    assert "not one that a preview of retry gave" in words(await http.post(path, data=form))
    one = await confirming(http, "/tasks/seen/retry", "Retry task seen")
    assert "may have a job" in words(await http.post("/tasks/seen/retry", data=one))
    assert (await http.post("/many/resolve", data=form)).status_code == 400
    assert len(provider.log.submits) == 2

    reply = await http.post("/many/resolve", data=form | {"no_job": "true"})
    assert "Resolved 1 task." in words(reply)
    assert (await client.get("unseen")).status is Status.SUBMIT_UNKNOWN
    await shows(http, "/tasks/seen", "It ended with no_job")


async def test_each_limit_is_changed_and_reset(web, deploy, provider):
    client = await deploy(acme(provider, rate="5/s", tenants={"t1": {"quota": 3}}))
    http = (await web(client)).operator
    await (await submit(client, "t")).wait()
    for path, value, shown in [
        ("/limits/rate?provider=acme", "2/s, 50/min", "Submits per minute"),
        ("/limits/budget?provider=acme", "7 tasks/day", "Budget, tasks per day 1 of 7"),
        ("/limits/budget?provider=acme&account=main", "6 tasks/week", "0 of 6 tasks/week"),
        ("/limits/quota?tenant=t1", "9", "Quota 9"),
        ("/limits/budget?tenant=t1", "8 tasks/month", "Budget 8 tasks/month"),
        ("/limits/budget?tenant=t1", "none", "Budget none"),
    ]:
        for wrong in ("", "-1", "1,5", "5 typos/day"):
            refused = await http.post(path, data={"value": wrong})
            assert (refused.status_code, f'value="{wrong}"' in refused.text) == (400, True)
        reply = await http.post(path, data={"value": value})
        await shows(http, reply.headers["location"], shown, "→")

    await http.post("/limits/rate?provider=acme", data={"value": "1/s", "reset": "true"})
    await settles(client, rate_overridden=False)
    assert [window.rate for window in (await status_of(client)).rate] == ["5/s"]
    assert (await http.post("/limits/quota?provider=acme", data={"value": "1"})).status_code == 400


async def test_usage_is_drawn_and_its_csv_holds_no_formula(web, deploy, provider):
    tenants = {"*": {"budget": "100 pages/month"}, "=1+1": {"quota": 1}}
    client = await deploy(acme(provider, {"usage": {"pages": "params.pages"}}, tenants=tenants))
    http = (await web(client)).reader
    used = {"=1+1": 95, "Zoë, Inc": 0.5, **{f"t{n}": 1 for n in range(5)}}
    await all_succeed(
        [await submit(client, t, tenant=t, params={"pages": n}) for t, n in used.items()]
    )
    await until(lambda: _all_ended(client, len(used)))

    page = await shows(http, "/usage?unit=pages&days=7", "100.5 pages", "Others: 1.5 pages")
    assert "=1+1: 95 pages" in words(page)
    text = (await http.get("/usage.csv?days=7")).content.decode("utf-8-sig")
    header, *rows = csv.reader(io.StringIO(text))
    assert header == ["day", "tenant", "tasks", "pages"]
    assert [row[1:] for row in rows[:2]] == [["'=1+1", "1", "95"], ["Zoë, Inc", "1", "0.5"]]
    await shows(http, "/", "Tenant =1+1 has nearly spent its budget", "95 of 100 pages/month")


async def _all_ended(client, count):
    return await client.count(status="SUCCEEDED") == count


async def test_a_wrong_address_gets_a_page_that_names_the_cause(web, deploy, provider):
    http = (await web(await deploy(acme(provider)), prefix="/gate")).operator
    for path, code, cause in [
        ("/tasks?status=DONE", 400, "Unknown status 'DONE'"),
        ("/tasks?provider=acne", 400, "the nearest known provider is 'acme'"),
        ("/tasks?since=lately", 400, "'lately' is not a duration"),
        ("/tasks?tenant=a%00", 400, "printable"),
        ("/tasks?cursor=x", 400, "The cursor is not"),
        ("/tasks/none", 404, "No task has the id 'none'"),
        ("/providers/acne", 404, "the nearest known provider is 'acme'"),
        ("/usage?days=9999", 400, "days"),
        ("/many/cancel?status=FAILED", 400, "FAILED task cannot be canceled"),
    ]:
        assert (await shows(http, path, cause)).status_code == code
    await shows(http, "/tasks?since=2027-01-31+14:00", "No task matches")
    await shows(http, "/tasks", "There is no task yet")


async def test_a_form_that_was_left_open_does_not_undo_a_colleagues_resolve(web, deploy, provider):
    client = await deploy(acme(provider))
    http = (await web(client)).operator
    provider.on_submit.inject(Fault.dropped())
    await (await submit(client, "a")).wait()
    form = await confirming(http, "/tasks/a/resolve", "No job")
    await all_succeed([await client.resolve("a", job_id=provider.log.jobs[0].id)])

    reply = await http.post("/tasks/a/resolve", data=form | {"no_job": "true"})

    assert (reply.status_code, "has moved on" in words(reply)) == (400, True)
    assert (await client.get("a")).result["name"] == "a"


async def test_a_tenant_is_not_told_what_is_wrong_with_the_server(
    web, deploy, provider, monkeypatch
):
    client = await deploy(acme(provider), worker=False)
    site = await web(client, authenticate=by_role)
    await client.for_tenant("ann").submit("ocr", id="a")
    monkeypatch.setattr("sluicegate.client.connection.full_disk", lambda: f"/{SECRET} is full")
    for target in ("explaining.ask", "steering.cancel"):
        monkeypatch.setattr(f"sluicegate.client.{target}", AsyncMock(side_effect=NoWorker))

    for caller, id, is_told in (("operator:bob", "ann%2Fa", True), ("tenant:ann", "a", False)):
        http = site.http(caller)
        assert (SECRET in (await http.get(f"/v1/tasks/{id}/why")).text) == is_told
        form = await confirming(http, f"/tasks/{id}/cancel", "Cancel task")
        assert (SECRET in (await http.post(f"/tasks/{id}/cancel", data=form)).text) == is_told


async def test_a_tenants_change_leaves_others_their_answers(web, deploy, provider, monkeypatch):
    client = await deploy(acme(provider))
    site = await web(client, authenticate=by_role)
    reader, ann = site.http("reader:bob"), site.http("tenant:ann")
    await client.for_tenant("ann").submit("ocr", id="a", delay="1h")

    async def endless(**query):
        await asyncio.Event().wait()

    monkeypatch.setattr(client, "usage", usage := AsyncMock(side_effect=endless))
    monkeypatch.setattr(readings, "PATIENCE", 0.1)

    await reader.get("/usage")
    form = await confirming(ann, "/tasks/a/cancel", "Cancel task a")
    assert (await ann.post("/tasks/a/cancel", data=form)).status_code == 303
    await reader.get("/usage")

    assert usage.await_count == 1


def test_only_the_start_of_a_long_value_is_formatted():
    text = formats.as_json([*range(1000), object()], 50)  # Its end cannot be formatted at all.
    assert text[:50] == json.dumps([*range(1000)], indent=2)[:50]
    assert len(text) > 50


async def test_a_long_result_is_cut_short_and_not_fetched_again(web, deploy, provider):
    client = await deploy(acme(provider))
    await all_succeed([await submit(client, "a", params={"result_bytes": 30_000})])
    page = await shows((await web(client)).operator, "/tasks/a", "The first 20,000 characters")
    assert "data-every" not in page.text
